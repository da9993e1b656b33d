//! The table that we make proves its own recovery, and its journal never gets in the application's way.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_postgres::{
    catalog,
    teardown::{self, Undelivered},
};
use outbox_tests::*;
use serde_json::json;

use crate::{dated::*, roles::as_operator, stage::*};

const TABLE_SQL: &str = include_str!("../../../deploy/examples/outbox.sql");
const JOURNAL_SQL: &str = include_str!("../../../deploy/examples/journal.sql");
const TRIGGERS: &str = "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'outbox_events'::regclass";
const ENTRIES: &str = "SELECT count(*) FROM outbox_events_journal WHERE kind <> 'start'";

async fn with_defaults(version: u32, table: Table) -> Result<Stage> {
    let mut stage = Stage::new(version, table).await?;
    stage.spec(json!({"delivery": null}));
    Ok(stage)
}

async fn halts_because(stage: &Stage, why: &str) -> Result<Relay> {
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::GapHalted).await?, why);
    Ok(relay)
}

#[tokio::test]
async fn a_recovery_follows_commit_order_whenever_the_application_takes_its_lock() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = with_defaults(version, Table::Created).await?;
        stage
            .migrate(
                "CREATE TABLE accounts (id int PRIMARY KEY); INSERT INTO accounts VALUES (1);
                 CREATE TABLE postings (account int REFERENCES accounts DEFERRABLE INITIALLY DEFERRED)",
            )
            .await?;
        stage.stop(stage.stream().await?).await?;
        let (slow, quick) = (stage.postgres.client().await?, stage.postgres.client().await?);
        let (lock, early) = ("SELECT FROM accounts FOR UPDATE", "SET CONSTRAINTS ALL IMMEDIATE");
        let waits = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)";

        // What the slow transaction does before its event, after it, and once the quick one has the lock.
        for (key, steps) in [
            ("a late lock", ["", "", lock]),
            ("immediate before", [early, "", lock]),
            ("immediate after", ["", early, lock]),
            ("a deferred foreign key", ["", "INSERT INTO postings VALUES (1)", ""]),
        ] {
            slow.batch_execute(&format!("BEGIN; {}", steps[0])).await?;
            stage.outbox.insert_payload(&slow, key, &json!({"rank": 2})).await?;
            slow.batch_execute(steps[1]).await?;
            quick.batch_execute(&format!("BEGIN; {lock}")).await?;
            stage.outbox.insert_payload(&quick, key, &json!({"rank": 1})).await?;
            tokio::try_join!(
                async { Ok(slow.batch_execute(&format!("{}; COMMIT", steps[2])).await?) },
                async {
                    stage.postgres.until(waits).await?;
                    anyhow::Ok(quick.batch_execute("COMMIT").await?)
                }
            )?;
        }
        stage.postgres.drop_slot(SLOT).await?;

        let report = stage.flows(&stage.start()?).await?;
        assert_eq!(stage.recovered().await?, 8);
        report.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_row_that_was_deleted_before_a_failover_halts_the_recovery_after_it() -> Result<()> {
    let mut stage = with_defaults(NEWEST_POSTGRES, Table::Created).await?;
    let mut standby = stage.standby("b", SlotSync::Off).await?;
    stage.stream_and_stop().await?;
    stage.write(5).await?;
    stage.migrate("DELETE FROM outbox_events WHERE seq = 12").await?;
    // Only the slot has that event now, so deleting the pipeline would wait.
    let (session, pipeline) = as_operator(&stage.manifest).await?;
    let undelivered =
        teardown::undelivered(&session, &pipeline, catalog::flushed(&session).await?).await?;
    assert!(
        matches!(undelivered, Undelivered::OnlyInSlot(why) if why.contains("deleted")),
        "{undelivered:?}"
    );
    standby.caught_up_with(&stage.postgres).await?;
    stage.fail_over(&mut standby).await?;

    assert_names(&Relay::check(&stage.manifest).await?.stdout, "deleted");
    let relay = halts_because(&stage, "deleted").await?;
    stage.task("recover", &relay.halted().await?).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_slot_that_still_has_a_deleted_event_is_kept() -> Result<()> {
    let stage = with_defaults(NEWEST_POSTGRES, Table::Created).await?;
    stage.stop(stage.stream().await?).await?;
    let id = stage.outbox.insert(&stage.postgres.client().await?, "key").await?;
    stage
        .migrate("DELETE FROM outbox_events; ALTER PUBLICATION orders SET (publish = 'insert')")
        .await?;

    let relay = halts_because(&stage, "deleted").await?;
    stage.task("recover", &relay.halted().await?).await?;
    assert_eq!(stage.flows(&relay).await?.phantom, [id]);
    Ok(())
}

#[tokio::test]
async fn an_event_that_is_deleted_before_there_is_a_slot_halts_the_first_start() -> Result<()> {
    let mut stage = with_defaults(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    lane.block();
    let relay = stage.start()?;
    stage.postgres.until("SELECT to_regclass('outbox_events') IS NOT NULL").await?;
    stage.write(5).await?;
    stage.migrate("DELETE FROM outbox_events WHERE seq = 2").await?;
    lane.heal();

    assert_names(&relay.stopped_by(Reason::GapHalted).await?, "before the pipeline had a slot");
    stage.task("recover", &relay.halted().await?).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_disabled_trigger_voids_the_proof_whatever_on_gap_says_and_is_mended() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    stage.stream_and_stop().await?;
    stage.migrate("ALTER TABLE outbox_events DISABLE TRIGGER USER").await?;
    stage.write(5).await?;
    stage.postgres.drop_slot(SLOT).await?;

    let relay = halts_because(&stage, "trigger was disabled").await?;
    stage
        .postgres
        .until("SELECT bool_and(tgenabled = 'A') FROM pg_trigger WHERE tgname = 'outbox_journal'")
        .await?;
    stage.task("recover", &relay.halted().await?).await?;
    stage.flows(&relay).await?.exactly_once()?;

    stage.stop(relay).await?;
    stage.write(5).await?;
    stage.postgres.drop_slot(SLOT).await?;
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn writes_need_no_grant_on_the_journal_and_outlast_whatever_happens_to_it() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = with_defaults(version, Table::Created).await?;
        stage.stop(stage.stream().await?).await?;
        stage.postgres.execute("CREATE ROLE writer; GRANT INSERT, UPDATE ON outbox_events TO writer").await?;
        let write = format!("{} UPDATE outbox_events SET headers = '{{}}';", insert(&stage.outbox, [0], 2));
        let (client, mut entries) = (stage.postgres.superuser().await?, 0);

        for (damage, is_recorded) in [
            ("", true),
            ("DROP SCHEMA outbox_operator CASCADE", true),
            ("ALTER TABLE outbox_events RENAME tx TO renamed", true),
            ("ALTER TABLE outbox_events_journal ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", false),
            ("ALTER TABLE outbox_events_journal DISABLE ROW LEVEL SECURITY, OWNER TO postgres", false),
            ("GRANT INSERT ON outbox_events_journal TO app", true),
            ("ALTER TABLE outbox_events_journal OWNER TO app; ALTER FUNCTION outbox_events_journal OWNER TO writer", false),
        ] {
            client.batch_execute(&format!("{damage}; SET ROLE writer; {write} RESET ROLE")).await?;
            let before = std::mem::replace(&mut entries, stage.postgres.value::<i64>(ENTRIES).await?);
            assert_eq!(entries > before, is_recorded, "{damage}");
        }
        let restore = "ALTER FUNCTION outbox_events_journal OWNER TO app";
        // A deferred trigger on the table itself would refuse these.
        let migration = format!("{write} ALTER TABLE outbox_events ADD extra int; TRUNCATE outbox_events");
        let read_only = format!("BEGIN; {write} SET TRANSACTION READ ONLY; COMMIT");
        for sql in [restore, &read_only, &migration, "DROP TABLE outbox_events_journal", &write] {
            client.batch_execute(sql).await?;
        }
        assert_eq!(stage.rows("outbox_events").await?, 2);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_new_owner_of_the_table_can_add_partitions() -> Result<()> {
    let stage = with_defaults(NEWEST_POSTGRES, Table::Created).await?;
    let _relay = stage.stream().await?;
    let give_away = "CREATE ROLE migrator; GRANT CREATE ON SCHEMA public TO migrator;
        ALTER TABLE outbox_events OWNER TO migrator; GRANT ALL ON outbox_events TO app";
    stage.postgres.execute(give_away).await?;

    stage
        .postgres
        .until("SELECT has_function_privilege('migrator', 'outbox_events_journal()', 'EXECUTE')")
        .await?;
    let add = format!(
        "SET ROLE migrator; CREATE TABLE old PARTITION OF outbox_events {}",
        bounds(-9, -8)
    );
    stage.postgres.execute(&add).await
}

#[tokio::test]
async fn a_journal_that_a_subscriber_would_stop_at_waits_for_the_documented_script() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = with_defaults(version, Table::Created).await?;
        stage.migrate(TABLE_SQL.split("-- The journal").next().unwrap()).await?;
        stage.postgres.execute("CREATE PUBLICATION everything FOR ALL TABLES").await?;
        stage
            .postgres
            .execute("SELECT pg_create_logical_replication_slot('subscriber', 'pgoutput')")
            .await?;
        let relay = stage.stream().await?;
        says(&relay, Reason::JournalMissing, "publication everything").await?;
        assert!(!stage.has("outbox_events_journal").await?);

        // As a superuser, and twice.
        for _ in 0..2 {
            stage.postgres.execute(JOURNAL_SQL).await?;
        }
        says(&relay, Reason::PartitionsAhead, "").await?;
        stage.write(5).await?;
        stage.postgres.until(&format!("SELECT ({ENTRIES}) = 0")).await
    })
    .await
}

#[tokio::test]
async fn entries_go_once_every_pipeline_has_delivered_them() -> Result<()> {
    let stage = with_defaults(NEWEST_POSTGRES, Table::Created).await?;
    let relay = stage.stream().await?;
    let elsewhere = json!({"record": {"topic": unique("copies")}, "kafka": {"createTopics": {}}});
    let sibling = stage.sibling("copies", elsewhere);
    let other = Relay::start(&sibling)?;
    other.ready().await?;
    stage.write(1).await?;
    stage.postgres.until(&format!("SELECT ({ENTRIES}) = 0")).await?;

    other.terminate().await?;
    stage.write(1).await?;
    // As many as take several strides to walk through.
    stage.migrate("INSERT INTO outbox_events_journal (kind) SELECT 'overtaken' FROM generate_series(1, 100000)").await?;
    stage.checkpointed().await?;
    stage.postgres.until("SELECT EXISTS (SELECT FROM outbox_operator.upkeep WHERE notes -> 'trimming' <> 'null')").await?;
    assert_eq!(stage.postgres.value::<i64>(ENTRIES).await?, 100_002);

    let _other = Relay::start(&sibling)?;
    stage.postgres.until(&format!("SELECT ({ENTRIES}) = 0")).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_table_of_our_shape_gets_its_journal_unasked_and_no_insert_waits_long() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = with_defaults(version, Table::Created).await?;
        stage.migrate(TABLE_SQL.split("-- The journal").next().unwrap()).await?;
        let writer = stage.postgres.client().await?;
        writer.batch_execute("BEGIN; LOCK outbox_events IN ROW EXCLUSIVE MODE").await?;
        let probe = Probe::start(&stage, &insert(&stage.outbox, [0], 1)).await?;

        let relay = stage.stream().await?;
        says(&relay, Reason::JournalMissing, "gave way").await?;
        writer.batch_execute("COMMIT").await?;
        says(&relay, Reason::PartitionsAhead, "").await?;
        probe.finish().await?;

        stage.stop(relay).await?;
        stage.write(10).await?;
        stage.postgres.drop_slot(SLOT).await?;
        stage.flows(&stage.start()?).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn any_other_table_gets_no_trigger_and_halts_until_it_is_given_the_documented_journal()
-> Result<()> {
    let mut stage = with_defaults(NEWEST_POSTGRES, Table::Own).await?;
    stage.spec(json!({"outbox": {"create": true}}));
    stage.stream_and_stop().await?;
    assert_eq!(stage.postgres.value::<i64>(TRIGGERS).await?, 0);
    stage.postgres.drop_slot(SLOT).await?;
    let relay = halts_because(&stage, "no journal").await?;
    stage.task("recover", &relay.halted().await?).await?;
    stage.stop(relay).await?;

    stage.spec(json!({"outbox": {"create": false}}));
    let add_tx = JOURNAL_SQL.lines().filter_map(|line| line.strip_prefix("--   "));
    stage.migrate(&(String::from_iter(add_tx) + JOURNAL_SQL)).await?;
    stage.stop(stage.stream().await?).await?;
    stage.write(10).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let relay = stage.start()?;
    stage.flows(&relay).await?.exactly_once()?;
    stage.postgres.until(&format!("SELECT ({ENTRIES}) = 0")).await
}
