//! The servers, the outbox and the events that all subjects share.

use std::{cell::RefCell, process::Stdio};

use anyhow::{Result, ensure};
use outbox_tests::*;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::{
    figures::Figures,
    network::{Link, Network},
};

pub const PARTITIONS: i32 = 6;
pub const PUBLICATION: &str = "events";
/// Makes a payload of about 480 bytes.
pub const PADDING: u32 = 450;

/// Commits `count` events, `batch` to a transaction.
const WRITE: &str = "
    CREATE SEQUENCE ranks CACHE 1000;
    CREATE PROCEDURE write(kind text, count int, batch int, padding int) LANGUAGE plpgsql AS $$
    DECLARE
        -- PostgreSQL cannot compress it.
        noise text := left(string_agg(translate(encode(sha256(int4send(n)), 'base64'), '=', ''), ''), padding)
            FROM generate_series(0, padding / 43) n;
    BEGIN
        FOR done IN 1..count BY batch LOOP
            INSERT INTO outbox_events (id, aggregate_type, aggregate_id, event_type, payload)
            SELECT gen_random_uuid(), kind, pg_backend_pid() || '-' || (done + n) % 10000, 'Created',
                jsonb_build_object('rank', nextval('ranks'), 'padding', noise)
            FROM generate_series(1, batch) n;
            COMMIT;
        END LOOP;
    END $$";

pub struct Bench {
    pub kafka: Kafka,
    pub tls: TlsListener,
    /// The certificate of the authority of both servers.
    pub authority: NamedTempFile,
    /// The operator's part has none.
    pub network: Option<Network>,
    pub runs: usize,
    pub events: u32,
    pub only: Option<regex::Regex>,
    pub case: Option<regex::Regex>,
    pub spec: serde_json::Value,
    pub figures: RefCell<Figures>,
}

impl Bench {
    pub fn wants(&self, subject: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only.is_match(subject))
    }

    pub fn wants_case(&self, case: &str) -> bool {
        self.case.as_ref().is_none_or(|wanted| wanted.is_match(case))
    }

    pub fn note(&self, measure: &str, subject: &str, value: f64) {
        self.figures.borrow_mut().add(measure, subject, value);
    }
}

/// The settings for a relay that reaches Kafka by `lane`, which has no TLS.
pub fn by_lane(lane: &Lane) -> serde_json::Value {
    json!({"kafka": {"bootstrapServers": {"value": lane.bootstrap()}, "tls": null}})
}

/// A database with the table and publication that the relay makes, and an empty topic. Both are reached over TLS.
pub struct Rig<'a> {
    pub bench: &'a Bench,
    pub postgres: Postgres,
    pub outbox: Outbox,
    /// Its slot, `base`, has everything that is written.
    pub manifest: Manifest,
}

impl<'a> Rig<'a> {
    pub async fn new(bench: &'a Bench) -> Result<Self> {
        let settings = [
            ("shared_buffers", "1GB"),
            ("max_wal_size", "20GB"),
            ("autovacuum", "off"),
            ("plan_cache_mode", "force_generic_plan"),
        ];
        let mut postgres = Postgres::start_at(
            bench.network.as_ref().map(Network::site),
            NEWEST_POSTGRES,
            &settings,
        )
        .await?;
        postgres.stop().await?;
        let mut reset = postgres.program("pg_resetwal");
        ensure!(
            reset
                .arg("--wal-segsize=16")
                .arg(postgres.data())
                .stdout(Stdio::null())
                .status()?
                .success()
        );
        postgres.start_again().await?;
        // A sidecar is reached on loopback.
        let names = Link::ALL.map(|link| link.address().to_string());
        let names = Vec::from_iter(names.iter().map(String::as_str).chain(["127.0.0.1"]));
        let authority = &bench.tls.authority;
        postgres.enable_tls(&authority.server(&names)?, authority).await?;
        let trust = json!({"ca": [{"secretName": "ca"}]});
        let manifest = Manifest::new(&postgres.uri(), &bench.tls.bootstrap)
            .secret("ca", "ca.crt", &authority.certificate()?)
            .spec(json!({
                "postgres": {"slot": "base", "publication": PUBLICATION, "tls": trust},
                "kafka": {"tls": trust},
            }))
            .spec(bench.spec.clone());
        let rig = Self { bench, postgres, outbox: Outbox::unique("orders"), manifest };
        rig.bench.kafka.create_topic(&rig.outbox.topic(), PARTITIONS, &[]).await?;
        let relay = Relay::start(&rig.manifest)?;
        relay.ready().await?;
        relay.terminate().await?;
        rig.postgres.client().await?.batch_execute(WRITE).await?;
        Ok(rig)
    }

    /// The statement that writes `count` events.
    pub fn writing(&self, count: u32, batch: u32, padding: u32) -> String {
        format!("CALL write('{}', {count}, {batch}, {padding})", self.outbox.aggregate_type)
    }

    pub async fn with_backlog(
        bench: &'a Bench,
        count: u32,
        batch: u32,
        padding: u32,
    ) -> Result<Self> {
        let rig = Self::new(bench).await?;
        rig.postgres.execute(&rig.writing(count, batch, padding)).await?;
        rig.settle().await.map(|()| rig)
    }

    /// After a backlog is written.
    pub async fn settle(&self) -> Result<()> {
        self.postgres.execute("VACUUM ANALYZE").await?;
        self.postgres.execute("CHECKPOINT").await?;
        // Or the kernel would write it out during the first runs.
        nix::unistd::sync();
        Ok(())
    }

    /// A new slot with all that `base` has.
    pub async fn copy_slot(&self) -> Result<String> {
        let slot = unique("run");
        self.postgres
            .execute(&format!("SELECT pg_copy_logical_replication_slot('base', '{slot}')"))
            .await?;
        Ok(slot)
    }

    /// Gives a new pipeline the checkpoint from before the backlog, and no slot.
    pub async fn lose_slot(&self) -> Result<String> {
        let slot = unique("run");
        let copy = format!(
            "INSERT INTO outbox_operator.pipelines SELECT (jsonb_populate_record(base, jsonb_build_object(
                'slot', '{slot}', 'owner_name', '{slot}', 'writer', pg_current_xact_id()::xid))).*
             FROM outbox_operator.pipelines base WHERE slot = 'base'"
        );
        self.postgres.execute(&copy).await.map(|()| slot)
    }

    /// Drops a slot that nobody reads any more, and empties the topic.
    pub async fn clean_up(&self, slot: &str) -> Result<()> {
        eventually("the slot is dropped", DEADLINE, || self.postgres.drop_slot(slot)).await?;
        self.bench.kafka.delete_topic(&self.outbox.topic()).await?;
        self.bench.kafka.create_topic(&self.outbox.topic(), PARTITIONS, &[]).await
    }

    /// The checker's report, once Kafka has every event.
    pub async fn check(&self) -> Result<Report> {
        let client = self.postgres.superuser().await?;
        self.outbox.delivered_within(&client, &self.bench.kafka, 5 * DEADLINE).await
    }
}
