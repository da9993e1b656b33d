//! With `ExactlyOnce`, a `read_committed` consumer sees each event once.

use anyhow::{Result, ensure};
use outbox_crds::{Reason, status::Role};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

impl Stage {
    fn guarantee(&mut self, guarantee: &str) {
        self.spec(json!({"delivery": {"guarantee": guarantee}}));
    }

    /// Waits until Kafka has more, committed or not.
    async fn sends(&self) -> Result<()> {
        let topic = self.outbox.topic();
        let before = self.kafka.count(&topic).await?;
        eventually("Kafka has more", DEADLINE, || async {
            ensure!(self.kafka.count(&topic).await? > before + 10, "it has not");
            Ok(())
        })
        .await
    }

    async fn group(&self) -> Result<String> {
        self.postgres.value(&row_has("'outbox-operator.' || slot || '.' || id")).await
    }
}

async fn transactional(version: u32) -> Result<Stage> {
    let mut stage = Stage::new(version, Table::Created).await?;
    stage.guarantee("ExactlyOnce");
    Ok(stage)
}

fn is_end_txn(request: &[u8]) -> bool {
    request.get(4..6) == Some(&[0, 26])
}

/// It may come in one read with the requests before it.
fn has_init_producer_id(mut requests: &[u8]) -> bool {
    while let Some((length, rest)) = requests.split_first_chunk() {
        if rest.starts_with(&[0, 22]) {
            return true;
        }
        requests = rest.get(u32::from_be_bytes(*length) as usize..).unwrap_or_default();
    }
    false
}

#[tokio::test]
async fn kills_under_load_and_within_a_huge_transaction_repeat_nothing() -> Result<()> {
    let mut stage = transactional(NEWEST_POSTGRES).await?;
    let lane = stage.kafka_lane().await?;
    let mut relay = stage.stream().await?;
    let writers = stage.load();
    for _ in 0..scale(3, 20) {
        stage.sends().await?;
        relay.kill().await?;
        relay = stage.stream().await?;
    }
    writers.stop().await?;
    stage.delivered().await?.exactly_once()?;

    let huge = scale(40_000, 400_000);
    // So that the kill comes long before the end.
    lane.throttle(400_000);
    stage.write(huge).await?;
    stage.postgres.until(&row_has("(bookmark ->> 'index')::int > 100")).await?;
    relay.kill().await?;
    let missing = stage.report().await?.missing.len();
    assert!((1..huge as usize).contains(&missing), "{missing} of {huge} were left at the kill");
    lane.heal();
    let _relay = stage.start()?;
    let client = stage.postgres.superuser().await?;
    stage.outbox.delivered_within(&client, &stage.kafka, 3 * DEADLINE).await?.exactly_once()
}

#[tokio::test]
async fn a_frozen_relay_that_thaws_repeats_nothing() -> Result<()> {
    let mut stage = transactional(NEWEST_POSTGRES).await?;
    let direct = stage.manifest.clone();
    let lane = stage.kafka_lane().await?;
    let (first, second) = (stage.stream().await?, Relay::start(&direct)?);
    second.role(Role::Follower).await?;
    let writers = stage.load();
    stage.sends().await?;

    // Its commit is on the way, and arrives after its successor has sent the same events.
    lane.freeze_at(Trap { springs_on: is_end_txn, lets_it_pass: false });
    lane.frozen().await?;
    first.freeze()?;
    second.role(Role::Leader).await?;
    stage.sends().await?;
    lane.heal();
    first.thaw()?;
    first.role(Role::Follower).await?;
    stage.sends().await?;
    writers.stop().await?;
    stage.flows(&second).await?.exactly_once()
}

#[tokio::test]
async fn a_commit_with_no_answer_repeats_and_loses_nothing_whichever_way_it_went() -> Result<()> {
    let mut stage = transactional(NEWEST_POSTGRES).await?;
    let lane = stage.kafka_lane().await?;
    let mut relay = stage.stream().await?;
    stage.flows(&relay).await?;
    for (lets_it_pass, is_killed) in [(true, false), (true, true), (false, true)] {
        lane.freeze_at(Trap { springs_on: is_end_txn, lets_it_pass });
        stage.write(20).await?;
        lane.frozen().await?;
        if is_killed {
            relay.kill().await?;
            relay = stage.start()?;
        } else {
            relay.logged("did not commit a transaction").await?;
        }
        lane.cut();
        lane.heal();
        stage.flows(&relay).await?.exactly_once()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_producer_that_lost_every_connection_for_a_moment_commits_again() -> Result<()> {
    let mut stage = transactional(NEWEST_POSTGRES).await?;
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;
    // A new producer would deliver too, but only after the relay has waited out the old one.
    lane.freeze_at(Trap { springs_on: has_init_producer_id, lets_it_pass: false });
    for _ in 0..3 {
        lane.cut();
        stage.flows(&relay).await?.exactly_once()?;
    }
    Ok(())
}

#[tokio::test]
async fn broker_restarts_repeat_nothing() -> Result<()> {
    let kafka = async {
        if scale(false, true) { Kafka::replicated().await } else { Kafka::private(&[]).await }
    };
    let (postgres, kafka) = tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), kafka)?;
    let mut stage = Stage::on(postgres, kafka, Table::Created).await?;
    stage.kafka.create_topic(&stage.outbox.topic(), 3, &[]).await?;
    stage.guarantee("ExactlyOnce");
    let mut relay = stage.stream().await?;
    let writers = stage.load();
    for turn in 0..scale(1, 6) {
        stage.sends().await?;
        if turn % 2 == 1 {
            relay.kill().await?;
            relay = stage.start()?;
        }
        stage.kafka.crash(turn).await?;
    }
    stage.sends().await?;
    writers.stop().await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_failover_under_synchronized_standby_slots_alone_repeats_nothing() -> Result<()> {
    on_each_postgres_with_slot_sync(async |version| {
        let mut stage = transactional(version).await?;
        stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
        let mut standby = stage.standby("b", SlotSync::On).await?;
        stage.postgres.set("synchronized_standby_slots", "b").await?;
        let relay = stage.stream().await?;
        let writers = stage.load();
        stage.slot_is_copied_to(&standby).await?;
        stage.sends().await?;

        stage.fail_over(&mut standby).await?;
        writers.commit_more(30).await?;
        writers.stop().await?;
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

/// The new primary writes other events at the positions that Kafka's source offset covers.
#[tokio::test]
async fn a_source_offset_from_a_lost_history_skips_nothing() -> Result<()> {
    on_each_postgres_with_slot_sync(async |version| {
        let mut stage = transactional(version).await?;
        stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
        let mut standby = stage.standby("b", SlotSync::On).await?;
        let relay = stage.stream().await?;
        stage.slot_is_copied_to(&standby).await?;
        standby.stop_within(DEADLINE).await?;
        stage.write(2000).await?;
        stage.delivered().await?;
        relay.kill().await?;

        stage.fail_over_to_stopped(&mut standby).await?;
        for _ in 0..50 {
            stage.write(100).await?;
        }
        let mut report = stage.flows(&stage.start()?).await?;
        assert_eq!(std::mem::take(&mut report.phantom).len(), 2000);
        report.exactly_once()
    })
    .await
}

#[tokio::test]
async fn switching_the_guarantee_either_way_under_load_loses_nothing() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let mut relay = stage.stream().await?;
    let writers = stage.load();
    for guarantee in ["ExactlyOnce", "AtLeastOnce", "ExactlyOnce"] {
        stage.sends().await?;
        stage.stop(relay).await?;
        stage.guarantee(guarantee);
        relay = stage.stream().await?;
    }
    writers.stop().await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn the_bookmark_is_committed_again_while_idle_and_outlives_its_group() -> Result<()> {
    let mut stage = transactional(NEWEST_POSTGRES).await?;
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    // The source offset is filed under this topic, and goes with it as it would by expiring.
    let first = Outbox::unique("first");
    first.insert(&stage.postgres.client().await?, "key").await?;
    stage.kafka.wait_for(&first.topic(), 1).await?;
    let group = stage.group().await?;
    let offset = stage.kafka.group_offset(&group, &first.topic()).await?;
    assert!(offset.is_some());
    eventually("it is committed again", DEADLINE, || async {
        ensure!(stage.kafka.group_offset(&group, &first.topic()).await? > offset, "not yet");
        Ok(())
    })
    .await?;

    lane.throttle(1_000_000);
    stage.write_padded(10_000, 500).await?;
    stage.postgres.until(&row_has("(bookmark ->> 'index')::int > 1")).await?;
    lane.freeze_at(Trap { springs_on: is_end_txn, lets_it_pass: false });
    lane.frozen().await?;
    relay.stopped_by(Reason::KafkaUnreachable).await?;
    stage.heartbeats(1).await?;
    relay.kill().await?;
    stage.kafka.delete_topic(&first.topic()).await?;
    assert_eq!(stage.kafka.group_offset(&group, &first.topic()).await?, None);
    lane.cut();
    lane.heal();
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn the_bookmark_is_found_though_kafka_lists_no_topics() -> Result<()> {
    let mut stage = transactional(NEWEST_POSTGRES).await?;
    let lane = stage.kafka_lane().await?;
    let relay = stage.stream().await?;
    // The pipeline's first topic is not the one whose event could be repeated.
    Outbox::unique("first").insert(&stage.postgres.client().await?, "key").await?;
    stage.flows(&relay).await?;

    // Kafka commits an event, and neither the relay nor the pipeline's row hears of that.
    lane.freeze_at(Trap { springs_on: is_end_txn, lets_it_pass: true });
    stage.write(1).await?;
    stage.delivered().await?;
    relay.kill().await?;
    lane.cut();
    lane.heal();

    lane.list_no_topics();
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn the_documented_acls_are_asked_for_and_suffice() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::SaslTls).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.log_in_to_kafka("PLAIN", "stranger", SecuredKafka::PASSWORD);
    stage.guarantee("ExactlyOnce");
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::KafkaDenied).await?, stage.group().await?);

    let (prefix, topic) = (format!("outbox-operator.{SLOT}."), stage.outbox.topic());
    tokio::try_join!(
        broker.allow_on("--transactional-id", &["stranger"], "Write", &prefix),
        broker.allow_on("--group", &["stranger"], "Read", &prefix),
        broker.allow(&["stranger"], "Read", &topic),
    )?;
    relay.ready().await?;
    stage.write(10).await?;
    assert_names(&relay.stopped_by(Reason::KafkaDenied).await?, &topic);
    broker.allow(&["stranger"], "Write", &topic).await?;
    stage.flows(&relay).await?.exactly_once()
}
