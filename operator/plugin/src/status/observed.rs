//! All that `status` reads. What the user may not read is kept as the reason why.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{Api, ResourceExt, api::ListParams};
use outbox_crds::relay;
use outbox_crds::{OutboxTask, task::TaskStatus};
use serde::Deserialize;

use crate::{
    cluster::{Cluster, Failure},
    operator::Operator,
    pipeline::Pipeline,
};

const AT_ONCE: usize = 8;
/// A Pod that takes longer than this to be ready is not just starting.
const START: SignedDuration = SignedDuration::from_secs(90);

pub struct Observed {
    pub pipeline: Pipeline,
    pub operator: Operator,
    pub relays: Result<Relays, String>,
    /// Those that have not ended, by name.
    pub tasks: Vec<(String, TaskStatus)>,
    pub now: Timestamp,
}

/// Read from the cluster and not from status, so it is true when the operator is down.
#[derive(Debug, Default)]
pub struct Relays {
    /// `None` with no Deployment.
    pub wanted: Option<usize>,
    /// Every Pod, one that is ending too.
    pub names: Vec<String>,
    pub ready: usize,
    pub starting: usize,
    /// What keeps Pods from being made or from running.
    pub troubles: Vec<String>,
    /// The Pods that should be ready by now.
    pub overdue: Vec<String>,
}

impl Observed {
    pub async fn gather(cluster: &Cluster, pipelines: Vec<Pipeline>) -> Vec<Self> {
        let mut operators = BTreeMap::new();
        let mut pairs = Vec::new();
        for pipeline in pipelines {
            let lease = pipeline.status.operator_lease.clone();
            let operator = match operators.get(&lease) {
                Some(known) => Operator::clone(known),
                None => Operator::probe(cluster, lease.as_ref()).await,
            };
            operators.insert(lease, operator.clone());
            pairs.push((pipeline, operator));
        }
        let sights = pairs.into_iter().map(|(pipeline, operator)| async move {
            let (relays, tasks) =
                tokio::join!(Relays::read(cluster, &pipeline), open_tasks(cluster, &pipeline));
            let relays = relays.map_err(|failure| failure.to_string());
            Self { pipeline, operator, relays, tasks, now: Timestamp::now() }
        });
        stream::iter(sights).buffered(AT_ONCE).collect().await
    }
}

impl Relays {
    async fn read(cluster: &Cluster, pipeline: &Pipeline) -> Result<Self, Failure> {
        let Pipeline { namespace, name, .. } = pipeline;
        let deployments = Api::<Deployment>::namespaced(cluster.client.clone(), namespace);
        let deployment = cluster.ask(deployments.get_opt(&relay::name(name))).await?;
        let pods = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
        let pods =
            cluster.ask(pods.list(&ListParams::default().labels(&relay::selector(name)))).await?;
        Ok(Self::new(deployment.as_ref(), pods.items, Timestamp::now()))
    }

    pub fn new(deployment: Option<&Deployment>, mut pods: Vec<Pod>, now: Timestamp) -> Self {
        let names = pods.iter().map(ResourceExt::name_any).collect();
        // An evicted Pod lingers beside its successor.
        pods.retain(|pod| {
            let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
            pod.metadata.deletion_timestamp.is_none()
                && !matches!(phase, Some("Failed" | "Succeeded"))
        });
        let unready = Vec::from_iter(pods.iter().filter(|pod| !is_ready(pod)));
        let overdue = unready.iter().filter(|pod| {
            pod.creation_timestamp().is_some_and(|made| now.duration_since(made.0) > START)
        });
        Self {
            wanted: deployment.and_then(|found| found.spec.as_ref()?.replicas?.try_into().ok()),
            names,
            ready: pods.len() - unready.len(),
            starting: unready.len(),
            troubles: relay::troubles(deployment, &pods),
            overdue: overdue.map(|pod| pod.name_any()).collect(),
        }
    }
}

fn is_ready(pod: &Pod) -> bool {
    let conditions = pod.status.as_ref().and_then(|status| status.conditions.as_ref());
    conditions.into_iter().flatten().any(|found| found.type_ == "Ready" && found.status == "True")
}

/// No verdict rests on them, so a failure to read them is passed over.
async fn open_tasks(cluster: &Cluster, pipeline: &Pipeline) -> Vec<(String, TaskStatus)> {
    let api = cluster.api::<OutboxTask>(Some(&pipeline.namespace));
    let tasks = cluster.ask(api.list(&ListParams::default())).await.into_iter().flatten();
    tasks
        .filter(|task| task.data["spec"]["pipeline"] == pipeline.name)
        .map(|task| {
            (task.name_any(), TaskStatus::deserialize(&task.data["status"]).unwrap_or_default())
        })
        .filter(|(_, status)| !status.phase.unwrap_or_default().is_final())
        .collect()
}
