//! Compares what was committed with what Kafka holds.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anyhow::{Result, ensure};

use crate::Record;

/// A row of the outbox.
#[derive(Clone, Debug)]
pub(crate) struct Event {
    pub id: String,
    pub key: Option<String>,
    pub payload_sha256: Option<Vec<u8>>,
    /// Rises with commit order among the events of one key, where that order is known.
    pub rank: Option<i64>,
}

/// The differences between the outbox and its topic, as lists of event ids.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Report {
    /// The number of events in the table.
    pub committed: usize,
    /// Committed, but not in Kafka.
    pub missing: Vec<String>,
    /// In Kafka, but not committed. A record with no `id` header is named by its position.
    pub phantom: Vec<String>,
    /// One entry for each delivery after the first.
    pub repeated: Vec<String>,
    /// First delivered after a later event of its key, or to another partition than its key's.
    pub out_of_order: Vec<String>,
    /// Delivered with a key or value that is not its row's.
    pub altered: Vec<String>,
}

impl Report {
    /// `records` must be in the order of their offsets within each partition.
    pub(crate) fn compare(events: &[Event], records: &[Record]) -> Self {
        let mut report = Self { committed: events.len(), ..Self::default() };
        let by_id: HashMap<_, _> = events.iter().map(|event| (event.id.as_str(), event)).collect();
        let mut delivered = HashSet::new();
        let mut partition_and_rank_by_key = HashMap::new();
        for record in records {
            let Some(id) = record.header("id") else {
                report
                    .phantom
                    .push(format!("partition {} offset {}", record.partition, record.offset));
                continue;
            };
            let first = delivered.insert(id);
            if !first {
                report.repeated.push(id.into());
            }
            let Some(event) = by_id.get(id) else {
                report.phantom.extend(first.then(|| id.into()));
                continue;
            };
            let digest = record.value.as_deref().map(|value| openssl::sha::sha256(value).to_vec());
            if record.key_text() != event.key.as_deref() || digest != event.payload_sha256 {
                report.altered.push(id.into());
            }
            if let (true, Some(key), Some(rank)) = (first, &event.key, event.rank) {
                let (partition, highest) =
                    partition_and_rank_by_key.entry(key).or_insert((record.partition, rank));
                if record.partition != *partition || rank < *highest {
                    report.out_of_order.push(id.into());
                }
                *highest = rank.max(*highest);
            }
        }
        let missing = events.iter().filter(|event| !delivered.contains(event.id.as_str()));
        report.missing = missing.map(|event| event.id.clone()).collect();
        report
    }

    /// Fails on any difference but repeats, and on an empty table, which would prove nothing.
    pub fn at_least_once(&self) -> Result<()> {
        ensure!(self.committed > 0, "nothing was committed: {self:?}");
        let faults = [&self.missing, &self.phantom, &self.out_of_order, &self.altered];
        ensure!(faults.iter().all(|ids| ids.is_empty()), "{self:?}");
        Ok(())
    }

    /// Like [`at_least_once`](Self::at_least_once), and fails on repeats too.
    pub fn exactly_once(&self) -> Result<()> {
        self.at_least_once()?;
        ensure!(self.repeated.is_empty(), "{self:?}");
        Ok(())
    }
}

/// Counts, and a few ids of each kind.
impl fmt::Debug for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} committed", self.committed)?;
        for (kind, ids) in [
            ("missing", &self.missing),
            ("phantom", &self.phantom),
            ("repeated", &self.repeated),
            ("out of order", &self.out_of_order),
            ("altered", &self.altered),
        ] {
            write!(formatter, ", {} {kind}", ids.len())?;
            if !ids.is_empty() {
                write!(formatter, " (such as {})", ids[..ids.len().min(3)].join(", "))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a2` is the second event of the key `a`.
    fn event(id: &str) -> Event {
        Event {
            id: id.into(),
            key: Some(id[..1].into()),
            payload_sha256: Some(openssl::sha::sha256(id.as_bytes()).into()),
            rank: id[1..].parse().ok(),
        }
    }

    fn record(id: &str) -> Record {
        Record {
            key: Some(id[..1].into()),
            value: Some(id.into()),
            headers: vec![("id".into(), Some(id.into()))],
            ..Record::default()
        }
    }

    fn compare(committed: &str, delivered: &str) -> Report {
        let events: Vec<_> = committed.split_whitespace().map(event).collect();
        let records: Vec<_> = delivered.split_whitespace().map(record).collect();
        Report::compare(&events, &records)
    }

    #[test]
    fn keys_may_interleave_freely() {
        compare("a1 a2 b1 b2", "b1 a1 b2 a2").exactly_once().unwrap();
    }

    #[test]
    fn finds_missing_and_phantom_events() {
        let report = compare("a1 a2", "a1 b1");
        assert_eq!(report.missing, ["a2"]);
        assert_eq!(report.phantom, ["b1"]);
        assert!(compare("a1 a2", "a1").at_least_once().is_err());
        assert!(compare("a1", "a1 b1").at_least_once().is_err());
    }

    #[test]
    fn a_repeat_is_not_out_of_order() {
        let report = compare("a1 a2 a3", "a1 a2 a1 a2 a3");
        assert_eq!(report.repeated, ["a1", "a2"]);
        report.at_least_once().unwrap();
        assert!(report.exactly_once().is_err());
    }

    #[test]
    fn a_repeat_does_not_mend_the_order_of_first_deliveries() {
        let report = compare("a1 a2 a3", "a3 a1 a2 a3");
        assert_eq!(report.out_of_order, ["a1", "a2"]);
        assert!(report.at_least_once().is_err());
    }

    #[test]
    fn events_of_unknown_rank_have_no_order() {
        compare("ax ay", "ay ax").exactly_once().unwrap();
    }

    #[test]
    fn a_key_in_two_partitions_is_out_of_order() {
        let strayed = Record { partition: 1, ..record("a2") };
        let report = Report::compare(&[event("a1"), event("a2")], &[record("a1"), strayed]);
        assert_eq!(report.out_of_order, ["a2"]);
    }

    #[test]
    fn finds_a_wrong_key_a_wrong_value_and_a_record_without_id() {
        let records = [
            Record { key: None, ..record("a1") },
            Record { value: Some("{}".into()), ..record("a2") },
            Record { offset: 2, ..Record::default() },
        ];
        let report = Report::compare(&[event("a1"), event("a2")], &records);
        assert_eq!(report.altered, ["a1", "a2"]);
        assert_eq!(report.phantom, ["partition 0 offset 2"]);
    }

    #[test]
    fn an_empty_table_proves_nothing() {
        assert!(compare("", "").at_least_once().is_err());
    }
}
