//! A PostgreSQL server of a test's own.

mod backup;
mod data;
mod pgbouncer;
mod standby;
mod upgrade;
mod wal;

use std::fmt::Write;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, NoTls};

pub use self::backup::{Backup, Dump};
pub use self::pgbouncer::PgBouncer;
pub use self::standby::SlotSync;
use crate::{Authority, DEADLINE, Identity, Port, Process, Scratch, host, tools};

const DEFAULTS: &[(&str, &str)] = &[
    ("wal_level", "logical"),
    ("fsync", "off"),
    ("shared_buffers", "32MB"),
    // The default grows and shrinks with the segment size, which is small here.
    ("max_wal_size", "256MB"),
    ("dynamic_shared_memory_type", "mmap"),
    ("unix_socket_directories", ""),
    ("timezone", "UTC"),
    ("log_checkpoints", "off"),
    ("wal_retrieve_retry_interval", "200ms"),
];

/// Connects without TLS. The connection closes when the client is dropped.
pub async fn connect(uri: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(uri, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// A server with SCRAM over TCP, the superuser `postgres`, and a database `app` whose owner `app`
/// has REPLICATION and no other attribute. WAL segments are 1 MB, so little WAL overruns a limit.
///
/// It keeps its address through restarts and restores.
#[derive(Debug)]
pub struct Postgres {
    process: Option<Process>,
    version: u32,
    programs: PathBuf,
    configuration: String,
    port: Port,
    site: Option<Site>,
    scratch: Scratch,
}

/// Another network namespace, in which a server listens on every address.
#[derive(Clone, Debug)]
pub struct Site {
    pub namespace: PathBuf,
    pub address: Ipv4Addr,
}

impl Postgres {
    /// The password of the role `app`.
    pub const PASSWORD: &str = "app-s3cret";
    const SUPERUSER_PASSWORD: &str = "postgres-s3cret";

    /// Starts a new server of a major version. `settings` override the harness's own, which
    /// include `wal_level=logical` and `fsync=off`.
    pub async fn start(version: u32, settings: &[(&str, &str)]) -> Result<Self> {
        Self::start_at(None, version, settings).await
    }

    /// Like [`start`](Self::start). Its standbys are at the same `site`.
    pub async fn start_at(
        site: Option<Site>,
        version: u32,
        settings: &[(&str, &str)],
    ) -> Result<Self> {
        let mut configuration = String::new();
        for (name, value) in DEFAULTS.iter().chain(settings) {
            writeln!(configuration, "{name} = {}", escape_literal(value))?;
        }
        let mut server = Self::without_data(version, configuration).await?;
        server.site = site;
        data::copy_template(&server.programs, &server.data()).await?;
        server.configure()?;
        server.start_again().await?;
        Ok(server)
    }

    async fn without_data(version: u32, configuration: String) -> Result<Self> {
        Ok(Self {
            process: None,
            version,
            programs: tools::postgres(version).await?,
            configuration,
            port: Port::reserve()?,
            site: None,
            scratch: Scratch::new("postgres")?,
        })
    }

    fn configure(&self) -> Result<()> {
        fs::write(self.data().join("postgresql.conf"), &self.configuration)?;
        self.write_hba("host all all all scram-sha-256")
    }

    pub fn version(&self) -> u32 {
        self.version
    }

    pub fn address(&self) -> SocketAddr {
        let local = self.port.address();
        self.site.as_ref().map_or(local, |site| (site.address, local.port()).into())
    }

    /// The data directory.
    pub fn data(&self) -> PathBuf {
        self.scratch.join("data")
    }

    /// All that the server has logged, through every restart.
    pub fn log(&self) -> String {
        fs::read_to_string(self.scratch.join("log")).unwrap_or_default()
    }

    /// The URI of the role `app`, with its password and with no parameters.
    pub fn uri(&self) -> String {
        Self::uri_at(&[self.address()])
    }

    /// Like [`uri`](Self::uri), for a proxy, or for several servers of which one is the primary.
    pub fn uri_at(addresses: &[SocketAddr]) -> String {
        let hosts: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        format!("postgresql://app:{}@{}/app", Self::PASSWORD, hosts.join(","))
    }

    /// The URI of the superuser, to the database `app`.
    pub fn superuser_uri(&self) -> String {
        format!("postgresql://postgres:{}@{}/app", Self::SUPERUSER_PASSWORD, self.address())
    }

    /// A new connection as `app`.
    pub async fn client(&self) -> Result<Client> {
        connect(&self.uri()).await
    }

    /// A new connection as the superuser, to the database `app`.
    pub async fn superuser(&self) -> Result<Client> {
        connect(&self.superuser_uri()).await
    }

    /// Runs statements as the superuser.
    pub async fn execute(&self, sql: &str) -> Result<()> {
        let outcome = self.superuser().await?.batch_execute(sql).await;
        outcome.with_context(|| format!("running {sql}"))
    }

    /// The single value that a query gives, run as the superuser.
    pub async fn value<T: FromSqlOwned>(&self, query: &str) -> Result<T> {
        let row = self.superuser().await?.query_one(query, &[]).await;
        Ok(row.with_context(|| format!("running {query}"))?.try_get(0)?)
    }

    /// Waits until a query, run as the superuser, gives one row that is `true`.
    pub async fn until(&self, query: &str) -> Result<()> {
        self.running()?
            .until(query, || async {
                let answer: Option<bool> = self.value(query).await?;
                ensure!(answer == Some(true), "it is {answer:?}");
                Ok(())
            })
            .await
    }

    /// A fast shutdown, which waits for walsenders. Fails if it is not over within `deadline`.
    pub async fn stop_within(&mut self, deadline: Duration) -> Result<()> {
        self.end(Signal::SIGINT, deadline).await
    }

    /// A fast shutdown.
    pub async fn stop(&mut self) -> Result<()> {
        self.stop_within(DEADLINE).await
    }

    /// Begins a smart shutdown, which waits for every session. [`stopped`](Self::stopped) waits for its end.
    pub fn stop_when_unused(&self) -> Result<()> {
        self.running()?.signal(Signal::SIGTERM)
    }

    pub async fn stopped(&mut self, deadline: Duration) -> Result<()> {
        self.running()?.exited(deadline).await?;
        self.process = None;
        Ok(())
    }

    /// An immediate shutdown: no checkpoint, no wait for standbys, and recovery at the next start.
    pub async fn crash(&mut self) -> Result<()> {
        self.end(Signal::SIGQUIT, DEADLINE).await
    }

    async fn end(&mut self, signal: Signal, deadline: Duration) -> Result<()> {
        self.running()?.signal(signal)?;
        self.stopped(deadline).await
    }

    /// Starts a stopped server, and waits until it takes connections.
    pub async fn start_again(&mut self) -> Result<()> {
        ensure!(self.process.is_none(), "PostgreSQL is already running");
        let (mut command, mut listens_at) = (self.program("postgres"), host().to_string());
        if let Some(site) = &self.site {
            let mut there = Command::new("nsenter");
            there.arg(format!("--net={}", site.namespace.display()));
            there.arg(command.get_program()).args(command.get_args());
            (command, listens_at) = (there, "0.0.0.0".into());
        }
        // LDAP looks up this machine's name at each login, and the node has no DNS to wait for.
        command.env("RES_OPTIONS", "attempts:0").arg("-D").arg(self.data());
        command.args(["-h", &listens_at, "-p", &self.address().port().to_string()]);
        let name = format!("PostgreSQL {} at {}", self.version, self.address());
        let log = self.scratch.join("log");
        // Backends leave the process group, and SIGKILL would leak a shared memory segment.
        self.process =
            Some(Process::spawn_with_farewell(&name, &mut command, &log, Signal::SIGQUIT)?);
        self.until("SELECT true").await
    }

    /// A fast shutdown and a start.
    pub async fn restart(&mut self) -> Result<()> {
        self.stop().await?;
        self.start_again().await
    }

    /// `ALTER SYSTEM` and a reload. Some settings also need a [`restart`](Self::restart).
    pub async fn set(&self, name: &str, value: &str) -> Result<()> {
        let (name, value) = (escape_identifier(name), escape_literal(value));
        self.execute(&format!("ALTER SYSTEM SET {name} = {value}")).await?;
        self.reload().await
    }

    /// Replaces the rules of `pg_hba.conf`, and reloads. The superuser is always let in.
    /// A logical replication connection matches its database's name, not `replication`.
    pub async fn set_hba(&self, rules: &str) -> Result<()> {
        self.write_hba(rules)?;
        self.reload().await
    }

    fn write_hba(&self, rules: &str) -> Result<()> {
        // Waits connect as the superuser over and over, and SCRAM is slow in a debug build.
        let rules = format!("host all,replication postgres all password\n{rules}\n");
        Ok(fs::write(self.data().join("pg_hba.conf"), rules)?)
    }

    /// Offers TLS as `identity`, and trusts client certificates from `clients`.
    /// To require either, see [`set_hba`](Self::set_hba).
    pub async fn enable_tls(&self, identity: &Identity, clients: &Authority) -> Result<()> {
        let data = self.data();
        fs::write(data.join("root.crt"), clients.certificate()?)?;
        fs::write(data.join("server.crt"), &identity.certificate)?;
        fs::write(data.join("server.key"), &identity.key)?;
        fs::set_permissions(data.join("server.key"), fs::Permissions::from_mode(0o600))?;
        self.set("ssl_ca_file", "root.crt").await?;
        self.set("ssl", "on").await
    }

    /// Returns once new connections see the new configuration.
    async fn reload(&self) -> Result<()> {
        let loaded_at = || self.value::<SystemTime>("SELECT pg_conf_load_time()");
        let before = loaded_at().await?;
        let process = self.running()?;
        process.signal(Signal::SIGHUP)?;
        process
            .until("it reloads", || async {
                ensure!(loaded_at().await? != before, "not yet");
                Ok(())
            })
            .await
    }

    /// One of this version's programs, such as `pgbench`, ready for its arguments.
    pub fn program(&self, name: &str) -> Command {
        unprivileged(&self.programs.join(name))
    }

    fn running(&self) -> Result<&Process> {
        self.process.as_ref().context("PostgreSQL is stopped")
    }
}

/// PostgreSQL and PgBouncer refuse to run as root. A user namespace needs no account or `chown`.
fn unprivileged(program: &Path) -> Command {
    if !nix::unistd::geteuid().is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-user=65534", "--map-group=65534"]).arg(program);
    command
}
