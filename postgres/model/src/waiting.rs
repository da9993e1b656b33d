//! A table of `outbox.tables` that is not streamed at present. The stream passes over its events, and it joins once
//! the rows that Kafka may lack have been read from it.

use outbox_crds::{
    Pipeline, Problem, Reason, TableName,
    spec::{ExistingRows, OnGap},
};
use serde::{Deserialize, Serialize};

use crate::{Gap, HaltCause, Proof, Rows, Snapshot, TableCheckpoint, TablePrint};

/// A table that matches `outbox.tables`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct ListedTable {
    pub oid: u32,
    #[serde(flatten)]
    pub name: TableName,
    /// Changes with its name, owner, grants, children and place in the publication.
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingTable {
    /// As it was when it was last streamed, or else no more than its name.
    pub print: TablePrint,
    pub owed: Owed,
    pub gap: Option<Gap>,
    /// The task that is to close the gap, and the rows that it asks for.
    pub task: Option<(i64, Rows)>,
    /// The stream has passed over at least this many of its events.
    pub passed: u64,
    /// Its rows may have been sent before the pipeline had its present row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_repeat: bool,
}

/// Which rows of a waiting table Kafka may lack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Owed {
    /// All. It has come to match, or was empty in this snapshot.
    All(Snapshot),
    /// It matched at the first start or through an edit, so `outbox.existingRows` decides.
    Existing,
    /// Those that its last checkpoint does not cover.
    Since(Option<Snapshot>),
}

impl Owed {
    /// For a table that has never had a row that is not owed.
    pub fn everything() -> Self {
        Self::All(Snapshot::before(1))
    }

    /// The same where transaction ids mean something else.
    pub fn on_another_server(&self) -> Self {
        match self {
            Self::All(_) => Self::everything(),
            Self::Existing => Self::Existing,
            Self::Since(_) => Self::Since(None),
        }
    }
}

impl WaitingTable {
    pub fn new(print: TablePrint, owed: Owed) -> Self {
        Self { print, owed, gap: None, task: None, passed: 0, may_repeat: false }
    }

    pub fn oid(&self) -> u32 {
        self.print.id()
    }

    /// `None` unless it was streamed before.
    pub fn checkpoint(&self) -> Option<TableCheckpoint<'_>> {
        let Owed::Since(snapshot) = &self.owed else { return None };
        Some(TableCheckpoint { snapshot: snapshot.as_ref(), table: &self.print })
    }

    /// Why it waits for a task, given the table as it is `now`.
    ///
    /// One that was never streamed is read whole in any case, so only an explicit `onGap: Halt` or a finding stops it.
    pub fn halt_cause(&self, pipeline: &Pipeline, now: Option<&TablePrint>) -> Option<HaltCause> {
        let gap = self.gap.as_ref().filter(|_| self.task.is_none())?;
        let finding = gap.finding.filter(|finding| self.halts_for(pipeline, *finding));
        finding.or_else(|| match self.checkpoint() {
            Some(checkpoint) => checkpoint.why_unsafe_to_recover(pipeline, now, false),
            None if now.is_none() => Some(HaltCause::TableLeft),
            None => {
                (pipeline.spec.delivery.on_gap == Some(OnGap::Halt)).then_some(HaltCause::OnGapHalt)
            }
        })
    }

    pub fn halts_for(&self, pipeline: &Pipeline, finding: HaltCause) -> bool {
        self.task.is_none() && finding.halts(pipeline, self.print.has_journal())
    }

    /// Which rows precede its joining.
    pub fn rows(&self, pipeline: &Pipeline) -> Result<Rows, Problem> {
        Ok(match (self.task, &self.owed, pipeline.spec.outbox.existing_rows) {
            (Some((_, rows)), ..) => rows,
            (_, Owed::Since(_), _) => Rows::SinceCheckpoint,
            (_, Owed::All(_), _) | (_, _, Some(ExistingRows::Publish)) => Rows::All,
            (_, _, Some(ExistingRows::Skip)) => Rows::None,
            (_, _, None) => return Err(existing_rows_problem(&self.print.name)),
        })
    }

    pub fn proof(&self, now: &TablePrint) -> Option<Proof> {
        match &self.owed {
            Owed::All(since) => now.has_journal().then(|| Proof::BeforeFirstSlot(since.clone())),
            _ => self.checkpoint()?.proof(now),
        }
    }
}

pub(crate) fn existing_rows_problem(table: &TableName) -> Problem {
    let cause = format!("{table} already held rows when the pipeline first saw it");
    Problem::new(Reason::ExistingRows, cause)
}
