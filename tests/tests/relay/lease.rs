//! One replica streams, and the others stand by.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::{ConditionType, Role};
use outbox_tests::*;

use crate::stage::*;

async fn leader_and_standby(stage: &Stage) -> Result<(Relay, Relay)> {
    let (leader, standby) = (stage.stream().await?, stage.start()?);
    standby.role(Role::Follower).await?;
    Ok((leader, standby))
}

#[tokio::test]
async fn replicas_that_start_together_provision_once_and_choose_one_leader() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let relays = [stage.start()?, stage.start()?, stage.start()?];

    let mut leaders = 0;
    for relay in &relays {
        relay.reports(ConditionType::Ready, Reason::Streaming).await?;
        assert_eq!(relay.get("/readyz").await?.0, 200);
        leaders += usize::from(relay.status().await?.role == Role::Leader);
    }
    assert_eq!(leaders, 1);
    stage.write(20).await?;
    stage.delivered().await?.exactly_once()
}

#[tokio::test]
async fn a_standby_repeats_the_trouble_of_its_leader() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    let (leader, standby) = leader_and_standby(&stage).await?;

    lane.block();
    stage.write(10).await?;
    standby.reports(ConditionType::Ready, Reason::KafkaUnreachable).await?;
    lane.heal();
    standby.reports(ConditionType::Ready, Reason::Streaming).await?;

    assert_eq!(standby.status().await?.role, Role::Follower);
    stage.flows(&leader).await?.at_least_once()
}

#[tokio::test]
async fn the_standby_takes_over_from_a_killed_leader() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (leader, standby) = leader_and_standby(&stage).await?;
    let epoch: i64 = stage.postgres.value(&row_has("epoch")).await?;
    let writers = stage.load();
    writers.commit_more(30).await?;

    leader.kill().await?;
    standby.ready().await?;
    writers.commit_more(30).await?;

    writers.stop().await?;
    assert!(stage.postgres.value::<i64>(&row_has("epoch")).await? > epoch);
    stage.flows(&standby).await?.at_least_once()
}

#[tokio::test]
async fn a_frozen_leader_is_replaced_and_stands_by_when_it_thaws() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        let (first, second) = leader_and_standby(&stage).await?;
        let writers = Workload { writers: 1, ..Workload::steady() }
            .start(&stage.outbox, &stage.postgres.uri());
        writers.commit_more(10).await?;

        first.freeze()?;
        second.ready().await?;
        let lease = async || stage.postgres.value::<String>(&row_has("holder || epoch")).await;
        let taken = lease().await?;
        writers.commit_more(10).await?;
        first.thaw()?;
        first.role(Role::Follower).await?;
        writers.commit_more(10).await?;
        assert_eq!(lease().await?, taken);

        // It is still fit to lead.
        second.terminate().await?;
        assert_eq!(writers.reconnects(), 0);
        writers.stop().await?;
        stage.flows(&first).await?.at_least_once()
    })
    .await
}

/// The slot is inactive while the table is read, so only the lease keeps the standby from it.
#[tokio::test]
async fn only_the_leader_recovers_a_lost_slot() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.recover_gaps();
    let lane = stage.kafka_lane().await?;
    stage.stop(stage.stream().await?).await?;
    stage.write_padded(1000, 1000).await?;
    stage.postgres.drop_slot(SLOT).await?;

    lane.throttle(200_000);
    let leader = stage.start()?;
    leader.stopped_by(Reason::Recovering).await?;
    let standby = stage.start()?;
    standby.role(Role::Follower).await?;
    // A standby that streamed would send these ahead of the earlier events of their keys.
    stage.write(8).await?;

    stage.flows(&leader).await?.exactly_once()
}
