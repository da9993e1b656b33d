//! Gives up the slot for `spec.detached`, and leaves a proof of which rows Kafka has.
//!
//! ```text
//! drain ──▶ count the rows ──▶ drain ──▶ end the stream ──▶ void the positions ──▶ drop the slot
//! ```
//!
//! The stream runs on meanwhile, and no snapshot is held. The second drain has delivered every row that the count saw.
//! One that it did not see is taken for new by [`attach`](super::attach), so a mistake is a repeat and never a loss.

use std::{convert::Infallible, future::pending, time::Duration};

use outbox_crds::{Problem, Reason};
use outbox_model::{DeliveredRows, Progress, TablePrint};

use super::{Leader, checkpoints::Checkpoints};
use crate::{
    backoff::Backoff,
    ports::{Catalog, Clock, Environment, ProofStore, Store},
    scan,
};

const POLL: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// The rows are counted once more if events came meanwhile, as when the application was still stopping.
const MAX_COUNTS: u32 = 2;
/// However many tables share [`ScanSizes::proof_buckets`](crate::ScanSizes).
const MIN_BUCKETS: usize = 8;

/// Ends the term once the proofs hold, so that [`finish`] can follow.
pub(super) async fn prepare<E: Environment>(leader: &Leader<'_, E>) -> Infallible {
    if leader.pipeline.spec.detached {
        let mut backoff = Backoff::default();
        while let Err(problem) = prove_delivery(leader).await {
            let cause = format!("detaching waits: {}", problem.cause);
            report(leader, Problem::new(problem.reason, cause).with_remedy(problem.remedy()));
            backoff.wait(leader.clock, LONGEST_PAUSE).await;
        }
        leader.has_proofs.set(true);
        leader.session.stop.cancel();
    }
    pending().await
}

/// The row says so before the slot goes, since a slot that is merely gone would be a gap. No stream may be running.
pub(super) async fn finish<E: Environment>(leader: &Leader<'_, E>) -> Result<(), Problem> {
    leader.relay.sent_lsn.set(None);
    leader.set_stopped(Problem::new(Reason::Detaching, "the slot is being dropped"));
    leader.progress.record(Checkpoints::detach).await?;
    drop_slot(leader.store).await
}

pub(super) async fn drop_slot(store: &impl Store) -> Result<(), Problem> {
    store.end_leaders_connections().await?;
    Ok(store.drop_slot().await?)
}

async fn prove_delivery<E: Environment>(leader: &Leader<'_, E>) -> Result<(), Problem> {
    drain(leader).await?;
    let mut counts = 0;
    loop {
        let (sent, before) = (leader.relay.sent_lsn.get(), leader.progress.get());
        store_proofs(leader, &before).await?;
        drain(leader).await?;
        counts += 1;
        let is_last = sent == leader.relay.sent_lsn.get() || counts >= MAX_COUNTS;
        if is_last && leader.progress.read(Progress::oids) == before.oids() {
            return Ok(());
        }
    }
}

/// Waits until the checkpoint covers all that has committed by now.
async fn drain<E: Environment>(leader: &Leader<'_, E>) -> Result<(), Problem> {
    let now = leader.store.read_candidate(&[]).await?;
    let covers = |progress: &Progress| {
        progress.is_whole()
            && progress.delivered >= Some(now.lsn)
            && progress.snapshot.as_ref().is_some_and(|it| it.covers(&now.snapshot))
    };
    report(leader, Problem::new(Reason::Detaching, "the relay is delivering the last events"));
    while !leader.progress.read(covers) {
        if leader.relay.status.is_flowing() {
            leader.progress.request_heartbeat();
        }
        leader.clock.sleep(POLL).await;
    }
    Ok(())
}

async fn store_proofs<E: Environment>(
    leader: &Leader<'_, E>,
    stored: &Progress,
) -> Result<(), Problem> {
    let Leader { pipeline, clock, store, .. } = *leader;
    store.remove_proofs().await?;
    let tables = store.read_tables(&stored.oids()).await?;
    let most = (E::SCAN_SIZES.proof_buckets / tables.len().max(1)).max(MIN_BUCKETS);
    let (mut reader, mut reports_at) = (store.reader().await?, clock.now());
    for table in &tables {
        let columns = scan::mark_columns(pipeline, table)?;
        let (mut proof, rows) = (DeliveredRows::new(columns.clone()), std::cell::Cell::new(0_u64));
        let count = |mark| {
            proof.add(mark, most);
            rows.update(|rows| rows + 1);
        };
        // The database is left to the application for half of the time.
        let rest = |took| {
            if clock.now() >= reports_at {
                reports_at = clock.now() + REPORT_INTERVAL;
                let cause = format!("counting the rows of {}; {} so far", table.name, rows.get());
                report(leader, Problem::new(Reason::Detaching, cause));
            }
            took
        };
        scan::list_marks::<E>((&mut reader, clock), (table, &columns), count, rest).await?;
        let print = stored.fingerprint.as_ref().and_then(|stored| stored.table(table.oid));
        if print.is_some_and(TablePrint::has_journal) {
            proof.journal_position = Some(store.journal_position(&table.name).await?);
        }
        store.store_proof(&table.name, &proof).await?;
    }
    Ok(())
}

fn report<E: Environment>(leader: &Leader<'_, E>, how_far: Problem) {
    leader.relay.status.set_detaching(Some(how_far));
    leader.progress.request_heartbeat();
}
