//! What the relay's Pods show, for when the pipeline's row says too little.

use std::{net::SocketAddr, time::Duration};

use futures::future::join_all;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper_util::{client::legacy, rt::TokioExecutor};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};
use outbox_crds::{
    Owner,
    relay::{self, selector, troubles},
    status::RelayStatus,
};

use super::children::PORT;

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
        let deployment = api.get_opt(&relay::name(&owner.name)).await?;
        let answers = pods.iter().map(|pod| tokio::time::timeout(STATUS_TIMEOUT, ask(pod)));
        Ok(Self {
            statuses: join_all(answers).await.into_iter().flatten().flatten().collect(),
            troubles: troubles(deployment.as_ref(), &pods),
        })
    }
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
