//! How a pipeline's relay is found in Kubernetes and judged, by the operator and the plugin alike.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::ResourceExt;

use crate::manifest::revision;

/// Selects the children of every pipeline.
pub const MANAGED: &str = "app.kubernetes.io/managed-by=outbox-operator";

pub const PIPELINE_LABEL: &str = "outbox-operator.io/pipeline";

/// The annotation that has a pipeline begin anew without the row whose id it gives.
pub const START_OVER: &str = "outbox-operator.io/start-over";

/// Below the relay's `--secrets-dir`, the token for `serviceAccountToken`. No Secret can have this name.
pub const TOKEN_FILE: &str = "_serviceaccount/token";

const SUFFIX: &str = "-relay";

/// The pipeline's name, or where that is too long for a label, its start and a hash.
pub fn short_name(pipeline: &str) -> String {
    if pipeline.len() + SUFFIX.len() <= 63 {
        return pipeline.into();
    }
    format!(
        "{}-{}",
        pipeline[..pipeline.floor_char_boundary(40)].trim_end_matches('.'),
        revision(pipeline)
    )
}

/// The name of each child.
pub fn name(pipeline: &str) -> String {
    short_name(pipeline) + SUFFIX
}

/// Selects the Pods of a pipeline.
pub fn selector(pipeline: &str) -> String {
    format!("{MANAGED},{PIPELINE_LABEL}={}", short_name(pipeline))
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
