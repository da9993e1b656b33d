//! What the leader does next, given its progress and what the database shows.

use outbox_crds::{Pipeline, Problem, Reason};
use outbox_model::{
    Gap, GapCause, HaltCause, Lsn, ObservedState, PipelineState, Progress, Recovery, Rows, Table,
};

#[derive(Debug, PartialEq, Eq)]
pub enum NextAction {
    Stream,
    /// Take someone else's slot from this position.
    Adopt(Lsn),
    /// Record a gap with this cause.
    OpenGap(GapCause),
    /// Go on without these tables, each with a gap of its own.
    SetAside(Vec<(u32, GapCause)>),
    /// Make a new slot, and send these rows before streaming from it.
    Recover(Rows),
    /// Wait for a task, for this reason.
    Halt(HaltCause),
}

impl NextAction {
    /// Whether it may begin only once Kafka answers, and nothing of an earlier action is outstanding.
    pub fn sends(&self) -> bool {
        matches!(self, Self::Stream | Self::Recover(Rows::All | Rows::SinceCheckpoint))
    }
}

/// `state` is as it was when the lease was taken, and `progress` as it is now.
pub fn decide(
    pipeline: &Pipeline,
    state: &PipelineState,
    progress: &Progress,
    observed: &ObservedState,
) -> Result<NextAction, Problem> {
    progress.require_kind_of(pipeline)?;
    let slot = observed.slot.as_ref();
    slot.map_or(Ok(()), |slot| slot.require_fit(&pipeline.slot))?;
    // Nothing is lost while the table has another name, so there is no gap once it is back.
    if let (Some(name), Some(moved_to), []) =
        (&pipeline.table, &observed.candidate.moved_to, &observed.candidate.fingerprint.oids()[..])
    {
        return Err(Table::moved(name, moved_to));
    }
    let failed = progress.recovery.as_ref().and_then(Recovery::halt_cause);
    let action = match (&progress.gap, &progress.recovery) {
        (None, _) if failed.is_some() => NextAction::OpenGap(GapCause::ExistingRowsUnsent),
        _ if let Some(cause) = failed.or(progress.doubt_on_attaching()) => NextAction::Halt(cause),
        (_, Some(recovery)) if recovery.task.is_some() || recovery.scan.is_some() => {
            NextAction::Recover(recovery.rows)
        }
        (Some(_), _) if progress.was_detached() => NextAction::Recover(Rows::All),
        (Some(gap), _) => at_gap(pipeline, gap, progress, observed),
        (None, None) if progress.started => match observed.gaps_of_tables(progress) {
            Some(tables) => NextAction::SetAside(tables),
            None => observed.gap(progress).map_or(NextAction::Stream, NextAction::OpenGap),
        },
        (None, None) if slot.is_some() && !pipeline.spec.postgres.adopt => {
            let cause =
                format!("the slot {} exists, and this pipeline did not make it", pipeline.slot);
            return Err(Problem::new(Reason::OwnershipConflict, cause));
        }
        (None, None) if let Some(slot) = slot => {
            slot.require_adoptable(&pipeline.slot)?;
            NextAction::Adopt(slot.confirmed.unwrap_or_default())
        }
        (None, Some(_))
            if needs_first_slot(pipeline, progress) && observed.lacks_new_slot(progress) =>
        {
            NextAction::OpenGap(GapCause::FirstSlotLost)
        }
        (None, _) => NextAction::Recover(state.existing_rows(pipeline)?),
    };
    if matches!(action, NextAction::Stream | NextAction::Adopt(_) | NextAction::Recover(_)) {
        require_ready(pipeline, observed)?;
    }
    Ok(action)
}

/// The tables that cannot be recovered hold up no other, unless a recovery would drop a slot that may have their events.
fn at_gap(
    pipeline: &Pipeline,
    gap: &Gap,
    progress: &Progress,
    observed: &ObservedState,
) -> NextAction {
    let tables = match progress.tables_unsafe_to_recover(pipeline, &observed.candidate.fingerprint)
    {
        Ok(tables) => tables,
        Err(cause) => return NextAction::Halt(cause),
    };
    match tables.first() {
        None => NextAction::Recover(Rows::SinceCheckpoint),
        Some((_, cause))
            if tables.len() == progress.tables().len() || observed.has_old_slot(progress) =>
        {
            NextAction::Halt(*cause)
        }
        Some(_) => {
            NextAction::SetAside(tables.iter().map(|(oid, _)| (*oid, gap.cause.clone())).collect())
        }
    }
}

/// A slot made before its publication could never be read.
pub fn require_ready(pipeline: &Pipeline, observed: &ObservedState) -> Result<(), Problem> {
    let Pipeline { slot, publication, .. } = pipeline;
    if let Some(pid) = observed.slot.as_ref().and_then(|slot| slot.active_pid) {
        return Err(Problem::new(Reason::SlotInUse, format!("pid {pid} is using the slot {slot}")));
    }
    if !observed.candidate.is_published() {
        let cause = match observed.candidate.fingerprint.tables.first() {
            Some(table) => {
                format!("no publication {publication} carries the inserts into {}", table.name)
            }
            None => format!("there is no publication {publication}"),
        };
        return Err(Problem::new(Reason::NotProvisioned, cause));
    }
    Ok(())
}

/// Whether the first slot may hold events that the table lacks: logical messages, or rows that came and went during
/// an earlier scan.
fn needs_first_slot(pipeline: &Pipeline, progress: &Progress) -> bool {
    let has_started_over = progress.recovery.as_ref().is_some_and(|it| it.has_started_over);
    !progress.started && (pipeline.has_messages() || has_started_over)
}

/// Where to stream the old slot from after a recovery, or `None` to replace it. It is kept in two cases, because it
/// may hold events that the table lacks: a task has overruled a halt, or it is a first slot that is
/// [needed](needs_first_slot).
pub fn kept_slot(
    pipeline: &Pipeline,
    progress: &Progress,
    observed: &ObservedState,
) -> Option<Lsn> {
    if needs_first_slot(pipeline, progress) {
        return observed.resume_lsn(progress);
    }
    let recovery = progress.recovery.as_ref().filter(|recovery| recovery.rows != Rows::None)?;
    let readable = recovery.new_slot.is_some()
        || observed.candidate.fingerprint.has_publication_of(progress.fingerprint.as_ref()?);
    observed.resume_lsn(progress).filter(|_| recovery.task.is_some() && readable)
}

/// `command` is how to run a task for this pipeline, up to its action.
pub fn halted(pipeline: &Pipeline, gap: &Gap, why: HaltCause, command: &str) -> Problem {
    halted_at(&pipeline.outbox(), !pipeline.tables.is_empty(), gap, why, command)
}

pub(super) fn halted_at(
    outbox: &str,
    has_table: bool,
    gap: &Gap,
    why: HaltCause,
    command: &str,
) -> Problem {
    let Gap { id, cause, .. } = gap;
    let recover = match has_table {
        true => format!("To send what the table holds, run: {command} recover --gap {id}. "),
        false => String::new(),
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
    use outbox_model::{Slot, Timeline};

    use super::*;
    use crate::leader::checkpoints::tests::{candidate, pipeline, started};

    fn action(
        create: bool,
        progress: &Progress,
        confirmed: Option<u64>,
        version: u32,
    ) -> NextAction {
        let pipeline = pipeline(&format!("table: t, create: {create}, existingRows: Publish"));
        let slot = confirmed.map(|lsn| {
            let mut slot = Slot::default();
            (slot.fits, slot.confirmed) = (true, Some(Lsn(lsn)));
            slot
        });
        let observed = ObservedState {
            candidate: candidate(50, version),
            slot,
            timeline: Timeline { id: 1, start: None },
        };
        decide(&pipeline, &PipelineState::default(), progress, &observed).unwrap()
    }

    #[test]
    fn a_missing_slot_is_a_first_start_only_once() {
        assert_eq!(action(true, &Progress::default(), None, 1), NextAction::Recover(Rows::All));
        assert_eq!(
            action(true, &started().progress().clone(), None, 1),
            NextAction::OpenGap(GapCause::SlotMissing)
        );
    }

    #[test]
    fn a_slot_ahead_of_the_row_or_a_changed_publication_is_a_gap() {
        let progress = started().progress().clone();
        assert_eq!(
            [9, 10].map(|at| action(true, &progress, Some(at), 1)),
            [NextAction::Stream, NextAction::Stream]
        );
        assert!(matches!(action(true, &progress, Some(11), 1), NextAction::OpenGap(_)));
        assert!(matches!(action(true, &progress, Some(10), 2), NextAction::OpenGap(_)));
    }

    #[test]
    fn a_gap_halts_unless_the_table_can_be_trusted() {
        let gap = Some(Gap { id: "g".into(), cause: GapCause::SlotMissing, finding: None });
        let progress = Progress { gap, ..started().progress().clone() };
        assert_eq!(action(true, &progress, None, 1), NextAction::Recover(Rows::SinceCheckpoint));
        let mut fingerprint = serde_json::json!(progress.fingerprint);
        fingerprint["tables"][0]["journal"].take();
        let fingerprint = serde_json::from_value(fingerprint).unwrap();
        let unjournaled = Progress { fingerprint, ..progress.clone() };
        assert_eq!(action(true, &unjournaled, None, 1), NextAction::Halt(HaltCause::NoJournal));
        assert_eq!(action(false, &unjournaled, None, 1), NextAction::Halt(HaltCause::OnGapHalt));
        assert!(matches!(
            action(true, &Progress { snapshot: None, ..progress }, None, 1),
            NextAction::Halt(_)
        ));
    }
}
