//! What a run counted, the verdict on it, and the table that docs/torture.md publishes.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use outbox_crds::{RESEND_HEADER, spec::Guarantee};

use super::Torture;
use super::faults::Blow;
use super::schedule::Fault::{self, *};
use super::unguarded::StandbyHistory;
use super::writers::{Diary, Fate};
use crate::checker::Event;
use crate::{Record, Report};

#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// Completed by the relays, as their logs say.
    pub recoveries: usize,
    /// How often a relay took the lease.
    terms: usize,
    partitions_made: usize,
    partitions_dropped: usize,
    guarantee: Guarantee,
    seed: u64,
    pub(super) duration: Duration,
    pub(super) blows: Vec<Blow>,
    /// How many events were both written and consumed before each round, and after the one before it.
    pub(super) between_rounds: Vec<usize>,
    pub(super) longest_wait: Duration,
    /// Rows that retention took out of the table.
    pub(super) removed: usize,
    pub(super) parked: usize,
    pub(super) tables_made: usize,
    pub(super) tables_dropped: usize,
    pub(super) report: Report,
    /// Events that still had their row at the end, and that `verify` matched.
    pub(super) verified: usize,
    /// How often a relay gave up waiting for a standby that was kept away.
    waits_given_up: usize,
    excused_phantoms: usize,
    excused_repeats: usize,
    marked_repeats: usize,
    unmarked_repeats: Vec<String>,
    rolled_back: usize,
    undone: usize,
    in_doubt: usize,
    in_doubt_and_committed: usize,
    interrupted: usize,
    failures: Vec<String>,
}

impl Tally {
    pub(super) fn new(Torture { seed, guarantee, .. }: Torture) -> Self {
        Self { seed, guarantee, ..Self::default() }
    }

    /// Counts what the relays have logged between two readings of their logs.
    pub(super) fn count_work(&mut self, before: &[String], after: &[String]) {
        let count = |parts: &[&str]| {
            let lines = |logs: &[String]| {
                let lines = logs.iter().flat_map(|log| log.lines());
                lines.filter(|line| parts.iter().all(|part| line.contains(part))).count()
            };
            lines(after) - lines(before)
        };
        self.recoveries = count(&["the slot is ready"]);
        self.terms = count(&["the role changed", "Leader"]);
        self.partitions_made = count(&["maintained", "create the partition"]);
        self.partitions_dropped = count(&["maintained", "drop the expired partition"]);
    }

    /// Takes out of the report the phantoms that the promise allows. A failover that undid one has also undone
    /// Kafka's bookmark, so this gives the ids that may come once more, with no mark.
    pub(super) fn excuse_phantoms(
        &mut self,
        records: &[Record],
        diary: &Diary,
        standby: &StandbyHistory,
        logs: &[String],
    ) -> Vec<String> {
        let unguarded = standby.unguarded_times(logs);
        let excuse = |id: &String| {
            let record = records.iter().find(|record| record.header("id") == Some(id))?;
            let value: serde_json::Value = serde_json::from_str(record.value_text()?).ok()?;
            let rank = value["rank"].as_i64()?;
            let (_, committed) = diary.commits.iter().find(|(ranks, _)| ranks.contains(&rank))?;
            standby.excuse(*committed, &unguarded)
        };
        let (mut promotions, before) = (BTreeSet::new(), self.report.phantom.len());
        self.report.phantom.retain(|id| excuse(id).map(|it| promotions.insert(it)).is_none());
        self.excused_phantoms = before - self.report.phantom.len();
        self.waits_given_up = unguarded.len();
        promotions.iter().flat_map(|it| standby.promotions[*it].past_checkpoint.clone()).collect()
    }

    pub(super) fn count_repeats(&mut self, records: &[Record], mut repeatable: Vec<String>) {
        let mut ids = HashSet::new();
        for record in records.iter().filter(|record| !ids.insert(record.header("id"))) {
            if record.header(RESEND_HEADER) == Some("recovery") {
                self.marked_repeats += 1;
            } else if let Some(at) =
                repeatable.iter().position(|id| record.header("id") == Some(id))
            {
                repeatable.swap_remove(at);
                self.excused_repeats += 1;
            } else {
                self.unmarked_repeats.push(format!(
                    "{} at offset {} of partition {}",
                    record.value_text().unwrap_or_default(),
                    record.offset,
                    record.partition
                ));
            }
        }
    }

    /// Holds what the writers were told against the ledger, and fails if the two cannot both be true.
    pub(super) fn count_fates(&mut self, diary: Diary, ledger: &[Event]) -> Result<()> {
        let mut ranks: HashSet<_> = ledger.iter().filter_map(|event| event.rank).collect();
        for (range, fate) in diary.writes {
            for rank in range {
                match (fate, ranks.remove(&rank)) {
                    (Fate::Committed, stands) => self.undone += usize::from(!stands),
                    (Fate::InDoubt, stands) => {
                        self.in_doubt += 1;
                        self.in_doubt_and_committed += usize::from(stands);
                    }
                    (Fate::RolledBack, stands) => {
                        ensure!(!stands, "the ledger has the rank {rank}, which was rolled back");
                        self.rolled_back += 1;
                    }
                }
            }
        }
        ensure!(ranks.is_empty(), "no writer wrote the ledger's ranks {ranks:?}");
        (self.interrupted, self.failures) = (diary.interrupted, diary.failures);
        Ok(())
    }

    pub(super) fn judge(&self) -> Result<()> {
        self.report.at_least_once()?;
        let some = |all: &[String]| all[..all.len().min(5)].join("; ");
        ensure!(self.failures.is_empty(), "transactions failed: {}", some(&self.failures));
        ensure!(
            self.guarantee == Guarantee::AtLeastOnce || self.unmarked_repeats.is_empty(),
            "events were repeated with no mark: {}",
            some(&self.unmarked_repeats)
        );
        Ok(())
    }

    fn rows(&self) -> Vec<(&'static str, String)> {
        let blows = |test: &dyn Fn(&Blow) -> bool| self.blows.iter().filter(|it| test(it)).count();
        let of = |faults: &[Fault]| blows(&|blow| faults.contains(&blow.fault));
        let in_recovery = |blow: &Blow| blow.moment.map(|moment| moment.is_in_recovery());
        let Self { report, between_rounds, .. } = self;
        let counts = [
            ("**Events missing**", report.missing.len()),
            ("**Events delivered that did not commit**", report.phantom.len()),
            ("**Events out of order**", report.out_of_order.len()),
            ("**Events altered**", report.altered.len()),
            ("**Transactions that failed, other than by a fault**", self.failures.len()),
            ("**Repeats with no mark**", self.unmarked_repeats.len()),
            ("Repeats that a recovery marked", self.marked_repeats),
            ("Waits given up for a standby that was kept away", self.waits_given_up),
            ("… events then delivered, and undone by a failover", self.excused_phantoms),
            ("… repeats with no mark after such a failover", self.excused_repeats),
            ("Events committed", report.committed),
            ("… still in a table at the end, and matched by `verify`", self.verified),
            ("Bad events, each of them parked", self.parked),
            ("Events rolled back", self.rolled_back),
            ("Events committed, then undone by a failover", self.undone),
            ("Events whose commit got no answer", self.in_doubt),
            ("… and had committed", self.in_doubt_and_committed),
            ("Transactions that a fault cut off", self.interrupted),
            ("Faults", self.blows.len()),
            ("… relays killed, stopped or frozen", of(&[KillRelay, StopRelay, FreezeRelay])),
            (
                "… relays' links cut or frozen",
                of(&[CutPostgresLink, FreezePostgresLink, CutKafkaLink, FreezeKafkaLink]),
            ),
            ("… slow links and quotas", of(&[SlowPostgresLink, SlowKafkaLink, Quota])),
            ("… brokers killed or frozen", of(&[KillBroker, FreezeBroker])),
            ("… PostgreSQL crashes", of(&[CrashPrimary, CrashStandby])),
            ("… failovers and switchovers", blows(&|blow| blow.fault.promotes())),
            ("… slots dropped, or past the WAL cap", of(&[DropSlot, ExceedWalCap])),
            ("… bursts of bad events", of(&[BadEvents])),
            ("… backfills", of(&[Backfill])),
            ("… writers' links cut or frozen", of(&[FreezeWriters, LoseCommitAnswer])),
            ("Faults that overlapped another", blows(&|blow| blow.overlapped)),
            ("Faults aimed into a recovery", blows(&|blow| in_recovery(blow) == Some(true))),
            ("Faults aimed into a takeover", blows(&|blow| in_recovery(blow) == Some(false))),
            ("Promotions of a standby with a copy of the slot", blows(&|blow| blow.found_copy)),
            ("Leases taken", self.terms),
            ("Recoveries completed", self.recoveries),
            ("Tables that joined", self.tables_made),
            ("… and were dropped again", self.tables_dropped),
            ("Partitions made", self.partitions_made),
            ("Partitions dropped", self.partitions_dropped),
            ("Rows removed by retention", self.removed),
            ("Rounds", between_rounds.len()),
            ("Events both written and consumed between rounds", between_rounds.iter().sum()),
            ("… fewest before a round", between_rounds.iter().copied().min().unwrap_or_default()),
        ];
        let mut rows = Vec::from_iter(counts.map(|(label, count)| (label, count.to_string())));
        rows.extend([
            (
                "Longest time from healing to flow",
                format!("{:.1} s", self.longest_wait.as_secs_f64()),
            ),
            ("Length of the run", format!("{} s", self.duration.as_secs())),
            ("Seed", self.seed.to_string()),
        ]);
        rows
    }
}

/// Markdown, with a column for each run.
pub fn table(tallies: &[Tally]) -> String {
    let heads = tallies.iter().map(|tally| format!(" `{:?}` |", tally.guarantee));
    let mut text =
        format!("| |{}\n|---|{}\n", String::from_iter(heads), "--:|".repeat(tallies.len()));
    let columns = Vec::from_iter(tallies.iter().map(Tally::rows));
    for (index, (label, _)) in columns.first().into_iter().flatten().enumerate() {
        let cells = columns.iter().map(|rows| format!(" {} |", rows[index].1));
        text += &format!("| {label} |{}\n", String::from_iter(cells));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(guarantee: Guarantee, marks: &[Option<&str>]) -> Result<()> {
        let record = |mark: &Option<&str>| Record {
            headers: vec![
                ("id".into(), Some("a".into())),
                (RESEND_HEADER.into(), mark.map(Vec::from)),
            ],
            ..Record::default()
        };
        let report = Report { committed: 1, ..Report::default() };
        let mut tally = Tally { guarantee, report, ..Tally::default() };
        tally.count_repeats(&Vec::from_iter(marks.iter().map(record)), Vec::new());
        tally.judge()
    }

    #[test]
    fn each_broken_promise_fails_the_run_and_shows_in_its_row() {
        type Breach = fn(&mut Tally) -> &mut Vec<String>;
        let breaches: [(&str, Breach); 5] = [
            ("missing", |tally| &mut tally.report.missing),
            ("did not commit", |tally| &mut tally.report.phantom),
            ("out of order", |tally| &mut tally.report.out_of_order),
            ("altered", |tally| &mut tally.report.altered),
            ("other than by a fault", |tally| &mut tally.failures),
        ];
        for (row, breach) in breaches {
            let report = Report { committed: 1, ..Report::default() };
            let mut tally = Tally { report, ..Tally::default() };
            tally.judge().unwrap();
            breach(&mut tally).push("a".into());
            tally.judge().unwrap_err();
            assert!(table(&[tally]).contains(&format!("{row}** | 1 |")), "{row}");
        }
    }

    #[test]
    fn exactly_once_allows_only_the_repeats_that_a_recovery_marks() {
        verdict(Guarantee::ExactlyOnce, &[None, Some("recovery")]).unwrap();
        verdict(Guarantee::ExactlyOnce, &[Some("recovery"), None]).unwrap_err();
        verdict(Guarantee::AtLeastOnce, &[None, None]).unwrap();
    }
}
