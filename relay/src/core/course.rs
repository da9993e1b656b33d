//! What the leader does next, given its progress and what the database shows.

use outbox_crds::{Pipeline, Problem, Reason, status::GapStatus, task::Action};
use outbox_postgres::{
    Lsn,
    catalog::{Sample, Slot},
    state::{Progress, Row, Rows, Task, Timeline},
};

/// A re-read that fails this often is not tried again unasked, since each try burdens the database.
pub const MAX_FAILURES: u32 = 5;
/// How the cause of a gap starts when the slot looks whole and is not.
pub const UNREADABLE: &str = "the slot cannot be read";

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
    OpenGap(String),
    /// Make a new slot, and send these rows before streaming from it.
    Recover(Rows),
    /// Wait for a task, for this reason.
    Halt(&'static str),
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
    let course = match (&progress.gap, &progress.recovery) {
        (None, Some(recovery)) if recovery.failures >= MAX_FAILURES => {
            Course::OpenGap("the table's existing rows have not been sent".into())
        }
        (_, Some(recovery)) if recovery.failures >= MAX_FAILURES => {
            Course::Halt("reading the table failed again and again, as the relay's log shows")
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
    fn slot_position(&self, progress: &Progress) -> Result<Lsn, String> {
        let slot = self.slot.as_ref().ok_or("the slot is gone")?;
        let known = progress.timeline.filter(|known| known.id != self.timeline.id);
        match &slot.invalidated {
            Some(why) => Err(format!("PostgreSQL invalidated the slot ({why})")),
            None if slot.is_leftover(known.and_then(|known| known.start)) => {
                Err("the slot is a leftover from when this server was last the primary".into())
            }
            None => slot.confirmed.ok_or("someone else is making the slot again".into()),
        }
    }

    /// Where to go on from when a gap is accepted, if the slot still holds anything.
    pub fn salvage(&self, progress: &Progress) -> Option<Lsn> {
        let unreadable = progress.gap.as_ref().is_some_and(|gap| gap.cause.starts_with(UNREADABLE));
        let position = self.slot_position(progress).ok().filter(|_| !unreadable)?;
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
    let readable = facts.sample.fingerprint.has_publication_of(progress.fingerprint.as_ref()?);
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
        && progress.fingerprint.as_ref().is_some_and(is_replaced);
    drops_messages.then_some(
        "To recover would drop the slot with its messages. Run an acceptGap task, which sends them. \
         If rows were written while there was no publication, it halts again there: recover then.",
    )
}

/// Why the slot may lack events that Kafka lacks too.
pub fn gap(progress: &Progress, facts: &Facts) -> Option<String> {
    let Some(delivered) = progress.delivered else {
        return Some("the pipeline's row comes from a dump, or was changed by hand".into());
    };
    match facts.slot_position(progress) {
        Err(why) => Some(why),
        Ok(confirmed) if confirmed > delivered => Some(format!(
            "the slot is at {confirmed} and Kafka only at {delivered}, so someone moved the slot or made it again"
        )),
        Ok(_) => {
            facts.sample.fingerprint.change_since(progress.fingerprint.as_ref()?).map(Into::into)
        }
    }
}

/// `command` is how to run a task for this pipeline, up to its action.
pub fn halted(pipeline: &Pipeline, gap: &GapStatus, why: &str, command: &str) -> Problem {
    let GapStatus { id, cause } = gap;
    let recover = match pipeline.table {
        Some(_) => format!("To send what the table holds, run: {command} recover --gap {id}. "),
        None => String::new(),
    };
    Problem::new(Reason::GapHalted, format!("events may be missing because {cause}, and {why}"))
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
            Course::OpenGap("the slot is gone".into())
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
        let gap = Some(GapStatus { id: "g".into(), cause: "c".into() });
        let progress = Progress { gap, ..started().progress };
        assert_eq!(course(true, &progress, None, 1), Course::Recover(Rows::SinceCheckpoint));
        assert_eq!(course(false, &progress, None, 1), Course::Halt("delivery.onGap is Halt"));
        assert!(matches!(
            course(true, &Progress { snapshot: None, ..progress }, None, 1),
            Course::Halt(_)
        ));
    }
}
