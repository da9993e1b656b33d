//! Physical backups and dumps. Neither holds replication slots.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::{Postgres, connect, data};
use crate::Scratch;
use crate::process::run;

/// A copy of a whole server, from `pg_basebackup`.
#[derive(Debug)]
pub struct Backup(Scratch);

/// The database `app`, from `pg_dump`.
#[derive(Debug)]
pub struct Dump(Scratch);

impl Postgres {
    pub async fn backup(&self) -> Result<Backup> {
        let scratch = Scratch::new("backup")?;
        self.base_backup(&scratch.join("data")).await?;
        Ok(Backup(scratch))
    }

    /// Crashes this server if it runs, and starts the backup in its place, on the same timeline.
    pub async fn restore(&mut self, backup: &Backup) -> Result<()> {
        self.destroy().await?;
        data::copy(&backup.0.join("data"), &self.data()).await?;
        self.start_again().await
    }

    pub async fn dump(&self) -> Result<Dump> {
        let scratch = Scratch::new("dump")?;
        let mut command = self.program("pg_dump");
        command.args(["--format=custom", "--no-sync", "--file"]).arg(scratch.join("dump"));
        run(command.arg(self.superuser_uri())).await?;
        Ok(Dump(scratch))
    }

    /// Crashes this server if it runs, and starts a newly initialized one in its place, with the
    /// dump loaded. Until the dump is whole, only the superuser can connect.
    pub async fn restore_dump(&mut self, dump: &Dump) -> Result<()> {
        self.destroy().await?;
        data::initialize(&self.programs, &self.data()).await?;
        self.configure()?;
        let rules = fs::read(self.data().join("pg_hba.conf"))?;
        self.write_hba("")?;
        self.start_again().await?;
        self.load_dump(dump).await?;
        fs::write(self.data().join("pg_hba.conf"), rules)?;
        self.reload().await
    }

    /// Drops the database `app`, which fails if anyone is connected, and makes an empty one.
    pub async fn empty_database(&self) -> Result<()> {
        let uri = self.superuser_uri();
        let client = connect(&format!("{}postgres", uri.trim_end_matches("app"))).await?;
        client.batch_execute("DROP DATABASE app").await?;
        Ok(client.batch_execute("CREATE DATABASE app OWNER app").await?)
    }

    /// Fails if anything in the database `app` is in the dump's way.
    pub async fn load_dump(&self, dump: &Dump) -> Result<()> {
        let mut command = self.program("pg_restore");
        command.args(["--exit-on-error", "--dbname", &self.superuser_uri()]);
        run(command.arg(dump.0.join("dump"))).await.map(drop)
    }

    pub(super) async fn base_backup(&self, to: &Path) -> Result<()> {
        let mut command = self.program("pg_basebackup");
        command.args(["--checkpoint=fast", "--no-sync", "--no-manifest"]);
        command.args(["--dbname", &self.superuser_uri(), "--pgdata"]).arg(to);
        run(&mut command).await.map(drop)
    }

    async fn destroy(&mut self) -> Result<()> {
        if self.process.is_some() {
            self.crash().await?;
        }
        Ok(fs::remove_dir_all(self.data())?)
    }
}
