//! The servers, relays and clients of a run, and their logs. A fault locks the part that it breaks.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, bail};
use outbox_crds::{RESEND_HEADER, status::Role};
use serde_json::json;
use tokio::sync::Mutex;

use super::consumer::{Consumer, PARTITIONS};
use super::link::Link;
use super::unguarded::StandbyHistory;
use super::writers::{self, Writers};
use super::{Torture, tenants};
use crate::checker::Event;
use crate::{Kafka, Manifest, Postgres, Record, Relay, SlotSync};

pub(super) const SLOT: &str = "orders";
/// The name of whichever server is the standby, and of its slot.
pub(super) const STANDBY: &str = "standby";

pub(super) struct Rig {
    pub writers: Writers,
    pub consumer: Consumer,
    pub relays: [Mutex<Relay>; 2],
    pub writers_link: Link,
    /// Of each relay.
    pub postgres_links: [Link; 2],
    pub kafka_links: [Link; 2],
    /// The primary and its standby, which streams whenever the lock is free.
    pub servers: Mutex<[Postgres; 2]>,
    pub standby: RefCell<StandbyHistory>,
    pub kafka: Mutex<Kafka>,
    pub sync: SlotSync,
    /// How many expired partitions have been attached.
    pub backfills: Cell<i64>,
    pub manifests: [Manifest; 2],
    restarts: Cell<u32>,
    /// Of the relays that were replaced.
    old_logs: RefCell<[String; 2]>,
    notes: RefCell<String>,
    /// The ledger and the topic, once the verdict has read them.
    evidence: RefCell<String>,
}

impl Rig {
    pub async fn start(torture: Torture) -> Result<Self> {
        let sync = if torture.postgres >= 17 { SlotSync::On } else { SlotSync::Off };
        let (servers, kafka) =
            tokio::try_join!(start_servers(torture.postgres, sync), Kafka::replicated())?;
        let topic = writers::ledger().topic();
        kafka.create_topic(&topic, PARTITIONS.len().try_into()?, &[]).await?;

        let addresses = servers.each_ref().map(Postgres::address);
        let postgres_links = [Link::to(&addresses)?, Link::to(&addresses)?];
        let kafka_links = [Link::new(kafka.lanes().await?), Link::new(kafka.lanes().await?)];
        let manifests = [0, 1].map(|at| manifest(torture, &postgres_links[at], &kafka_links[at]));
        // One after the other, so that the table is there for the writers, and was empty at first.
        let maker = Relay::start(&manifests[0])?;
        maker.ready().await?;
        maker.terminate().await?;
        let list = json!({"outbox": {"table": null, "create": false, "tables": ["outbox_events", tenants::PATTERN]}});
        let manifests = manifests.map(|manifest| manifest.spec(list.clone()));
        let first = Relay::start(&manifests[0])?;
        first.ready().await?;
        let relays = [first, Relay::start(&manifests[1])?].map(Mutex::new);
        let writers_link = Link::to(&addresses)?;
        Ok(Self {
            writers: Writers::start(&Postgres::uri_at(&writers_link.addresses()), torture.seed),
            consumer: Consumer::start(&kafka.bootstrap(), &topic),
            relays,
            writers_link,
            postgres_links,
            kafka_links,
            servers: Mutex::new(servers),
            standby: RefCell::default(),
            kafka: Mutex::new(kafka),
            sync,
            backfills: Cell::new(0),
            manifests,
            restarts: Cell::new(0),
            old_logs: RefCell::default(),
            notes: RefCell::default(),
            evidence: RefCell::default(),
        })
    }

    /// Replaces a relay that has ended. Each looks an hour further ahead, and so has a partition to make.
    pub async fn restart(&self, index: usize, relay: &mut Relay) -> Result<()> {
        self.restarts.update(|restarts| restarts + 1);
        let ahead = format!("{}h", (2 + self.restarts.get()).min(1000));
        let spec = json!({"outbox": {"partitions": {"ahead": ahead}}});
        let old =
            std::mem::replace(relay, Relay::start(&self.manifests[index].clone().spec(spec))?);
        self.old_logs.borrow_mut()[index].push_str(&old.log());
        relay.until("it answers", |_| Some(())).await
    }

    /// Fails unless one relay streams and the other stands by.
    pub async fn leader(&self) -> Result<usize> {
        let [first, second] = &self.relays;
        let both = [first.lock().await.status().await?, second.lock().await.status().await?];
        match both.each_ref().map(|status| (status.role, status.activity.flowing)) {
            [(Role::Leader, true), (Role::Follower, _)] => Ok(0),
            [(Role::Follower, _), (Role::Leader, true)] => Ok(1),
            _ => bail!("the relays say {:?}", both.map(|status| (status.role, status.activity))),
        }
    }

    /// Prints a line, with the time as the servers log it.
    pub fn note(&self, text: String) {
        let line = format!("{:.3} {text}\n", jiff::Timestamp::now());
        eprint!("{line}");
        self.notes.borrow_mut().push_str(&line);
    }

    pub fn keep_evidence(&self, events: &[Event], records: &[Record]) {
        let events = events
            .iter()
            .map(|Event { id, key, rank, .. }| format!("ledger {id} {key:?} {rank:?}\n"));
        let records = records.iter().map(|record| {
            let Record { partition, offset, timestamp_ms, .. } = record;
            let (id, mark) = (record.header("id"), record.header(RESEND_HEADER));
            let (key, value) = (record.key_text(), record.value_text());
            format!(
                "topic {partition} {offset} {timestamp_ms:?} {id:?} {key:?} {value:?} {mark:?}\n"
            )
        });
        self.evidence.replace(events.chain(records).collect());
    }

    pub async fn relay_logs(&self) -> [String; 2] {
        let mut logs = self.old_logs.borrow().clone();
        for (log, relay) in logs.iter_mut().zip(&self.relays) {
            log.push_str(&relay.lock().await.log());
        }
        logs
    }

    /// Writes every log into a directory that outlives the run.
    pub async fn keep_logs(&self) -> Result<PathBuf> {
        let directory = tempfile::Builder::new().prefix("torture-").tempdir()?.keep();
        fs::write(directory.join("faults.log"), &*self.notes.borrow())?;
        fs::write(directory.join("events.log"), &*self.evidence.borrow())?;
        let servers = self.servers.lock().await.each_ref().map(Postgres::log);
        let brokers = self.kafka.lock().await.logs();
        let relays = self.relay_logs().await;
        for (kind, logs) in
            [("relay", &relays[..]), ("postgres", &servers[..]), ("kafka", &brokers[..])]
        {
            for (index, log) in logs.iter().enumerate() {
                fs::write(directory.join(format!("{kind}-{index}.log")), log)?;
            }
        }
        Ok(directory)
    }
}

async fn start_servers(version: u32, sync: SlotSync) -> Result<[Postgres; 2]> {
    let primary = Postgres::start(version, &[]).await?;
    primary.execute(writers::CREATE_LEDGER).await?;
    primary.execute(tenants::CREATE_REGISTER).await?;
    // So any sort or hash of the relay that needs the disk fails.
    primary
        .execute("ALTER ROLE app SET temp_file_limit = 0; ALTER ROLE app SET work_mem = '512kB'")
        .await?;
    let standby = primary.standby(STANDBY, sync).await?;
    Ok([primary, standby])
}

fn manifest(torture: Torture, postgres: &Link, kafka: &Link) -> Manifest {
    let brokers = Vec::from_iter(kafka.addresses().iter().map(ToString::to_string));
    Manifest::new(&Postgres::uri_at(&postgres.addresses()), &brokers.join(",")).spec(json!({
        "postgres": {"slot": SLOT},
        "outbox": {"retention": "10s", "partitions": {"interval": "Hour", "ahead": "2h"}},
        "delivery": {"guarantee": torture.guarantee, "onBadEvent": "DeadLetter", "onGap": "Recover"},
    }))
}
