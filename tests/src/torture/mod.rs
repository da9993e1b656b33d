//! A whole installation under a seeded schedule of faults. docs/torture.md has the method.
//!
//! ```text
//! schedule ──▶ faults ──▶ rig: writers ─▶ PostgreSQL ─▶ relays ─▶ Kafka ─▶ consumer
//!                                            └─ ledger ─▶ tally ◀──┘
//! ```

mod consumer;
mod faults;
mod link;
mod rig;
mod schedule;
mod tally;
mod tenants;
mod unguarded;
mod verified;
mod writers;

use std::slice;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use outbox_crds::spec::Guarantee;
use tokio::time::timeout;

use self::rig::{Rig, SLOT};
pub use self::schedule::Faults;
pub use self::tally::{Tally, table};
use self::verified::Verified;
use crate::{DEADLINE, Report, eventually};

/// How long the pipeline may take to get going once all is healed. Only a failing run waits this long.
const PATIENCE: Duration = Duration::from_secs(180);
/// The next round waits until a consumer has this many events that were written after the last.
const FLOW: usize = 25;
/// A copy of the slot may never come, since a former primary's own slot blocks it.
const COPYING: Duration = Duration::from_secs(4);

/// One run. The seed fixes the faults, their order and their lengths, but not what they meet.
#[derive(Clone, Copy, Debug)]
pub struct Torture {
    pub seed: u64,
    pub faults: Faults,
    pub guarantee: Guarantee,
    /// The major version.
    pub postgres: u32,
}

impl Torture {
    /// Fails if a promise is broken. The error then names the seed, and a directory with every log.
    pub async fn run(self) -> Result<Tally> {
        let rig = Rig::start(self).await.with_context(|| format!("starting {self:?}"))?;
        match self.play(&rig).await {
            Ok(tally) => Ok(tally),
            Err(error) => {
                let logs = rig.keep_logs().await?;
                Err(error.context(format!("{self:?} failed; the logs are in {}", logs.display())))
            }
        }
    }

    async fn play(self, rig: &Rig) -> Result<Tally> {
        let mut tally = Tally::new(self);
        let (mut leader, began) = (flows(rig).await?, Instant::now());
        let at_start = rig.relay_logs().await;
        for round in self.faults.rounds(self.seed) {
            if self.postgres >= 17 && schedule::wants_slot_copied(&round) {
                let [primary, standby] = &*rig.servers.lock().await;
                timeout(COPYING, standby.has_copy_of(SLOT, primary)).await.unwrap_or(Ok(()))?;
            }
            tally.between_rounds.push(rig.consumer.since_mark().0);
            tally.blows.extend(faults::inflict(rig, &round, leader).await?);
            let healed = Instant::now();
            leader = flows(rig).await?;
            tally.longest_wait = tally.longest_wait.max(healed.elapsed());
            rig.note(format!("events flow, {:.1?} after all was healed", healed.elapsed()));
        }
        tally.duration = began.elapsed();
        tally.count_work(&at_start, &rig.relay_logs().await);
        conclude(rig, &mut tally).await?;
        tally
            .judge()
            .with_context(|| format!("the counts are\n{}", table(slice::from_ref(&tally))))?;
        Ok(tally)
    }
}

/// Waits until new events reach every partition, and one relay stands by. Gives the one that leads.
async fn flows(rig: &Rig) -> Result<usize> {
    rig.consumer.mark(rig.writers.next_rank());
    eventually("events flow with no help", PATIENCE, || async {
        let leader = rig.leader().await?;
        let (events, partitions) = rig.consumer.since_mark();
        ensure!(
            events >= FLOW && partitions == consumer::PARTITIONS.len(),
            "{events} new events are in {partitions} partitions"
        );
        Ok(leader)
    })
    .await
}

/// Lets the pipeline finish its work, and compares the topic with the ledger.
async fn conclude(rig: &Rig, tally: &mut Tally) -> Result<()> {
    let diary = rig.writers.stop().await?;
    let [primary, _] = &*rig.servers.lock().await;
    let finished = format!(
        "SELECT delivered >= '{}', NOT EXISTS (SELECT FROM pg_tables WHERE tablename ^@ '{}'),
            (SELECT count(*) FROM tenants WHERE NOT is_dropped AND NOT {})
         FROM outbox_operator.pipelines",
        primary.wal_position().await?,
        faults::BACKFILL,
        tenants::IS_STREAMED
    );
    let client = primary.superuser().await?;
    eventually("the pipeline has finished its work", PATIENCE, || async {
        let row = client.query_one(&finished, &[]).await?;
        ensure!(row.try_get::<_, bool>(0)?, "events are undelivered");
        ensure!(row.try_get::<_, bool>(1)?, "an expired partition is still there");
        ensure!(row.try_get::<_, i64>(2)? == 0, "a tenant's table has not joined");
        Ok(())
    })
    .await?;
    let verified = Verified::run(rig, &client).await?;
    for relay in &rig.relays {
        relay.lock().await.terminate().await?;
    }
    ensure!(!rig.relay_logs().await.concat().contains("panicked at"), "a relay panicked");

    let (ledger, kafka) = (writers::ledger(), rig.kafka.lock().await);
    // A commit's markers reach the partitions a moment later. What still lacks then counts as missing.
    let _ = ledger.delivered_within(&client, &kafka, DEADLINE / 2).await;
    let (events, records) = (ledger.committed(&client).await?, kafka.read(&ledger.topic()).await?);
    let ordered = writers::in_commit_order(&client, &events).await?;
    rig.keep_evidence(&ordered, &records);
    let rows: i64 =
        primary.value("SELECT count(*) FROM outbox_events WHERE aggregate_id <> 'bad'").await?;
    tally.removed = events
        .iter()
        .filter(|it| it.key.as_deref().is_some_and(|key| key.starts_with("key-")))
        .count()
        .saturating_sub(rows.try_into()?);
    let tenants = client
        .query_one("SELECT count(*), count(*) FILTER (WHERE is_dropped) FROM tenants", &[])
        .await?;
    (tally.tables_made, tally.tables_dropped) =
        (tenants.try_get::<_, i64>(0)?.try_into()?, tenants.try_get::<_, i64>(1)?.try_into()?);
    let parked = "SELECT count(*), count(*) FILTER (WHERE bad.id IS NULL OR letter.id IS NULL)
        FROM bad_events bad FULL JOIN outbox_operator.dead_letters letter ON letter.id = bad.id::text";
    let parked = client.query_one(parked, &[]).await?;
    ensure!(parked.try_get::<_, i64>(1)? == 0, "the dead letters are not exactly the bad events");
    tally.parked = parked.try_get::<_, i64>(0)?.try_into()?;
    tally.report = Report::compare(&ordered, &records);
    tally.verified = verified.agrees_with(&tally.report, &records, tally.parked)?;
    let logs = rig.relay_logs().await;
    let repeatable = tally.excuse_phantoms(&records, &diary, &rig.standby.borrow(), &logs);
    tally.count_repeats(&records, repeatable);
    tally.count_fates(diary, &events)
}
