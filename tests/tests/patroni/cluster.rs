//! Two PostgreSQL servers under Patroni, over etcd.

use std::process::Command;

use anyhow::{Result, ensure};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::{Method, Request};
use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::rt::TokioExecutor;
use outbox_tests::*;
use serde_json::{Value, json};
use tokio_postgres::Client;

const PASSWORD: &str = "patroni-s3cret";

pub struct Cluster {
    /// The first is the leader.
    members: [Member; 2],
    _etcd: Etcd,
}

impl Cluster {
    /// Starts a leader and a replica, with the role and database `app`.
    /// `configuration` is merged into Patroni's dynamic configuration.
    pub async fn start(version: u32, configuration: Value) -> Result<Self> {
        let etcd = Etcd::start().await?;
        let leader = Member::start("a", version, &etcd, &configuration).await?;
        leader.until("/leader").await?;
        let client = leader.superuser().await?;
        let role = format!("CREATE ROLE app LOGIN REPLICATION PASSWORD '{}'", Postgres::PASSWORD);
        client.batch_execute(&role).await?;
        client.batch_execute("CREATE DATABASE app OWNER app").await?;
        let replica = Member::start("b", version, &etcd, &configuration).await?;
        replica.until("/replica").await?;
        Ok(Self { members: [leader, replica], _etcd: etcd })
    }

    /// The URI of the role `app`, with both servers.
    pub fn uri(&self) -> String {
        Postgres::uri_at(&self.members.each_ref().map(|member| member.postgres.address()))
    }

    /// A connection to the leader as `app`.
    pub async fn client(&self) -> Result<Client> {
        connect(&Postgres::uri_at(&[self.members[0].postgres.address()])).await
    }

    /// Merges `patch` into the dynamic configuration.
    pub async fn configure(&self, patch: Value) -> Result<()> {
        self.members[0].request(Method::PATCH, "/config", patch).await
    }

    /// Waits until the replica has a slot of this name.
    pub async fn until_replica_has(&self, slot: &str) -> Result<()> {
        let replica = &self.members[1];
        let query = "SELECT FROM pg_replication_slots WHERE slot_name = $1";
        let found = || async { Ok(replica.superuser().await?.query_one(query, &[&slot]).await?) };
        replica.process.until("it has the slot", found).await.map(drop)
    }

    /// Waits until PostgreSQL has made a usable copy of the slot on the replica. A reader must be moving it on.
    pub async fn until_replica_has_synchronized(&self, slot: &str) -> Result<()> {
        let [leader, replica] = &self.members;
        let query =
            "SELECT FROM pg_replication_slots WHERE slot_name = $1 AND synced AND NOT temporary";
        let found = || async {
            // Unprompted, the leader writes this record every 15 s, and the replica looks every 30 s.
            // While writers overlap, the slot's catalog_xmin moves only after a change to the catalog.
            let prompt = "CREATE TEMPORARY TABLE prompt (); SELECT pg_log_standby_snapshot()";
            leader.superuser().await?.batch_execute(prompt).await?;
            let client = replica.superuser().await?;
            client.batch_execute("SELECT pg_reload_conf()").await?;
            Ok(client.query_one(query, &[&slot]).await?)
        };
        replica.process.until("it has a copy of the slot", found).await.map(drop)
    }

    pub async fn drop_slot_on_replica(&self, slot: &str) -> Result<()> {
        let client = self.members[1].superuser().await?;
        client.execute("SELECT pg_drop_replication_slot($1)::text", &[&slot]).await?;
        Ok(())
    }

    /// Makes the replica the leader, and waits until the former leader follows it.
    pub async fn switch_over(&mut self) -> Result<()> {
        let [leader, replica] = &self.members;
        // Patroni also promotes a replica that has yet to stream, which loses transactions.
        let streams =
            "SELECT FROM pg_stat_replication WHERE application_name = $1 AND state = 'streaming'";
        let found =
            || async { Ok(leader.superuser().await?.query_one(streams, &[&replica.name]).await?) };
        replica.process.until("it streams", found).await?;
        let body = json!({"leader": leader.name, "candidate": replica.name});
        // Patroni refuses until the replica has reported that it is healthy.
        let ask = || leader.request(Method::POST, "/switchover", body.clone());
        leader.process.until("it switches over", ask).await?;
        replica.until("/leader").await?;
        leader.until("/replica").await?;
        self.members.reverse();
        Ok(())
    }
}

struct Etcd {
    _process: Process,
    clients: Port,
    _peers: Port,
    _scratch: Scratch,
}

impl Etcd {
    async fn start() -> Result<Self> {
        let (clients, peers, scratch) = (Port::reserve()?, Port::reserve()?, Scratch::new("etcd")?);
        let mut command = Command::new(tools::kubernetes().await?.join("etcd"));
        command.current_dir(scratch.path()).args([
            "--enable-v2".to_owned(),
            format!("--listen-client-urls=http://{}", clients.address()),
            format!("--advertise-client-urls=http://{}", clients.address()),
            format!("--listen-peer-urls=http://{}", peers.address()),
            format!("--initial-advertise-peer-urls=http://{}", peers.address()),
            format!("--initial-cluster=default=http://{}", peers.address()),
        ]);
        let process = Process::spawn("etcd", &mut command, &scratch.join("log"))?;
        process.until("it is healthy", || request(&clients, Method::GET, "/health", None)).await?;
        Ok(Self { _process: process, clients, _peers: peers, _scratch: scratch })
    }
}

struct Member {
    name: &'static str,
    process: Process,
    postgres: Port,
    api: Port,
    _scratch: Scratch,
}

impl Member {
    async fn start(
        name: &'static str,
        version: u32,
        etcd: &Etcd,
        configuration: &Value,
    ) -> Result<Self> {
        let (postgres, api, scratch) =
            (Port::reserve()?, Port::reserve()?, Scratch::new("patroni")?);
        let mut dynamic = json!({
            "loop_wait": 1,
            "postgresql": {"parameters": {"wal_level": "logical", "fsync": "off"}},
        });
        json_patch::merge(&mut dynamic, configuration);
        let login = json!({"username": "postgres", "password": PASSWORD});
        let file = json!({
            "scope": "shop",
            "name": name,
            "etcd": {"host": etcd.clients.address()},
            "restapi": {"listen": api.address(), "connect_address": api.address()},
            "watchdog": {"mode": "off"},
            "bootstrap": {"dcs": dynamic, "initdb": ["no-sync", {"encoding": "UTF8"}, {"locale": "C"}]},
            "postgresql": {
                "listen": postgres.address(),
                "connect_address": postgres.address(),
                "bin_dir": tools::postgres(version).await?,
                "data_dir": scratch.join("data"),
                "pgpass": scratch.join("pgpass"),
                "authentication": {"superuser": login, "replication": {"username": "replicator", "password": PASSWORD}},
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
                "parameters": {"unix_socket_directories": "", "dynamic_shared_memory_type": "mmap"},
                "pg_hba": ["host all,replication all all scram-sha-256"],
            },
        });
        // PostgreSQL refuses root, and Patroni detaches it: a PID namespace ends the two together.
        let mut command = Command::new("unshare");
        command.args(["--user", "--map-user=65534", "--map-group=65534", "--ipc"]);
        command.args(["--pid", "--kill-child", "--mount-proc"]).arg(tools::patroni().await?);
        command.arg(scratch.write("patroni.yaml", file.to_string())?);
        let process =
            Process::spawn(&format!("Patroni {name}"), &mut command, &scratch.join("log"))?;
        Ok(Self { name, process, postgres, api, _scratch: scratch })
    }

    async fn superuser(&self) -> Result<Client> {
        connect(&format!("postgresql://postgres:{PASSWORD}@{}", self.postgres.address())).await
    }

    /// Waits until a health check of Patroni's passes.
    async fn until(&self, path: &str) -> Result<()> {
        let what = format!("{path} answers");
        self.process.until(&what, || request(&self.api, Method::GET, path, None)).await
    }

    async fn request(&self, method: Method, path: &str, body: Value) -> Result<()> {
        request(&self.api, method, path, Some(body)).await
    }
}

async fn request(port: &Port, method: Method, path: &str, body: Option<Value>) -> Result<()> {
    let body = Full::new(Bytes::from(body.map(|body| body.to_string()).unwrap_or_default()));
    let request = Request::builder().method(method).uri(format!("http://{}{path}", port.address()));
    let client = HttpClient::builder(TokioExecutor::new()).build_http();
    let (head, body) = client.request(request.body(body)?).await?.into_parts();
    let body = body.collect().await?.to_bytes();
    ensure!(head.status.is_success(), "{path} answered {} {body:?}", head.status);
    Ok(())
}
