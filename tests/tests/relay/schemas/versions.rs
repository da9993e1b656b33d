//! Subjects that come late, versions that change, and a registry that goes away.

use std::time::Duration;

use anyhow::ensure;
use outbox_crds::{RESEND_HEADER, Reason};

use super::*;
use crate::verify::{EVER, counts};

#[tokio::test]
async fn trouble_at_the_registry_waits_and_only_a_misfit_is_parked() -> Result<()> {
    let (mut stage, registry) = Stage::encoding().await?;
    let proxy = Proxy::start(registry.address())?;
    stage.reach_registry("http", proxy.address());
    stage.spec(json!({"delivery": {"onBadEvent": "DeadLetter", "guarantee": "ExactlyOnce"}}));
    let relay = stage.stream().await?;

    stage.emit(json!({"n": 1})).await?;
    assert_names(&relay.stopped_by(Reason::SubjectMissing).await?, stage.subject());
    let first = stage.register(&[]).await?;
    assert_eq!(schema_id(&stage.nth_record(1).await?), Some(first));

    proxy.block();
    stage.emit(json!({"n": 2})).await?;
    stage.nth_record(2).await?;
    let second = stage.register(&[note()]).await?;
    stage.emit(json!({"n": 3, "note": "new"})).await?;
    assert_names(&relay.stopped_by(Reason::RegistryUnreachable).await?, proxy.address());
    proxy.heal();
    assert_eq!(schema_id(&stage.nth_record(3).await?), Some(second));

    let misfit = stage.emit(json!({"n": 4, "gift": "confidential"})).await?;
    stage.emit(json!({"n": 5})).await?;
    stage.nth_record(4).await?;
    assert_eq!(stage.dead_letters().await?, [misfit]);
    let reason: String =
        stage.postgres.value("SELECT reason FROM outbox_operator.dead_letters").await?;
    assert_names(
        &reason,
        format!("version 2 of the subject {:?}: $.gift is not in the schema", stage.subject()),
    );

    let checked = Relay::check(&stage.manifest).await?;
    assert_eq!(checked.status.code(), Some(1), "{checked:?}");
    assert_names(
        &checked.stdout,
        "$.gift is not in the schema. Recent rows of that subject that do not fit: 1 of 5",
    );
    assert!(!format!("{checked:?}{reason}{}", relay.log()).contains("confidential"));

    stage.register(&[note(), json!({"name": "gift", "type": ["null", "string"]})]).await?;
    assert!(stage.retry(&[]).await?.status.success());
    assert_names(&Relay::check(&stage.manifest).await?.stdout, "fit version 3");
    let expected = [
        json!({"n": 1}),
        json!({"n": 2}),
        json!({"n": 3, "note": "new"}),
        json!({"n": 5, "note": "none"}),
        json!({"n": 4, "note": "none", "gift": "confidential"}),
    ];
    assert_eq!(registry.read(&stage.records().await?).await?, expected);
    Ok(())
}

#[tokio::test]
async fn a_recovery_and_a_replay_encode_with_the_version_in_force() -> Result<()> {
    let (mut stage, _) = Stage::encoding().await?;
    let (first, second) = (stage.register(&[]).await?, stage.register(&[note()]).await?);
    stage.spec(json!({"record": {"schema": {"version": 1}}}));
    stage.recover_gaps();
    stage.stop(stage.stream().await?).await?;
    stage.emit(json!({"n": 1})).await?;
    stage.postgres.drop_slot(SLOT).await?;
    let relay = stage.stream().await?;
    let record = stage.nth_record(1).await?;
    assert_eq!((schema_id(&record), record.header(RESEND_HEADER)), (Some(first), Some("recovery")));

    stage.emit(json!({"n": 2, "note": "new"})).await?;
    assert_names(&relay.stopped_by(Reason::BadEvent).await?, "version 1");
    stage.stop(relay).await?;
    stage.spec(json!({"record": {"schema": {"version": "latest"}}}));
    let _relay = stage.stream().await?;
    stage.nth_record(2).await?;

    // That topic has no subject of its own.
    let copy = unique("copy");
    let replayed = Relay::task(&stage.manifest, &["replay", EVER, "--topic", &copy]).await?;
    assert!(replayed.status.success(), "{replayed:?}");
    assert_eq!(
        Vec::from_iter(stage.kafka.read(&copy).await?.iter().map(schema_id)),
        [Some(second); 2]
    );
    Ok(())
}

#[tokio::test]
async fn verify_judges_each_record_by_the_schema_that_it_names() -> Result<()> {
    let (stage, _) = Stage::encoding().await?;
    stage.register(&[note()]).await?;
    let _relay = stage.stream().await?;
    let changed = stage.emit(json!({"n": 1})).await?;
    stage.emit(json!({"n": 2, "note": "no later version has this"})).await?;
    stage.emit(json!({"n": 3})).await?;
    stage.nth_record(3).await?;
    stage.register(&[json!({"name": "gift", "type": "boolean", "default": false})]).await?;
    stage.emit(json!({"n": 4, "gift": true})).await?;
    stage.nth_record(4).await?;
    assert_eq!(counts(&stage.verify(&[EVER]).await?), "matched 4");

    // Two events then have a record of each version.
    Relay::task(&stage.manifest, &["replay", EVER]).await?;
    stage.nth_record(7).await?;
    stage
        .migrate(&format!(
            r#"UPDATE outbox_events SET payload = '{{"n": 9}}' WHERE id = '{changed}'"#
        ))
        .await?;
    assert_names(&counts(&stage.verify(&[EVER]).await?), "matched 3");
    assert_eq!(stage.findings("altered").await?, [changed]);
    assert_eq!(stage.findings("repeated").await?.len(), 2);
    Ok(())
}

#[tokio::test]
#[ignore = "it waits for the relay's next lookup"]
async fn a_version_that_no_event_needs_is_picked_up_within_a_minute() -> Result<()> {
    let (stage, _) = Stage::encoding().await?;
    stage.register(&[]).await?;
    let _relay = stage.stream().await?;
    stage.emit(json!({"n": 1})).await?;
    stage.nth_record(1).await?;
    let second = stage.register(&[note()]).await?;
    eventually("the new version is in use", Duration::from_secs(60), || async {
        stage.emit(json!({"n": 2})).await?;
        ensure!(stage.records().await?.last().and_then(schema_id) == Some(second), "not yet");
        Ok(())
    })
    .await
}
