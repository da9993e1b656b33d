//! A major upgrade.

use std::fs;

use anyhow::Result;

use super::{Postgres, data};
use crate::process::run;
use crate::tools;

impl Postgres {
    /// Stops this server, runs `pg_upgrade`, and starts the new one at the same address.
    pub async fn upgrade(&mut self, version: u32) -> Result<()> {
        let programs = tools::postgres(version).await?;
        self.stop().await?;
        let (old, new) = (self.scratch.join(format!("data-{}", self.version)), self.data());
        fs::rename(&new, &old)?;
        // Both must agree, and 18 changed the default.
        let options: &[&str] =
            if self.version < 18 && version >= 18 { &["--no-data-checksums"] } else { &[] };
        data::initdb(&programs, &new, options).await?;
        self.configure()?;
        for data in [&old, &new] {
            fs::write(data.join("pg_hba.conf"), "local all postgres trust\n")?;
        }
        let old_programs = std::mem::replace(&mut self.programs, programs);
        let mut command = self.program("pg_upgrade");
        command.args(["--username=postgres", "--no-sync", "--link"]);
        command.arg("--old-bindir").arg(old_programs).arg("--new-bindir").arg(&self.programs);
        command.arg("--old-datadir").arg(old).arg("--new-datadir").arg(new);
        // Its sockets and logs go there.
        run(command.current_dir(self.scratch.path())).await?;
        self.version = version;
        self.configure()?;
        self.start_again().await
    }
}
