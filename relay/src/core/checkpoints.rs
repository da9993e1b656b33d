//! What may be stored in the row, and what may then be confirmed to the server.

use std::collections::VecDeque;

use outbox_crds::task::Action;
use outbox_postgres::{
    Lsn,
    catalog::{Fingerprint, Sample},
    state::{GapCause, Progress, Recovery, Rows, Task, Timeline},
};

use super::{Dispatcher, course::Facts};

/// Beyond this many, a backlog's writes are confirmed in larger steps.
const MAX_UNCONFIRMED: usize = 1024;

pub struct Checkpoints {
    pub progress: Progress,
    /// The oldest sample whose position has not been delivered yet.
    candidate: Option<Sample>,
    /// Each stored `delivered`, after the position of the write that stored it.
    unconfirmed: VecDeque<(Lsn, Lsn)>,
    /// What may have kept events out of the stream. Nothing advances past it.
    pub change: Option<GapCause>,
}

impl Checkpoints {
    pub fn new(progress: Progress) -> Self {
        Self { progress, candidate: None, unconfirmed: VecDeque::new(), change: None }
    }

    /// Begins anew on a slot that holds everything from `delivered` on. Its first checkpoint is `sample`'s
    /// fingerprint with `snapshot`.
    pub fn reset(
        &mut self,
        delivered: Lsn,
        snapshot: Option<outbox_postgres::Snapshot>,
        sample: &Sample,
        timeline: Timeline,
    ) {
        *self = Self::new(Progress {
            started: true,
            delivered: Some(delivered),
            snapshot,
            fingerprint: Some(sample.fingerprint.clone()),
            gap: None,
            recovery: None,
            timeline: Some(timeline),
            bookmark: None,
        });
    }

    /// Takes someone else's slot. The fingerprint stays that from before any repair, and there is no snapshot
    /// until the backlog is sent.
    pub fn adopt(&mut self, position: Lsn) {
        (self.progress.started, self.progress.delivered) = (true, Some(position));
    }

    /// Closes the gap as `task` asks, or notes the recovery that will.
    pub fn take_up(&mut self, task: &Task, facts: &Facts) {
        let table = self.progress.fingerprint.as_ref().and_then(Fingerprint::table);
        let has_checkpoint =
            self.progress.snapshot.is_some() && table == facts.sample.fingerprint.table();
        let rows = match (&task.action, facts.salvage(&self.progress)) {
            (Action::Recover(_), _) if has_checkpoint => Rows::SinceCheckpoint,
            (Action::Recover(_), _) => Rows::All,
            (_, None) => Rows::None,
            (_, Some(position)) => {
                return self.reset(position, None, &facts.sample, facts.timeline);
            }
        };
        let new_slot = self.progress.new_slot().cloned();
        self.progress.recovery =
            Some(Recovery { rows, failures: 0, task: Some(task.id), new_slot });
    }

    /// Gives where a stream is to start. A change that was seen is forgotten, so the caller must look for a
    /// gap once the stream has the slot.
    pub fn resume(&mut self, dispatcher: &Dispatcher) -> Lsn {
        self.change = None;
        self.advance(dispatcher.delivered());
        self.progress.delivered.unwrap_or_default()
    }

    /// Takes what Kafka has acknowledged of the stream.
    pub fn account(&mut self, dispatcher: &Dispatcher) {
        self.advance(dispatcher.delivered());
        self.progress.bookmark = dispatcher.bookmark();
    }

    fn is_whole(&self) -> bool {
        self.progress.is_whole() && self.change.is_none()
    }

    pub fn compare(&mut self, now: &Sample) {
        if self.is_whole() {
            let stored = self.progress.fingerprint.as_ref();
            self.change = stored.and_then(|stored| now.change_since(stored));
        }
    }

    pub fn offer(&mut self, sample: Sample) {
        self.compare(&sample);
        if !self.is_whole() || !sample.is_settled() {
            return;
        }
        // A new partition is easiest to clear while it is empty, however far behind the checkpoint is.
        let candidate = self.candidate.as_mut().map(|candidate| &mut candidate.fingerprint);
        for earlier in self.progress.fingerprint.iter_mut().chain(candidate) {
            earlier.admit_leaves_of(&sample.fingerprint);
        }
        self.candidate.get_or_insert(sample);
    }

    /// Makes `sample` the checkpoint if its position is delivered, ahead of any older candidate.
    pub fn finish_with(&mut self, sample: Sample) {
        let is_old = |stored| sample.snapshot.precedes(stored);
        if let Some(delivered) = self.progress.delivered.filter(|lsn| sample.lsn <= *lsn)
            && !self.progress.snapshot.as_ref().is_some_and(is_old)
        {
            self.candidate = None;
            self.offer(sample);
            self.advance(delivered);
        }
    }

    /// Notes that Kafka has every event that the stream gave before `delivered`.
    fn advance(&mut self, delivered: Lsn) {
        if !self.is_whole() {
            return;
        }
        self.progress.delivered = self.progress.delivered.max(Some(delivered));
        if let Some(sample) = self.candidate.take_if(|sample| sample.lsn <= delivered) {
            self.progress.snapshot = Some(sample.snapshot);
            self.progress.fingerprint = Some(sample.fingerprint);
        }
    }

    /// Notes that a write, which lies before `written` in the WAL, stored `delivered`.
    pub fn stored(&mut self, delivered: Lsn, written: Lsn) {
        if self.is_whole() && self.unconfirmed.back().is_none_or(|(_, last)| *last < delivered) {
            self.unconfirmed.truncate(MAX_UNCONFIRMED - 1);
            self.unconfirmed.push_back((written, delivered));
        }
    }

    /// A position to confirm, now that the stream has passed `received`. Under `synchronized_standby_slots`
    /// the standbys then have the row's write, so no copy of the slot is ahead of its row, which is a gap.
    pub fn confirmable(&mut self, received: Lsn) -> Option<Lsn> {
        let passed = self.unconfirmed.partition_point(|(written, _)| *written <= received);
        self.unconfirmed.drain(..passed).next_back().map(|(_, delivered)| delivered)
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    /// Its snapshot's `xmin` is `lsn`, and `version` is the publication's.
    pub fn sample(lsn: u64, version: u32) -> Sample {
        let table = json!({"schema": "s", "name": "t", "oid": 7, "entries": [1], "partitions": [], "unlogged": false, "journal": "1"});
        serde_json::from_value(json!({
            "snapshot": format!("{lsn}:{lsn}:"), "lsn": Lsn(lsn), "in_flux": false, "partitioned": false,
            "fingerprint": {"publication": [1, version], "tables": [table]},
            "publication": {"owned": true, "operations": ["insert"], "via_root": true, "has_table": true, "filtered": false},
        }))
        .unwrap()
    }

    pub fn started() -> Checkpoints {
        let (mut checkpoints, first) = (Checkpoints::new(Progress::default()), sample(10, 1));
        checkpoints.reset(
            Lsn(10),
            Some(first.snapshot.clone()),
            &first,
            Timeline { id: 1, start: None },
        );
        checkpoints
    }

    fn after(checkpoints: &mut Checkpoints, delivered: u64) -> String {
        checkpoints.advance(Lsn(delivered));
        checkpoints.progress.snapshot.as_ref().unwrap().to_string()
    }

    #[test]
    fn the_oldest_snapshot_is_kept_until_its_position_is_delivered() {
        let mut checkpoints = started();
        checkpoints.offer(sample(20, 1));
        checkpoints.offer(sample(30, 1));
        assert_eq!(
            [after(&mut checkpoints, 19), after(&mut checkpoints, 20)],
            ["10:10:", "20:20:"]
        );
    }

    #[test]
    fn nothing_advances_over_a_change_or_while_one_is_in_flux() {
        let (mut checkpoints, mut in_flux) = (started(), sample(20, 1));
        in_flux.in_flux = true;
        checkpoints.offer(in_flux);
        assert_eq!(after(&mut checkpoints, 25), "10:10:");
        checkpoints.offer(sample(30, 2));
        assert_eq!(after(&mut checkpoints, 99), "10:10:");
        assert_eq!(checkpoints.progress.delivered, Some(Lsn(25)));
    }

    #[test]
    fn a_position_is_confirmed_once_after_the_stream_has_passed_its_write() {
        let mut checkpoints = started();
        checkpoints.stored(Lsn(20), Lsn(50));
        checkpoints.stored(Lsn(30), Lsn(60));
        let confirmed = [49, 50, 59, 60, 99].map(|received| checkpoints.confirmable(Lsn(received)));
        assert_eq!(confirmed, [None, Some(Lsn(20)), None, Some(Lsn(30)), None]);
    }
}
