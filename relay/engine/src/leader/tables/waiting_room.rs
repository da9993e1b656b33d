//! How far each waiting table has come. No I/O.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason, TableName, status::TablesStatus};
use outbox_model::{ListedTable, Lsn, TablePrint, WaitingTable};
use tokio::sync::Mutex;

use crate::stream::SentRows;

/// After a failure to join, which has held up the other tables. It doubles each time.
const FIRST_RETRY: Duration = Duration::from_secs(4);
const MOST_DOUBLINGS: u32 = 6;
/// Past this many ids in all, a row that is sent on joining may come again by the stream.
const MAX_SENT_IDS: usize = 200_000;

#[derive(Default)]
pub struct WaitingRoom {
    entries: RefCell<BTreeMap<u32, Entry>>,
    /// Whoever has this may change the waiting tables.
    pub last_look: Mutex<LastLook>,
    /// If any table is ready: where the stream had best end for it.
    joins_at: Cell<Option<Lsn>>,
    /// Since when tables are joining, and no stream runs.
    pub joining_since: Cell<Option<Instant>>,
    sent: RefCell<BTreeMap<u32, Rc<SentRows>>>,
}

#[derive(Default)]
pub struct LastLook {
    pub(super) listed: Vec<ListedTable>,
    pub(super) judges_at: Option<Instant>,
}

#[derive(Default)]
struct Entry {
    stage: Stage,
    failures: u32,
    retries_at: Option<Instant>,
    /// The stream has ended for its first event.
    was_awaited: bool,
}

#[derive(Clone, Default)]
pub enum Stage {
    #[default]
    Unseen,
    Held(Problem),
    /// The transactions that were writing to it when it was seen to be published, once those are known.
    Writers(Rc<Round>, Option<Vec<u32>>),
    /// Those had ended at this position, which the stream is to reach first.
    Behind(Rc<Round>, Lsn),
    Ready(Rc<Round>, Lsn),
}

/// A table and the publication, as they must stay while its writers are waited for.
#[derive(PartialEq)]
pub struct Round {
    pub table: TablePrint,
    pub publication: Option<(u32, u32)>,
}

impl WaitingRoom {
    /// Has one entry for each of `waiting`, and gives their number.
    pub(super) fn update(&self, waiting: &[WaitingTable]) -> usize {
        let mut known = self.entries.take();
        let entry =
            |table: &WaitingTable| (table.oid(), known.remove(&table.oid()).unwrap_or_default());
        self.entries.replace(waiting.iter().map(entry).collect());
        self.note_readiness();
        waiting.len()
    }

    fn any(&self, test: impl Fn(&Stage) -> bool) -> bool {
        self.entries.borrow().values().any(|entry| test(&entry.stage))
    }

    pub(super) fn has_unseen(&self) -> bool {
        self.any(|stage| matches!(stage, Stage::Unseen))
    }

    pub(super) fn is_moving(&self) -> bool {
        self.any(|stage| !matches!(stage, Stage::Held(_)))
    }

    /// Whether it is not ready, and may well be in a moment.
    pub(super) fn is_on_its_way(&self, oid: u32) -> bool {
        match self.entries.borrow().get(&oid).map(|entry| &entry.stage) {
            Some(Stage::Held(problem)) => problem.reason == Reason::TableJoining,
            Some(Stage::Unseen | Stage::Writers(..)) => true,
            _ => false,
        }
    }

    pub(super) fn look_again(&self, oid: u32) {
        if let Some(entry) = self.entries.borrow_mut().get_mut(&oid)
            && matches!(entry.stage, Stage::Held(_))
            && entry.retries_at.is_none()
        {
            entry.stage = Stage::Unseen;
        }
    }

    pub fn stage(&self, oid: u32) -> Stage {
        self.entries.borrow().get(&oid).map(|entry| entry.stage.clone()).unwrap_or_default()
    }

    pub fn stages(&self) -> Vec<(u32, Stage)> {
        self.entries.borrow().iter().map(|(oid, entry)| (*oid, entry.stage.clone())).collect()
    }

    pub fn set_stage(&self, oid: u32, stage: Stage) {
        self.entries.borrow_mut().entry(oid).or_default().stage = stage;
    }

    /// For a table that is fit and published. It keeps its stage if `round` is the one that it is in.
    pub(super) fn begin_round(&self, oid: u32, round: Round, now: Instant) {
        let mut entries = self.entries.borrow_mut();
        let entry = entries.entry(oid).or_default();
        match &entry.stage {
            Stage::Writers(known, _) | Stage::Behind(known, _) | Stage::Ready(known, _)
                if **known == round => {}
            Stage::Held(_) if entry.retries_at.is_some_and(|at| now < at) => {}
            _ => entry.stage = Stage::Writers(round.into(), None),
        }
    }

    /// For a table that has joined, or is set aside.
    pub fn forget(&self, oid: u32) {
        self.entries.borrow_mut().remove(&oid);
    }

    /// How often it has held up the others in vain.
    pub fn failures(&self, oid: u32) -> u32 {
        self.entries.borrow().get(&oid).map_or(0, |entry| entry.failures)
    }

    pub fn fail(&self, oid: u32, stage: Stage, now: Instant) {
        let mut entries = self.entries.borrow_mut();
        let entry = entries.entry(oid).or_default();
        entry.retries_at = Some(now + FIRST_RETRY * (1 << entry.failures.min(MOST_DOUBLINGS)));
        (entry.stage, entry.failures) = (stage, entry.failures + 1);
    }

    /// To be called after stages have changed.
    pub fn note_readiness(&self) {
        let position =
            |entry: &Entry| if let Stage::Ready(_, at) = entry.stage { Some(at) } else { None };
        self.joins_at.set(self.entries.borrow().values().filter_map(position).max());
    }

    pub fn joins_at(&self) -> Option<Lsn> {
        self.joins_at.get()
    }

    /// Whether the stream is to end for the first event of this table. It does so once.
    pub fn take_first_event(&self, oid: u32) -> bool {
        let mut entries = self.entries.borrow_mut();
        let entry = entries.entry(oid).or_default();
        let is_held = matches!(&entry.stage, Stage::Held(problem) if problem.reason.stalls());
        !is_held && !std::mem::replace(&mut entry.was_awaited, true)
    }

    /// Of the first few of `waiting`, those first that need a person.
    pub fn problems(&self, waiting: &[WaitingTable]) -> Vec<(TableName, Problem)> {
        let entries = self.entries.borrow();
        let problem = |table: &WaitingTable| {
            let problem = match &entries.get(&table.oid())?.stage {
                Stage::Held(problem) => problem.clone(),
                Stage::Writers(_, Some(writers)) => {
                    let oldest = writers.iter().min()?;
                    Problem::new(
                        Reason::TableJoining,
                        format!("it waits for the open transaction {oldest} to end"),
                    )
                }
                _ => return None,
            };
            Some((table.print.name.clone(), problem))
        };
        let mut problems = Vec::from_iter(waiting.iter().filter_map(problem));
        problems.sort_by_key(|(_, it)| (!it.reason.stalls(), it.reason == Reason::TableJoining));
        problems.truncate(TablesStatus::MAX_PROBLEMS);
        problems
    }

    /// How many more ids of sent rows may be kept.
    pub fn room_for_ids(&self) -> usize {
        MAX_SENT_IDS.saturating_sub(self.sent.borrow().values().map(|rows| rows.ids.len()).sum())
    }

    pub fn note_sent(&self, table: u32, rows: SentRows) {
        if !rows.ids.is_empty() {
            self.sent.borrow_mut().insert(table, rows.into());
        }
    }

    pub fn sent(&self, table: u32) -> Option<Rc<SentRows>> {
        self.sent.borrow().get(&table).cloned()
    }

    /// Forgets the rows that a stream from `position` cannot bring.
    pub fn forget_sent(&self, position: Lsn) {
        self.sent.borrow_mut().retain(|_, rows| position < rows.end);
    }
}
