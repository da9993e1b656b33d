//! What the relay's Pods show, for when the pipeline's row says too little.

use std::{net::SocketAddr, time::Duration};

use futures::future::join_all;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper_util::{client::legacy, rt::TokioExecutor};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};
use outbox_crds::{Owner, status::RelayStatus};

use super::children::{self, MANAGED, PIPELINE_LABEL, PORT};

const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_STATUS_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct Relays {
    /// The answers of the Pods that gave one.
    pub statuses: Vec<RelayStatus>,
    /// What keeps Pods from being made or from running. Starting up is no trouble.
    pub troubles: Vec<String>,
}

impl Relays {
    pub async fn observe(client: &Client, owner: &Owner) -> kube::Result<Self> {
        let mut pods = pods(client, owner).await?;
        pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        let api = Api::<Deployment>::namespaced(client.clone(), &owner.namespace);
        let deployment = api.get_opt(&children::name(&owner.name)).await?;
        let answers = pods.iter().map(|pod| tokio::time::timeout(STATUS_TIMEOUT, ask(pod)));
        Ok(Self {
            statuses: join_all(answers).await.into_iter().flatten().flatten().collect(),
            troubles: troubles(deployment.as_ref(), &pods),
        })
    }
}

/// What keeps Pods from being made or from running.
pub fn troubles(deployment: Option<&Deployment>, pods: &[Pod]) -> Vec<String> {
    let conditions = deployment.and_then(|found| found.status.as_ref()?.conditions.as_ref());
    let refusal = conditions.into_iter().flatten().find(|found| found.type_ == "ReplicaFailure");
    // A refusal names a new Pod at each attempt, which would change status each time.
    let refusal = refusal.and_then(|condition| condition.message.as_deref()).map(|message| {
        let why = message.split_once("is forbidden: ").map_or(message, |(_, why)| why);
        format!("no Pod can be made: {why}")
    });
    refusal.into_iter().chain(pods.iter().filter_map(trouble)).collect()
}

/// Selects the Pods of a pipeline.
pub fn selector(pipeline: &str) -> String {
    format!("{MANAGED},{PIPELINE_LABEL}={}", children::short_name(pipeline))
}

/// In order of name.
pub async fn pods(client: &Client, owner: &Owner) -> kube::Result<Vec<Pod>> {
    let selector = selector(&owner.name);
    let api = Api::<Pod>::namespaced(client.clone(), &owner.namespace);
    let mut pods = api.list(&ListParams::default().labels(&selector).match_any()).await?.items;
    pods.sort_by_key(ResourceExt::name_any);
    Ok(pods)
}

async fn ask(pod: &Pod) -> Option<RelayStatus> {
    let status = pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Running"))?;
    let address = SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, PORT);
    let client = legacy::Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let response = client.get(format!("http://{address}/status").parse().ok()?).await.ok()?;
    let body = Limited::new(response.into_body(), MAX_STATUS_BYTES).collect().await.ok()?;
    serde_json::from_slice(&body.to_bytes()).ok()
}

fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let mut conditions = status.conditions.iter().flatten();
    let unscheduled = conditions.find(|c| c.type_ == "PodScheduled" && c.status == "False");
    let what = match unscheduled {
        Some(condition) => format!("cannot be scheduled: {}", condition.message.as_ref()?),
        None => status.container_statuses.iter().flatten().find_map(|container| {
            let reason = container.state.as_ref()?.waiting.as_ref()?.reason.as_deref()?;
            let ended = container.last_state.as_ref().and_then(|state| state.terminated.as_ref());
            let ended = ended.map(|end| {
                let how = end.reason.as_deref().unwrap_or("ending");
                format!(" after {how} with exit code {}", end.exit_code)
            });
            (!["ContainerCreating", "PodInitializing"].contains(&reason))
                .then(|| format!("is in {reason}{}", ended.unwrap_or_default()))
        })?,
    };
    Some(format!("the Pod {} {what}", pod.name_any()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_crash_is_trouble_and_a_start_is_not() {
        let of = |reason: &str, last: Value| {
            let container = json!({"state": {"waiting": {"reason": reason}}, "lastState": last});
            let pod =
                json!({"metadata": {"name": "p"}, "status": {"containerStatuses": [container]}});
            trouble(&serde_json::from_value(pod).unwrap())
        };
        assert_eq!(of("ContainerCreating", json!({})), None);
        assert_eq!(
            of("CrashLoopBackOff", json!({"terminated": {"reason": "OOMKilled", "exitCode": 137}})),
            Some("the Pod p is in CrashLoopBackOff after OOMKilled with exit code 137".into())
        );
    }
}
