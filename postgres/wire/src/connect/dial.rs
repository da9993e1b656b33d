//! Finds the primary among all addresses of all hosts, and the standbys beside it.

use std::{
    fmt,
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use outbox_crds::{Problem, Reason, Secret};
use tokio::net::{UnixStream, lookup_host};

use super::{
    ConnectOptions, RawConnection, Session, login::login, options::Host, pooler, shutdown, socket,
    tls::Mode,
};
use crate::{Error, Result, SqlState, within};

/// Each address gets this head start on the next, so the URI's order holds and a dead host costs little.
const STAGGER: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(500);
/// A standby is asked only for status, so a silent one must not hold up a pass for long.
const STANDBY_TIMEOUT: Duration = Duration::from_secs(2);

/// Text output must not depend on the role's settings, nor a commit of ours on a standby.
const SETTINGS: &str = "('TimeZone', 'UTC'), ('DateStyle', 'ISO'), ('IntervalStyle', 'postgres'),
    ('bytea_output', 'hex'), ('extra_float_digits', '1'), ('search_path', 'pg_catalog, pg_temp'),
    ('standard_conforming_strings', 'on'), ('synchronous_commit', 'local'), ('row_security', 'off'),
    ('default_transaction_isolation', 'read committed'), ('client_min_messages', 'warning'),
    ('jit', 'off'), ('max_parallel_workers_per_gather', '0'), ('transaction_timeout', '0'),
    ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3'),
    ('tcp_user_timeout', '30s')";
const SQL_SETTINGS: &str = "('statement_timeout', '8s'), ('lock_timeout', '2s'),
    ('idle_in_transaction_session_timeout', '10s'), ('idle_session_timeout', '60s')";
/// A frozen relay delays a shutdown by `wal_sender_timeout`, and a live one reports every second.
const REPLICATION_SETTINGS: &str = "('statement_timeout', '0'), ('lock_timeout', '5s'),
    ('idle_in_transaction_session_timeout', '60s'), ('idle_session_timeout', '0'),
    ('wal_sender_timeout', (SELECT least(greatest(coalesce(nullif(setting::int, 0), 15000), 3000), 15000)::text
        FROM pg_catalog.pg_settings WHERE name = 'wal_sender_timeout'))";

#[derive(Clone, Debug)]
pub(super) struct Endpoint {
    host: Host,
    /// `None` for a Unix socket.
    address: Option<SocketAddr>,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host.name, self.host.port)?;
        match self.address.map(|address| address.ip().to_string()) {
            Some(ip) if ip != self.host.name => write!(f, " ({ip})"),
            _ => Ok(()),
        }
    }
}

/// Who answered.
#[derive(Clone, Debug)]
pub(super) struct Peer {
    pub endpoint: Endpoint,
    pub version: u32,
    standby: bool,
    /// `default_transaction_read_only` is on.
    is_read_only: bool,
    /// Tells one server from another behind the same address.
    started: String,
}

impl ConnectOptions {
    /// An SQL session with the primary.
    pub async fn connect(&self) -> Result<Session> {
        let (endpoints, mut errors) = self.resolve(&self.hosts).await;
        let attempt = async |index: usize, delay| {
            tokio::time::sleep(delay).await;
            (index, self.open(&endpoints[index], false).await.and_then(only_primary))
        };
        let mut attempts: FuturesUnordered<_> =
            (0..endpoints.len()).zip(0..).map(|(index, n)| attempt(index, STAGGER * n)).collect();
        let mut failures = vec![None; endpoints.len()];
        while let Some((index, outcome)) = attempts.next().await {
            let error = match outcome {
                Ok((connection, peer)) => {
                    let mut session = Session::start(connection, peer).await?;
                    (session.owner, session.acts_for) = (self.owner.clone(), self.acts_for.clone());
                    return Ok(session);
                }
                Err(error) => error.during(&endpoints[index]),
            };
            // While a silent host is waited for, another may be promoted.
            if matches!(
                error.problem.reason,
                Reason::NoPrimary | Reason::DatabaseUnreachable | Reason::DatabaseReadOnly
            ) {
                attempts.push(attempt(index, RETRY));
            }
            failures[index] = Some(error);
            if failures.iter().all(Option::is_some) {
                break;
            }
        }
        errors.extend(failures.into_iter().flatten());
        Err(summarize(errors))
    }

    /// A replication connection to the very server that `beside` talks to.
    pub async fn replicate(&self, beside: &Session) -> Result<RawConnection> {
        let opened = self.open(&beside.peer.endpoint, true).await.map_err(|mut error| {
            if error.is(SqlState::INSUFFICIENT_PRIVILEGE) {
                let role = format!("\"{}\"", self.user.replace('"', "\"\""));
                error.problem = Problem::new(Reason::ReplicationDenied, error.problem.cause).with_remedy(format!(
                    "On Neon, use a role that was made in the console. On RDS, run: GRANT rds_replication TO {role}; \
                     Elsewhere, run: ALTER ROLE {role} REPLICATION;"
                ));
            }
            error
        });
        Ok(same_primary(opened?, beside)?.0)
    }

    /// A plain connection to the very server that `beside` talks to, for rows of any size.
    pub async fn raw_connection(&self, beside: &Session) -> Result<RawConnection> {
        Ok(same_primary(self.open(&beside.peer.endpoint, false).await?, beside)?.0)
    }

    /// An SQL session with the very server that `beside` talks to.
    pub(super) async fn join(&self, beside: &Session) -> Result<Session> {
        let (connection, peer) =
            same_primary(self.open(&beside.peer.endpoint, false).await?, beside)?;
        Session::start(connection, peer).await
    }

    /// A session with each standby that answers among the URI's hosts and `standbys.hosts`.
    pub async fn standbys(&self, primary: &Session) -> Vec<Session> {
        let (mut endpoints, _) =
            self.resolve(&[&self.hosts[..], &self.standby_hosts].concat()).await;
        endpoints.retain(|endpoint| endpoint.address != primary.peer.endpoint.address);
        // DNS takes turns with the order, and status should not.
        endpoints.sort_by_key(|endpoint| endpoint.address);
        let open = |endpoint| within(STANDBY_TIMEOUT, self.open(endpoint, false));
        let opened = join_all(endpoints.iter().map(open)).await;
        let mut sessions: Vec<Session> = Vec::new();
        for (connection, peer) in opened.into_iter().flatten() {
            if peer.standby && sessions.iter().all(|seen| seen.peer.started != peer.started) {
                sessions.extend(Session::start(connection, peer).await);
            }
        }
        sessions
    }

    async fn resolve(&self, hosts: &[Host]) -> (Vec<Endpoint>, Vec<Error>) {
        let lookups = hosts.iter().map(|host| async move {
            let endpoint = |address| Endpoint { host: host.clone(), address };
            if host.is_socket() {
                return Ok(vec![endpoint(None)]);
            }
            let name = host.address.as_deref().unwrap_or(&host.name);
            let found = within(self.connect_timeout, lookup_host((name, host.port))).await;
            let found = found.map_err(|error| error.during(endpoint(None)))?;
            Ok(found.take(32).map(|address| endpoint(Some(address))).collect())
        });
        let (mut endpoints, mut errors) = (Vec::new(), Vec::new());
        for found in join_all(lookups).await {
            match found {
                Ok(found) => endpoints.extend(found),
                Err(error) => errors.push(error),
            }
        }
        (endpoints, errors)
    }

    pub(super) async fn open(
        &self,
        endpoint: &Endpoint,
        replication: bool,
    ) -> Result<(RawConnection, Peer)> {
        // A slow token service is not a slow database.
        let password = self.password_for(&endpoint.host).await?;
        let enter = |tls| self.enter(endpoint, password.as_ref(), tls, replication);
        within(self.connect_timeout, async {
            let (mode, dialled_at) = (self.tls.mode, Instant::now());
            let (mut connection, pid) = match enter(mode != Mode::Disable).await {
                // As libpq does, for a pg_hba.conf that has only hostnossl.
                Err(first)
                    if mode == Mode::Prefer
                        && (first.is(SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
                            || first.problem.reason == Reason::DatabaseTlsFailed) =>
                {
                    enter(false).await.map_err(|_| first)?
                }
                entered => entered?,
            };
            let (peer, real_pid) = identify(&mut connection, endpoint).await?;
            // Before any setting or lock, which behind a pooler would land on the application's connections.
            if real_pid != pid.to_string() {
                pooler::refuse(&mut connection, &self.application_name, dialled_at).await?;
            }
            let own = if replication { REPLICATION_SETTINGS } else { SQL_SETTINGS };
            let settings = format!(
                "SELECT pg_catalog.set_config(name, wanted, false) FROM (VALUES {SETTINGS}, {own})
                 AS ours (name, wanted) JOIN pg_catalog.pg_settings USING (name); {}",
                if replication { "" } else { shutdown::MARK }
            );
            connection.run(&settings).await?;
            Ok::<_, Error>((connection, peer))
        })
        .await
        .map_err(|error| self.with_token_remedy(error))
    }

    async fn enter(
        &self,
        endpoint: &Endpoint,
        password: Option<&Secret>,
        tls: bool,
        replication: bool,
    ) -> Result<(RawConnection, i32)> {
        let host = &endpoint.host;
        let (mut connection, binding) = match endpoint.address {
            None => {
                let path = format!("{}/.s.PGSQL.{}", host.name, host.port);
                (RawConnection::new(UnixStream::connect(path).await?), None)
            }
            Some(address) => {
                let (tcp, fixed_buffer) = socket::connect(address, replication).await?;
                let port = tcp.local_addr()?.port();
                let (mut connection, binding) = if tls {
                    self.tls.negotiate(tcp, &host.name).await?
                } else {
                    (RawConnection::new(tcp), None)
                };
                connection.fixed_buffer = fixed_buffer;
                connection.loopback_port = address.ip().is_loopback().then_some(port);
                (connection, binding)
            }
        };
        let pid = login(&mut connection, self, password, binding, replication).await?;
        Ok((connection, pid))
    }
}

/// Also gives the session's process id.
async fn identify(connection: &mut RawConnection, endpoint: &Endpoint) -> Result<(Peer, String)> {
    let [pid, standby, version, started, read_only] = connection
        .row(
            "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(),
                pg_catalog.current_setting('server_version_num'),
                extract(epoch FROM pg_catalog.pg_postmaster_start_time()),
                pg_catalog.current_setting('default_transaction_read_only')",
        )
        .await?;
    let version = version.parse::<u32>().map_err(Error::protocol)? / 10_000;
    if version < 14 {
        return Err(Error::new(
            Reason::UnsupportedServer,
            format!("the server is version {version}"),
        ));
    }
    let (standby, is_read_only) = (standby == "t", read_only == "on");
    Ok((Peer { endpoint: endpoint.clone(), version, standby, is_read_only, started }, pid))
}

fn only_primary((connection, peer): (RawConnection, Peer)) -> Result<(RawConnection, Peer)> {
    if peer.standby {
        return Err(Error::new(Reason::NoPrimary, "the server is a standby"));
    }
    // Someone has fenced the database, which is not for us to overrule.
    if peer.is_read_only {
        return Err(Error::new(Reason::DatabaseReadOnly, "default_transaction_read_only is on"));
    }
    Ok((connection, peer))
}

fn same_primary(opened: (RawConnection, Peer), beside: &Session) -> Result<(RawConnection, Peer)> {
    let (connection, peer) = only_primary(opened)?;
    if peer.started != beside.peer.started {
        let cause = format!("{} leads to more than one server", peer.endpoint);
        return Err(Error::new(Reason::NoPrimary, cause));
    }
    Ok((connection, peer))
}

/// Tells of every host, under the reason that says the most.
fn summarize(mut errors: Vec<Error>) -> Error {
    errors.sort_by_key(|error| match error.problem.reason {
        Reason::DatabaseUnreachable => 2,
        Reason::NoPrimary => 1,
        _ => 0,
    });
    let first = errors.first().map(|error| error.problem.clone());
    let mut problem = first.unwrap_or_else(|| Problem::new(Reason::DatabaseUnreachable, ""));
    let causes: Vec<_> = errors.into_iter().take(4).map(|error| error.problem.cause).collect();
    problem.cause = causes.join("; ");
    problem.into()
}
