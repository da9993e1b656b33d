//! One operator with many pipelines, on the node's Kubernetes.

use std::{fs, time::Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::{gauges, rig::Bench};

pub const READY: &str = "A new pipeline is Ready, in seconds";
const PIPELINES: usize = 200;

pub async fn measure(bench: &Bench) -> Result<()> {
    let cluster = Cluster::shared().await?;
    let (namespace, postgres) =
        tokio::try_join!(cluster.namespace(), Postgres::start(NEWEST_POSTGRES, &[]))?;
    let manifest = |name: &str| {
        let patch = json!({"metadata": {"name": name, "namespace": namespace.name()}, "spec": {"outbox": {"table": name}}});
        Manifest::new(&postgres.uri(), &bench.kafka.bootstrap()).patch(patch)
    };
    // One node has no room for their Pods. The operator maintains a suspended pipeline like any other.
    let suspended = |number| manifest(&format!("idle{number}")).spec(json!({"suspend": true}));
    namespace.apply(&suspended(0)).await?;
    let all = Vec::from_iter((1..PIPELINES).map(|number| suspended(number).pipeline));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": all}).to_string();
    namespace.kubectl_with_input(&["create", "--filename=-"], &list).await?;

    let client = postgres.superuser().await?;
    let count = async |from: &str| -> Result<i64> {
        Ok(client.query_one(&format!("SELECT count(*) FROM {from}"), &[]).await?.try_get(0)?)
    };
    eventually("all are provisioned", 5 * DEADLINE, || async {
        ensure!(count("pg_publication").await? == PIPELINES as i64, "not yet");
        Ok(())
    })
    .await?;

    eventually("all have a status", 5 * DEADLINE, || async {
        let reasons = namespace.kubectl(&["get", "outboxpipelines", "--no-headers"]).await?;
        ensure!(reasons.matches("Suspended").count() == PIPELINES, "{reasons}");
        Ok(())
    })
    .await?;

    for run in 0..bench.runs {
        let (name, began, mut most) = (format!("new{run}"), Instant::now(), 0);
        namespace.apply(&manifest(&name)).await?;
        let watch = async {
            loop {
                most = most.max(
                    count("pg_stat_activity WHERE application_name LIKE 'outbox-operator%'")
                        .await?,
                );
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        tokio::select! { ready = namespace.ready(&name) => ready?, failed = watch => return failed }
        bench.note("operator", READY, began.elapsed().as_secs_f64());
        bench.note(
            "operator",
            "A new pipeline's first Pod runs, in seconds",
            until_running(&namespace, &name).await?,
        );
        bench.note("operator", "Most connections to the database", most as f64);
        bench.note("operator", "Peak resident memory, in MiB", operator_memory()?);
    }
    Ok(())
}

/// By Kubernetes' own times, which are whole seconds.
async fn until_running(namespace: &Namespace, name: &str) -> Result<f64> {
    let time =
        |object: &Value, pointer| object.pointer(pointer)?.as_str()?.parse::<Timestamp>().ok();
    let pipeline = namespace.get(&format!("outboxpipeline/{name}")).await?;
    let pods = namespace.get("pods").await?;
    let started = (pods["items"].as_array().into_iter().flatten())
        .filter(|pod| pod["metadata"]["name"].as_str().is_some_and(|pod| pod.contains(name)))
        .filter_map(|pod| time(pod, "/status/containerStatuses/0/state/running/startedAt"));
    let created = time(&pipeline, "/metadata/creationTimestamp");
    let (created, started) = created.zip(started.min()).context("no Pod runs")?;
    Ok(started.duration_since(created).as_secs_f64())
}

/// That of the largest replica, which is the leader. The node has a namespace of processes to itself.
fn operator_memory() -> Result<f64> {
    let is_operator = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|name| name.trim() == "outbox-operator")
    };
    let pids = fs::read_dir("/proc")?
        .flatten()
        .flat_map(|entry| entry.file_name().to_string_lossy().parse());
    let peaks: Result<Vec<_>> = pids.filter(is_operator).map(gauges::peak_mebibytes).collect();
    peaks?.into_iter().reduce(f64::max).context("the operator is not running")
}
