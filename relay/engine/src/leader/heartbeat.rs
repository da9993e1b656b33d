//! Writes the pipeline's row, come what may. The write keeps the lease, and gives the stream something to pass: on
//! an idle database, keepalives can stay short of a checkpoint candidate's position for good.

use std::{convert::Infallible, time::Duration};

use outbox_crds::Problem;

use super::Leader;
use crate::{
    ports::{Catalog, Clock, Environment},
    tasks,
};

const BUSY: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(5);
/// However often one is requested.
const SOONEST: Duration = Duration::from_millis(100);

pub(super) async fn run<E: Environment>(leader: &Leader<'_, E>) -> Result<Infallible, Problem> {
    let Leader { relay, clock, store, progress, .. } = leader;
    let mut quiet_beats = 0_u8;
    loop {
        let asked = clock.now();
        let micros = store.unix_micros().await?;
        relay.stats.lock().clock.set(micros, asked, clock.now());
        let candidate = leader.read_candidate_unless_locked().await?;
        relay.stats.lock().backlog.probe(candidate.lsn, micros / 1000);
        progress.update(|checkpoints| checkpoints.offer(candidate));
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
