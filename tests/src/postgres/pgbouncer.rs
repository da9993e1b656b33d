//! A pooler in front of a server.

use anyhow::Result;

use super::{Postgres, connect, unprivileged};
use crate::{Port, Process, Scratch, host, tools};

/// PgBouncer in transaction mode, for the role and database `app`.
///
/// Named prepared statements do not survive its pooling: use `simple_query` or `query_typed`.
#[derive(Debug)]
pub struct PgBouncer {
    process: Process,
    port: Port,
    _scratch: Scratch,
}

impl PgBouncer {
    pub async fn start(server: &Postgres) -> Result<Self> {
        let (port, scratch) = (Port::reserve()?, Scratch::new("pgbouncer")?);
        let users = scratch.write("users", format!(r#""app" "{}""#, Postgres::PASSWORD))?;
        let configuration = format!(
            "[databases]\n\
             app = host={host} port={server_port}\n\
             [pgbouncer]\n\
             listen_addr = {host}\n\
             listen_port = {port}\n\
             unix_socket_dir =\n\
             pool_mode = transaction\n\
             auth_type = scram-sha-256\n\
             auth_file = {users}\n",
            host = host(),
            server_port = server.address().port(),
            port = port.address().port(),
            users = users.display(),
        );
        let mut command = unprivileged(&tools::program("pgbouncer").await?);
        command.arg(scratch.write("pgbouncer.ini", configuration)?);
        let process = Process::spawn("PgBouncer", &mut command, &scratch.join("log"))?;
        let pooler = Self { process, port, _scratch: scratch };
        let uri = pooler.uri();
        pooler.process.until("it takes connections", || connect(&uri)).await?;
        Ok(pooler)
    }

    pub fn uri(&self) -> String {
        Postgres::uri_at(&[self.port.address()])
    }
}
