//! Writes the pipeline's row, come what may. The write keeps the lease, and gives the stream something to pass: on
//! an idle database, keepalives can stay short of a checkpoint candidate's position for good.

use std::{convert::Infallible, time::Duration};

use outbox_crds::Problem;
use outbox_model::{Fingerprint, Progress};

use super::Leader;
use crate::{
    ports::{Catalog, Clock, Environment},
    tasks,
};

const BUSY: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(5);
/// However often one is requested.
const SOONEST: Duration = Duration::from_millis(100);
/// With several tables, a checkpoint is taken no more often than this for each of them and their partitions.
const BUSY_PER_RELATION: Duration = Duration::from_millis(3);
const IDLE_PER_RELATION: Duration = Duration::from_millis(20);
const LONGEST_BETWEEN_CHECKPOINTS: Duration = Duration::from_secs(60);

/// So that the database's work for it stays a small share, however many tables there are.
fn between_checkpoints(stored: &Fingerprint, is_busy: bool) -> Duration {
    let relations = if stored.tables.len() > 1 { stored.relations() as u32 } else { 0 };
    let each = if is_busy { BUSY_PER_RELATION } else { IDLE_PER_RELATION };
    each.saturating_mul(relations).min(LONGEST_BETWEEN_CHECKPOINTS)
}

pub(super) async fn run<E: Environment>(leader: &Leader<'_, E>) -> Result<Infallible, Problem> {
    let Leader { relay, clock, store, progress, .. } = leader;
    let (mut quiet_beats, mut looked_at) = (0_u8, clock.now());
    loop {
        let asked = clock.now();
        let micros = store.unix_micros().await?;
        relay.stats.lock().clock.set(micros, asked, clock.now());
        let pause = progress
            .read(|it| it.fingerprint.as_ref().map(|it| between_checkpoints(it, quiet_beats < 2)));
        let position = if asked - looked_at < pause.unwrap_or_default()
            || progress.read(Progress::is_joining)
        {
            store.read_candidate(&[]).await?.lsn
        } else {
            let candidate = leader.read_candidate_unless_locked(None).await?;
            let position = candidate.lsn;
            progress.update(|checkpoints| checkpoints.offer(candidate));
            looked_at = asked;
            position
        };
        relay.stats.lock().backlog.probe(position, micros / 1000);
        progress.store_then(async |stored| tasks::reconcile(leader, stored).await).await?;
        if relay.status.is_flowing() {
            store.refuse_synchronous().await?;
        }
        // It takes two more beats to store a checkpoint past the last event.
        quiet_beats = if progress.set_busy(false) { 0 } else { quiet_beats.saturating_add(1) };
        clock.sleep(SOONEST).await;
        let mut waited = Duration::ZERO;
        while waited < IDLE {
            tokio::select! {
                biased;
                () = progress.heartbeat_requested() => break,
                () = clock.sleep(BUSY) => waited += BUSY,
            }
            if quiet_beats < 2 || progress.is_busy() {
                break;
            }
        }
    }
}
