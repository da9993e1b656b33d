//! What goes wrong. A seed has only some kinds, so that those can pile up undisturbed by the rest.

use std::time::Duration;

use outbox_crds::Reason;

use super::{
    application::{self, Detour, Event},
    person,
    postgres::{Change, TABLE},
    run::Run,
    setup::Setup,
    world::World,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillRelay,
    FreezeRelay,
    CutConnection,
    SilenceSender,
    CrashPostgres,
    FailOver,
    LoseStandby,
    DropSlot,
    InvalidateSlot,
    AdvanceSlot,
    AlterPublication,
    StopKafka,
    RefuseBatch,
    LoseReport,
    LoseAnswer,
    HoldRecords,
    StopRelay,
    RotateSecrets,
    ClaimAgain,
    SlowPostgres,
    ThrottleKafka,
    HideWal,
    DeleteRow,
    Detour,
    AddPartition,
    Replay,
    RetryDeadLetters,
    UnderReplicate,
    LockTable,
    RewriteTable,
    DeleteUnsentRow,
}

impl Fault {
    pub const ALL: [(Self, &str); 31] = [
        (Self::KillRelay, "a relay is killed"),
        (Self::FreezeRelay, "a relay freezes"),
        (Self::CutConnection, "a connection is cut"),
        (Self::SilenceSender, "the WAL sender falls silent"),
        (Self::CrashPostgres, "PostgreSQL crashes"),
        (Self::FailOver, "PostgreSQL fails over"),
        (Self::LoseStandby, "a standby goes away"),
        (Self::DropSlot, "the slot is dropped"),
        (Self::InvalidateSlot, "the slot is invalidated"),
        (Self::AdvanceSlot, "someone advances the slot"),
        (Self::AlterPublication, "the table is taken out of the publication"),
        (Self::StopKafka, "Kafka goes down"),
        (Self::RefuseBatch, "Kafka is to refuse a batch"),
        (Self::LoseReport, "Kafka is to lose a report"),
        (Self::LoseAnswer, "Kafka is to lose a commit's answer"),
        (Self::HoldRecords, "Kafka is to keep records from being sent"),
        (Self::StopRelay, "a relay is told to stop"),
        (Self::RotateSecrets, "the Secrets are rotated"),
        (Self::ClaimAgain, "the pipeline is claimed again"),
        (Self::SlowPostgres, "the link to PostgreSQL is slow"),
        (Self::ThrottleKafka, "Kafka throttles"),
        (Self::HideWal, "the slot's WAL is missing"),
        (Self::DeleteRow, "a row is deleted"),
        (Self::Detour, "a row comes by a detour"),
        (Self::AddPartition, "a partition is added while a slot is made"),
        (Self::Replay, "someone asks for a replay"),
        (Self::RetryDeadLetters, "someone asks for the dead letters"),
        (Self::UnderReplicate, "a topic has too few replicas in sync"),
        (Self::LockTable, "the table is locked"),
        (Self::RewriteTable, "the table is rewritten during a recovery"),
        (Self::DeleteUnsentRow, "a row is deleted during a recovery"),
    ];
}

pub struct Faults {
    kinds: Vec<(Fault, &'static str)>,
    /// One strikes on one in so many ticks.
    pace: usize,
    /// It could not strike yet, and tries again.
    waiting: Option<(Fault, &'static str)>,
}

impl Faults {
    pub fn new(run: &Run, setup: &Setup) -> Self {
        if setup.forks {
            let kinds = Fault::ALL.into_iter().filter(|(kind, _)| *kind == Fault::FailOver);
            return Self { kinds: kinds.collect(), pace: 80, waiting: None };
        }
        let mut kinds = Vec::from_iter((0..=run.below(8)).map(|_| run.pick(&Fault::ALL)));
        // The hardest cases need a second fault soon after a failover or a new leader.
        let takeovers = [Fault::FailOver, Fault::KillRelay, Fault::CutConnection];
        kinds.extend(
            Fault::ALL.iter().filter(|(kind, _)| takeovers.contains(kind) && run.one_in(3)),
        );
        // These matter only to a recovery.
        let needs_recovery = [
            Fault::DeleteRow,
            Fault::AddPartition,
            Fault::LockTable,
            Fault::RewriteTable,
            Fault::DeleteUnsentRow,
        ];
        // Messages are in the slot alone.
        let loses_messages = setup.has_messages && run.one_in(2);
        if loses_messages || kinds.iter().any(|(kind, _)| needs_recovery.contains(kind)) {
            kinds.extend(Fault::ALL.iter().filter(|(kind, _)| *kind == Fault::DropSlot));
        }
        // The wait for a standby is given up only when both are away for long.
        let loses_standbys = setup.waits() && run.one_in(2);
        kinds.extend(
            Fault::ALL.iter().filter(|(kind, _)| *kind == Fault::LoseStandby && loses_standbys),
        );
        Self { kinds, pace: run.pick(&[12, 25, 50]), waiting: None }
    }

    pub fn step(&mut self, world: &World) {
        let run = &world.run;
        let due = match run.one_in(self.pace) {
            true => Some(run.pick(&self.kinds)),
            false => self.waiting.take_if(|_| run.one_in(2)),
        };
        match due {
            Some((fault, name)) if strike(fault, world) => run.cover(name),
            Some(_) => self.waiting = due,
            None => {}
        }
    }
}

/// Gives false if the fault cannot happen now.
fn strike(fault: Fault, world: &World) -> bool {
    match fault {
        Fault::Replay => return person::replay(world),
        Fault::RetryDeadLetters => return person::retry_dead_letters(world),
        _ => {}
    }
    let (run, mut postgres, mut kafka) =
        (&world.run, world.postgres.borrow_mut(), world.kafka.borrow_mut());
    let leader = world.hosts.iter().find(|host| host.leads());
    let host = leader.filter(|_| !run.one_in(4)).unwrap_or(&world.hosts[run.below(2)]);
    let end = || run.within(run.pick(&[2000, 2000, 15_000, 45_000]));
    match fault {
        Fault::KillRelay => host.killed_at.set(Some(run.now())),
        Fault::FreezeRelay => host.frozen_until.set(end()),
        Fault::CutConnection if postgres.backends.alive.is_empty() => return false,
        Fault::CutConnection => {
            let pid = run.pick(&postgres.backends.alive);
            postgres.backends.end(pid);
        }
        Fault::SilenceSender => postgres.silent_until = end(),
        Fault::CrashPostgres => postgres.crash(),
        Fault::FailOver => {
            postgres.fail_over();
            world.audit.borrow_mut().failed_over();
            // Until the relays find the new primary, the application uses the lost positions again.
            if world.setup.forks || run.one_in(4) {
                let found_at = postgres.down_until + Duration::from_secs(4);
                world.hosts.iter().for_each(|host| host.frozen_until.set(found_at));
            }
        }
        Fault::LoseStandby if run.one_in(2) => {
            postgres.standbys.iter_mut().for_each(|standby| standby.away_until = end());
        }
        Fault::LoseStandby => postgres.standbys[run.below(2)].away_until = end(),
        Fault::AdvanceSlot if run.one_in(4) => {
            postgres.advances_slot_before_stream = true;
            postgres.backends.sender.into_iter().for_each(|pid| postgres.backends.end(pid));
        }
        Fault::DropSlot | Fault::InvalidateSlot | Fault::AdvanceSlot => {
            // Whoever does it ends the sender first, and may then come just before the next.
            if let Some(pid) = postgres.backends.sender {
                postgres.backends.end(pid);
                return false;
            }
            let flushed = postgres.flushed();
            let Some(slot) = &mut postgres.slot else { return false };
            match fault {
                Fault::InvalidateSlot => slot.is_invalid = true,
                Fault::AdvanceSlot => (slot.confirmed, slot.is_foreign) = (flushed, true),
                _ => postgres.slot = None,
            }
        }
        Fault::AlterPublication => return postgres.is_published() && postgres.alter_publication(),
        Fault::StopRelay => host.stop(run.now()),
        Fault::RotateSecrets => world.credentials.borrow_mut().rotate(run),
        Fault::SlowPostgres => postgres.slow_until = end(),
        Fault::ThrottleKafka => kafka.throttled_until = end(),
        Fault::HideWal => {
            match &mut postgres.slot {
                Some(slot) if run.one_in(3) => slot.is_unreadable = true,
                _ => postgres.unreadable_until = end(),
            }
            postgres.backends.sender.into_iter().for_each(|pid| postgres.backends.end(pid));
        }
        Fault::ClaimAgain | Fault::DeleteRow | Fault::Detour | Fault::AddPartition
            if !postgres.is_up() =>
        {
            return false;
        }
        Fault::ClaimAgain => {
            postgres.update(|state| (state.epoch, state.report) = (state.epoch + 1, None))
        }
        Fault::RewriteTable | Fault::DeleteUnsentRow
            if !postgres.is_up() || postgres.row().scan().is_none() =>
        {
            return false;
        }
        Fault::RewriteTable => postgres.write(Change::Rewrite),
        Fault::LockTable => postgres.locked_until = end(),
        Fault::UnderReplicate => kafka.under_replicated_until = end(),
        Fault::DeleteRow | Fault::DeleteUnsentRow => {
            let is_there = |row: &&Event| {
                let is_of_scan = postgres.row().scan().is_some_and(|scan| {
                    scan.tables
                        .iter()
                        .any(|it| it.table.id() == row.table() && it.scope.until.sees(row.xid))
                });
                (is_of_scan || fault == Fault::DeleteRow)
                    && !row.is_message()
                    && !row.is_deleted
                    && row.detour.is_none()
                    // A table has its journal before it is published.
                    && (row.table() == TABLE || postgres.tenant(row.table()).entry.is_some())
                    && postgres.sees(row)
            };
            match postgres.events.iter().rfind(is_there).map(|row| row.id) {
                Some(id) if world.setup.has_journal => postgres.write(Change::Delete(id)),
                _ => return false,
            }
        }
        Fault::Detour => application::begin_detour(
            &mut postgres,
            run.pick(&[Detour::Attached, Detour::Unlogged]),
        ),
        Fault::AddPartition if !std::mem::take(&mut postgres.is_making_slot) => return false,
        Fault::AddPartition => postgres.write(Change::Partition),
        Fault::Replay | Fault::RetryDeadLetters => {}
        Fault::StopKafka => kafka.down_until = end(),
        Fault::RefuseBatch => {
            kafka.refuses =
                Some(run.pick(&[Reason::BadEvent, Reason::KafkaDenied, Reason::DeliveryFailed]));
        }
        Fault::LoseReport => kafka.loses_report = true,
        Fault::LoseAnswer => kafka.loses_answer = true,
        Fault::HoldRecords if run.one_in(2) => kafka.loses_request = true,
        Fault::HoldRecords => {
            kafka.omits_topics_until = end();
            // That matters most to a relay that knows no topic yet.
            if run.one_in(2) {
                host.killed_at.set(Some(run.now()));
            }
        }
    }
    true
}
