//! What a relay does until it has the lease: it repeats the leader's status, and evicts a leader that falls silent.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use outbox_crds::{
    Problem, Reason,
    status::{Activity, Role},
};
use outbox_model::{Lease, PipelineState};

use crate::{
    Relay,
    ports::{Catalog, Clock, Environment, LeaseStore, ReplicationConnection, Store},
    stats::Backlog,
    tasks::verify,
};

const POLL: Duration = Duration::from_millis(250);

pub async fn await_lease<E: Environment>(
    relay: &Relay<E>,
    store: &E::Store,
) -> Result<(Lease, PipelineState), Problem> {
    if relay.pipeline.spec.detached {
        // Whoever drops the slot has written the row before.
        let has_slot = store.read_slot().await?.is_some();
        if PipelineState::has_let_go(store.read_state().await?.as_ref(), has_slot) {
            return Err(Problem::detached());
        }
    }
    let state = await_provisioning(relay, store).await?;
    check_for_fork(relay, store, &state).await?;
    let clock = relay.clock();
    // Staleness is judged by this process's own clock, which no other can set.
    let mut last_heartbeat = (String::new(), clock.now());
    let mut poll = 0;
    loop {
        poll = (poll + 1) % 4;
        if let Some(elected) = store.acquire_lease(&relay.identity.name).await? {
            return Ok(elected);
        }
        if poll == 1 {
            let state = own_state(relay, store).await?;
            mirror(relay, &state);
            if state.heartbeat_at != last_heartbeat.0 {
                last_heartbeat = (state.heartbeat_at, clock.now());
            } else if clock.now() - last_heartbeat.1 >= Lease::STALE {
                tracing::warn!(
                    holder = state.holder,
                    "the leader is silent, so its connections are ended"
                );
                store.end_leaders_connections().await?;
                continue;
            }
        }
        clock.sleep(POLL).await;
    }
}

async fn own_state<E: Environment>(
    relay: &Relay<E>,
    store: &E::Store,
) -> Result<PipelineState, Problem> {
    let pipeline = &relay.pipeline;
    let state = store.read_state().await?.filter(|state| state.belongs_to(&pipeline.owner));
    state.ok_or_else(|| {
        let cause = format!("{} has no row {} of its own", pipeline.owner, pipeline.slot);
        Problem::new(Reason::NotProvisioned, cause)
    })
}

async fn await_provisioning<E: Environment>(
    relay: &Relay<E>,
    store: &E::Store,
) -> Result<PipelineState, Problem> {
    loop {
        match own_state(relay, store).await {
            Err(problem) if problem.reason == Reason::NotProvisioned => {
                relay.status.set_activity(Activity::stopped(problem));
                relay.clock().sleep(POLL).await;
            }
            state => return state,
        }
    }
}

/// Records a fork if this server lacks commits whose events were sent.
async fn check_for_fork<E: Environment>(
    relay: &Relay<E>,
    store: &E::Store,
    state: &PipelineState,
) -> Result<(), Problem> {
    relay.status.set_fork(state.fork.as_ref());
    // Positions from another cluster, whose dump this is, cannot be compared. Detaching forgets them, so a relay that
    // has one and is to attach has sent since, and a failover has undone the end of attaching.
    let attaches =
        state.was_detached && (!relay.pipeline.spec.detached || state.progress.recovery.is_some());
    if state.progress.is_void() && !attaches {
        relay.sent_lsn.set(None);
    }
    let Some(sent) = relay.sent_lsn.get() else { return Ok(()) };
    let mut connection = store.replicate().await?;
    let history = connection.history().await?;
    connection.close().await;
    if let Some(mut fork) = history.fork(sent, relay.clock().wall_time()) {
        // The last heartbeat that survived is from before the fork, unless a leader has written one since.
        let margin = SignedDuration::from_mins(if state.held { 60 } else { 1 });
        let since =
            state.heartbeat_at.parse::<Timestamp>().and_then(|time| time.checked_sub(margin)).ok();
        fork.since = since.map(|since| format!("{since:.0}"));
        fork.verify = since.map(|since| verify::command(relay, since));
        tracing::error!(reason = %Reason::TimelineForked, "{}", fork.problem().message());
        store.record_fork(&fork).await?;
        relay.status.set_fork(Some(&fork));
        relay.sent_lsn.set(None);
    }
    Ok(())
}

fn mirror<E: Environment>(relay: &Relay<E>, state: &PipelineState) {
    let report = state.fresh_report();
    let silent =
        || Problem::new(Reason::RelayUnavailable, "the relay that holds the lease is silent");
    relay.stats.lock().backlog = Backlog::default();
    relay.status.set_role(Role::Follower);
    relay.status.set_activity(
        report.map_or_else(|| Activity::stopped(silent()), |report| report.activity.clone()),
    );
    relay.status.set_gap(&state.progress);
    relay.status.set_fork(state.fork.as_ref());
    relay.standby_wait.update(|known| report.map_or(known, |report| report.standby_wait));
    let is_detached = state.was_detached && state.progress.recovery.is_none();
    let reported = report.and_then(|report| report.sent_lsn);
    relay.sent_lsn.update(|known| known.max(reported).filter(|_| !is_detached));
}
