//! Shows the quorum how far the standbys are, as often as it asks.

use std::time::Duration;

use outbox_crds::{Problem, Reason};
use outbox_model::{Lsn, StandbyWait};
use outbox_wire::Error;

use super::Leader;
use crate::{
    ports::{Catalog, Clock, Environment},
    standbys::Quorum,
};

pub fn quorum<E: Environment>(leader: &Leader<'_, E>) -> Quorum {
    Quorum::of(leader.pipeline, leader.relay.standby_wait.get())
}

pub async fn look<E: Environment>(
    leader: &Leader<'_, E>,
    quorum: &mut Quorum,
) -> Result<(), Error> {
    let asked = leader.clock.now();
    quorum.observe(leader.store.read_replication().await?, asked);
    Ok(())
}

/// A look on behalf of the stream or a recovery, whose outcome the next leader inherits.
pub(super) async fn observe<E: Environment>(
    leader: &Leader<'_, E>,
    quorum: &mut Quorum,
) -> Result<(), Error> {
    let is_first = !quorum.has_looked();
    look(leader, quorum).await?;
    let wait = quorum.standby_wait();
    if leader.relay.standby_wait.replace(wait) != wait || (is_first && wait.is_some()) {
        match wait {
            Some(StandbyWait::Waiting) => tracing::info!("events now wait for a standby"),
            Some(StandbyWait::GivenUp) => tracing::warn!("gave up waiting for a standby"),
            None => tracing::info!("there is no standby to wait for"),
        }
        leader.progress.request_heartbeat();
    }
    Ok(())
}

/// Waits until the standbys have all that precedes `end`.
pub(super) async fn await_standbys<E: Environment>(
    leader: &Leader<'_, E>,
    quorum: &mut Quorum,
    end: Lsn,
) -> Result<(), Problem> {
    await_synchronized_standby_slots(leader, end).await?;
    let clock = leader.clock;
    while !quorum.admits(end.before(), clock.now()) {
        clock.wake_at(quorum.next_look(clock.now())).await;
        observe(leader, quorum).await?;
        if let Some(trouble) = quorum.trouble(clock.now()) {
            leader.set_stopped(trouble.detail);
        }
    }
    Ok(())
}

/// The server holds back a stream for these, but not a query.
async fn await_synchronized_standby_slots<E: Environment>(
    leader: &Leader<'_, E>,
    end: Lsn,
) -> Result<(), Problem> {
    let (clock, since) = (leader.clock, leader.clock.now());
    loop {
        let awaited = leader.store.awaited_standbys(end).await?;
        let waited = clock.now() - since;
        if awaited.is_empty() {
            return Ok(());
        } else if waited > Duration::from_secs(2) {
            let cause = format!(
                "the table is read once the standbys {awaited:?} of synchronized_standby_slots have caught up"
            );
            leader.set_stopped(Problem::new(Reason::WaitingForStandby, cause));
        }
        clock.sleep((waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(250))).await;
    }
}
