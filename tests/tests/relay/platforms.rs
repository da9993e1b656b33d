//! Ordinary PostgreSQL with the marks and quirks of managed services. No test meets a real one.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::{ConditionStatus, ConditionType};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

const AURORA: &str = "CREATE FUNCTION pg_catalog.aurora_version() RETURNS text RETURN '18'";

impl Stage {
    /// Has `pg_settings` list `setting`, as it does where a service has built that in.
    pub async fn mark_with(&self, setting: &str) -> Result<()> {
        let view = format!(
            r#"SET allow_system_table_mods = on;
            CREATE OR REPLACE VIEW pg_catalog.pg_settings AS SELECT * FROM pg_show_all_settings()
                UNION ALL SELECT * FROM json_populate_record(NULL::pg_settings, '{{"name": "{setting}"}}')"#
        );
        self.postgres.execute(&view).await
    }

    async fn checked(&self) -> Result<String> {
        let Finished { stdout, stderr, .. } = Relay::check(&self.manifest).await?;
        Ok(stdout + &stderr)
    }
}

#[tokio::test]
async fn no_condition_asks_for_what_a_service_forbids() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.mark_with("rds.extensions").await?;
    let relay = stage.stream().await?;
    let halts = relay.reports(ConditionType::FailoverSafe, Reason::PlatformUnverified).await?;
    assert_eq!(halts.status, ConditionStatus::Unknown);
    assert_names(&halts.message, "RDS looks after failover");
    stage.stop(relay).await?;

    stage.recover_gaps();
    stage.postgres.execute(AURORA).await?;
    for (setting, failover, wal) in [
        ("rds.extensions", "PlatformFailsOver: Aurora", "WalUncapped"),
        ("cloudsql.logical_decoding", "PlatformFailsOver: Cloud SQL", "WalUncapped"),
        ("alloydb.logical_decoding", "PlatformFailsOver: AlloyDB", "WalUncapped"),
        ("supautils.reserved_roles", "PlatformFailsOver: Supabase", "WalUncapped"),
        ("neon.timeline_id", "PlatformFailsOver: Neon", "WalCapUnavailable"),
        ("azure.extensions", "Turn on high availability", "WalCapUnavailable"),
    ] {
        stage.mark_with(setting).await?;
        let checked = stage.checked().await?;
        assert_names(&checked, failover);
        assert_names(&checked, wal);
    }
    // Azure's standby streams, and takes no connections.
    let _standby = stage.postgres.standby("azure_standby", SlotSync::Off).await?;
    assert_names(&stage.checked().await?, "PlatformFailsOver: Azure");
    Ok(())
}

/// A standby stands in for Neon's storage. Only its slot tells that it is the one which commits wait for.
#[tokio::test]
async fn events_wait_for_neons_storage_which_is_no_standby() -> Result<()> {
    let local = [("synchronous_commit", "local")];
    let mut stage = Stage::with_settings(NEWEST_POSTGRES, Table::Created, &local).await?;
    stage.recover_gaps();
    stage.mark_with("neon.timeline_id").await?;
    stage.postgres.execute("REVOKE pg_read_all_stats FROM app").await?;
    let mut storage = stage.postgres.standby("wal_proposer_slot", SlotSync::Off).await?;
    stage.postgres.set("synchronous_standby_names", "walproposer").await?;
    let relay = stage.start()?;
    stage.flows(&relay).await?;
    relay.reports(ConditionType::FailoverSafe, Reason::PlatformFailsOver).await?;

    storage.stop().await?;
    stage.write(1).await?;
    relay.stopped_by(Reason::WaitingForStandby).await?;
    storage.start_again().await?;
    stage.flows(&relay).await?.exactly_once()?;
    stage.stop(relay).await?;

    stage.spec(json!({"postgres": {"standbys": {"quorum": 1}}}));
    stage.write(1).await?;
    assert_names(&stage.start()?.stopped_by(Reason::WaitingForStandby).await?, "quorum to 0");
    Ok(())
}

#[tokio::test]
async fn aurora_gives_no_wal_position_until_wal_level_is_logical() -> Result<()> {
    let stage =
        Stage::with_settings(NEWEST_POSTGRES, Table::Created, &[("wal_level", "replica")]).await?;
    stage.mark_with("rds.extensions").await?;
    stage.postgres.execute(AURORA).await?;
    for function in ["pg_current_wal_lsn", "pg_current_wal_insert_lsn", "pg_current_wal_flush_lsn"]
    {
        let fail = format!(
            "ALTER FUNCTION {function} RENAME TO old_{function};
             CREATE FUNCTION pg_catalog.{function}() RETURNS pg_lsn LANGUAGE plpgsql AS 'BEGIN RAISE feature_not_supported; END'"
        );
        stage.postgres.execute(&fail).await?;
    }
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::WalLevelNotLogical).await?, "cluster's parameter group");
    assert_names(&stage.checked().await?, "WalLevelNotLogical");
    Ok(())
}

#[tokio::test]
async fn a_restored_server_streams_without_its_timelines_history_file() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
    let mut standby = stage.standby("b", SlotSync::Off).await?;
    stage.fail_over(&mut standby).await?;
    std::fs::remove_file(stage.postgres.data().join("pg_wal/00000002.history"))?;
    stage.flows(&stage.start()?).await?.exactly_once()
}
