//! `FailoverSafe` says what a failover would cost now, and which setting would lower that.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::{ConditionStatus, ConditionType};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// Runs a relay until it gives this condition, and returns the message.
async fn condition(stage: &Stage, status: ConditionStatus, reason: Reason) -> Result<String> {
    let relay = stage.stream().await?;
    let condition = relay.reports(ConditionType::FailoverSafe, reason).await?;
    assert_eq!(condition.status, status, "{condition:?}");
    stage.flows(&relay).await?.exactly_once()?;
    stage.stop(relay).await?;
    Ok(condition.message)
}

#[tokio::test]
async fn each_setting_lowers_the_cost_where_the_slot_has_no_copy() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        condition(&stage, ConditionStatus::False, Reason::NoStandby).await?;

        let _standby = stage.standby("b", SlotSync::Off).await?;
        assert_names(
            &condition(&stage, ConditionStatus::False, Reason::EventsCouldBeLost).await?,
            "onGap",
        );

        stage.recover_gaps();
        condition(&stage, ConditionStatus::True, Reason::TableWouldBeReread).await?;

        stage.spec(json!({"postgres": {"standbys": {"wait": "Never"}}}));
        assert_names(
            &condition(&stage, ConditionStatus::False, Reason::PhantomsPossible).await?,
            "Auto",
        );

        stage.spec(json!({"postgres": {"standbys": {"quorum": 1}}}));
        condition(&stage, ConditionStatus::True, Reason::TableWouldBeReread).await.map(drop)
    })
    .await
}

#[tokio::test]
async fn copies_of_the_slot_count_only_once_they_have_been_seen() -> Result<()> {
    on_each_postgres_with_slot_sync(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        let standby = stage.postgres.standby("b", SlotSync::On).await?;
        let message =
            condition(&stage, ConditionStatus::Unknown, Reason::StandbysUnverified).await?;
        assert_names(&message, "standbys.hosts");

        stage.spec(json!({"postgres": {"standbys": {"hosts": [standby.address()]}}}));
        // A copy becomes usable only once the slot has moved on.
        let writers = stage.load();
        let relay = stage.stream().await?;
        stage.slot_is_copied_to(&standby).await?;
        let ready = relay.reports(ConditionType::FailoverSafe, Reason::SlotCopiesReady).await?;
        assert_eq!(ready.status, ConditionStatus::True);
        assert_names(&ready.message, "synchronized_standby_slots");

        writers.stop().await?;
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}
