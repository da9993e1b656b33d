//! Partitions are made ahead, and the application never notices.

use anyhow::{Result, ensure};
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::{dated::*, stage::*};

const DEFAULT: &str = "CREATE TABLE outbox_events_default PARTITION OF outbox_events DEFAULT;";

#[tokio::test]
async fn after_an_outage_strays_stay_where_they_are_and_later_partitions_are_made() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        stage.stop(stage.stream().await?).await?;
        let prepared: Vec<String> = (0..=7).map(partition).collect();
        stage.migrate(&format!("DROP TABLE {}", prepared.join(", "))).await?;
        stage.write_on([0, 3], 5).await?;

        let check = Relay::check(&stage.manifest).await?;
        assert!(check.status.success(), "{check:?}");
        assert_names(&check.stdout, format!(r#"ATTACH PARTITION "public"."{}""#, partition(7)));
        assert!(!stage.has(&partition(7)).await?);

        let (relay, second) = (stage.start()?, stage.start()?);
        let reach = format!("partitions reach {}T00:00:00Z", day(8));
        let message = says(&relay, Reason::StrayRows, &reach).await?;
        assert_names(&message, "outbox_events_default");
        assert_names(&message, format!("no partition from {}T00:00:00Z to {}T", day(3), day(4)));

        stage.write_on(0..=7, 1).await?;
        assert_eq!(stage.rows("outbox_events_default").await?, 12);
        assert!(!stage.postgres.log().contains("already exists"), "{}", second.log());
        assert!(!stage.postgres.log().contains("would be violated"));
        stage.delivered().await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn maintenance_gives_way_to_a_long_select_and_tries_again() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.stop(stage.stream().await?).await?;
        stage.add_partitions([-5]).await?;
        let reader = stage.postgres.client().await?;
        reader.batch_execute("BEGIN; SELECT count(*) FROM outbox_events").await?;
        // One row goes to a partition, and one to the default.
        let probe = Probe::start(&stage, &insert(&stage.outbox, [0, 99], 1)).await?;

        stage.spec(json!({"outbox": {"partitions": {"ahead": "9d"}, "retention": "1d"}}));
        let relay = stage.stream().await?;
        let message = says(&relay, Reason::PartitionsBehind, "could not drop").await?;
        assert_names(&message, partition(8));
        probe.finish().await?;

        reader.batch_execute("COMMIT").await?;
        says(&relay, Reason::PartitionsAhead, &day(10)).await?;
        assert!(!stage.has(&partition(-5)).await?);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn attaching_a_range_in_use_fails_no_insert() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::bare(version, json!({"partitions": {"ahead": "1d"}})).await?;
        stage.migrate(&(own_table("outbox_events", "timestamptz") + DEFAULT)).await?;
        slow_down_attaching(&stage, "0.01").await?;

        let probe = Probe::start(&stage, &insert(&stage.outbox, [0], 1)).await?;
        let relay = stage.stream().await?;
        says(&relay, Reason::PartitionsAhead, &day(2)).await?;
        probe.finish().await?;
        stage.stop(relay).await?;

        // This application writes into the future as well.
        stage.write_on([99], 1).await?;
        let probe = Probe::start(&stage, &insert(&stage.outbox, 2..=4, 1)).await?;
        stage.spec(json!({"outbox": {"partitions": {"ahead": "4d"}}}));
        says(&stage.start()?, Reason::StrayRows, &format!("reach {}", day(5))).await?;
        probe.finish().await
    })
    .await
}

#[tokio::test]
async fn an_open_insert_keeps_back_no_partition_that_is_well_ahead() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.stop(stage.stream().await?).await?;
        stage.write_on([-5], 1).await?;
        let writer = stage.postgres.client().await?;
        writer.batch_execute(&format!("BEGIN; {}", insert(&stage.outbox, [0], 1))).await?;

        stage.spec(json!({"outbox": {"partitions": {"ahead": "9d"}}}));
        let relay = stage.start()?;
        says(&relay, Reason::StrayRows, &format!("reach {}", day(10))).await?;
        writer.batch_execute(&format!("{} COMMIT", insert(&stage.outbox, [9], 1))).await?;
        assert_eq!(stage.rows(&partition(9)).await?, 1);
        stage.delivered().await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_scan_of_the_default_partition_that_does_not_fit_is_given_up_and_explained() -> Result<()>
{
    on_each_postgres(async |version| {
        let outbox = json!({"partitions": {}, "existingRows": "Publish"});
        let stage = Stage::bare(version, outbox).await?;
        stage.migrate(&(own_table("outbox_events", "timestamptz") + DEFAULT)).await?;
        stage.write_on([0], 5).await?;
        let attached = "SELECT count(*) FROM pg_inherits WHERE inhrelid = ''public.outbox_events_default''::regclass";
        slow_down_attaching(&stage, &format!("1.5 * ({attached})")).await?;

        let probe = Probe::start(&stage, &insert(&stage.outbox, [0], 1)).await?;
        let relay = stage.stream().await?;
        let message = says(&relay, Reason::PartitionsBehind, "cannot be scanned").await?;
        assert!(!stage.has(&partition(1)).await?);
        probe.finish().await?;
        stage.delivered().await?.exactly_once()?;

        let (_, remedy) = message.split_once("run: ").unwrap();
        eventually("the remedy gets its lock", DEADLINE, || stage.migrate(remedy)).await?;
        says(&relay, Reason::PartitionsAhead, &day(8)).await?;
        stage.delivered_and_removed(5).await?.exactly_once()
    })
    .await
}

/// Has each `ATTACH` keep its locks for longer, as the scan of a large default partition does.
async fn slow_down_attaching(stage: &Stage, seconds: &str) -> Result<()> {
    let trigger = format!(
        "CREATE FUNCTION linger() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep({seconds}); END';
         CREATE EVENT TRIGGER linger ON ddl_command_end WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION linger()"
    );
    stage.postgres.execute(&trigger).await
}

#[tokio::test]
async fn own_tables_of_each_time_type_get_partitions_around_those_of_another_shape() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::bare(version, json!({"retention": "1d"})).await?;
        let habits = "ALTER ROLE app SET timezone = 'America/New_York'; ALTER ROLE app SET datestyle = 'SQL, DMY'";
        stage.postgres.execute(habits).await?;
        let scenario = async |time_type: &str, interval: &str, count: i64| {
            let name = format!("\"It's $$ {time_type}\"");
            let outbox = Outbox { table: name.clone(), ..Outbox::unique("own") };
            stage.kafka.create_topic(&outbox.topic(), 1, &[]).await?;
            let part = |suffix: &str, bounds: String| {
                format!("CREATE TABLE {time_type}_{suffix} PARTITION OF {name} {bounds};")
            };
            let migration = [
                own_table(&name, time_type),
                part("archive", format!("FOR VALUES FROM (MINVALUE) TO ('{} 00:00+00')", day(-9))),
                part("expired", bounds(-9, -8)),
                part("long", bounds(1, 3).replace("00:00+00", "05:30+00")),
            ];
            stage.migrate(&migration.concat()).await?;

            let partitions = json!({"interval": interval, "ahead": "4d"});
            let spec = json!({"outbox": {"table": name, "partitions": partitions}});
            let relay = Relay::start(&stage.sibling(&format!("by_{time_type}"), spec))?;
            says(&relay, Reason::PartitionsAhead, &format!("{time_type}_archive")).await?;
            stage.loses(&format!("{time_type}_expired")).await?;

            // With no default partition, a hole would fail this.
            let client = stage.postgres.superuser().await?;
            let fill = format!(
                "INSERT INTO {name} SELECT gen_random_uuid(), time, '{}', 'key', 'Created', '{{}}'
                 FROM generate_series(now(), now() + '95 h', '10 min') time",
                outbox.aggregate_type
            );
            client.batch_execute(&fill).await?;
            let used = format!("SELECT count(DISTINCT tableoid) FROM {name}");
            let used: i64 = stage.postgres.value(&used).await?;
            ensure!((count..=count + 2).contains(&used), "{time_type} has {used} partitions in use");
            assert!(stage.has(&format!("{time_type}_archive")).await?);
            outbox.delivered(&client, &stage.kafka).await?.exactly_once()
        };
        tokio::try_join!(
            scenario("timestamptz", "Hour", 49),
            scenario("timestamp", "Day", 5),
            scenario("date", "Day", 3)
        )
        .map(drop)
    })
    .await
}

#[tokio::test]
async fn a_table_partitioned_in_another_way_is_delivered_and_left_alone() -> Result<()> {
    let stage = Stage::bare(NEWEST_POSTGRES, json!({"partitions": {}, "retention": "1s"})).await?;
    let table = own_table("outbox_events", "timestamptz")
        .replace("RANGE (created_at)", "LIST (aggregate_id)");
    stage.migrate(&(table + DEFAULT)).await?;

    let relay = stage.start()?;
    says(&relay, Reason::ShapeUnsupported, "not partitioned by range").await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn the_example_migration_may_come_later_and_makes_the_table_that_we_would() -> Result<()> {
    on_each_postgres(async |version| {
        let (migrated, created) = tokio::try_join!(
            Stage::bare(version, json!({"partitions": {}})),
            Stage::new(version, Table::Created)
        )?;
        let (relay, _creator) = (migrated.start()?, created.stream().await?);
        relay.stopped_by(Reason::TableMissing).await?;

        let ddl = include_str!("../../../deploy/examples/outbox.sql");
        let rows = insert(&migrated.outbox, [0], 20);
        migrated.migrate(&format!("SET timezone = 'Asia/Tokyo'; {ddl} {rows}")).await?;
        says(&relay, Reason::PartitionsAhead, &day(8)).await?;
        migrated.flows(&relay).await?.exactly_once()?;

        assert_eq!(definition(&migrated)?, definition(&created)?);
        Ok(())
    })
    .await
}

/// The table and its partitions, as `pg_dump` writes them.
fn definition(stage: &Stage) -> Result<Vec<String>> {
    let mut dump = stage.postgres.program("pg_dump");
    let output =
        dump.args(["-s", "-t", "outbox_events*", &stage.postgres.superuser_uri()]).output()?;
    let text = String::from_utf8(output.stdout)?;
    ensure!(text.contains("CREATE TABLE"), "{}", String::from_utf8_lossy(&output.stderr));
    // The lines for psql hold a random key.
    Ok(text.lines().filter(|line| !line.starts_with('\\')).map(String::from).collect())
}
