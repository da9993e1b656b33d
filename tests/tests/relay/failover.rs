//! The relay follows the primary, and delivers every event that the new one has.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::ConditionType;
use outbox_tests::*;
use serde_json::json;

use crate::{
    stage::*,
    verify::{counts, obey},
};

#[tokio::test]
async fn a_synchronized_slot_carries_the_stream_through_a_crash_under_load() -> Result<()> {
    on_each_postgres_with_slot_sync(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let mut standby = stage.standby("b", SlotSync::On).await?;
        stage.postgres.set("synchronized_standby_slots", "b").await?;
        let relay = stage.stream().await?;
        let writers = stage.load();
        stage.slot_is_copied_to(&standby).await?;
        stage.checkpointed().await?;
        writers.commit_more(30).await?;

        stage.fail_over(&mut standby).await?;
        writers.commit_more(30).await?;

        writers.stop().await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn without_a_copy_of_the_slot_a_crash_under_load_is_recovered_from_the_table() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        let mut standby = stage.standby("b", SlotSync::Off).await?;
        let relay = stage.stream().await?;
        let writers = stage.load();
        writers.commit_more(30).await?;
        stage.checkpointed().await?;
        standby.caught_up_with(&stage.postgres).await?;

        stage.fail_over(&mut standby).await?;
        writers.commit_more(30).await?;

        writers.stop().await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_switchover_and_back_behind_a_service_leaves_no_phantom() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        stage.recover_gaps();
        let mut other = stage.standby("b", SlotSync::Off).await?;
        let service = stage.postgres_proxy()?;
        let relay = stage.stream().await?;
        let writers = stage.load();

        // On the way back the relay meets its old slot, far behind the row.
        for name in ["a", "b"] {
            writers.commit_more(20).await?;
            stage.switch_over(&mut other, name, SlotSync::Off).await?;
            relay.stopped_by(Reason::NoPrimary).await?;
            service.move_to(stage.postgres.address());
            relay.ready().await?;
        }
        writers.commit_more(20).await?;

        writers.stop().await?;
        let report = stage.flows(&relay).await?;
        assert_eq!(relay.status().await?.last_fork, None);
        assert_names(&relay.log(), "the slot is a leftover");
        report.at_least_once()
    })
    .await
}

#[tokio::test]
async fn the_slot_that_a_former_primary_kept_is_named_and_never_read() -> Result<()> {
    on_each_postgres_with_slot_sync(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
        // The URI names the former primary first.
        let mut other = stage.standby("b", SlotSync::On).await?;
        let relay = stage.stream().await?;
        stage.flows(&relay).await?;

        stage.switch_over(&mut other, "a", SlotSync::On).await?;
        let leftover = slot_is("confirmed_flush_lsn || ' ' || inactive_since");
        let before: String = other.value(&leftover).await?;
        let condition = relay.reports(ConditionType::FailoverSafe, Reason::LeftoverSlot).await?;
        assert_names(&condition.message, SLOT);
        assert_names(&condition.message, other.address().port());
        let report = stage.flows(&relay).await?;
        assert_eq!(other.value::<String>(&leftover).await?, before);

        other.drop_slot(SLOT).await?;
        relay.reports(ConditionType::FailoverSafe, Reason::PhantomsPossible).await?;
        report.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_standby_that_the_server_waits_for_is_named_and_the_relay_does_not_loop() -> Result<()> {
    on_each_postgres_with_slot_sync(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let mut standby = stage.standby("standby_b", SlotSync::On).await?;
        stage.postgres.set("synchronized_standby_slots", "standby_b").await?;
        stage.recover_gaps();
        let relay = stage.stream().await?;
        let sender: i32 = stage.postgres.value(&slot_is("active_pid")).await?;

        standby.stop().await?;
        stage.write(10).await?;
        assert_names(&relay.stopped_by(Reason::WaitingForStandby).await?, "standby_b");
        stage.heartbeats(scale(1, 10)).await?;
        assert_eq!(stage.postgres.value::<i32>(&slot_is("active_pid")).await?, sender);
        assert_eq!(stage.records().await?, []);

        // PostgreSQL would not hold back a recovery.
        stage.stop(relay).await?;
        stage.postgres.drop_slot(SLOT).await?;
        let relay = stage.start()?;
        assert_names(&relay.stopped_by(Reason::WaitingForStandby).await?, "standby_b");
        assert_eq!(stage.records().await?, []);

        standby.start_again().await?;
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_slot_removed_in_a_demotion_is_a_gap_and_not_a_first_start() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Own).await?;
        // A first start would now skip the waiting events.
        stage.spec(json!({"outbox": {"existingRows": "Skip"}}));
        let mut other = stage.standby("b", SlotSync::Off).await?;
        stage.stream_and_stop().await?;
        stage.write(100).await?;

        stage.switch_over(&mut other, "a", SlotSync::Off).await?;
        other.drop_slot(SLOT).await?;
        stage.switch_over(&mut other, "b", SlotSync::Off).await?;

        let relay = stage.start()?;
        stage.task("recover", &relay.halted().await?).await?;
        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn a_timeline_that_forks_behind_kafka_is_reported_and_its_successor_delivered() -> Result<()>
{
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.recover_gaps();
        stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
        let mut standby = stage.standby("b", SlotSync::Off).await?;
        let relay = stage.stream().await?;
        standby.caught_up_with(&stage.postgres).await?;
        standby.stop().await?;
        let undone = stage.postgres.wal_position().await?;
        stage.write(20).await?;
        stage.delivered().await?;
        stage.checkpointed().await?;

        // The new timeline uses the same positions and transaction ids before the relay sees it.
        relay.freeze()?;
        stage.fail_over_to_stopped(&mut standby).await?;
        for _ in 0..10 {
            stage.write(8).await?;
        }
        relay.thaw()?;

        let fork = relay.until("it reports a fork", |status| status.last_fork.clone()).await?;
        assert_eq!(fork.timeline, 1);
        let spans = format!("SELECT '{undone}'::pg_lsn BETWEEN '{}' AND '{}'", fork.from, fork.to);
        assert!(stage.postgres.value::<bool>(&spans).await?, "{fork:?} misses {undone}");
        relay.logged(&Reason::TimelineForked.to_string()).await?;
        let mut report = stage.flows(&relay).await?;
        let listed = obey(&fork.problem().message()).await?;
        assert_eq!(
            (listed.status.code(), counts(&listed)),
            (Some(1), "matched 88, phantom 20".into())
        );
        report.phantom.sort();
        assert_eq!(stage.findings("phantom").await?, report.phantom);
        assert_eq!(std::mem::take(&mut report.phantom).len(), 20);
        report.at_least_once()
    })
    .await
}
