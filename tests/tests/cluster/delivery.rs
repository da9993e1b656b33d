//! Events get from the table to Kafka through Pods, whatever happens to those or to the slot.

use anyhow::Result;
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::{Collector, Postgres, SlotSync, unique};
use serde_json::{Value, json};

use crate::shop::{PIPELINE, RELAY, Shop, assert_names};

#[tokio::test]
async fn the_smallest_pipeline_delivers_and_its_deletion_leaves_only_the_table() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.apply(json!({"relay": null})).await?;
    shop.kubectl(&format!("wait {PIPELINE} --for=condition=Ready --timeout=2m")).await?;
    shop.flows().await?.exactly_once()?;
    assert!(shop.pods(2).await?.contains(&shop.status("leader").await?));
    shop.namespace.reports("orders", ConditionType::WalHealthy, Reason::WalUncapped).await?;
    shop.namespace.reports("orders", ConditionType::FailoverSafe, Reason::NoStandby).await?;
    assert_names(&shop.namespace.events(Reason::Provisioned).await?.concat(), "outbox_events");
    for line in shop.cluster.operator_log().await?.lines() {
        let (_pod, json) = line.split_once("] ").unwrap();
        assert!(serde_json::from_str::<Value>(json)?["message"].is_string(), "{line}");
    }
    shop.audit().await?;

    shop.write(500).await?;
    shop.kubectl(&format!("delete {PIPELINE} --timeout=2m")).await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    shop.outbox.check(&shop.postgres.client().await?, &shop.kafka).await?.exactly_once()?;
    let children = "deployments,poddisruptionbudgets,pods";
    shop.namespace.until(children, "none is left", |list| list["items"] == json!([])).await?;

    // Applied again, it sends what was written meanwhile.
    shop.write(8).await?;
    let collector = Collector::start().await?;
    shop.manifest = shop.manifest.clone().secret("otlp", "headers", "x-token=s3cret\n");
    let tracing = json!({
        "endpoint": format!("http://{}", collector.address()),
        "headers": {"secretKeyRef": {"name": "otlp", "key": "headers"}},
    });
    shop.stream(json!({"relay": {"replicas": 1, "tracing": tracing}})).await?;
    let sampled = format!("00-{:032x}-{:016x}-01", 1, 2);
    let trace = format!("ALTER TABLE outbox_events ALTER traceparent SET DEFAULT '{sampled}'");
    shop.postgres.execute(&trace).await?;
    shop.flows().await?.at_least_once()?;
    let received = collector.wait_for(8).await?.remove(0);
    assert_eq!(received.headers["x-token"], "s3cret");
    assert_eq!(received.attribute("service.instance.id"), Some(shop.status("leader").await?));
    let log = shop.kubectl(&format!("logs {RELAY}")).await?;
    assert!(
        log.contains("Streaming") && log.lines().all(|line| line.parse::<Value>().is_ok()),
        "{log}"
    );
    shop.audit().await?;

    // With the slot lost there is nothing to wait for, but something to say.
    shop.apply(json!({"suspend": true})).await?;
    shop.pods(0).await?;
    shop.postgres.drop_slot(&shop.status("slot").await?).await?;
    shop.write(8).await?;
    shop.kubectl(&format!("delete {PIPELINE} --timeout=1m")).await?;
    assert_names(&shop.namespace.events(Reason::UndeliveredEvents).await?.concat(), "was lost");
    shop.audit().await
}

#[tokio::test]
async fn a_rolling_update_repeats_nothing_and_a_killed_leader_loses_nothing() -> Result<()> {
    let mut shop = Shop::new().await?;
    // With Halt, no recovery can hide a fault of the handover.
    shop.stream(json!({"relay": {"replicas": 2}, "delivery": {"onGap": "Halt"}})).await?;
    let before = shop.pods(2).await?;
    let writers = shop.load();
    writers.commit_more(20).await?;
    shop.stream(json!({"record": {"headers": {"kind": "$(event_type)"}}})).await?;
    let id = shop.outbox.insert(&shop.postgres.client().await?, "after").await?;
    shop.kubectl(&format!("rollout status {RELAY} --timeout=2m")).await?;
    assert!(shop.pods(2).await?.iter().all(|pod| !before.contains(pod)));
    writers.stop().await?;
    shop.flows().await?.exactly_once()?;
    let records = shop.kafka.read(&shop.outbox.topic()).await?;
    let first_after_ready = records.iter().find(|record| record.header("id") == Some(&id));
    assert_eq!(first_after_ready.unwrap().header("kind"), Some("Created"));

    let writers = shop.load();
    writers.commit_more(20).await?;
    let leader: String =
        shop.postgres.value("SELECT holder FROM outbox_operator.pipelines").await?;
    shop.namespace.kill(&leader).await?;
    let passed_on =
        |pipeline: &Value| pipeline["status"]["leader"].as_str().is_some_and(|now| now != leader);
    shop.namespace.until(PIPELINE, "the standby leads", passed_on).await?;
    shop.namespace.ready("orders").await?;
    writers.stop().await?;
    shop.flows().await?.at_least_once()?;
    shop.audit().await
}

#[tokio::test]
async fn a_halt_ends_with_the_command_that_status_gives() -> Result<()> {
    let mut shop = Shop::new().await?;
    let task = |name: &str, gap: &str| {
        json!({
            "apiVersion": "outbox-operator.io/v1", "kind": "OutboxTask", "metadata": {"name": name},
            "spec": {"pipeline": "orders", "acceptGap": {"gap": gap}},
        })
    };
    let reason = |task: &Value| task["status"]["conditions"][0]["reason"].clone();
    shop.namespace.apply_object(&task("early", "none")).await?;
    shop.namespace
        .until("outboxtask/early", "it waits", |t| reason(t) == "PipelineMissing")
        .await?;
    shop.stream(json!({"delivery": {"onGap": "Halt"}})).await?;
    shop.kubectl("wait outboxtask/early --for=condition=Stalled --timeout=2m").await?;
    shop.flows().await?.exactly_once()?;

    shop.postgres.drop_slot(&shop.status("slot").await?).await?;
    shop.write(100).await?;
    let message = shop.reports(Reason::GapHalted).await?;
    assert!(shop.namespace.events(Reason::GapHalted).await?.contains(&message));

    let created = shop.obey(&message, "recover").await?;
    let created = created.split(' ').next().unwrap();
    let mut done = shop.namespace.get(created).await?;
    assert_eq!(done["status"]["phase"], "Succeeded");
    assert!(done["status"]["events"].as_i64() >= Some(100), "{done}");
    shop.namespace.ready("orders").await?;
    assert_eq!(shop.namespace.get(PIPELINE).await?["status"]["gap"], Value::Null);
    shop.flows().await?.at_least_once()?;

    // As when a GitOps tool applies it again to a new cluster.
    shop.kubectl(&format!("delete {created}")).await?;
    done["metadata"] = json!({"name": done["metadata"]["name"]});
    let events = done["status"].take()["events"].take();
    shop.namespace.apply_object(&done).await?;
    shop.namespace.until(created, "it is known", |task| task["status"]["events"] == events).await?;
    assert_eq!(shop.postgres.value::<i64>("SELECT count(*) FROM outbox_operator.tasks").await?, 2);

    let copy = unique("copy");
    let replay = json!({"from": "2001-01-01T00:00:00+02:00", "key": "bulk-0", "topic": copy});
    let mut again = task("again", "");
    again["spec"] = json!({"pipeline": "orders", "replay": replay});
    shop.namespace.apply_object(&again).await?;
    shop.kubectl("wait outboxtask/again --for=condition=Ready --timeout=2m").await?;
    assert_eq!(shop.namespace.get("outboxtask/again").await?["status"]["events"], 15);
    assert_eq!(shop.kafka.count(&copy).await?, 15);
    shop.audit().await
}

#[tokio::test]
async fn a_failover_that_undoes_delivered_events_is_told_once() -> Result<()> {
    let mut shop = Shop::new().await?;
    let mut standby = shop.postgres.standby("b", SlotSync::Off).await?;
    shop.set_uri(&Postgres::uri_at(&[shop.postgres.address(), standby.address()]));
    shop.stream(json!({"postgres": {"standbys": {"wait": "Never"}}})).await?;
    standby.caught_up_with(&shop.postgres).await?;
    standby.stop().await?;
    shop.flows().await?.exactly_once()?;

    shop.postgres.crash().await?;
    standby.start_again().await?;
    standby.promote().await?;
    shop.postgres = standby;
    let forked = |pipeline: &Value| pipeline["status"]["lastFork"].is_object();
    let fork =
        shop.namespace.until(PIPELINE, "it shows a fork", forked).await?["status"]["lastFork"]
            .take();
    shop.namespace.ready("orders").await?;
    let mut report = shop.flows().await?;
    assert_eq!(std::mem::take(&mut report.phantom).len(), 8);
    let told = shop.namespace.events(Reason::TimelineForked).await?;
    assert_eq!(told.len(), 1, "{told:?}");
    assert_names(&told[0], fork["from"].as_str().unwrap());
    report.at_least_once()
}
