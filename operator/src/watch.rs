//! What starts a reconcile. Objects other than our own kinds are watched by their metadata alone.

use std::{fmt::Debug, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Secret},
        policy::v1::PodDisruptionBudget,
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, PartialObjectMeta},
    core::DeserializeGuard,
    runtime::{
        Controller,
        controller::{self, Error},
        reflector::ObjectRef,
        watcher,
    },
};
use outbox_crds::{OutboxPipeline, OutboxTask, Store, relay};
use serde::de::DeserializeOwned;

use crate::{
    Operator,
    pipeline::{self, Guarded, ReconcileCaches},
    reconcile, sources, task,
};

/// Gathers the changes that one `kubectl apply` or one reconcile makes.
const DEBOUNCE: Duration = Duration::from_millis(100);

trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + 'static
{
}

impl<K> Namespaced for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Send
        + 'static
{
}

fn api<K: Namespaced>(client: &Client, scope: Option<&str>) -> Api<K> {
    match scope {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

pub async fn require_definitions(client: &Client, scope: Option<&str>) -> Result<()> {
    require::<OutboxPipeline>(api(client, scope)).await?;
    require::<OutboxTask>(api(client, scope)).await
}

async fn require<K: Namespaced>(api: Api<K>) -> Result<()> {
    let name = format!("{}.{}", K::plural(&()), K::group(&()));
    let one = ListParams::default().limit(1);
    let listed = tokio::time::timeout(Duration::from_secs(20), api.list_metadata(&one)).await;
    match listed.context("the Kubernetes API server does not answer")? {
        Err(kube::Error::Api(status)) if status.code == 404 => bail!(
            "the CRD {name} is not installed. Install the chart with crds.enabled=true, \
             or run: kubectl apply --server-side --filename crds/"
        ),
        listed => listed.map(drop).with_context(|| format!("cannot list {name}")),
    }
}

/// Serves the pipelines and tasks of one namespace, or of all.
pub async fn run(operator: &Arc<Operator>, scope: Option<&str>) {
    let (client, all) = (&operator.client, watcher::Config::default);
    let config = controller::Config::default().debounce(DEBOUNCE);
    let caches = Arc::new(ReconcileCaches::default());
    let watches = Watches { client, scope, caches: &caches };

    let pipelines = Controller::new(api::<Guarded>(client, scope), all());
    operator.metrics.pipelines.follow(pipelines.store());
    let pipelines = watches.add::<Secret>(pipelines, all(), Some(Store::Secret));
    let pipelines = watches.add::<ConfigMap>(pipelines, all(), Some(Store::ConfigMap));
    let pipelines = watches.add::<Deployment>(pipelines, all().labels(relay::MANAGED), None);
    let pipelines =
        watches.add::<PodDisruptionBudget>(pipelines, all().labels(relay::MANAGED), None);
    let pipelines = pipelines.with_config(config.clone()).run(
        |resource, operator| {
            let metrics = operator.metrics.clone();
            metrics.count::<Guarded, _>(pipeline::reconcile(resource, operator, caches.clone()))
        },
        |resource, error, _| reconcile::retry(&*resource, error),
        operator.clone(),
    );
    let tasks = Controller::new(api::<DeserializeGuard<OutboxTask>>(client, scope), all());
    let tasks = tasks.with_config(config).run(
        |resource, operator| {
            let metrics = operator.metrics.clone();
            metrics.count::<OutboxTask, _>(task::reconcile(resource, operator))
        },
        |resource, error, _| reconcile::retry(&*resource, error),
        operator.clone(),
    );

    let pipelines = pipelines.filter_map(|outcome| async { outcome.err() }).for_each(|error| {
        if let Error::ObjectNotFound(gone) = &error {
            caches.forget(gone.namespace.as_deref(), &gone.name);
        }
        log(error)
    });
    let tasks = tasks.filter_map(|outcome| async { outcome.err() }).for_each(log);
    tokio::select! { () = pipelines => {}, () = tasks => {} }
}

async fn log(error: Error<reconcile::Error, watcher::Error>) {
    if let Error::QueueError(error) = error {
        tracing::warn!(%error, "a watch failed, and is tried again");
    }
}

struct Watches<'a> {
    client: &'a Client,
    scope: Option<&'a str>,
    caches: &'a Arc<ReconcileCaches>,
}

impl Watches<'_> {
    /// Wakes the pipelines that own a `K` of the name that changed, or refer to it as a `store`.
    fn add<K: Namespaced>(
        &self,
        controller: Controller<Guarded>,
        config: watcher::Config,
        store: Option<Store>,
    ) -> Controller<Guarded> {
        let (pipelines, caches) = (controller.store(), self.caches.clone());
        let objects = api::<PartialObjectMeta<K>>(self.client, self.scope);
        controller.watches(objects, config, move |object| {
            let name = object.name_any();
            let refers = |resource: &OutboxPipeline| {
                let references = sources::references(&resource.spec);
                references.iter().any(|to| Some(to.store) == store && to.name == name)
            };
            let mut concerned = pipelines.state();
            concerned.retain(|resource| {
                resource.meta().namespace == object.meta().namespace
                    && (relay::name(&resource.name_any()) == name
                        || resource.0.as_ref().is_ok_and(refers))
            });
            concerned.iter().for_each(|resource| caches.outdate(resource.meta()));
            concerned.into_iter().map(|resource| ObjectRef::from_obj(&*resource))
        })
    }
}
