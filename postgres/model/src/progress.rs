//! What the holder of the lease keeps in the pipeline's row.

use outbox_crds::{
    Pipeline, Problem, TableName,
    status::{Activity, GapStatus},
};
use serde::{Deserialize, Serialize};

use crate::{
    ClosedGap, Fingerprint, Gap, HaltCause, Lsn, NewSlot, PipelineState, Proof, Recovery,
    RecoveryScan, Rows, Snapshot, TableCheckpoint, TablePrint, WaitingTable,
};

/// How far delivery has come. Only the holder of the lease changes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The pipeline has had a slot, so a missing one is a gap and not a first start.
    pub started: bool,
    /// Kafka has every event committed before this position.
    pub delivered: Option<Lsn>,
    /// Kafka has every event visible in this snapshot.
    pub snapshot: Option<Snapshot>,
    pub fingerprint: Option<Fingerprint>,
    pub gap: Option<Gap>,
    /// Present from before a slot is dropped or made until what it lacks has been delivered.
    pub recovery: Option<Recovery>,
    pub timeline: Option<Timeline>,
    /// A copy of the one in Kafka, which expires while no relay runs.
    #[serde(rename = "bookmark")]
    pub source_offset: Option<SourceOffset>,
}

impl Progress {
    /// Whether delivery has begun, and no gap or recovery is open.
    pub fn is_whole(&self) -> bool {
        self.delivered.is_some() && self.gap.is_none() && self.recovery.is_none()
    }

    /// Whether the pipeline is detached, or is being attached.
    pub fn was_detached(&self) -> bool {
        self.fingerprint.as_ref().is_some_and(|stored| stored.detached)
    }

    /// Whether its positions mean nothing on this server: it comes from a dump, or was detached.
    pub fn is_void(&self) -> bool {
        self.started && self.delivered.is_none()
    }

    /// What keeps an attaching pipeline, which has its slot and has counted its rows, from going on without a task.
    pub fn doubt_on_attaching(&self) -> Option<HaltCause> {
        let is_due = self.was_detached() && self.scan().is_some() && self.task().is_none();
        self.gap.as_ref()?.finding.filter(|_| is_due)
    }

    /// Whether Kafka may have rows that a scan of the table `oid` sends.
    pub fn may_repeat(&self, oid: u32) -> bool {
        match self.waiting_table(oid) {
            Some(table) => table.may_repeat || table.checkpoint().is_some(),
            None => self.started || self.fingerprint.as_ref().is_some_and(|it| it.may_repeat),
        }
    }

    pub fn closed_gaps(&self) -> &[ClosedGap] {
        self.fingerprint.as_ref().map_or(&[], |stored| &stored.closed_gaps)
    }

    /// Whether the scan in hand is for waiting tables, and the slot is whole.
    pub fn is_joining(&self) -> bool {
        self.scan().is_some_and(|scan| scan.restart.is_none())
    }

    /// Fails if the row is of several tables, and `pipeline` has `outbox.table`.
    pub fn require_kind_of(&self, pipeline: &Pipeline) -> Result<(), Problem> {
        let had_list = self.fingerprint.as_ref().is_some_and(|it| !it.table_list.is_empty());
        if had_list && !pipeline.has_table_list() {
            return Err(Problem::invalid(
                "outbox",
                "the pipeline has had tables, and keeps that field",
            )
            .with_remedy("Set outbox.tables again. It may list one table."));
        }
        Ok(())
    }

    /// The OIDs of the streamed tables.
    pub fn oids(&self) -> Vec<u32> {
        self.fingerprint.as_ref().map(Fingerprint::oids).unwrap_or_default()
    }

    pub fn tables(&self) -> &[TablePrint] {
        self.fingerprint.as_ref().map_or(&[], |stored| &stored.tables)
    }

    pub fn waiting(&self) -> &[WaitingTable] {
        self.fingerprint.as_ref().map_or(&[], |stored| &stored.waiting)
    }

    pub fn waiting_table(&self, oid: u32) -> Option<&WaitingTable> {
        self.fingerprint.as_ref()?.waiting_table(oid)
    }

    /// The checkpoint of the table that is `now`, if that is streamed or was.
    pub fn checkpoint_of(&self, now: &TablePrint) -> Option<TableCheckpoint<'_>> {
        let stored = self.fingerprint.as_ref()?;
        match stored.waiting_table(now.id()) {
            Some(waiting) => waiting.checkpoint(),
            None => Some(TableCheckpoint {
                snapshot: self.snapshot.as_ref(),
                table: stored.successor(now)?,
            }),
        }
    }

    /// The gap of the slot, or else that of the first table with one.
    pub fn first_gap(&self) -> Option<GapStatus> {
        let of_table = |table: &WaitingTable| {
            let status = table.gap.as_ref()?.status();
            Some(GapStatus { cause: format!("{}: {}", table.print.name, status.cause), ..status })
        };
        self.gap.as_ref().map(Gap::status).or_else(|| self.waiting().iter().find_map(of_table))
    }

    /// Why reading the tables again might not find all that a lost slot held, given the catalog as it is `now`.
    /// With none, each journal's [`Proof`](crate::Proof) has the last word.
    pub fn why_unsafe_to_recover(
        &self,
        pipeline: &Pipeline,
        now: &Fingerprint,
    ) -> Option<HaltCause> {
        match self.tables_unsafe_to_recover(pipeline, now) {
            Err(cause) => Some(cause),
            Ok(tables) => tables.first().map(|(_, cause)| *cause),
        }
    }

    /// The same for each table by itself. The error is a cause that holds for all.
    pub fn tables_unsafe_to_recover(
        &self,
        pipeline: &Pipeline,
        now: &Fingerprint,
    ) -> Result<Vec<(u32, HaltCause)>, HaltCause> {
        let finding = self.gap.as_ref().and_then(|gap| gap.finding);
        let had_journal = self.tables().iter().any(TablePrint::has_journal);
        if self.was_detached() {
            // The stored proofs have the last word.
            return Ok(Vec::new());
        } else if pipeline.has_messages() {
            return Err(HaltCause::Messages);
        } else if let Some(finding) = finding.filter(|it| it.halts(pipeline, had_journal)) {
            return Err(finding);
        } else if self.delivered.is_none() {
            return Err(HaltCause::Dump);
        }
        let (Some(snapshot), Some(then)) = (&self.snapshot, &self.fingerprint) else {
            return Err(HaltCause::NoCheckpoint);
        };
        if now.has_lost_prefix_of(then) {
            return Err(HaltCause::EarlierPrefix);
        }
        let judge = |table: &TablePrint| {
            let checkpoint = TableCheckpoint { snapshot: Some(snapshot), table };
            let is_same = now.publication == then.publication;
            Some((
                table.id(),
                checkpoint.why_unsafe_to_recover(pipeline, now.successor(table), is_same)?,
            ))
        };
        Ok(then.tables.iter().filter_map(judge).collect())
    }

    /// Whether what was found in the table that is `now` stands against its recovery.
    pub fn halts_for(&self, pipeline: &Pipeline, now: &TablePrint, finding: HaltCause) -> bool {
        match self.waiting_table(now.id()) {
            Some(waiting) => waiting.halts_for(pipeline, finding),
            None => {
                let had_journal = self.checkpoint_of(now).is_some_and(|it| it.table.has_journal());
                self.task().is_none() && finding.halts(pipeline, had_journal)
            }
        }
    }

    /// What the journal of the table that is `now` can prove before `rows` are sent.
    pub fn proof(&self, state: &PipelineState, rows: Rows, now: &TablePrint) -> Option<Proof> {
        match (rows, self.waiting_table(now.id())) {
            (Rows::None, _) => None,
            (_, Some(waiting)) => waiting.proof(now),
            (Rows::SinceCheckpoint, _) => self.checkpoint_of(now)?.proof(now),
            (Rows::All, _) if state.found_empty && !self.started && now.has_journal() => {
                self.fingerprint.as_ref()?.first_seen.clone().map(Proof::BeforeFirstSlot)
            }
            (Rows::All, _) => None,
        }
    }

    /// The task that has asked for the recovery in hand.
    pub fn task(&self) -> Option<i64> {
        self.recovery.as_ref()?.task
    }

    pub fn new_slot(&self) -> Option<&NewSlot> {
        self.recovery.as_ref()?.new_slot.as_ref()
    }

    pub fn scan(&self) -> Option<&RecoveryScan> {
        self.recovery.as_ref()?.scan.as_ref()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeline {
    pub id: u32,
    /// Where it branched off; `None` for the first.
    pub start: Option<Lsn>,
}

/// The last commit whose events were handed to Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SentLsn {
    pub timeline: u32,
    pub commit: Lsn,
}

/// The last event of a committed Kafka transaction. A failover or a restore may reuse `commit`, but not with
/// the same `xid` and time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceOffset {
    pub commit: Lsn,
    pub xid: u32,
    pub unix_millis: i64,
    /// The event's place in its transaction, from 1.
    pub index: u64,
    /// A hash of the prefixes whose messages `index` counts, or 0. Its complement if `index` counts an event that the
    /// next stream may lack.
    pub prefix: u32,
    /// Where the last dead letter before it was written, or that a table waits. If that is lost, nothing may be skipped.
    pub letter: Option<SentLsn>,
}

/// What the holder of the lease last said of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Of the manifest that it runs.
    pub revision: String,
    pub activity: Activity,
    #[serde(rename = "frontier")]
    pub sent_lsn: Option<SentLsn>,
    /// Kafka has every event committed before this, in Unix milliseconds of the database's clock.
    pub undelivered_since: Option<i64>,
    /// `None` if it knows of no standby.
    pub standby_wait: Option<StandbyWait>,
    /// What the first few waiting tables wait for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<(TableName, Problem)>,
    /// Why it could not renew a token at the last try.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_failure: Option<Problem>,
    /// How far detaching has come, or what holds it up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detaching: Option<Problem>,
}

/// Whether `standbys.wait: Auto` holds events for an asynchronous standby. The next holder of the lease goes
/// on from this, since a standby that is away may leave no trace on the primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StandbyWait {
    Waiting,
    GivenUp,
}
