//! A real Prometheus scrapes what the chart's PodMonitors select, and answers the dashboard and the alerts.

use std::{collections::BTreeSet, fs, net::SocketAddr, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use outbox_tests::{Cluster, DEADLINE, Prometheus, eventually, http, promtool, tools};
use serde_json::{Value, json};

use crate::shop::{PIPELINE, Shop, items};

fn file(name: &str) -> PathBuf {
    tools::repository().join("deploy/monitoring").join(name)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The Pods' addresses, found as the Prometheus Operator would find them.
async fn targets(shop: &Shop) -> Result<Vec<SocketAddr>> {
    let mut helm = Command::new(tools::program("helm").await?);
    helm.args(["template", Cluster::RELEASE, "--namespace", Cluster::SYSTEM]).arg(tools::chart());
    helm.args([
        "--show-only=templates/podmonitor.yaml",
        "--set=monitoring.podMonitor.enabled=true",
    ]);
    let output =
        helm.arg(format!("--set=watchNamespaces={{{}}}", shop.namespace.name())).output()?;
    ensure!(output.status.success(), "{output:?}");
    let mut targets = Vec::new();
    for monitor in serde_saphyr::from_multiple::<Value>(&String::from_utf8(output.stdout)?)? {
        let spec = &monitor["spec"];
        let namespace =
            spec["namespaceSelector"]["matchNames"][0].as_str().unwrap_or(Cluster::SYSTEM);
        let labels = spec["selector"]["matchLabels"].as_object().context("no selector")?.iter();
        let labels = labels.flat_map(|(name, value)| Some(format!("{name}={}", value.as_str()?)));
        let selector = Vec::from_iter(labels).join(",");
        let get =
            ["get", "pods", "--namespace", namespace, "--selector", &selector, "--output=json"];
        let pods: Value = serde_json::from_str(&shop.cluster.kubectl(&get).await?)?;
        for pod in items(&pods).iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        {
            let mut ports = list(&pod["spec"]["containers"][0]["ports"]).iter();
            let port = ports.find(|port| port["name"] == spec["podMetricsEndpoints"][0]["port"]);
            let port = &port.context("the Pod has no such port")?["containerPort"];
            let address = pod["status"]["podIP"].as_str().context("the Pod has no address")?;
            targets.push(format!("{address}:{port}").parse()?);
        }
    }
    Ok(targets)
}

async fn every_query_of_the_dashboard_has_data(
    prometheus: &Prometheus,
    namespace: &str,
) -> Result<()> {
    let text = fs::read_to_string(file("dashboard.json"))?;
    let text = text.replace("$namespace", namespace).replace("$pipeline", ".*");
    let dashboard: Value = serde_json::from_str(&text.replace("$__rate_interval", "1m"))?;
    let queries = list(&dashboard["panels"]).iter().flat_map(|panel| list(&panel["targets"]));
    let queries = Vec::from_iter(queries.flat_map(|target| target["expr"].as_str()));
    assert_eq!(
        queries.len(),
        text.matches("\"expr\"").count(),
        "a query is out of this test's sight"
    );
    for query in queries {
        // With its fallback, a query would have data whatever it asked for.
        prometheus.until(&query.replace(" or vector(0)", "")).await?;
    }
    for (variable, expected) in [(1, namespace), (2, "orders")] {
        let query = dashboard["templating"]["list"][variable]["query"].as_str();
        let parts = query
            .and_then(|it| it.strip_prefix("label_values(")?.strip_suffix(')')?.rsplit_once(", "));
        let (selector, label) = parts.context("the variable is not label_values(...)")?;
        let values =
            prometheus.get(&format!("label/{label}/values"), &[("match[]", selector)]).await?;
        assert!(list(&values).contains(&json!(expected)), "{label}: {values}");
    }
    Ok(())
}

#[tokio::test]
async fn dashboard_and_alerts_have_data_that_outlasts_the_relay_and_goes_with_its_source()
-> Result<()> {
    let mut shop = Shop::new().await?;
    shop.postgres.set("max_slot_wal_keep_size", "1GB").await?;
    shop.stream(json!({"delivery": {"onBadEvent": "DeadLetter"}})).await?;
    let targets = targets(&shop).await?;
    assert_eq!(targets.len(), 3, "two operators and a relay");
    let prometheus = Prometheus::start(&targets, &file("alerts.yaml")).await?;
    let (writers, namespace) = (shop.load(), shop.namespace.name().to_owned());
    let ours = format!("pipeline_namespace={namespace:?}, pipeline=\"orders\"");
    let holds = async |query: &str| prometheus.until(&query.replace("OURS", &ours)).await;

    let bad = "INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
               VALUES ('not a topic', 'key', 'Created', '{}')";
    shop.postgres.execute(bad).await?;
    let page = fs::read_to_string(tools::repository().join("docs/monitoring.md"))?;
    for target in &targets {
        let (_, text) = http::get(*target, "/metrics").await?;
        promtool(&["check", "metrics"], &text).await?;
        for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        {
            assert!(page.contains(&format!("| `{name}` |")), "docs/monitoring.md lacks {name}");
        }
    }
    every_query_of_the_dashboard_has_data(&prometheus, &namespace).await?;
    writers.stop().await?;

    let rules = fs::read_to_string(file("alerts.yaml"))?;
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    // A pipeline has this one only after a fork.
    let words = words.filter(|word| *word != "outbox_pipeline_last_fork_timestamp_seconds");
    for metric in BTreeSet::from_iter(words.filter(|word| word.starts_with("outbox_"))) {
        let selector = if metric.starts_with("outbox_operator_") { "" } else { "{OURS}" };
        holds(&format!("{metric}{selector}")).await?;
    }
    holds(r#"ALERTS{OURS, alertname="OutboxDeadLetters", alertstate="firing"}"#).await?;
    holds("absent(ALERTS{OURS, alertname!=\"OutboxDeadLetters\"})").await?;
    holds("outbox_pipeline_slot_active{OURS} == 1").await?;
    holds("outbox_pipeline_partition_horizon_timestamp_seconds{OURS} - time() > 6.9 * 86400")
        .await?;
    // Only the leader speaks of pipelines.
    holds("count(outbox_operator_leader) == 2 and sum(outbox_operator_leader) == 1").await?;
    holds("absent(outbox_pipeline_suspended and on (instance) outbox_operator_leader == 0)")
        .await?;

    // The operator's figures go on with no relay.
    shop.apply(json!({"suspend": true})).await?;
    holds("outbox_pipeline_slot_active{OURS} == 0 and outbox_pipeline_suspended == 1").await?;
    shop.postgres.write_wal("postgres", 8).await?;
    holds("absent(outbox_relay_leader{OURS})").await?;
    holds("outbox_pipeline_slot_lag_bytes{OURS} > 8e6 <= outbox_pipeline_wal_retained_bytes")
        .await?;
    holds("outbox_pipeline_wal_headroom_bytes{OURS} > 900e6 < 2^30 - 7e6").await?;

    // They do not go on with no database, and an alert says so.
    shop.postgres.stop().await?;
    let unobserved = eventually("an alert gives the reason", DEADLINE, || async {
        let alerts = prometheus.get("alerts", &[]).await?;
        let found = list(&alerts["alerts"]).iter().find(|alert| {
            alert["labels"]["namespace"] == namespace
                && alert["labels"]["alertname"] == "OutboxSlotUnobserved"
        });
        let text = found.and_then(|alert| alert["annotations"]["description"].as_str());
        ensure!(text.is_some_and(|text| text.ends_with("is DatabaseUnreachable.")), "{alerts}");
        Ok(())
    });
    unobserved.await?;
    holds(r#"absent({OURS, __name__=~"outbox_pipeline_(slot|wal|dead|partition).*"})"#).await?;

    shop.kubectl(&format!("annotate {PIPELINE} outbox-operator.io/force-delete=true")).await?;
    shop.kubectl(&format!("delete {PIPELINE} --timeout=1m")).await?;
    holds(r#"absent({OURS, __name__=~"outbox_.*"}) and on () sum(outbox_operator_leader) == 1"#)
        .await?;
    let groups = prometheus.get("rules", &[]).await?;
    for rule in list(&groups["groups"]).iter().flat_map(|group| list(&group["rules"])) {
        assert_eq!(rule["health"], "ok", "{rule}");
    }
    Ok(())
}
