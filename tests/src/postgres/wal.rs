//! Filling the WAL, and acting on slots behind their owner's back.

use anyhow::{Result, ensure};
use postgres_protocol::escape::escape_literal;

use super::{Postgres, connect};
use crate::process::run;

impl Postgres {
    /// How far the WAL has been written.
    pub async fn wal_position(&self) -> Result<String> {
        self.value("SELECT pg_current_wal_lsn()::text").await
    }

    /// Writes a little more than `megabytes` of WAL, by way of the table `noise` in `database`.
    pub async fn write_wal(&self, database: &str, megabytes: u32) -> Result<()> {
        let client = connect(&format!("{}?dbname={database}", self.superuser_uri())).await?;
        // A vacuum would write as much WAL again, at a time of its own choosing.
        let table =
            "CREATE TABLE IF NOT EXISTS noise (filler text) WITH (autovacuum_enabled = off)";
        client.batch_execute(table).await?;
        for _ in 0..megabytes {
            let insert = "INSERT INTO noise SELECT repeat('x', 1024) FROM generate_series(1, 1024)";
            client.batch_execute(insert).await?;
        }
        Ok(())
    }

    /// Like [`until`](Self::until), for what comes with checkpoints: WAL freed, or a slot invalidated.
    pub async fn checkpoint_until(&self, query: &str) -> Result<()> {
        self.running()?
            .until(query, || async {
                self.execute("CHECKPOINT").await?;
                ensure!(self.value::<Option<bool>>(query).await? == Some(true), "it is not true");
                Ok(())
            })
            .await
    }

    /// Ends the connection that reads a slot, if there is one, and drops the slot.
    pub async fn drop_slot(&self, name: &str) -> Result<()> {
        let name = escape_literal(name);
        let drop = format!(
            "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots
             WHERE slot_name = {name};
             SELECT pg_drop_replication_slot({name})"
        );
        self.running()?.until("the slot is dropped", || self.execute(&drop)).await
    }

    /// Restarts as a server whose 32-bit transaction ids have wrapped around. It must have no slots.
    pub async fn age(&mut self) -> Result<()> {
        self.stop().await?;
        run(self.program("pg_resetwal").arg("--epoch=3").arg(self.data())).await?;
        self.start_again().await
    }
}
