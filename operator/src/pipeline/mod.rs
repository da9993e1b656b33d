//! One reconcile of a pipeline.
//!
//! The finalizer is added once ownership is settled and before the database is touched. So a pipeline
//! without it has left nothing anywhere, and is deleted at once.

mod apply;
mod cache;
pub mod children;
mod deletion;
mod detachment;
#[cfg(test)]
mod fixtures;
mod moves;
pub mod relays;
mod status;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
    core::DeserializeGuard,
    runtime::controller::Action,
};
use outbox_crds::{
    OutboxPipeline, Owner, Pipeline, Problem, Reason, manifest, status::PipelineStatus,
};
use outbox_postgres::{
    observation::{self, Observation},
    stats::Stats,
};
use serde_json::json;

pub use self::cache::ReconcileCaches;
use self::{cache::ReconcileCache, children::Children, relays::Relays, status::Observed};
use crate::{Operator, conditions, database::Visit, reconcile, sources::Sources};

/// A pipeline, or the metadata of one that this version cannot read.
pub type Guarded = DeserializeGuard<OutboxPipeline>;

const FINALIZER: &str = "outbox-operator.io/slot";

pub async fn reconcile(
    resource: Arc<Guarded>,
    operator: Arc<Operator>,
    caches: Arc<ReconcileCaches>,
) -> Result<Action, reconcile::Error> {
    let mut cache = caches.take(resource.meta());
    let namespace = resource.namespace().unwrap_or_default();
    let reconcile = Reconcile {
        api: Api::namespaced(operator.client.clone(), &namespace),
        operator: &operator,
        resource: (*resource).clone(),
        cache: &mut cache,
        stats: Stats::default(),
    };
    let outcome = reconcile::bounded(reconcile.run()).await;
    caches.put(resource.meta(), cache, outcome.is_ok());
    outcome
}

struct Reconcile<'a> {
    operator: &'a Operator,
    api: Api<Guarded>,
    resource: Guarded,
    cache: &'a mut ReconcileCache,
    /// What this reconcile has measured in the database.
    stats: Stats,
}

impl Reconcile<'_> {
    async fn run(mut self) -> kube::Result<Action> {
        let deleting = self.resource.meta().deletion_timestamp.is_some();
        if deleting && (self.cache.finished || !self.has_finalizer()) {
            return Ok(Action::requeue(reconcile::PERIOD));
        }
        let pipeline = match &self.resource.0 {
            // A mistake in what only the relay uses must stop neither maintenance nor deletion.
            Ok(resource) if self.has_finalizer() => Pipeline::locate(resource),
            Ok(resource) => Pipeline::locate(resource)
                .and_then(|pipeline| outbox_records::check(&pipeline).map(|()| pipeline)),
            Err(object) => Err(Problem::new(Reason::InvalidSpec, &object.error)),
        };
        let observed = match pipeline {
            Ok(pipeline) => {
                self.cache.refresh(self.operator, &pipeline).await?;
                match (deleting, self.is_detached(&pipeline)) {
                    (true, true) => self.delete_detached(&pipeline).await?,
                    (true, false) => self.delete(&pipeline).await?,
                    (false, true) => Some(self.keep_detached(&pipeline).await?),
                    (false, false) => Some(self.maintain(&pipeline).await?),
                }
            }
            Err(problem) if deleting => self.blocked(None, problem).await?,
            Err(problem) => Some(Observed::from_error(None, problem)),
        };
        if self.cache.outdated
            && self.has_finalizer()
            && observed.as_ref().is_some_and(|it| !it.is_current())
        {
            self.stop_unpermitted_relays().await?;
        }
        self.operator.metrics.pipelines.record(&self.resource, self.stats);
        match observed {
            Some(observed) => self.report(&observed).await,
            // That reconcile finds the pipeline gone, which frees its memory.
            None => Ok(Action::requeue(reconcile::PERIOD)),
        }
    }

    async fn maintain(&mut self, pipeline: &Pipeline) -> kube::Result<Observed> {
        self.cache.may_have_attached = true;
        let had_relays = pipeline.spec.detached && self.has_relays(pipeline).await?;
        let observation = self.observation(pipeline).await?;
        if observation.as_ref().is_ok_and(|observation| observation.has_let_go) {
            let detached = self.keep_detached(pipeline).await?;
            let stopping = Problem::new(Reason::Detaching, "the relay is stopping");
            return Ok(if had_relays {
                Observed::from_error(Some(pipeline), stopping)
            } else {
                detached
            });
        }
        self.stats = observation.as_ref().map(|observation| observation.stats).unwrap_or_default();
        for done in observation.iter().flat_map(|observation| &observation.done) {
            self.tell(Problem::new(Reason::Provisioned, format!("Done: {done}"))).await;
        }
        let sources = self.cache.sources.clone();
        // Our relays could not take the place of a later version's.
        let is_newer =
            observation.as_ref().is_err_and(|problem| problem.reason == Reason::StateTooNew);
        let mut observed = Observed::new(Some(pipeline), observation);
        observed.revision = manifest::revision(&children::manifest(pipeline));
        observed.apply_error = outbox_records::check(pipeline)
            .and_then(|()| sources.require_for_relay(&pipeline.spec))
            .err();
        observed.identity = sources.identity.clone().map(|identity| match identity {
            Ok(permitted) => permitted.account.failure().unwrap_or_else(Problem::tokens_fresh),
            Err(refusal) => refusal,
        });
        if self.has_finalizer() {
            // Pods that lack a Secret or a valid spec could not start, so the ones that run are left alone.
            if (observed.apply_error.is_none() && !is_newer)
                || children::are_stopped(pipeline, &sources)
            {
                observed.apply_error = self.deploy(pipeline, &sources).await?.err();
            }
            if !observed.is_current() {
                observed.relays = Relays::observe(&self.operator.client, &pipeline.owner).await?;
            }
        }
        observed.apply_error = sources.refusal().or(observed.apply_error);
        Ok(observed)
    }

    /// Pods of an earlier spec are left to run, but not with an identity that has been withdrawn.
    async fn stop_unpermitted_relays(&mut self) -> kube::Result<()> {
        let (client, resource) = (&self.operator.client, &self.resource);
        let owner = Owner {
            namespace: resource.namespace().unwrap_or_default(),
            name: resource.name_any(),
            uid: resource.uid().unwrap_or_default(),
        };
        let pods = relays::pods(client, &owner).await?;
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            let refusal = self.operator.identities.refusal_of(pod).await?;
            if let Some(refusal) = refusal.filter(|it| it.reason == Reason::IdentityNotPermitted) {
                self.tell(refusal).await;
                self.cache.applied = apply::Applied::default();
                return apply::stop_relay(client, &owner).await;
            }
        }
        Ok(())
    }

    async fn observation(
        &mut self,
        pipeline: &Pipeline,
    ) -> kube::Result<Result<Observation, Problem>> {
        let sources = self.cache.sources.clone();
        let database = match self.connect(pipeline, &sources).await {
            Ok(database) => database,
            Err(problem) => return Ok(Err(problem)),
        };
        let (session, target) = (&database.session, &database.target);
        let pipeline = &self.with_past(pipeline);
        if !self.has_finalizer() {
            match observation::inspect(session, target, pipeline, Duration::ZERO).await {
                Ok(seen) if seen.row.is_some() || !seen.pending.is_empty() => {
                    self.set_finalizer(true).await?;
                }
                unsettled => return Ok(unsettled.map_err(Problem::from)),
            }
        }
        let mut observation = observation::maintain(session, target, pipeline).await;
        observation.iter_mut().for_each(|observation| self.follow_state(pipeline, observation));
        Ok(observation.map_err(Problem::from))
    }

    async fn deploy(
        &mut self,
        pipeline: &Pipeline,
        sources: &Sources,
    ) -> kube::Result<Result<(), Problem>> {
        let children = Children::new(pipeline, sources, &self.operator.settings.image);
        let (client, trust) = (&self.operator.client, !self.cache.outdated);
        self.cache.applied.converge(client, &pipeline.owner, children, trust).await
    }

    async fn report(&mut self, observed: &Observed) -> kube::Result<Action> {
        let resource = match &self.resource.0 {
            Ok(resource) => resource,
            Err(object) => {
                let status = conditions::unreadable(object);
                reconcile::write_status(&self.api, &self.resource, &status).await?;
                return Ok(Action::await_change());
            }
        };
        let (mut status, notices) = status::conclude(resource, observed, Timestamp::now());
        status.operator_lease = self.operator.settings.lease();
        if self.has_finalizer() {
            status.database = self.cache.database.clone().or(status.database);
            status.state = self.cache.state.clone().or(status.state);
            status.former_database = self.cache.former_database.clone().or(status.former_database);
        }
        if resource.status.as_ref() != Some(&status) {
            reconcile::write_status(&self.api, resource, &status).await?;
            self.cache.note_change();
            for notice in notices {
                self.operator.events.publish(resource, notice).await;
            }
        }
        let is_changing = self.is_changing(resource, &status);
        Ok(Action::requeue(if is_changing { reconcile::SOON } else { reconcile::PERIOD }))
    }

    /// Whether it is meant to become ready, and may be on its way there.
    fn is_changing(&self, resource: &OutboxPipeline, status: &PipelineStatus) -> bool {
        let is_settled = status::is_ready(status) || status.is_detached() || resource.spec.suspend;
        !is_settled && self.cache.changed_lately()
    }

    fn visit(&self) -> Visit {
        let is_routine = self.resource.0.as_ref().is_ok_and(|resource| {
            resource.status.as_ref().is_some_and(|status| {
                resource.metadata.generation == Some(status.observed_generation)
                    && resource.metadata.deletion_timestamp.is_none()
                    && !self.is_changing(resource, status)
            })
        });
        if is_routine { Visit::Routine } else { Visit::Awaited }
    }

    async fn tell(&self, finding: Problem) {
        self.operator.events.publish(&self.resource, finding.into()).await;
    }

    fn has_finalizer(&self) -> bool {
        self.resource.finalizers().iter().any(|name| name == FINALIZER)
    }

    async fn set_finalizer(&mut self, present: bool) -> kube::Result<()> {
        let others = self.resource.finalizers().iter().map(String::as_str);
        let others = others.filter(|name| *name != FINALIZER);
        let patch = json!({"metadata": {
            "resourceVersion": self.resource.resource_version(),
            "finalizers": Vec::from_iter(others.chain(present.then_some(FINALIZER))),
        }});
        let parameters =
            PatchParams { field_manager: Some(crate::NAME.into()), ..PatchParams::default() };
        let name = self.resource.name_any();
        self.resource = self.api.patch(&name, &parameters, &Patch::Merge(patch)).await?;
        Ok(())
    }
}
