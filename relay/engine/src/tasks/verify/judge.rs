//! Decides what a row with no record, or a record with no row, proves. No I/O.

use std::{collections::HashSet, ops::RangeInclusive};

use outbox_crds::spec::RecordSpec;
use outbox_model::{
    Snapshot, Table,
    verify::{BadEvents, Cause, Cover, Kind, Milestone, RowStamp},
};

use super::{SKEW, digest, rows::RowEvent};
use crate::ports::Cleanup;

/// With its cause, where the kind does not say it all.
pub type Judgement = (Kind, Option<&'static str>);

/// What the milestones say of the rows of one table.
#[derive(Default)]
pub struct Past<'m> {
    withheld: Vec<&'m Milestone>,
    /// Their rows may have been sent with other contents, or to another topic or under another id.
    other_contents: Vec<&'m Milestone>,
    other_routes: Vec<(&'m Milestone, &'static str)>,
}

impl<'m> Past<'m> {
    pub fn new(milestones: &'m [Milestone], table: &Table, now: &RecordSpec) -> Self {
        let (mut past, mut before) = (Self::default(), None::<&RecordSpec>);
        for milestone in milestones.iter().filter(|milestone| milestone.is_of(table)) {
            let Cause::Mapping { record, is_first } = &milestone.cause else {
                past.withheld.push(milestone);
                past.other_contents
                    .extend((milestone.cause == Cause::Adopted).then_some(milestone));
                continue;
            };
            match before.replace(record) {
                Some(then) if then == now => {}
                Some(then) => {
                    past.other_contents.push(milestone);
                    if (&then.topic, &then.id, &then.debezium)
                        != (&now.topic, &now.id, &now.debezium)
                    {
                        past.other_routes
                            .push((milestone, "it may have been sent before spec.record changed"));
                    }
                }
                None if *is_first => {}
                None => {
                    past.other_contents.push(milestone);
                    past.other_routes.push((
                        milestone,
                        "it is older than the pipeline's record of what it withheld",
                    ));
                }
            }
        }
        past
    }

    pub fn may_have_other_contents(&self, row: &RowStamp) -> bool {
        self.other_contents.iter().any(|milestone| milestone.covers(row) != Cover::No)
    }
}

/// Which rows the pipeline has dealt with.
pub enum Due {
    All,
    Before(Option<Snapshot>),
}

/// The digests of the ids of bad events.
#[derive(Default)]
pub struct Unsent {
    parked: HashSet<Option<u64>>,
    discarded: HashSet<Option<u64>>,
}

impl Unsent {
    pub fn new(BadEvents { parked, discarded }: BadEvents) -> Self {
        let digests = |ids: Vec<Option<String>>| {
            ids.into_iter().map(|id| Some(digest::of_id(id?.as_bytes()))).collect()
        };
        Self { parked: digests(parked), discarded: digests(discarded) }
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.parked.union(&self.discarded).flatten().copied()
    }
}

/// What a reading of a whole topic has shown of the records that it no longer has, or does not show yet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blindness {
    /// An open transaction hides its end.
    pub is_held: bool,
    /// Some offsets have no record. Transactions leave those too.
    pub has_holes: bool,
    /// Some partition has lost its start.
    pub is_trimmed: bool,
    /// Among those, the latest timestamp of a first record, and whether one has no record left.
    pub first_kept: Option<i64>,
    pub has_emptied_partition: bool,
    pub cleanup: Option<Cleanup>,
    /// When it was found to have been replaced or truncated, in Unix milliseconds.
    pub lost_at: Option<i64>,
}

impl Blindness {
    fn may_hide(&self, row: &RowEvent<'_>, now: i64) -> Option<&'static str> {
        let written = row.earliest_time().unwrap_or(i64::MIN);
        let is_expired = |millis: i64| written <= now.saturating_sub(millis) + SKEW;
        let is_by_age_alone = self.cleanup.is_some_and(|cleanup| !cleanup.has_size_limit);
        // Retention may once have been shorter. A timestamp from a column says nothing of a record's place.
        let may_precede_start =
            self.first_kept.is_some_and(|first| written <= first.saturating_add(SKEW))
                || (!is_by_age_alone && (self.has_emptied_partition || row.timestamp.is_some()));
        let may_be_removed =
            self.cleanup.and_then(|cleanup| cleanup.retention_millis).is_some_and(is_expired)
                || (may_precede_start && self.lost_at.is_none_or(|lost_at| written > lost_at));
        match self.cleanup {
            _ if self.is_held => Some("an open transaction hides the end of the topic"),
            _ if self.is_trimmed && may_be_removed => {
                Some("Kafka's retention may have removed its record")
            }
            _ if !self.has_holes || !row.has_key => None,
            Some(cleanup) => {
                cleanup.is_compacted.then_some("compaction may have removed its record")
            }
            None => Some("the topic may be compacted; grant DescribeConfigs on it to tell"),
        }
    }
}

/// Of a row that has no record. `now` is in Unix milliseconds.
pub fn absent(
    row: &RowEvent<'_>,
    past: &Past<'_>,
    (due, unsent): (&Due, &Unsent),
    topic: &Blindness,
    now: i64,
) -> Judgement {
    let id = row.id.map(|_| row.digest.id);
    let is_due = match due {
        Due::All => true,
        Due::Before(checkpoint) => checkpoint.as_ref().is_some_and(|it| row.stamp.precedes(it)),
    };
    let withheld =
        past.withheld.iter().map(|it| (it.covers(&row.stamp), &it.cause)).max_by_key(|it| it.0);
    let why = match withheld {
        _ if unsent.parked.contains(&id) => return (Kind::Parked, None),
        _ if unsent.discarded.contains(&id) => {
            return (Kind::Withheld, Some("its dead letter was discarded"));
        }
        Some((Cover::Yes, Cause::Skipped)) => {
            return (Kind::Withheld, Some("outbox.existingRows skipped it"));
        }
        _ if !is_due => return (Kind::NotDue, None),
        Some((Cover::Yes, Cause::Adopted)) => {
            return (Kind::Withheld, Some("it is older than the adoption of the slot"));
        }
        Some((Cover::Yes, _)) => return (Kind::Withheld, Some("it is in an accepted gap")),
        _ if row.topic.is_none() => Some("spec.record makes no record of it now"),
        Some((Cover::Maybe, _)) => Some("it may have been withheld on purpose"),
        _ => past
            .other_routes
            .iter()
            .find(|(it, _)| it.covers(&row.stamp) != Cover::No)
            .map(|(_, why)| *why),
    };
    why.or_else(|| topic.may_hide(row, now))
        .map_or((Kind::Missing, None), |why| (Kind::Unknowable, Some(why)))
}

/// What can explain a record with no row. Times are in Unix milliseconds.
#[derive(Default)]
pub struct Removals {
    pub has_messages: bool,
    /// Retention removes the rows from before this.
    pub expired_before: Option<i64>,
    pub has_deletes: bool,
    pub has_waiting_tables: bool,
    /// When the transactions committed that a failover or restore undid.
    pub fork: Option<RangeInclusive<i64>>,
    /// Before this, the pipeline had another mapping, or was not there.
    pub mapped_since: Option<i64>,
}

/// Nothing in a record tells who wrote it, so only a fork makes one with no row a fault.
pub fn orphan(time: Option<i64>, is_topic_shared: bool, known: &Removals) -> Judgement {
    let is_before =
        |limit: Option<i64>| limit.is_some_and(|limit| time.is_none_or(|time| time <= limit));
    let is_in_fork = known.fork.as_ref().zip(time).is_some_and(|(fork, time)| fork.contains(&time));
    let why = match () {
        () if known.has_messages => "it has no row, and may be a logical message",
        () if is_topic_shared => "it has no row, and another pipeline writes to its topic",
        () if is_before(known.expired_before) => "retention may have removed its row",
        () if known.has_waiting_tables => "its row may be in a table that is not streamed",
        () if is_before(known.mapped_since) => {
            "it has no row, and is older than the present spec.record"
        }
        () if is_in_fork && known.has_deletes => {
            return (
                Kind::NoRow,
                Some("it is a phantom of the failover or restore, unless its row was deleted"),
            );
        }
        () if is_in_fork => {
            return (Kind::Phantom, Some("a failover or restore undid its row"));
        }
        () => {
            return (
                Kind::NoRow,
                Some("its row was deleted or undone, or another producer wrote it"),
            );
        }
    };
    (Kind::Unknowable, Some(why))
}

#[cfg(test)]
mod tests {
    use outbox_crds::TableName;

    use super::{Kind::*, *};

    const HOUR: i64 = 3_600_000;
    const NOW: i64 = 100 * HOUR;

    /// Written by transaction 50, an hour ago.
    fn row() -> RowEvent<'static> {
        RowEvent {
            id: Some(b"a"),
            digest: digest::Digest::of_bad_row(Some(b"a"), b""),
            topic: Some("t"),
            record: None,
            has_key: true,
            timestamp: None,
            stamp: RowStamp { xmin: 50, tx: Some(50), unix_millis: Some(NOW - HOUR) },
        }
    }

    fn after(causes: &[(Cause, u64)], now: &RecordSpec) -> (Kind, bool) {
        let milestone = |(cause, xid): &(Cause, u64)| Milestone {
            cause: cause.clone(),
            tables: None,
            since: 0,
            until: Snapshot::before(*xid),
            from: None,
            to: NOW,
            is_from_dump: false,
        };
        let milestones = Vec::from_iter(causes.iter().map(milestone));
        let past = Past::new(&milestones, &Table::named(1, TableName::parse("t").unwrap()), now);
        let kind =
            absent(&row(), &past, (&Due::All, &Unsent::default()), &Blindness::default(), NOW).0;
        (kind, past.may_have_other_contents(&row().stamp))
    }

    #[test]
    fn the_past_excuses_only_the_rows_that_it_covers() {
        let plain = RecordSpec::default();
        let keyed = RecordSpec { key: Some("k".into()), ..plain.clone() };
        let routed = RecordSpec { topic: Some("u".into()), ..plain.clone() };
        let mapping = |record: &RecordSpec, is_first| Cause::Mapping {
            record: record.clone().into(),
            is_first,
        };
        let first = (mapping(&plain, true), 60);
        let changed = |to: &RecordSpec, xid| after(&[first.clone(), (mapping(to, false), xid)], to);
        assert_eq!(after(std::slice::from_ref(&first), &plain), (Missing, false));
        assert_eq!(after(&[(mapping(&plain, false), 60)], &plain), (Unknowable, true));
        assert_eq!(
            [changed(&keyed, 60), changed(&routed, 60)],
            [(Missing, true), (Unknowable, true)]
        );
        assert_eq!(changed(&routed, 40), (Missing, false));
        assert_eq!(after(&[(Cause::Adopted, 60)], &plain), (Withheld, true));
        assert_eq!(after(&[(Cause::AcceptedGap, 60)], &plain), (Withheld, false));
        assert_eq!(after(&[(Cause::Skipped, 40)], &plain), (Missing, false));
    }

    #[test]
    fn a_record_is_missing_only_where_kafka_cannot_have_removed_it() {
        let kind = |topic| {
            absent(&row(), &Past::default(), (&Due::All, &Unsent::default()), &topic, NOW).0
        };
        let keeps = |hours: i64| {
            Some(Cleanup { retention_millis: Some(hours * HOUR), ..Cleanup::default() })
        };
        let compacted = Some(Cleanup { is_compacted: true, ..Cleanup::default() });
        let intact = Blindness::default();
        let trimmed = Blindness {
            is_trimmed: true,
            first_kept: Some(NOW - 5 * HOUR),
            cleanup: keeps(9),
            ..intact
        };
        let emptied = Blindness { first_kept: None, has_emptied_partition: true, ..trimmed };
        let purged = Blindness { first_kept: Some(NOW), ..trimmed };
        for topic in [
            Blindness { cleanup: keeps(0), ..intact },
            Blindness { cleanup: compacted, ..intact },
            Blindness { has_holes: true, cleanup: keeps(9), ..intact },
            Blindness { lost_at: Some(i64::MAX), ..purged },
            trimmed,
            emptied,
        ] {
            assert_eq!(kind(topic), Missing, "{topic:?}");
        }
        for topic in [
            Blindness { is_held: true, ..intact },
            Blindness { has_holes: true, ..intact },
            Blindness { has_holes: true, cleanup: compacted, ..intact },
            Blindness { cleanup: keeps(1), ..trimmed },
            Blindness { cleanup: None, ..emptied },
            purged,
        ] {
            assert_eq!(kind(topic), Unknowable, "{topic:?}");
        }
    }

    #[test]
    fn a_record_with_no_row_is_a_fault_only_within_a_fork() {
        let forked = || Removals { fork: Some(10..=20), ..Removals::default() };
        assert_eq!([15, 25].map(|time| orphan(Some(time), false, &forked()).0), [Phantom, NoRow]);
        assert_eq!(orphan(Some(15), true, &forked()).0, Unknowable);
        for known in [
            Removals { has_messages: true, ..forked() },
            Removals { expired_before: Some(16), ..forked() },
            Removals { has_deletes: true, ..forked() },
        ] {
            assert!(!orphan(Some(15), false, &known).0.stands());
        }
    }
}
