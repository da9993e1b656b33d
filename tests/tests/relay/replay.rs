//! A time range is sent again, in order and with its ids, while live events flow.

use anyhow::Result;
use outbox_crds::RESEND_HEADER;
use outbox_tests::*;
use serde_json::json;

use crate::{bad_events::payload_of, dated::*, stage::*};

const EVER: &str = "--from=1970-01-01T00:00:00Z";

impl Stage {
    async fn replay(&self, arguments: &[&str]) -> Result<Finished> {
        Relay::task(&self.manifest, &[&["replay"], arguments].concat()).await
    }

    async fn replayed(&self, topic: &str) -> Result<Vec<Record>> {
        let mut records = self.kafka.read(topic).await?;
        records.retain(|record| record.header(RESEND_HEADER) == Some("replay"));
        Ok(records)
    }

    async fn task_has(&self, name: &str, condition: &str) -> Result<()> {
        self.postgres
            .until(&format!("SELECT {condition} FROM outbox_operator.tasks WHERE name = '{name}'"))
            .await
    }
}

#[tokio::test]
async fn a_deleted_topic_gets_its_events_back_and_the_same_request_repeats_nothing() -> Result<()> {
    // The topic is made again by a person, and by the relay.
    let scenario = async |guarantee: &str, by_hand: bool| {
        let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
        stage.spec(json!({
            "kafka": {"createTopics": {"partitions": 3}}, "delivery": {"guarantee": guarantee},
        }));
        let (relay, topic) = (stage.stream().await?, stage.outbox.topic());
        stage.write_on([-3, -2], 5).await?;
        stage.write(5000).await?;
        stage.delivered().await?.exactly_once()?;

        stage.kafka.delete_topic(&topic).await?;
        if by_hand {
            stage.kafka.create_topic(&topic, 3, &[]).await?;
        }
        let to = format!("--to={}", jiff::Timestamp::now());
        let writers = stage.load();
        let from = format!("--from={}T12:00:00Z", day(-2));
        for again in [false, true] {
            let finished = stage.replay(&[&from, &to]).await?;
            assert_names(&finished.stdout, "5005 events sent");
            assert_eq!(finished.stderr.contains("has ended before"), again, "{finished:?}");
        }
        stage.replay(&[EVER, &format!("--to={}T12:00:00Z", day(-2))]).await?;
        writers.stop().await?;
        assert_eq!(stage.replayed(&topic).await?.len(), 5010);
        let report = stage.flows(&relay).await?;
        if guarantee == "AtLeastOnce" {
            return report.at_least_once();
        }
        report.exactly_once()?;
        let (first, since) = (5010, stage.records().await?.len());
        relay.measures("events_total", |count| count == (first + since) as f64).await.map(drop)
    };
    // A Kafka transaction for a topic that stays away has to time out, which is slow.
    for &by_hand in scale(&[true][..], &[true, false]) {
        tokio::try_join!(scenario("AtLeastOnce", !by_hand), scenario("ExactlyOnce", by_hand))?;
    }
    Ok(())
}

#[tokio::test]
async fn a_replay_holds_no_lock_and_outlasts_a_rewrite_and_a_takeover() -> Result<()> {
    const EVENTS: usize = 12_000;
    on_each_postgres(async |version| {
        let mut stage = Stage::bare(version, json!({"existingRows": "Skip"})).await?;
        let guarantee = if version == NEWEST_POSTGRES { "ExactlyOnce" } else { "AtLeastOnce" };
        stage.spec(json!({"delivery": {"guarantee": guarantee}}));
        // No index, and times that tie, are not in the order of storage, and have no zone.
        stage
            .migrate(&format!(
                "CREATE TABLE outbox_events (id text, created_at timestamp DEFAULT now(),
                    aggregate_type text, aggregate_id text, event_type text, payload jsonb);
                 INSERT INTO outbox_events SELECT 'it''s ' || n, '2001-01-01'::timestamp + n / 70 * interval '1 s',
                    '{}', 'old-' || n % 8, 'Created', jsonb_build_object('rank', n, 'padding', repeat('x', 200))
                 FROM generate_series(1, 2 * {EVENTS}) n ORDER BY md5((n / 70)::text), n;
                 DELETE FROM outbox_events WHERE (payload -> 'rank')::int % 2 = 0",
                stage.outbox.aggregate_type
            ))
            .await?;
        let direct = stage.manifest.clone();
        let lane = stage.kafka_lane().await?;
        let (first, second) = (stage.stream().await?, Relay::start(&direct)?);
        let writers = stage.load();
        lane.throttle(1 << 20);

        let trouble = async {
            stage.task_has("old", "events > 1000").await?;
            lane.freeze();
            let client = stage.postgres.client().await?;
            client.batch_execute("SET lock_timeout = '3s'").await?;
            client.batch_execute("VACUUM FULL outbox_events").await?;
            lane.heal();
            lane.throttle(1 << 20);
            stage.task_has("old", "events BETWEEN 5000 AND 10000").await?;
            first.kill().await
        };
        let arguments = ["--name=old", EVER, "--to=2002-01-01T00:00:00Z"];
        let (finished, ()) = tokio::try_join!(stage.replay(&arguments), trouble)?;
        assert!(finished.status.success() && !finished.stdout.contains("removed"), "{finished:?}");
        writers.stop().await?;
        stage.flows(&second).await?.at_least_once()?;
        // One page for the kill, and the events of one time for the rewrite.
        let repeats = stage.replayed(&stage.outbox.topic()).await?.len() - EVENTS;
        assert!(repeats <= 1000 + 35, "{repeats} were repeated");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn one_key_goes_to_a_topic_that_comes_later_and_what_is_not_sent_is_named() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.spec(json!({
        "outbox": {"retention": "30d"},
        "record": {"key": "$(event_type)'$(aggregate_id)"},
        "kafka": {"createTopics": {"replicationFactor": 3}},
    }));
    let (outbox, client) = (&stage.outbox, stage.postgres.client().await?);
    let relay = stage.stream().await?;
    stage.write(20).await?;
    let mut ids = Vec::new();
    for bytes in [10, 30_000, 10].into_iter().chain([10; 17]) {
        ids.push(outbox.insert_payload(&client, "é", &payload_of(bytes)).await?);
    }
    let (topic, bad, removed) = (unique("copy"), ids.remove(1), ids.pop().unwrap());

    let mend = async {
        stage.task_has("one", "message LIKE 'TopicMissing%'").await?;
        // A replay that waits holds up no live event.
        stage.write(8).await?;
        stage.kafka.wait_for(&outbox.topic(), 48).await?;
        relay.ready().await?;
        stage.migrate(&format!("DELETE FROM outbox_events WHERE id = '{removed}'")).await?;
        // The second page meets a lock.
        client.batch_execute("BEGIN; LOCK outbox_events").await?;
        stage.kafka.create_topic(&topic, 1, &[("max.message.bytes", "20000")]).await?;
        stage.task_has("one", "message LIKE 'DatabaseBusy%'").await?;
        anyhow::Ok(client.batch_execute("COMMIT").await?)
    };
    let arguments = ["--name=one", EVER, "--key=Created'é", "--topic", &topic];
    let (finished, ()) = tokio::try_join!(stage.replay(&arguments), mend)?;
    assert!(!finished.status.success());
    for part in
        ["had 20 events", "Retention may have removed", "being sent: 1.", "as bad: 1.", &bad]
    {
        assert_names(&finished.stderr, part);
    }
    let records = stage.replayed(&topic).await?;
    assert_eq!(Vec::from_iter(records.iter().filter_map(|record| record.header("id"))), ids);
    assert_eq!(stage.replayed(&outbox.topic()).await?, []);
    Ok(())
}

#[tokio::test]
async fn a_replay_overtakes_no_event_that_is_held_back_and_can_be_cancelled() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stream_and_stop().await?;
    let odd = Outbox { aggregate_type: "no topic".into(), ..stage.outbox.clone() };
    let (topic, quorum) = (stage.outbox.topic(), |count| json!({"standbys": {"quorum": count}}));
    odd.insert(&stage.postgres.client().await?, "bulk-0").await?;
    stage.write(8).await?;

    // Behind a bad event, and then without the standby.
    for (name, spec) in [
        ("halted", json!({})),
        ("alone", json!({"postgres": quorum(1), "record": {"topic": topic}})),
    ] {
        stage.spec(spec);
        let relay = stage.start()?;
        let cancel = async {
            stage.task_has(name, "message LIKE 'It waits until%' OR events > 0").await?;
            // However many replays wait, a task of another kind is taken up.
            let copy = "INSERT INTO outbox_operator.tasks (slot, name, action)
                SELECT slot, 'copy ' || n, action FROM outbox_operator.tasks, generate_series(1, 100) n
                WHERE phase = 'Running'";
            stage.migrate(copy).await?;
            let other = Relay::task(&stage.manifest, &["recover", "--gap", name]).await?;
            assert_names(&other.stderr, "no open gap");
            stage.task_has("copy 1", "message LIKE 'It waits for the replay%'").await?;
            stage.migrate("DELETE FROM outbox_operator.tasks WHERE name LIKE 'copy %'").await?;
            Relay::task(&stage.manifest, &["cancel", "--task", name]).await
        };
        let arguments = ["--name", name, EVER];
        let (replay, cancel) = tokio::try_join!(stage.replay(&arguments), cancel)?;
        assert_eq!(stage.records().await?.len(), 10);
        assert_names(&cancel.stdout, "is cancelled");
        assert_names(&replay.stderr, "was cancelled. Kafka may have up to 1,000 events more");
        relay.logged("the replay has ended").await?;
        stage.stop(relay).await?;
    }
    let late = Relay::task(&stage.manifest, &["cancel", "--task=alone"]).await?;
    assert_names(&late.stderr, r#"No replay named "alone""#);
    Ok(())
}

#[tokio::test]
async fn a_replay_gives_the_records_of_debezium_and_says_what_it_cannot_do() -> Result<()> {
    let mut stage = Stage::bare(NEWEST_POSTGRES, json!({"existingRows": "Skip"})).await?;
    let topic = stage.outbox.topic();
    stage.spec(json!({"outbox": {"orderColumn": "turn"}, "record": {"debezium": {
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "transforms.outbox.route.topic.replacement": topic,
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.storage.StringConverter",
    }}}));
    // More rows of one time than an index is stepped through by, and an order with NULLs.
    stage
        .migrate(
            "CREATE TABLE outbox_events (id text, aggregatetype text, aggregateid text, payload text,
                created_at date, turn varchar(9));
             CREATE INDEX ON outbox_events (created_at);
             INSERT INTO outbox_events SELECT n, 'a', n % 1000, n, '2001-01-01', CASE WHEN n > 30000 THEN n END
             FROM generate_series(1, 70000) n",
        )
        .await?;
    let relay = stage.stream().await?;
    assert_names(&stage.replay(&[EVER, "--key=7"]).await?.stdout, "70 events sent");
    let records = stage.replayed(&topic).await?;
    let values = Vec::from_iter(
        records.iter().filter_map(|record| record.value_text()?.parse::<u32>().ok()),
    );
    assert_eq!(values, Vec::from_iter((30..70).chain(0..30).map(|n: u32| n * 1000 + 7)));
    assert_names(records[0].key_text().unwrap(), r#""payload":"7""#);

    assert_names(&stage.replay(&[EVER, "--topic=a b"]).await?.stderr, "replay.topic");
    assert_names(&stage.replay(&[EVER, "--to=1960-01-01T00:00:00Z"]).await?.stderr, "before to");
    stage.stop(relay).await?;

    let wal_only = json!({"table": null, "messagePrefix": "p", "orderColumn": null});
    let others = [(json!({"timeColumn": "id"}), r#""id" is text"#), (wal_only, "has no table")];
    let refuse = async |name, (outbox, complaint)| {
        let manifest = stage.sibling(name, json!({"outbox": outbox}));
        let relay = Relay::start(&manifest)?;
        relay.ready().await?;
        assert_names(&Relay::task(&manifest, &["replay", EVER]).await?.stderr, complaint);
        anyhow::Ok(())
    };
    let [timeless, wal_only] = others;
    tokio::try_join!(refuse("timeless", timeless), refuse("walonly", wal_only)).map(drop)
}

#[tokio::test]
async fn a_replay_goes_on_from_a_mark_of_format_1_and_its_command_outlasts_a_cut_connection()
-> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stream_and_stop().await?;
    let interfere = async {
        stage.task_has("old", "true").await?;
        stage
            .migrate(
                "UPDATE outbox_operator.pipelines SET format_version = 1, writer = pg_current_xact_id()::xid;
                 UPDATE outbox_operator.tasks SET phase = 'Running', events = 7, tally = jsonb_build_object(
                    'found', 10, 'oldest', null, 'bad', 0, 'last_bad', '', 'mark', (SELECT jsonb_build_object(
                        'order', 'seq int8', 'rank', ARRAY[seq]::text, 'relation', tableoid::bigint, 'place', ctid,
                        'writer', xmin, 'file', pg_relation_filenode(tableoid)::bigint) FROM outbox_events WHERE seq = 7))",
            )
            .await?;
        let cut = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name LIKE 'outbox-relay%'";
        stage.postgres.execute(cut).await?;
        stage.start()
    };
    let (finished, _relay) = tokio::try_join!(stage.replay(&["--name=old", EVER]), interfere)?;
    assert!(finished.status.success(), "{finished:?}");
    assert_names(&finished.stdout, "10 events sent");
    assert_eq!(stage.replayed(&stage.outbox.topic()).await?.len(), 3);
    Ok(())
}

#[tokio::test]
async fn a_replay_says_so_while_its_table_has_another_name() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    let (lane, _relay) = (stage.kafka_lane().await?, stage.stream().await?);
    stage.write_padded(3000, 1000).await?;
    stage.delivered().await?;
    lane.throttle(300_000);

    let trouble = async {
        stage.task_has("old", "events > 0").await?;
        stage.migrate("ALTER TABLE outbox_events RENAME TO other").await?;
        stage.task_has("old", "message LIKE '%outbox_events%'").await?;
        lane.heal();
        stage.migrate("ALTER TABLE other RENAME TO outbox_events").await
    };
    let (finished, ()) = tokio::try_join!(stage.replay(&["--name=old", EVER]), trouble)?;
    assert_names(&finished.stdout, "3000 events sent");
    Ok(())
}
