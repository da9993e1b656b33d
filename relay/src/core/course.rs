//! What the leader does next, given its progress and what the database shows.

use outbox_crds::{Pipeline, Problem, Reason, task::Action};
use outbox_postgres::{
    Lsn,
    catalog::{Sample, Slot, Table},
    state::{Doubt, Gap, GapCause, NewSlot, Progress, Row, Rows, Task, Timeline},
};

/// A re-read that fails this often is not tried again unasked, since each try burdens the database.
pub const MAX_FAILURES: u32 = 5;

pub struct Facts {
    pub sample: Sample,
    pub slot: Option<Slot>,
    pub timeline: Timeline,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Course {
    Stream,
    /// Take someone else's slot from this position.
    Adopt(Lsn),
    /// Record a gap with this cause.
    OpenGap(GapCause),
    /// Make a new slot, and send these rows before streaming from it.
    Recover(Rows),
    /// Wait for a task, for this reason.
    Halt(Doubt),
}

impl Course {
    /// Whether it may begin only once Kafka answers, and nothing of an earlier course is outstanding.
    pub fn sends(&self) -> bool {
        matches!(self, Self::Stream | Self::Recover(Rows::All | Rows::SinceCheckpoint))
    }
}

/// `row` is as it was when the lease was taken, and `progress` as it is now.
pub fn decide(
    pipeline: &Pipeline,
    row: &Row,
    progress: &Progress,
    facts: &Facts,
) -> Result<Course, Problem> {
    let slot = facts.slot.as_ref();
    slot.map_or(Ok(()), |slot| slot.require_fit(&pipeline.slot))?;
    // Nothing is lost while the table has another name, so there is no gap once it is back.
    if let (Some(name), Some(moved_to), None) =
        (&pipeline.table, &facts.sample.moved_to, facts.sample.fingerprint.table())
    {
        return Err(Table::moved(name, moved_to));
    }
    let course = match (&progress.gap, &progress.recovery) {
        (None, Some(recovery)) if recovery.failures >= MAX_FAILURES => {
            Course::OpenGap(GapCause::ExistingRowsUnsent)
        }
        (_, Some(recovery)) if recovery.failures >= MAX_FAILURES => {
            Course::Halt(Doubt::RereadFails)
        }
        (_, Some(recovery)) if recovery.task.is_some() => Course::Recover(recovery.rows),
        (Some(_), _) => (progress.doubt(pipeline, &facts.sample.fingerprint))
            .map_or(Course::Recover(Rows::SinceCheckpoint), Course::Halt),
        (None, None) if progress.started => {
            gap(progress, facts).map_or(Course::Stream, Course::OpenGap)
        }
        (None, None) if slot.is_some() && !pipeline.spec.postgres.adopt => {
            let cause =
                format!("the slot {} exists, and this pipeline did not make it", pipeline.slot);
            return Err(Problem::new(Reason::OwnershipConflict, cause));
        }
        (None, None) if slot.is_some() => {
            Course::Adopt(slot.and_then(|slot| slot.confirmed).unwrap_or_default())
        }
        (None, Some(_))
            if pipeline.message_prefix().is_some() && facts.lacks_new_slot(progress) =>
        {
            Course::OpenGap(GapCause::FirstSlotLost)
        }
        (None, _) => Course::Recover(row.existing_rows(pipeline)?),
    };
    if matches!(course, Course::Stream | Course::Adopt(_) | Course::Recover(_)) {
        facts.require_ready(pipeline)?;
    }
    Ok(course)
}

impl Facts {
    /// A slot made before its publication could never be read.
    pub fn require_ready(&self, pipeline: &Pipeline) -> Result<(), Problem> {
        let Pipeline { slot, publication, table, .. } = pipeline;
        if let Some(pid) = self.slot.as_ref().and_then(|slot| slot.active_pid) {
            return Err(Problem::new(
                Reason::SlotInUse,
                format!("pid {pid} is using the slot {slot}"),
            ));
        }
        if !self.sample.is_published() {
            let cause = match table {
                Some(table) => {
                    format!("no publication {publication} carries the inserts into {table}")
                }
                None => format!("there is no publication {publication}"),
            };
            return Err(Problem::new(Reason::NotProvisioned, cause));
        }
        Ok(())
    }

    /// The slot's position, or why nothing can be read from it.
    fn slot_position(&self, progress: &Progress) -> Result<Lsn, GapCause> {
        let slot = self.slot.as_ref().ok_or(GapCause::SlotMissing)?;
        let known = progress.timeline.filter(|known| known.id != self.timeline.id);
        match &slot.invalidated {
            Some(why) => Err(GapCause::SlotInvalidated(why.clone())),
            None if slot.is_leftover(known.and_then(|known| known.start)) => {
                Err(GapCause::SlotLeftOver)
            }
            None => slot.confirmed.ok_or(GapCause::SlotBeingMade),
        }
    }

    /// Whether the slot that an earlier try of this recovery made has been lost or moved.
    fn lacks_new_slot(&self, progress: &Progress) -> bool {
        let Some(NewSlot::Made(start)) = progress.new_slot() else { return false };
        self.slot_position(progress) != Ok(*start)
    }

    /// Whether the slot is the one that could not be read, and still looks whole.
    pub fn has_unreadable_slot(&self, progress: &Progress) -> bool {
        matches!(progress.gap, Some(Gap { cause: GapCause::SlotUnreadable(_), .. }))
            && progress.new_slot().is_none()
            && self.slot_position(progress).is_ok()
    }

    /// Where to go on from when a gap is accepted, if the slot still holds anything.
    pub fn salvage(&self, progress: &Progress) -> Option<Lsn> {
        let position = self.slot_position(progress).ok();
        let position = position.filter(|_| !self.has_unreadable_slot(progress))?;
        Some(position.max(progress.delivered.unwrap_or_default()))
    }
}

/// Where to stream the old slot from after a recovery, if it is to be kept. A task is run where the table
/// may lack rows, and those may still be in the slot. And the slot of a first try at the existing rows is
/// the only place for the messages since.
pub fn kept_slot(pipeline: &Pipeline, progress: &Progress, facts: &Facts) -> Option<Lsn> {
    if !progress.started && pipeline.message_prefix().is_some() {
        return facts.salvage(progress);
    }
    let recovery = progress.recovery.as_ref().filter(|recovery| recovery.rows != Rows::None)?;
    let readable = recovery.new_slot.is_some()
        || facts.sample.fingerprint.has_publication_of(progress.fingerprint.as_ref()?);
    facts.salvage(progress).filter(|_| recovery.task.is_some() && readable)
}

/// The first of the open `tasks` that is for the present gap, and has not failed at it.
pub fn task_for_gap(progress: &Progress, tasks: Vec<Task>) -> Option<Task> {
    let gap = progress.gap.as_ref()?;
    let spent = progress.recovery.as_ref().and_then(|recovery| recovery.task);
    tasks.into_iter().find(|task| task.action.gap() == Some(&gap.id) && Some(task.id) != spent)
}

/// Why a task is refused: to recover would find nothing, or give up messages that can still be had.
pub fn against_task(
    task: &Task,
    pipeline: &Pipeline,
    progress: &Progress,
    facts: &Facts,
) -> Option<&'static str> {
    let Action::Recover(_) = task.action else { return None };
    let is_replaced = |stored| !facts.sample.fingerprint.has_publication_of(stored);
    if pipeline.table.is_none() {
        return Some("The pipeline has no table to recover from. Run an acceptGap task.");
    }
    let drops_messages = pipeline.message_prefix().is_some()
        && facts.salvage(progress).is_some()
        && progress.new_slot().is_none()
        && progress.fingerprint.as_ref().is_some_and(is_replaced);
    drops_messages.then_some(
        "To recover would drop the slot with its messages. Run an acceptGap task, which sends them. \
         If rows were written while there was no publication, it halts again there: recover then.",
    )
}

/// Why the slot may lack events that Kafka lacks too.
pub fn gap(progress: &Progress, facts: &Facts) -> Option<GapCause> {
    let Some(delivered) = progress.delivered else { return Some(GapCause::RowFromDump) };
    match facts.slot_position(progress) {
        Err(cause) => Some(cause),
        Ok(slot) if slot > delivered => Some(GapCause::SlotAhead { slot, delivered }),
        Ok(_) => facts.sample.change_since(progress.fingerprint.as_ref()?),
    }
}

/// `command` is how to run a task for this pipeline, up to its action.
pub fn halted(pipeline: &Pipeline, gap: &Gap, why: Doubt, command: &str) -> Problem {
    let (Gap { id, cause, .. }, outbox) = (gap, pipeline.outbox());
    let recover = match pipeline.table {
        Some(_) => format!("To send what the table holds, run: {command} recover --gap {id}. "),
        None => String::new(),
    };
    Problem::new(
        Reason::GapHalted,
        format!("events of {outbox} may be missing because {cause}, and {why}"),
    )
    .with_remedy(format!(
        "{recover}To go on with only what the slot holds, run: {command} accept-gap --gap {id}."
    ))
}

#[cfg(test)]
mod tests {
    use outbox_crds::manifest;

    use super::*;
    use crate::core::checkpoints::tests::{sample, started};

    fn course(create: bool, progress: &Progress, confirmed: Option<u64>, version: u32) -> Course {
        let text = format!(
            "{{apiVersion: outbox-operator.io/v1, kind: OutboxPipeline, metadata: {{name: p}}, spec: {{
               postgres: {{uri: {{value: x}}}}, kafka: {{bootstrapServers: {{value: k}}}},
               outbox: {{table: t, create: {create}, existingRows: Publish}}}}}}"
        );
        let pipeline = Pipeline::new(&manifest::parse(&text).unwrap()).unwrap();
        let slot = confirmed.map(|lsn| {
            let mut slot = Slot::default();
            (slot.fits, slot.confirmed) = (true, Some(Lsn(lsn)));
            slot
        });
        let facts =
            Facts { sample: sample(50, version), slot, timeline: Timeline { id: 1, start: None } };
        decide(&pipeline, &Row::default(), progress, &facts).unwrap()
    }

    #[test]
    fn a_missing_slot_is_a_first_start_only_once() {
        assert_eq!(course(true, &Progress::default(), None, 1), Course::Recover(Rows::All));
        assert_eq!(
            course(true, &started().progress, None, 1),
            Course::OpenGap(GapCause::SlotMissing)
        );
    }

    #[test]
    fn a_slot_ahead_of_the_row_or_a_changed_publication_is_a_gap() {
        let progress = started().progress;
        assert_eq!(
            [9, 10].map(|at| course(true, &progress, Some(at), 1)),
            [Course::Stream, Course::Stream]
        );
        assert!(matches!(course(true, &progress, Some(11), 1), Course::OpenGap(_)));
        assert!(matches!(course(true, &progress, Some(10), 2), Course::OpenGap(_)));
    }

    #[test]
    fn a_gap_halts_unless_the_table_can_be_trusted() {
        let gap = Some(Gap { id: "g".into(), cause: GapCause::SlotMissing, finding: None });
        let progress = Progress { gap, ..started().progress };
        assert_eq!(course(true, &progress, None, 1), Course::Recover(Rows::SinceCheckpoint));
        let mut fingerprint = serde_json::json!(progress.fingerprint);
        fingerprint["tables"][0]["journal"].take();
        let fingerprint = serde_json::from_value(fingerprint).unwrap();
        let unjournaled = Progress { fingerprint, ..progress.clone() };
        assert_eq!(course(true, &unjournaled, None, 1), Course::Halt(Doubt::NoJournal));
        assert_eq!(course(false, &unjournaled, None, 1), Course::Halt(Doubt::OnGapHalt));
        assert!(matches!(
            course(true, &Progress { snapshot: None, ..progress }, None, 1),
            Course::Halt(_)
        ));
    }
}
