//! `spec.detached`, and what the operator remembers of a pipeline's row, which a big day may take away for a time.

use kube::ResourceExt;
use outbox_crds::{
    Past, Pipeline, Problem, Reason,
    relay::START_OVER,
    status::{PipelineStatus, StateStatus},
};
use outbox_postgres::{observation::Observation, teardown};

use super::{Observed, Reconcile, deletion, relays};

/// The same pipeline with no relays.
pub(super) fn stopped(pipeline: &Pipeline) -> Pipeline {
    let mut stopped = pipeline.clone();
    stopped.spec.suspend = true;
    stopped
}

impl Reconcile<'_> {
    pub(super) fn stored_status(&self) -> Option<&PipelineStatus> {
        self.resource.0.as_ref().ok()?.status.as_ref()
    }

    /// Whether the pipeline is known to have let go of its database, which then gets no connection.
    pub(super) fn is_detached(&self, pipeline: &Pipeline) -> bool {
        pipeline.spec.detached
            && !self.cache.may_have_attached
            && self.stored_status().is_some_and(PipelineStatus::is_detached)
    }

    /// Whether a Pod runs that has not been told to stop. One with an earlier spec would attach the pipeline.
    pub(super) async fn has_relays(&self, pipeline: &Pipeline) -> kube::Result<bool> {
        let pods = relays::pods(&self.operator.client, &pipeline.owner).await?;
        Ok(pods.iter().any(|pod| pod.metadata.deletion_timestamp.is_none()))
    }

    pub(super) async fn keep_detached(&mut self, pipeline: &Pipeline) -> kube::Result<Observed> {
        self.cache.may_have_attached = false;
        if self.has_finalizer() {
            // Whatever is wrong with the spec shows on attaching.
            let sources = self.cache.sources.clone();
            self.deploy(&stopped(pipeline), &sources).await?.ok();
        }
        Ok(Observed::from_error(Some(pipeline), Problem::detached()))
    }

    /// There is no slot, so a database that does not answer holds nothing up.
    pub(super) async fn delete_detached(
        &mut self,
        pipeline: &Pipeline,
    ) -> kube::Result<Option<Observed>> {
        let sources = self.cache.last_complete.clone();
        let released = async {
            let database =
                self.operator.databases.connect(pipeline, &sources, self.visit()).await?;
            Ok::<_, Problem>(teardown::release(&database.session, pipeline).await?)
        };
        let event = match released.await {
            Ok(outcome) => deletion::final_event(pipeline, outcome),
            Err(problem) => Problem::new(
                Reason::Deleted,
                format!(
                    "the pipeline was detached and had no slot. Its row and publication stay: {}",
                    problem.cause
                ),
            ),
        };
        self.finish(event).await
    }

    pub(super) fn state(&self) -> Option<StateStatus> {
        self.cache.state.clone().or_else(|| self.stored_status()?.state.clone())
    }

    /// `pipeline`, with what it means if the database that was just reached lacks its row.
    pub(super) fn with_past(&self, pipeline: &Pipeline) -> Pipeline {
        let past = match self.state().zip(self.cache.database.as_ref()) {
            None => Past::Unknown,
            Some((state, _)) if self.resource.annotations().get(START_OVER) == Some(&state.id) => {
                Past::StartsOver
            }
            Some((state, database)) => state.past(database),
        };
        Pipeline { past, ..pipeline.clone() }
    }

    /// Notes where the row is, or says what to do if it is gone.
    pub(super) fn follow_state(&mut self, pipeline: &Pipeline, observation: &mut Observation) {
        if let Some((row, database)) = observation.row.as_ref().zip(self.cache.database.as_ref())
            && row.owns_slot()
        {
            self.cache.state = Some(StateStatus {
                detached: row.was_detached,
                ..StateStatus::new(&row.id, database)
            });
        }
        let vanished =
            observation.problems.iter_mut().find(|it| it.reason == Reason::StateVanished);
        if let Some((problem, state)) = vanished.zip(self.state()) {
            let (namespace, name, id) = (&pipeline.owner.namespace, &pipeline.owner.name, state.id);
            *problem = problem.clone().with_remedy(format!(
                "Restore the database with its postgres.stateSchema. To begin anew without that, run: \
                 kubectl annotate --overwrite --namespace {namespace} outboxpipeline/{name} {START_OVER}={id}"
            ));
        }
    }
}
