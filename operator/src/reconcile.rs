//! What a reconcile of a pipeline and one of a task have in common.

use std::{fmt::Debug, time::Duration};

use kube::{
    Api, Resource, ResourceExt,
    api::{ObjectMeta, Patch, PatchParams},
    core::DeserializeGuard,
    runtime::controller::Action,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

/// Between reconciles while something is about to change.
pub const SOON: Duration = Duration::from_secs(1);
/// Between reconciles otherwise. A database cannot be watched.
pub const PERIOD: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(120);

/// Trouble with the Kubernetes API. Any other is a `Problem`, and goes into status.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
    #[error("the pass did not end within {} s", TIMEOUT.as_secs())]
    TimedOut,
}

impl Error {
    /// The reconcile worked from a version that has since changed or gone.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Kubernetes(kube::Error::Api(status)) if [404, 409].contains(&status.code))
    }
}

pub async fn bounded(
    reconcile: impl Future<Output = kube::Result<Action>>,
) -> Result<Action, Error> {
    Ok(tokio::time::timeout(TIMEOUT, reconcile).await.map_err(|_| Error::TimedOut)??)
}

pub fn retry<K: Resource<DynamicType = ()>>(resource: &K, error: &Error) -> Action {
    if error.is_conflict() {
        return Action::requeue(SOON);
    }
    tracing::warn!(kind = %K::kind(&()), name = full_name(resource.meta()), %error, "pass failed");
    Action::requeue(PERIOD)
}

pub fn full_name(meta: &ObjectMeta) -> String {
    let [namespace, name] = [&meta.namespace, &meta.name].map(|part| part.as_deref().unwrap_or(""));
    format!("{namespace}/{name}")
}

/// Fails unless the resource is still as `seen`, so that each change of status is made, and told, once.
pub async fn write_status<K>(
    api: &Api<DeserializeGuard<K>>,
    seen: &impl Resource,
    status: &impl Serialize,
) -> kube::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let patch = json!({
        "apiVersion": K::api_version(&()),
        "kind": K::kind(&()),
        "metadata": {"resourceVersion": seen.resource_version()},
        "status": status,
    });
    let parameters = PatchParams::apply(crate::NAME).force();
    api.patch_status(&seen.name_any(), &parameters, &Patch::Apply(patch)).await.map(drop)
}
