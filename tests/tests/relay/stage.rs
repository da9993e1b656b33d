//! What most scenarios begin with: a database, a topic, and the pipeline between them.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use outbox_crds::RESEND_HEADER;
use outbox_tests::*;
use serde_json::{Value, json};

/// The name of both the slot and the publication.
pub const SLOT: &str = "orders";

/// The relay must stay below this, whatever the backlog. It counts the pages of a debug build's code too.
pub const MEMORY_LIMIT: u64 = 64 << 20;

/// Who makes the outbox table.
#[derive(Clone, Copy, Debug)]
pub enum Table {
    /// Partitioned, with a `tx` column. It exists once a relay has run.
    Created,
    /// A plain table of the application's own.
    Own,
}

/// The pipeline halts at a gap unless a test calls [`recover_gaps`](Self::recover_gaps), so that no
/// recovery can hide a fault of the stream.
pub struct Stage {
    /// The current primary.
    pub postgres: Postgres,
    pub kafka: Kafka,
    pub outbox: Outbox,
    pub manifest: Manifest,
}

impl Stage {
    pub async fn new(version: u32, table: Table) -> Result<Self> {
        Self::with_settings(version, table, &[]).await
    }

    pub async fn with_settings(
        version: u32,
        table: Table,
        settings: &[(&str, &str)],
    ) -> Result<Self> {
        let (postgres, kafka) =
            tokio::try_join!(Postgres::start(version, settings), Kafka::shared())?;
        let stage = Self::on(postgres, kafka, table).await?;
        stage.kafka.create_topic(&stage.outbox.topic(), 3, &[]).await?;
        Ok(stage)
    }

    /// Leaves the topic to the caller.
    pub async fn on(postgres: Postgres, kafka: Kafka, table: Table) -> Result<Self> {
        let outbox = Outbox::unique("orders");
        if let Table::Own = table {
            outbox.create_plain_table(&postgres.client().await?).await?;
        }
        // Without it a role cannot see how far the standbys are.
        postgres.execute("GRANT pg_read_all_stats TO app").await?;
        let manifest = Manifest::new(&postgres.uri(), &kafka.bootstrap()).spec(json!({
            "postgres": {"slot": SLOT, "publication": SLOT},
            "outbox": {"create": matches!(table, Table::Created)},
            "delivery": {"onGap": "Halt"},
        }));
        Ok(Self { postgres, kafka, outbox, manifest })
    }

    /// Merges `patch` into the spec of relays that start from now on.
    pub fn spec(&mut self, patch: Value) {
        self.manifest = self.manifest.clone().spec(patch);
    }

    pub fn recover_gaps(&mut self) {
        self.spec(json!({"delivery": {"onGap": "Recover"}}));
    }

    pub fn set_uri(&mut self, uri: &str) {
        self.manifest = self.manifest.clone().secret("shop-app", "uri", uri);
    }

    /// Puts a lane between the relay and Kafka.
    pub async fn kafka_lane(&mut self) -> Result<Lane> {
        let lane = self.kafka.lane().await?;
        self.spec(json!({"kafka": {"bootstrapServers": {"value": lane.bootstrap()}}}));
        Ok(lane)
    }

    /// Puts a proxy between the relay and PostgreSQL.
    pub fn postgres_proxy(&mut self) -> Result<Proxy> {
        let proxy = Proxy::start(self.postgres.address())?;
        self.set_uri(&Postgres::uri_at(&[proxy.address()]));
        Ok(proxy)
    }

    /// Starts a standby, and names both servers in the URI of the relay and of [`load`](Self::load).
    pub async fn standby(&mut self, name: &str, sync: SlotSync) -> Result<Postgres> {
        let standby = self.postgres.standby(name, sync).await?;
        self.set_uri(&Postgres::uri_at(&[self.postgres.address(), standby.address()]));
        Ok(standby)
    }

    /// Waits until `standby` has a usable copy of the slot, which a relay must be moving on.
    pub async fn slot_is_copied_to(&self, standby: &Postgres) -> Result<()> {
        standby.has_copy_of(SLOT, &self.postgres).await
    }

    /// Crashes the primary and promotes `standby`, which it changes places with.
    pub async fn fail_over(&mut self, standby: &mut Postgres) -> Result<()> {
        self.postgres.crash().await?;
        self.promote(standby).await
    }

    /// Like [`fail_over`](Self::fail_over), to a stopped standby, which so lacks the latest WAL.
    pub async fn fail_over_to_stopped(&mut self, standby: &mut Postgres) -> Result<()> {
        self.postgres.crash().await?;
        standby.start_again().await?;
        self.promote(standby).await
    }

    async fn promote(&mut self, standby: &mut Postgres) -> Result<()> {
        standby.promote().await?;
        std::mem::swap(&mut self.postgres, standby);
        Ok(())
    }

    /// The primary and `standby` change places cleanly. The new standby is called `name`.
    pub async fn switch_over(
        &mut self,
        standby: &mut Postgres,
        name: &str,
        sync: SlotSync,
    ) -> Result<()> {
        self.postgres.switch_over(standby, name, sync).await?;
        std::mem::swap(&mut self.postgres, standby);
        Ok(())
    }

    /// Starts a relay, and does not wait for it.
    pub fn start(&self) -> Result<Relay> {
        Relay::start(&self.manifest)
    }

    /// Starts a relay, and waits until it streams.
    pub async fn stream(&self) -> Result<Relay> {
        let relay = self.start()?;
        relay.ready().await?;
        Ok(relay)
    }

    /// Leaves the pipeline as a relay does that has delivered some events and then stopped.
    pub async fn stream_and_stop(&self) -> Result<()> {
        let relay = self.stream().await?;
        self.write(10).await?;
        self.delivered().await?.exactly_once()?;
        self.stop(relay).await
    }

    /// Stops a relay cleanly, and waits until PostgreSQL has let go of its slot.
    pub async fn stop(&self, relay: Relay) -> Result<()> {
        relay.terminate().await?;
        self.postgres.until(&slot_is("NOT active")).await
    }

    /// A fast shutdown of PostgreSQL, which must not have had to give up on the relay.
    pub async fn shut_down(&mut self) -> Result<()> {
        self.postgres.stop_within(DEADLINE / 2).await?;
        ensure!(!self.postgres.log().contains("replication timeout"), "the relay held it up");
        Ok(())
    }

    /// Runs `outbox-relay task`, which must succeed.
    pub async fn task(&self, action: &str, gap: &str) -> Result<()> {
        let finished = Relay::task(&self.manifest, &[action, "--gap", gap]).await?;
        ensure!(finished.status.success(), "{finished:?}");
        Ok(())
    }

    /// Runs statements as the application's role.
    pub async fn migrate(&self, sql: &str) -> Result<()> {
        self.postgres.execute(&format!("SET ROLE app; {sql}")).await
    }

    /// Commits `count` events in one transaction.
    pub async fn write(&self, count: u32) -> Result<()> {
        self.write_padded(count, 0).await
    }

    pub async fn write_padded(&self, count: u32, bytes: usize) -> Result<()> {
        self.outbox.insert_many(&self.postgres.superuser().await?, count, 8, bytes).await
    }

    /// Starts a steady load through the pipeline's own URI.
    pub fn load(&self) -> Writers {
        Workload::steady().start(&self.outbox, &self.manifest.secrets["shop-app"]["uri"])
    }

    /// Waits until Kafka has every committed event, and gives the checker's report.
    pub async fn delivered(&self) -> Result<Report> {
        self.outbox.delivered(&self.postgres.superuser().await?, &self.kafka).await
    }

    /// The checker's report as things are now.
    pub async fn report(&self) -> Result<Report> {
        self.outbox.check(&self.postgres.superuser().await?, &self.kafka).await
    }

    /// The end of most scenarios: `relay` streams, and a new event arrives after all the earlier ones.
    pub async fn flows(&self, relay: &Relay) -> Result<Report> {
        relay.ready().await?;
        self.write(8).await?;
        self.delivered().await
    }

    pub async fn records(&self) -> Result<Vec<Record>> {
        self.kafka.read(&self.outbox.topic()).await
    }

    /// How many records are marked as sent by a recovery.
    pub async fn recovered(&self) -> Result<usize> {
        let is_marked = |record: &&Record| record.header(RESEND_HEADER) == Some("recovery");
        Ok(self.records().await?.iter().filter(is_marked).count())
    }

    /// Waits until the stored checkpoint is later than all that has committed by now.
    pub async fn checkpointed(&self) -> Result<()> {
        let now: String = self.postgres.value("SELECT pg_current_xact_id()::text").await?;
        self.postgres.until(&row_has(&format!("pg_snapshot_xmax(snapshot) > '{now}'"))).await
    }

    /// Waits for this many heartbeats, which is the relay's own measure of time.
    pub async fn heartbeats(&self, count: u32) -> Result<()> {
        let query = row_has("heartbeat_at");
        for _ in 0..count {
            let last: SystemTime = self.postgres.value(&query).await?;
            eventually("the next heartbeat", DEADLINE, || async {
                ensure!(self.postgres.value::<SystemTime>(&query).await? != last, "none yet");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }
}

/// A query for an expression over the slot's row in `pg_replication_slots`.
pub fn slot_is(expression: &str) -> String {
    format!("SELECT {expression} FROM pg_replication_slots WHERE slot_name = '{SLOT}'")
}

/// A query for an expression over the pipeline's row.
pub fn row_has(expression: &str) -> String {
    format!("SELECT {expression} FROM outbox_operator.pipelines WHERE slot = '{SLOT}'")
}

/// Fails unless `message` holds `part`.
#[track_caller]
pub fn assert_names(message: &str, part: impl ToString) {
    let part = part.to_string();
    assert!(message.contains(&part), "{part:?} is not in {message:?}");
}
