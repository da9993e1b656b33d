//! The leader's main work: it observes the database, takes the next action, and tries again after any failure.

use std::time::Duration;

use outbox_crds::{Problem, Reason};
use outbox_model::{HaltCause, History, ObservedState, Recovery, Task, verify::Cause};

use super::{
    Leader,
    earlier_writers::EarlierWriters,
    new_slot,
    next_action::{self, NextAction},
    recovery::{Goal, Recoverer},
    standby_watch,
    stream::{self, StreamMemory},
    tables,
    unreadable_slot::UnreadableSlot,
};
use crate::{
    backoff::{self, Backoff},
    kafka::KafkaSink,
    ports::{Catalog, Clock, ConnectionOf, Environment, ReplicationConnection},
    standbys::Quorum,
    tasks::{self, verify::history},
};

pub(super) struct Delivery<'a, E: Environment> {
    leader: &'a Leader<'a, E>,
    sink: KafkaSink<'a, E>,
    quorum: Quorum,
    stream: StreamMemory,
    recovery: Recoverer,
    unreadable_slot: UnreadableSlot,
    earlier_writers: EarlierWriters,
    /// Tables have joined since the last stream, whose turn it is now.
    has_joined: bool,
}

struct ReadyToStream<E: Environment> {
    connection: ConnectionOf<E>,
    observed: ObservedState,
    history: History,
}

impl<'a, E: Environment> Delivery<'a, E> {
    pub fn new(leader: &'a Leader<'a, E>, sink: KafkaSink<'a, E>) -> Self {
        Self {
            leader,
            sink,
            quorum: standby_watch::quorum(leader),
            stream: StreamMemory::default(),
            recovery: Recoverer::default(),
            unreadable_slot: UnreadableSlot::default(),
            earlier_writers: EarlierWriters::default(),
            has_joined: false,
        }
    }

    /// Returns when told to stop, and fails only if the Secrets have changed.
    pub async fn run(&mut self) -> Result<(), Problem> {
        let Leader { relay, session, clock, .. } = *self.leader;
        let mut backoff = Backoff::default();
        while !session.stop.is_cancelled() {
            let started = clock.now();
            let Err(problem) = self.attempt().await else { continue };
            if relay.environment.secrets().is_ok_and(|now| now != session.secrets) {
                return Err(problem);
            }
            if problem.reason == Reason::NotProvisioned {
                relay.environment.request_maintenance();
            }
            if relay.status.is_flowing() && clock.now() - started > Duration::from_secs(10) {
                backoff = Backoff::default();
            }
            let longest = match self.recovery.take_failed_scan() {
                // Each try reads the table.
                true => Duration::from_secs(300),
                false => backoff::longest_pause(problem.reason),
            };
            self.leader.set_stopped(problem);
            session.stop.run_until_cancelled(backoff.wait(clock, longest)).await;
        }
        Ok(())
    }

    /// Only streaming has anything to finish when told to stop.
    async fn attempt(&mut self) -> Result<(), Problem> {
        let leader = self.leader;
        if let Some(blocked) = &mut self.stream.blocked {
            let retry = blocked.retry(leader, &mut self.sink, &mut self.quorum);
            leader.session.stop.run_until_cancelled(retry).await.transpose()?;
            self.stream.blocked = None;
        }
        let prepared = leader.session.stop.run_until_cancelled(self.prepare_stream()).await;
        let Some(Some(ReadyToStream { mut connection, observed, history })) =
            prepared.transpose()?
        else {
            return Ok(());
        };
        if observed.slot.as_ref().is_some_and(|slot| !slot.failover) {
            connection.enable_failover().await?;
        }
        self.has_joined = false;
        let from = leader.progress.update(|checkpoints| checkpoints.resume(self.sink.dispatcher()));
        let start = stream::Start { from, observed: &observed, history: &history };
        match stream::run(
            leader,
            connection,
            start,
            &mut self.sink,
            &mut self.quorum,
            &mut self.stream,
        )
        .await
        {
            Ok(()) => Ok(()),
            Err(error) => self.unreadable_slot.classify_stream_error(leader, error, from).await,
        }
    }

    /// Takes every action that comes before streaming. Gives `None` if it has to begin again.
    async fn prepare_stream(&mut self) -> Result<Option<ReadyToStream<E>>, Problem> {
        let leader = self.leader;
        leader.store.refuse_synchronous().await?;
        match self.stream.awaited_table.take() {
            Some(table) => tables::await_readiness(leader, table).await?,
            None => tables::look(leader).await?,
        }
        let mut connection = leader.replicate().await?;
        let history = connection.history().await?;
        new_slot::verify(leader).await?;
        loop {
            // Tables can join at once after the first slot.
            if leader.progress.read(|progress| progress.is_whole() && progress.tables().is_empty())
            {
                tables::look(leader).await?;
            }
            let (observed, progress) =
                (leader.observe(history.timeline()).await?, leader.progress.get());
            let action =
                next_action::decide(leader.pipeline, &leader.session.state, &progress, &observed)?;
            // Kafka is waited for with no WAL sender in use, and the database is observed anew after that.
            if action.sends() && !self.sink.is_prepared() {
                connection.close().await;
                return self.sink.prepare().await.map(|()| None);
            }
            let task = match action {
                NextAction::Halt(_) => tasks::gap::find(leader).await?,
                _ => None,
            };
            let may_drop_slot = task.is_some() || matches!(action, NextAction::Recover(_));
            if observed.has_unreadable_slot(&progress)
                && (may_drop_slot || self.unreadable_slot.is_retry_due(leader))
            {
                if self.unreadable_slot.retry(leader, connection, task.as_ref()).await? {
                    return Ok(None);
                }
                connection = leader.replicate().await?;
            }
            match action {
                NextAction::Adopt(position) => {
                    tracing::info!(%position, "adopting the slot");
                    let span = (None, &observed.candidate.snapshot);
                    history::withhold(leader, Cause::Adopted, progress.tables(), span).await?;
                    leader.progress.record(|checkpoints| checkpoints.adopt(position)).await?;
                }
                NextAction::OpenGap(cause) => {
                    let finding = progress.recovery.as_ref().and_then(Recovery::halt_cause);
                    leader.progress.open_gap(cause, finding).await?;
                }
                NextAction::SetAside(causes) => {
                    let print = |oid| progress.fingerprint.as_ref()?.table(oid).cloned();
                    let tables = causes
                        .into_iter()
                        .filter_map(|(oid, cause)| Some((print(oid)?, cause, None)));
                    tables::set_aside(leader, tables.collect()).await?;
                }
                NextAction::Halt(cause) => self.halt(cause, task, &observed).await?,
                NextAction::Recover(rows) => {
                    if !self.recover(&mut connection, Goal::Recover(rows), &observed).await? {
                        return Ok(None);
                    }
                }
                NextAction::Stream
                    if !self.has_joined && leader.waiting_room.joins_at().is_some() =>
                {
                    self.has_joined = true;
                    if !self.recover(&mut connection, Goal::Join, &observed).await? {
                        return Ok(None);
                    }
                }
                NextAction::Stream => {
                    return Ok(Some(ReadyToStream { connection, observed, history }));
                }
            }
        }
    }

    /// Gives whether `connection` is of further use.
    async fn recover(
        &mut self,
        connection: &mut ConnectionOf<E>,
        goal: Goal,
        observed: &ObservedState,
    ) -> Result<bool, Problem> {
        self.recovery
            .run(self.leader, connection, goal, observed, &mut self.sink, &mut self.quorum)
            .await
    }

    /// Takes up the gap's `task` if there is one, and else says how to make one.
    async fn halt(
        &mut self,
        cause: HaltCause,
        task: Option<Task>,
        observed: &ObservedState,
    ) -> Result<(), Problem> {
        let leader = self.leader;
        if let Some(task) = task {
            if self.earlier_writers.have_ended(leader, &task, observed).await? {
                return tasks::gap::take_up(leader, &task, observed).await;
            }
            leader.clock.sleep(Duration::from_millis(200)).await;
            return Ok(());
        }
        if let Some(gap) = &leader.progress.get().gap {
            let command = &leader.relay.identity.task_command;
            leader.set_stopped(next_action::halted(leader.pipeline, gap, cause, command));
        }
        leader.clock.sleep(Duration::from_secs(1)).await;
        Ok(())
    }
}
