//! Deleting a pipeline: the relay drains, then stops, then the slot goes. The finalizer stays until
//! the slot is dropped or an Event has said that it is left.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use outbox_crds::{Owner, Pipeline, Problem, Reason, spec::DeletionPolicy};
use outbox_model::PipelineState;
use outbox_postgres::{
    catalog, state,
    teardown::{self, Outcome, Undelivered},
};
use outbox_wire::Session;

use super::{Observed, Reconcile, apply, relays};

const FORCE: &str = "outbox-operator.io/force-delete";
/// How long to wait for events that would not be lost by going on.
const DRAIN_PATIENCE: Duration = Duration::from_secs(20);
/// How long to wait for the Pods to end. After that their connections are ended.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
enum Drain {
    Wait(Problem),
    /// With a warning, if events stay behind.
    Over(Option<Problem>),
}

impl Reconcile<'_> {
    /// Gives what holds the deletion up, or nothing once it is done.
    pub(super) async fn delete(&mut self, pipeline: &Pipeline) -> kube::Result<Option<Observed>> {
        let (client, owner) = (&self.operator.client, &pipeline.owner);
        let waiting = |problem| Observed::from_error(Some(pipeline), problem);
        let sources = self.cache.last_complete.clone();
        let database = match self.connect(pipeline, &sources).await {
            Ok(database) => database,
            Err(problem) => return self.blocked(Some(pipeline), problem).await,
        };
        if self.cache.stopped_at.is_none() {
            match self.drain(&database.session, pipeline).await {
                Err(problem) => return self.blocked(Some(pipeline), problem).await,
                Ok(Drain::Wait(mut problem)) => {
                    self.keep_relay(pipeline).await?;
                    if problem.reason == Reason::UndeliveredEvents
                        && self.operator.events.is_namespace_ending(&self.resource).await
                    {
                        problem = problem.with_remedy(remedy_without_relay(
                            &pipeline.owner,
                            &self.force_command(),
                        ));
                    }
                    if let Some(refusal) = self.cache.sources.refusal() {
                        problem.cause +=
                            &format!(". The relay cannot log in: {}", refusal.message());
                    }
                    // The relay's report says why it does not drain.
                    let row = state::read(&database.session, pipeline).await.ok().flatten();
                    let report = row.as_ref().and_then(PipelineState::fresh_report).cloned();
                    // The wait may be long, and the slot keeps WAL all the while.
                    let slot = outbox_postgres::slot::read(&database.session, &pipeline.slot).await;
                    self.stats.slot = slot.ok().flatten().as_ref().map(Into::into);
                    return Ok(Some(Observed { report, ..waiting(problem) }));
                }
                Ok(Drain::Over(warning)) => {
                    apply::stop_relay(client, owner).await?;
                    self.cache.stopped_at = Some(Instant::now());
                    if let Some(warning) = warning {
                        self.tell(warning).await;
                    }
                }
            }
        }
        let patient = self.cache.stopped_at.is_some_and(|at| at.elapsed() < STOP_PATIENCE);
        if patient && !relays::pods(client, owner).await?.is_empty() {
            return Ok(Some(waiting(Problem::new(Reason::Deleting, "the relay is stopping"))));
        }
        match teardown::release(&database.session, pipeline).await {
            Ok(outcome) => self.finish(final_event(pipeline, outcome)).await,
            Err(error) => self.blocked(Some(pipeline), error.problem).await,
        }
    }

    /// The database cannot be cleaned up because of `problem`.
    pub(super) async fn blocked(
        &mut self,
        pipeline: Option<&Pipeline>,
        problem: Problem,
    ) -> kube::Result<Option<Observed>> {
        let known = self.resource.0.as_ref().ok().and_then(|r| r.status.as_ref()?.slot.as_ref());
        let name = pipeline.map(|pipeline| pipeline.slot.as_str()).or(known.map(|s| &**s));
        let drop =
            name.map(|name| format!("If the database still exists, run: {}", drop_slot(name)));
        let slot = match name {
            Some(name) => format!("the slot {name}"),
            None => "the pipeline's slot".into(),
        };
        let problem = match pipeline {
            Some(pipeline) if pipeline.spec.postgres.is_owner_enough() && problem.reason == Reason::PrivilegeMissing => {
                problem.with_remedy("The operator logs in as postgres.owner alone, so grant that role REPLICATION (rds_replication on RDS) and pg_signal_backend.")
            }
            _ => problem,
        };
        // The database answers, so the slot can still be dropped.
        if problem.reason == Reason::DatabaseBusy {
            return Ok(Some(Observed::from_error(pipeline, problem)));
        }
        if self.is_forced() {
            let cause = format!("{slot} was not dropped, and may keep WAL: {}", problem.cause);
            let remedy = drop.unwrap_or(Reason::SlotAbandoned.remedy().into());
            return self
                .finish(Problem::new(Reason::SlotAbandoned, cause).with_remedy(remedy))
                .await;
        }
        let remedy = format!(
            "{} Deletion waits for this. To delete anyway and abandon {slot}, run: {}",
            problem.remedy(),
            self.force_command()
        );
        Ok(Some(Observed::from_error(pipeline, problem.with_remedy(remedy))))
    }

    async fn drain(&mut self, session: &Session, pipeline: &Pipeline) -> Result<Drain, Problem> {
        let until = match self.cache.drain_to {
            Some(until) => until,
            None => *self.cache.drain_to.insert(catalog::flushed(session).await?),
        };
        let undelivered = teardown::undelivered(session, pipeline, until).await?;
        let asked = self.resource.meta().deletion_timestamp.as_ref().map(|time| time.0);
        let waited = Timestamp::now().duration_since(asked.unwrap_or_default());
        let waited = waited.try_into().unwrap_or_default();
        Ok(judge(pipeline, undelivered, waited, self.is_forced(), &self.force_command()))
    }

    /// The spec may still be mended, and a foreground deletion takes the relay away before it has drained.
    async fn keep_relay(&mut self, pipeline: &Pipeline) -> kube::Result<()> {
        let collecting = self.resource.finalizers().iter().any(|name| name == "foregroundDeletion");
        let sources = self.cache.sources.clone();
        if collecting {
            self.cache.applied = apply::Applied::default();
        } else if outbox_records::check(pipeline)
            .and_then(|()| sources.require_for_relay(&pipeline.spec))
            .is_ok()
            // The service account is often deleted along with the pipeline, and the relay's tokens still drain it.
            && sources.refusal().is_none_or(|refusal| refusal.reason != Reason::IdentityMissing)
        {
            // A namespace that is being deleted refuses, and the wait that follows names the way out.
            self.deploy(pipeline, &sources).await?.ok();
        }
        Ok(())
    }

    pub(super) async fn finish(&mut self, final_event: Problem) -> kube::Result<Option<Observed>> {
        self.tell(final_event).await;
        self.set_finalizer(false).await?;
        self.cache.finished = true;
        Ok(None)
    }

    fn is_forced(&self) -> bool {
        self.resource.annotations().get(FORCE).is_some_and(|value| value == "true")
    }

    fn force_command(&self) -> String {
        let (namespace, name) = (self.resource.namespace(), self.resource.name_any());
        let namespace = namespace.unwrap_or_default();
        format!("kubectl annotate --namespace {namespace} outboxpipeline/{name} {FORCE}=true")
    }
}

/// For a namespace that is being deleted.
fn remedy_without_relay(Owner { namespace, name, .. }: &Owner, force: &str) -> String {
    format!(
        "The namespace is being deleted, so no relay can run in it. To keep the slot until the pipeline is applied again, run: \
         kubectl patch --namespace {namespace} outboxpipeline/{name} --type=merge -p '{{\"spec\":{{\"deletionPolicy\":\"Retain\"}}}}' \
         and make the namespace anew. To give the events up, run: {force}"
    )
}

fn judge(
    pipeline: &Pipeline,
    undelivered: Undelivered,
    waited: Duration,
    forced: bool,
    force: &str,
) -> Drain {
    let slot = pipeline.slot.as_str();
    let problem = |cause: String, remedy: &str| {
        Problem::new(Reason::UndeliveredEvents, cause).with_remedy(remedy)
    };
    let resend = |remedy| {
        if pipeline.tables.is_empty() { "The application has to emit them again." } else { remedy }
    };
    let may_drain = waited < DRAIN_PATIENCE && !forced && !pipeline.spec.suspend;
    match undelivered {
        Undelivered::None => Drain::Over(None),
        _ if may_drain => {
            Drain::Wait(Problem::new(Reason::Deleting, "the relay is delivering the last events"))
        }
        Undelivered::NotInSlot(why) => Drain::Over(Some(problem(
            format!("Kafka may lack events of {}, because {why}", pipeline.outbox()),
            resend(
                "To send what the table holds, apply the pipeline again, and run a recover task if it halts.",
            ),
        ))),
        _ if pipeline.spec.deletion_policy == DeletionPolicy::Retain => Drain::Over(None),
        Undelivered::Rereadable => Drain::Over(Some(problem(
            format!(
                "the relay did not drain, so {} may hold events that Kafka lacks",
                pipeline.outbox()
            ),
            "Apply the pipeline again to deliver them.",
        ))),
        Undelivered::OnlyInSlot(why) if forced => Drain::Over(Some(problem(
            format!("the slot {slot} is dropped by force with any events that it holds, and {why}"),
            resend(
                "To send what the table holds, apply the pipeline again and run a recover task.",
            ),
        ))),
        Undelivered::OnlyInSlot(why) => {
            let way = if pipeline.spec.suspend {
                "Set suspend: false"
            } else {
                "Mend what the condition Streaming names"
            };
            Drain::Wait(problem(
                format!(
                    "deletion waits because the slot {slot} may hold events that Kafka lacks, and {why}"
                ),
                &format!("{way}, or to give them up, run: {force}"),
            ))
        }
    }
}

pub(super) fn drop_slot(name: &str) -> String {
    format!("SELECT pg_drop_replication_slot('{name}');")
}

pub(super) fn final_event(pipeline: &Pipeline, outcome: Outcome) -> Problem {
    let slot = pipeline.slot.as_str();
    let (reason, cause) = match outcome {
        Outcome::NotOurs => (Reason::Deleted, "the pipeline held nothing in the database".into()),
        Outcome::Removed => {
            let table = match &pipeline.table {
                Some(_) => ", and the table stays",
                None if pipeline.has_table_list() => ", and the tables stay",
                None => "",
            };
            (Reason::Deleted, format!("the slot {slot} is gone{table}"))
        }
        Outcome::Retained { slot_left: false } => (Reason::Deleted, "there was no slot".into()),
        Outcome::Retained { slot_left: true } => {
            let cause = format!("the slot {slot} is left behind, and keeps WAL");
            let remedy = format!("Apply the pipeline again, or run: {}", drop_slot(slot));
            return Problem::new(Reason::SlotRetained, cause).with_remedy(remedy);
        }
        Outcome::SlotUnowned => {
            let cause = format!(
                "the slot {slot} stays and keeps WAL, since nothing shows it to be this pipeline's"
            );
            return Problem::new(Reason::SlotAbandoned, cause)
                .with_remedy(format!("Unless something else reads it, run: {}", drop_slot(slot)));
        }
    };
    Problem::new(reason, cause)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{super::fixtures::pipeline, *};

    #[test]
    fn only_events_that_would_be_lost_hold_a_deletion_for_good() {
        use Reason::{Deleting, UndeliveredEvents};
        let (early, late, only) = (Duration::ZERO, DRAIN_PATIENCE, Undelivered::OnlyInSlot("why"));
        let outcome = |spec: Value, undelivered, waited, forced| match judge(
            &pipeline(spec),
            undelivered,
            waited,
            forced,
            "command",
        ) {
            Drain::Wait(problem) => Err(problem.reason),
            Drain::Over(warning) => Ok(warning.map(|warning| warning.reason)),
        };
        let warned = Ok(Some(UndeliveredEvents));
        assert_eq!(outcome(json!({}), Undelivered::None, early, false), Ok(None));
        assert_eq!(outcome(json!({}), Undelivered::Rereadable, early, false), Err(Deleting));
        assert_eq!(outcome(json!({}), Undelivered::Rereadable, late, false), warned);
        assert_eq!(
            outcome(json!({"suspend": true}), Undelivered::Rereadable, early, false),
            warned
        );
        assert_eq!(outcome(json!({}), only, late, false), Err(UndeliveredEvents));
        assert_eq!(outcome(json!({}), only, early, true), warned);
        assert_eq!(outcome(json!({"deletionPolicy": "Retain"}), only, late, false), Ok(None));
        for policy in ["Delete", "Retain"] {
            let lost = Undelivered::NotInSlot("why");
            assert_eq!(outcome(json!({"deletionPolicy": policy}), lost, late, false), warned);
        }
    }
}
