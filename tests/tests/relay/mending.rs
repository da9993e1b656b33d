//! One bad event is parked, and then sent from its mended row or given up.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;

use crate::{bad_events::payload_of, stage::*};

async fn task(stage: &Stage, action: &str, id: &str) -> Result<Finished> {
    Relay::task(&stage.manifest, &[action, "--id", id]).await
}

#[tokio::test]
async fn only_the_named_event_is_parked_and_each_is_mended_or_discarded() -> Result<()> {
    for guarantee in ["AtLeastOnce", "ExactlyOnce"] {
        let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
        stage.spec(serde_json::json!({"delivery": {"guarantee": guarantee}}));
        let relay = stage.stream().await?;
        let client = stage.postgres.client().await?;
        let odd = Outbox { aggregate_type: "no topic".into(), ..stage.outbox.clone() };
        let misrouted = odd.insert(&client, "other").await?;
        let large = stage.outbox.insert_payload(&client, "key", &payload_of(2_000_000)).await?;
        stage.write(5).await?;

        assert_names(
            &relay.stopped_by(Reason::BadEvent).await?,
            format!("park-event --id {misrouted}"),
        );
        assert_names(&task(&stage, "park-event", "nobody").await?.stderr, "does not halt at");
        assert!(task(&stage, "park-event", &misrouted).await?.status.success());
        let message = eventually("it halts at the next", DEADLINE, || async {
            let message = relay.stopped_by(Reason::BadEvent).await?;
            anyhow::ensure!(message.contains(&large), "{message}");
            Ok(message)
        });
        assert_names(&message.await?, "1048588");
        assert!(task(&stage, "park-event", &large).await?.status.success());
        assert_eq!(stage.dead_letters().await?, [misrouted.as_str(), large.as_str()]);

        let mend = "UPDATE outbox_events SET aggregate_type = $1 WHERE aggregate_type = 'no topic'";
        client.execute(mend, &[&stage.outbox.aggregate_type]).await?;
        assert_names(&stage.retry(&[&misrouted]).await?.stdout, "1 event sent");

        assert_names(&task(&stage, "discard-dead-letters", "nobody").await?.stderr, "nobody");
        assert!(task(&stage, "discard-dead-letters", &large).await?.status.success());
        assert_eq!(stage.dead_letters().await?, [""; 0]);
        let discarded = "SELECT event_id FROM outbox_operator.discarded WHERE slot = 'orders'";
        assert_eq!(stage.postgres.value::<String>(discarded).await?, large);

        client.execute("DELETE FROM outbox_events WHERE id::text = $1", &[&large]).await?;
        stage.flows(&relay).await?.exactly_once()?;
    }
    Ok(())
}
