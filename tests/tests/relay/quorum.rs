//! With `standbys.quorum`, Kafka gets nothing that a failover could undo.

use std::time::Instant;

use anyhow::Result;
use outbox_crds::Reason;
use outbox_crds::status::{ConditionStatus, ConditionType};
use outbox_tests::*;
use serde_json::json;

use crate::{metrics::*, stage::*};

async fn stage_with_quorum(version: u32) -> Result<(Stage, Postgres)> {
    let mut stage = Stage::new(version, Table::Created).await?;
    stage.recover_gaps();
    stage.spec(json!({"postgres": {"standbys": {"quorum": 1}}}));
    let standby = stage.standby("b", SlotSync::Off).await?;
    Ok((stage, standby))
}

#[tokio::test]
async fn events_that_the_standby_never_got_never_reach_kafka() -> Result<()> {
    on_each_postgres(async |version| {
        let (mut stage, mut standby) = stage_with_quorum(version).await?;
        let relay = stage.stream().await?;
        stage.flows(&relay).await?;

        standby.stop().await?;
        stage.write(20).await?;
        relay.stopped_by(Reason::WaitingForStandby).await?;
        stage.fail_over_to_stopped(&mut standby).await?;
        let _successor = stage.postgres.standby("c", SlotSync::Off).await?;

        stage.flows(&relay).await?.at_least_once()
    })
    .await
}

#[tokio::test]
async fn neither_a_wal_archiver_nor_a_logical_consumer_counts_as_a_standby() -> Result<()> {
    let (stage, mut standby) = stage_with_quorum(NEWEST_POSTGRES).await?;
    let (postgres, relay) = (&stage.postgres, stage.stream().await?);
    let (files, uri) = (Scratch::new("consumers")?, postgres.superuser_uri());
    let mut archiver = postgres.program("pg_receivewal");
    archiver.args(["--synchronous", "--dbname", &uri, "--directory"]).arg(files.path());
    let _archiver = Process::spawn("pg_receivewal", &mut archiver, &files.join("archiver"))?;
    let mut consumer = postgres.program("pg_recvlogical");
    consumer.args(["--dbname", &format!("{uri}?application_name=other"), "--slot=other"]);
    consumer
        .args(["--create-slot", "--plugin=pgoutput", "--start", "--file"])
        .arg(files.join("changes"));
    consumer.args(["--option=proto_version=1", "--option=publication_names=orders"]);
    consumer.args(["--status-interval=1", "--fsync-interval=1"]);
    let _consumer = Process::spawn("pg_recvlogical", &mut consumer, &files.join("consumer"))?;
    postgres
        .until("SELECT count(*) = 4 FROM pg_stat_replication WHERE state = 'streaming'")
        .await?;

    standby.stop().await?;
    stage.write(20).await?;
    let written = Instant::now();
    let position = postgres.wal_position().await?;
    let both_have_it = format!(
        "SELECT count(*) = 2 FROM pg_stat_replication
         WHERE application_name NOT LIKE 'outbox-relay%' AND flush_lsn >= '{position}'"
    );
    postgres.until(&both_have_it).await?;
    stage.heartbeats(1).await?;
    relay.stopped_by(Reason::WaitingForStandby).await?;
    assert_eq!(stage.records().await?, []);
    assert_waits_since(&relay, written).await?;

    standby.start_again().await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn after_the_timeout_events_flow_without_the_quorum_and_status_says_so() -> Result<()> {
    let (mut stage, mut standby) = stage_with_quorum(NEWEST_POSTGRES).await?;
    stage.spec(json!({"postgres": {"standbys": {"timeout": "2s"}}}));
    let relay = stage.stream().await?;

    standby.stop().await?;
    stage.write(20).await?;
    assert_eq!(
        relay.reports(ConditionType::Ready, Reason::QuorumTimedOut).await?.status,
        ConditionStatus::True
    );
    stage.delivered().await?;

    standby.start_again().await?;
    stage.write(1).await?;
    relay.reports(ConditionType::Ready, Reason::Streaming).await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_recovery_waits_for_the_quorum_too() -> Result<()> {
    let (stage, mut standby) = stage_with_quorum(NEWEST_POSTGRES).await?;
    stage.stop(stage.stream().await?).await?;
    standby.stop().await?;
    stage.write(20).await?;
    stage.postgres.drop_slot(SLOT).await?;

    let relay = stage.start()?;
    relay.stopped_by(Reason::WaitingForStandby).await?;
    assert_eq!(stage.records().await?, []);

    standby.start_again().await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn postgres_shuts_down_while_events_wait_for_the_quorum() -> Result<()> {
    let (mut stage, mut standby) = stage_with_quorum(NEWEST_POSTGRES).await?;
    let relay = stage.stream().await?;
    standby.stop().await?;
    stage.write_padded(200, 100_000).await?;
    relay.stopped_by(Reason::WaitingForStandby).await?;

    stage.shut_down().await?;

    stage.postgres.start_again().await?;
    standby.start_again().await?;
    stage.flows(&relay).await?.at_least_once()
}
