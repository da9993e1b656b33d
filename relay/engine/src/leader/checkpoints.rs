//! What may be stored in the row, and what may then be confirmed to the server.

mod tables;

use std::collections::VecDeque;

use outbox_crds::task::Action;
use outbox_model::{
    CheckpointCandidate, Closing, Cursor, Fingerprint, Gap, GapCause, HaltCause, Lsn, NewSlot,
    ObservedState, Progress, Recovery, RecoveryScan, Restart, Rows, Task, Timeline,
};

use crate::kafka::Dispatcher;

/// Beyond this many, a backlog's writes are confirmed in larger steps.
const MAX_UNCONFIRMED: usize = 1024;

pub struct Checkpoints {
    progress: Progress,
    /// The oldest candidate whose position has not been delivered yet.
    candidate: Option<CheckpointCandidate>,
    /// Pairs of the flush position after a write of the row, and the `delivered` that it stored.
    unconfirmed: VecDeque<(Lsn, Lsn)>,
    /// The last `delivered` that has left `unconfirmed`.
    confirmable: Option<Lsn>,
    /// What may have kept events out of the stream. No checkpoint is taken past it.
    change: Option<GapCause>,
    /// Goes up whenever a table begins or ceases to be streamed.
    membership: u64,
}

impl Checkpoints {
    pub fn new(progress: Progress) -> Self {
        Self {
            progress,
            candidate: None,
            unconfirmed: VecDeque::new(),
            confirmable: None,
            change: None,
            membership: 0,
        }
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Whether something may have kept events out of the stream, which must then end.
    pub fn has_seen_change(&self) -> bool {
        self.change.is_some()
    }

    pub fn enter_timeline(&mut self, timeline: Timeline) {
        self.progress.timeline = Some(timeline);
    }

    pub fn open_gap(&mut self, gap: Gap) {
        self.progress.gap = Some(gap);
    }

    /// Keeps with the gap what a recovery has found in the table.
    pub fn set_finding(&mut self, finding: Option<HaltCause>) {
        self.progress.gap.iter_mut().for_each(|gap| gap.finding = finding);
    }

    /// For a slot that has proved readable after all.
    pub fn withdraw_gap(&mut self) {
        self.note_closed(self.progress.gap.clone(), Closing::Withdrawn);
        (self.progress.gap, self.progress.recovery) = (None, None);
    }

    fn note_closed(&mut self, gap: Option<Gap>, closing: Closing) {
        if let Some((stored, gap)) = self.progress.fingerprint.as_mut().zip(gap) {
            stored.note_closed(gap, closing);
        }
    }

    /// Voids every position, as a dump would.
    pub fn detach(&mut self) {
        let fingerprint = self.progress.fingerprint.take().map(Fingerprint::detached);
        *self = Self::new(Progress { started: true, fingerprint, ..Progress::default() });
    }

    /// Keeps what an earlier try of the same recovery has stored.
    pub fn begin_recovery(&mut self, rows: Rows) {
        self.progress.recovery.get_or_insert(Recovery::new(rows)).rows = rows;
    }

    pub fn set_scan(&mut self, scan: RecoveryScan) {
        if let Some(recovery) = &mut self.progress.recovery {
            recovery.scan = Some(scan);
        }
    }

    pub fn start_scan_over(&mut self) {
        if let Some(recovery) = &mut self.progress.recovery {
            (recovery.scan, recovery.has_started_over) = (None, true);
        }
    }

    pub fn move_cursor(&mut self, cursor: Cursor) {
        if let Some(Recovery { failures, scan: Some(scan), .. }) = &mut self.progress.recovery {
            (*failures, scan.cursor) = (0, Some(cursor));
        }
    }

    /// Notes that a row of the scan has gone before its turn.
    pub fn miss_rows(&mut self) {
        if let Some(Recovery { scan: Some(scan), .. }) = &mut self.progress.recovery {
            scan.lacks_rows = true;
        }
        self.set_finding(Some(HaltCause::RowsVanished));
    }

    pub fn set_new_slot(&mut self, new_slot: Option<NewSlot>) {
        if let Some(recovery) = &mut self.progress.recovery {
            recovery.new_slot = new_slot;
        }
    }

    pub fn count_failed_scan(&mut self) {
        self.progress.recovery.iter_mut().for_each(|recovery| recovery.failures += 1);
    }

    pub fn reset(&mut self, Restart { delivered, snapshot, fingerprint, timeline }: Restart) {
        let rows = self.progress.recovery.as_ref().map_or(Rows::None, |recovery| recovery.rows);
        self.note_closed(self.progress.gap.clone(), Closing::after_sending(rows));
        let mut fingerprint = fingerprint.succeeding(self.progress.fingerprint.as_ref());
        // A recovery that was given up may have sent rows too, and the source offset is forgotten.
        let gap_end = fingerprint.reconnect_at.filter(|_| self.progress.gap.is_some());
        let scan_end = self.progress.scan().map(|scan| scan.end);
        fingerprint.repeats_until = scan_end.max(gap_end).filter(|end| delivered < *end);
        for table in self.progress.waiting() {
            fingerprint.remove(table.oid());
        }
        let membership = self.membership + 1;
        *self = Self::new(Progress {
            started: true,
            delivered: Some(delivered),
            snapshot,
            fingerprint: Some(fingerprint),
            gap: None,
            recovery: None,
            timeline: Some(timeline),
            source_offset: None,
        });
        self.membership = membership;
    }

    /// Takes someone else's slot. The fingerprint stays that from before any repair, and there is no snapshot
    /// until the backlog is sent.
    pub fn adopt(&mut self, position: Lsn) {
        (self.progress.started, self.progress.delivered) = (true, Some(position));
    }

    /// Closes the gap as `task` asks, or notes the recovery that will.
    pub fn take_up(&mut self, task: &Task, observed: &ObservedState) {
        if self.progress.doubt_on_attaching().is_some()
            && let Some(recovery) =
                self.progress.recovery.as_mut().filter(|it| it.halt_cause().is_none())
        {
            recovery.task = Some(task.id);
            let is_for_messages = self.progress.gap.as_ref().and_then(|gap| gap.finding)
                == Some(HaltCause::MessagesUnconfirmed);
            if let (Action::AcceptGap(_), Some(scan)) = (&task.action, &mut recovery.scan)
                && !is_for_messages
            {
                scan.tables.clear();
                recovery.rows = Rows::None;
            }
            return;
        }
        let now = &observed.candidate.fingerprint;
        let is_same = |stored| now.pairs(stored).all(|[now, then]| now.oid == then.oid);
        let has_checkpoint = self.progress.snapshot.is_some()
            && self.progress.fingerprint.as_ref().is_some_and(is_same);
        let rows = match (&task.action, observed.resume_lsn(&self.progress)) {
            (Action::Recover(_), _) if has_checkpoint => Rows::SinceCheckpoint,
            (Action::Recover(_), _) => Rows::All,
            (_, None) => Rows::None,
            (_, Some(position)) => {
                self.progress.recovery = None;
                return self.reset(Restart::new(
                    position,
                    None,
                    &observed.candidate,
                    observed.timeline,
                ));
            }
        };
        let new_slot = self.progress.new_slot().cloned();
        self.progress.recovery =
            Some(Recovery { task: Some(task.id), new_slot, ..Recovery::new(rows) });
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
        self.progress.source_offset = dispatcher.source_offset();
    }

    fn is_whole(&self) -> bool {
        self.progress.is_whole() && self.change.is_none()
    }

    pub fn compare(&mut self, now: &CheckpointCandidate) {
        if self.is_whole() {
            let stored = self.progress.fingerprint.as_ref();
            self.change = stored.and_then(|stored| now.change_since(stored));
        }
    }

    pub fn offer(&mut self, candidate: CheckpointCandidate) {
        self.compare(&candidate);
        if !self.is_whole() || !candidate.is_settled() || self.has_table_that_left(&candidate) {
            return;
        }
        // New partitions are admitted now: while one is empty, it is easy to prove that the stream lacks none of its rows.
        let waiting = self.candidate.as_mut().map(|waiting| &mut waiting.fingerprint);
        for earlier in self.progress.fingerprint.iter_mut().chain(waiting) {
            earlier.admit_leaves_of(&candidate.fingerprint);
        }
        self.candidate.get_or_insert(candidate);
    }

    /// Makes `candidate` the checkpoint if its position is delivered, ahead of any older candidate.
    pub fn finish_with(&mut self, candidate: CheckpointCandidate) {
        let is_old = |stored| candidate.snapshot.precedes(stored);
        if let Some(delivered) = self.progress.delivered.filter(|lsn| candidate.lsn <= *lsn)
            && !self.progress.snapshot.as_ref().is_some_and(is_old)
        {
            self.candidate = None;
            self.offer(candidate);
            self.advance(delivered);
        }
    }

    /// Notes that Kafka has every event that the stream gave before `delivered`.
    fn advance(&mut self, delivered: Lsn) {
        // The publication follows a renamed table, so what was in flight then need not be sent again.
        let is_renamed = matches!(self.change, Some(GapCause::TableReplaced { moved_to: Some(_) }));
        if !self.progress.is_whole() || (self.change.is_some() && !is_renamed) {
            return;
        }
        self.progress.delivered = self.progress.delivered.max(Some(delivered));
        if let Some(candidate) = self.candidate.take_if(|it| !is_renamed && it.lsn <= delivered) {
            self.progress.snapshot = Some(candidate.snapshot);
            self.take_fingerprint(candidate.fingerprint, delivered);
        }
    }

    /// Notes that a write, which lies before `written` in the WAL, stored `delivered`.
    pub fn stored(&mut self, delivered: Lsn, written: Lsn) {
        if self.is_whole() && self.unconfirmed.back().is_none_or(|(_, last)| *last < delivered) {
            self.unconfirmed.truncate(MAX_UNCONFIRMED - 1);
            self.unconfirmed.push_back((written, delivered));
        }
    }

    /// The position that may be confirmed, now that the WAL up to `reached` is on every standby that could copy the
    /// slot. Then no copy is ahead of its row, which would be a gap. That the stream has passed a position serves
    /// too: under `synchronized_standby_slots` it shows just that, and otherwise an absent standby holds nothing up.
    pub fn confirmable(&mut self, reached: Lsn) -> Option<Lsn> {
        while let Some((_, delivered)) =
            self.unconfirmed.pop_front_if(|(written, _)| *written <= reached)
        {
            self.confirmable = Some(delivered);
        }
        self.confirmable
    }
}

#[cfg(test)]
pub mod tests {
    use outbox_crds::{Pipeline, manifest};
    use serde_json::json;

    use super::*;

    /// With these fields in `spec.outbox`.
    pub fn pipeline(outbox: &str) -> Pipeline {
        let text = format!(
            "{{apiVersion: outbox-operator.io/v1, kind: OutboxPipeline, metadata: {{name: p}}, spec: {{
               postgres: {{uri: {{value: x}}}}, kafka: {{bootstrapServers: {{value: k}}}}, outbox: {{{outbox}}}}}}}"
        );
        Pipeline::new(&manifest::parse(&text).unwrap()).unwrap()
    }

    /// Its snapshot's `xmin` is `lsn`, and `version` is the publication's.
    pub fn candidate(lsn: u64, version: u32) -> CheckpointCandidate {
        let table = json!({"schema": "s", "name": "t", "oid": 7, "entries": [1], "partitions": [], "unlogged": false, "journal": "1"});
        serde_json::from_value(json!({
            "snapshot": format!("{lsn}:{lsn}:"), "lsn": Lsn(lsn), "in_flux": false,
            "fingerprint": {"publication": [1, version], "tables": [table]},
            "sightings": [{"is_published": true}],
        }))
        .unwrap()
    }

    pub fn started() -> Checkpoints {
        let (mut checkpoints, first) = (Checkpoints::new(Progress::default()), candidate(10, 1));
        checkpoints.reset(Restart::new(
            Lsn(10),
            Some(first.snapshot.clone()),
            &first,
            Timeline { id: 1, start: None },
        ));
        checkpoints
    }

    fn after(checkpoints: &mut Checkpoints, delivered: u64) -> String {
        checkpoints.advance(Lsn(delivered));
        checkpoints.progress.snapshot.as_ref().unwrap().to_string()
    }

    #[test]
    fn the_oldest_snapshot_is_kept_until_its_position_is_delivered() {
        let mut checkpoints = started();
        checkpoints.offer(candidate(20, 1));
        checkpoints.offer(candidate(30, 1));
        assert_eq!(
            [after(&mut checkpoints, 19), after(&mut checkpoints, 20)],
            ["10:10:", "20:20:"]
        );
    }

    #[test]
    fn nothing_advances_over_a_change_or_while_one_is_in_flux() {
        let (mut checkpoints, mut in_flux) = (started(), candidate(20, 1));
        in_flux.in_flux = true;
        checkpoints.offer(in_flux);
        assert_eq!(after(&mut checkpoints, 25), "10:10:");
        checkpoints.offer(candidate(30, 2));
        assert_eq!(after(&mut checkpoints, 99), "10:10:");
        assert_eq!(checkpoints.progress.delivered, Some(Lsn(25)));
    }

    #[test]
    fn after_a_rename_only_the_position_advances() {
        let (mut checkpoints, mut renamed) = (started(), candidate(30, 1));
        checkpoints.offer(candidate(20, 1));
        std::sync::Arc::make_mut(&mut renamed.fingerprint.tables)[0].oid = None;
        renamed.moved_to = Some("s.u".into());
        checkpoints.offer(renamed);
        assert!(checkpoints.has_seen_change());
        assert_eq!(after(&mut checkpoints, 99), "10:10:");
        checkpoints.stored(Lsn(99), Lsn(100));
        assert_eq!(checkpoints.progress.delivered, Some(Lsn(99)));
        assert_eq!(checkpoints.confirmable(Lsn(200)), None);
    }

    #[test]
    fn a_position_may_be_confirmed_once_the_stream_or_the_standbys_have_passed_its_write() {
        let mut checkpoints = started();
        checkpoints.stored(Lsn(20), Lsn(50));
        checkpoints.stored(Lsn(30), Lsn(60));
        let confirmed = [49, 50, 59, 60, 99].map(|received| checkpoints.confirmable(Lsn(received)));
        assert_eq!(confirmed, [None, Some(20), Some(20), Some(30), Some(30)].map(|it| it.map(Lsn)));
    }
}
