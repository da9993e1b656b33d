//! One pass over a pipeline.
//!
//! The finalizer is added once ownership is settled and before the database is touched. So a pipeline
//! without it has left nothing anywhere, and is deleted at once.

mod apply;
pub mod children;
mod deletion;
#[cfg(test)]
mod fixtures;
mod memory;
mod moves;
pub mod relays;
mod status;

use std::sync::Arc;

use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
    core::DeserializeGuard,
    runtime::controller::Action,
};
use outbox_crds::{OutboxPipeline, Pipeline, Problem, Reason, manifest};
use outbox_postgres::{
    figures::Figures,
    survey::{self, Survey},
};
use serde_json::json;

pub use self::memory::Memories;
use self::{children::Children, memory::Memory, relays::Relays, status::Findings};
use crate::{Operator, conditions, pass, sources::Sources};

/// A pipeline, or the metadata of one that this version cannot read.
pub type Guarded = DeserializeGuard<OutboxPipeline>;

const FINALIZER: &str = "outbox-operator.io/slot";

pub async fn reconcile(
    resource: Arc<Guarded>,
    operator: Arc<Operator>,
    memories: Arc<Memories>,
) -> Result<Action, pass::Error> {
    let mut memory = memories.take(resource.meta());
    let namespace = resource.namespace().unwrap_or_default();
    let pass = Pass {
        api: Api::namespaced(operator.client.clone(), &namespace),
        operator: &operator,
        resource: (*resource).clone(),
        memory: &mut memory,
        figures: Figures::default(),
    };
    let outcome = pass::bounded(pass.run()).await;
    memories.put(resource.meta(), memory, outcome.is_ok());
    outcome
}

struct Pass<'a> {
    operator: &'a Operator,
    api: Api<Guarded>,
    resource: Guarded,
    memory: &'a mut Memory,
    /// What this pass has measured in the database.
    figures: Figures,
}

impl Pass<'_> {
    async fn run(mut self) -> kube::Result<Action> {
        let deleting = self.resource.meta().deletion_timestamp.is_some();
        if deleting && (self.memory.finished || !self.has_finalizer()) {
            return Ok(Action::requeue(pass::PERIOD));
        }
        let pipeline = match &self.resource.0 {
            // A mistake in what only the relay uses must stop neither upkeep nor deletion.
            Ok(resource) if self.has_finalizer() => Pipeline::locate(resource),
            Ok(resource) => Pipeline::new(resource),
            Err(object) => Err(Problem::new(Reason::InvalidSpec, &object.error)),
        };
        let findings = match pipeline {
            Ok(pipeline) => {
                self.memory.refresh(&self.operator.client, &pipeline).await?;
                match deleting {
                    true => self.delete(&pipeline).await?,
                    false => Some(self.maintain(&pipeline).await?),
                }
            }
            Err(problem) if deleting => self.blocked(None, problem).await?,
            Err(problem) => Some(Findings::blind(None, problem)),
        };
        self.operator.metrics.pipelines.record(&self.resource, self.figures);
        match findings {
            Some(findings) => self.report(&findings).await,
            // That pass finds the pipeline gone, which frees its memory.
            None => Ok(Action::requeue(pass::PERIOD)),
        }
    }

    async fn maintain(&mut self, pipeline: &Pipeline) -> kube::Result<Findings> {
        let survey = self.survey(pipeline).await?;
        self.figures = survey.as_ref().map(|survey| survey.figures).unwrap_or_default();
        for done in survey.iter().flat_map(|survey| &survey.done) {
            self.tell(Problem::new(Reason::Provisioned, format!("Done: {done}"))).await;
        }
        let sources = self.memory.sources.clone();
        // Our relays could not take the place of a later version's.
        let is_newer = survey.as_ref().is_err_and(|problem| problem.reason == Reason::StateTooNew);
        let mut findings = Findings::new(Some(pipeline), survey);
        findings.revision = manifest::revision(&children::manifest(pipeline));
        findings.hindrance =
            pipeline.check().and_then(|()| sources.require_for_relay(&pipeline.spec)).err();
        if self.has_finalizer() {
            // Pods that lack a Secret or a valid spec could not start, so the ones that run are left alone.
            if (findings.hindrance.is_none() && !is_newer) || pipeline.spec.suspend {
                findings.hindrance = self.deploy(pipeline, &sources).await?.err();
            }
            if !findings.is_current() {
                findings.relays = Relays::observe(&self.operator.client, &pipeline.owner).await?;
            }
        }
        Ok(findings)
    }

    async fn survey(&mut self, pipeline: &Pipeline) -> kube::Result<Result<Survey, Problem>> {
        let sources = self.memory.sources.clone();
        let database = match self.connect(pipeline, &sources).await {
            Ok(database) => database,
            Err(problem) => return Ok(Err(problem)),
        };
        let (session, target) = (&database.session, &database.target);
        if !self.has_finalizer() {
            match survey::inspect(session, target, pipeline).await {
                Ok(seen) if seen.row.is_some() || !seen.pending.is_empty() => {
                    self.set_finalizer(true).await?;
                }
                unsettled => return Ok(unsettled.map_err(Problem::from)),
            }
        }
        Ok(survey::maintain(session, target, pipeline).await.map_err(Problem::from))
    }

    async fn deploy(
        &mut self,
        pipeline: &Pipeline,
        sources: &Sources,
    ) -> kube::Result<Result<(), Problem>> {
        let children = Children::new(pipeline, sources, &self.operator.settings.image);
        let (client, trust) = (&self.operator.client, !self.memory.outdated);
        self.memory.applied.converge(client, &pipeline.owner, children, trust).await
    }

    async fn report(&mut self, findings: &Findings) -> kube::Result<Action> {
        let resource = match &self.resource.0 {
            Ok(resource) => resource,
            Err(object) => {
                let status = conditions::unreadable(object);
                pass::write_status(&self.api, &self.resource, &status).await?;
                return Ok(Action::await_change());
            }
        };
        let (mut status, notices) = status::conclude(resource, findings, Timestamp::now());
        status.operator_lease = self.operator.settings.lease();
        if self.has_finalizer() {
            status.database = self.memory.database.clone().or(status.database);
            status.former_database = self.memory.former_database.clone().or(status.former_database);
        }
        if resource.status.as_ref() != Some(&status) {
            pass::write_status(&self.api, resource, &status).await?;
            self.memory.note_change();
            for notice in notices {
                self.operator.events.publish(resource, notice).await;
            }
        }
        let expectant = !status::is_ready(&status) && self.memory.changed_lately();
        Ok(Action::requeue(if expectant { pass::SOON } else { pass::PERIOD }))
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
