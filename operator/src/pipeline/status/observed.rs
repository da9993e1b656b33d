//! Whether events are flowing, and if not, the one cause to name.

use outbox_crds::{
    Owner, Pipeline, Problem, Reason,
    status::{Activity, Condition, ConditionStatus, ConditionType, Role, TablesStatus},
    task::PARK_ONE,
};
use outbox_model::{PipelineState, Report};
use outbox_postgres::observation::Observation;

use crate::pipeline::relays::Relays;

pub struct Observed {
    /// Absent if the spec is invalid.
    pub pipeline: Option<Pipeline>,
    pub observation: Result<Observation, Problem>,
    /// From the row, if its holder is alive.
    pub report: Option<Report>,
    /// Of the manifest that the relay should run.
    pub revision: String,
    /// What keeps the children from being as the spec says.
    pub apply_error: Option<Problem>,
    pub relays: Relays,
    /// How the operator fares with the pipeline's identity, if it has one.
    pub identity: Option<Problem>,
}

impl Observed {
    pub fn new(pipeline: Option<&Pipeline>, observation: Result<Observation, Problem>) -> Self {
        let row = observation.as_ref().ok().and_then(|observation| observation.row.as_ref());
        Self {
            pipeline: pipeline.cloned(),
            report: row.and_then(PipelineState::fresh_report).cloned(),
            observation,
            revision: String::new(),
            apply_error: None,
            relays: Relays::default(),
            identity: None,
        }
    }

    /// Nothing is known but `problem`.
    pub fn from_error(pipeline: Option<&Pipeline>, problem: Problem) -> Self {
        Self::new(pipeline, Err(problem))
    }

    /// Whether a live relay with the present spec holds the row. Nothing less can be `Ready`.
    pub fn is_current(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.revision == self.revision)
    }

    pub(super) fn row(&self) -> Option<&PipelineState> {
        self.observation.as_ref().ok()?.row.as_ref()
    }

    /// `Ready`, `Reconciling` or `Stalled`, `Streaming`, and `IdentityReady` if it applies.
    pub(super) fn conditions(&self) -> Vec<Condition> {
        let blocker = self.blocker();
        let mut activity = self.activity(blocker.as_ref());
        activity.detail = self.with_command(activity.detail);
        let mut conditions = activity.conditions(blocker.as_ref());
        // Nothing is under way in a suspended or detached pipeline.
        conditions.retain(|v| {
            v.kind != ConditionType::Reconciling
                || !matches!(v.reason, Reason::Suspended | Reason::Detached)
        });
        conditions.extend(self.identity_ready());
        conditions
    }

    fn identity_ready(&self) -> Option<Condition> {
        let of = |finding| Condition::of(ConditionType::IdentityReady, finding);
        let own = of(self.identity.as_ref()?);
        let in_row = self.report.iter().flat_map(|report| &report.token_failure).map(of);
        let in_pods = self.relays.statuses.iter().flat_map(|status| status.conditions.clone());
        let mut all = [own.clone()].into_iter().chain(in_row).chain(in_pods);
        all.find(|it| it.kind == own.kind && !it.reason.is_good()).or_else(|| {
            let unheard = Problem::new(Reason::RelayUnavailable, "no relay reports on its tokens")
                .with_remedy("");
            let is_heard = self.report.is_some() || !self.relays.statuses.is_empty();
            Some(if is_heard {
                own
            } else {
                Condition::new(own.kind, ConditionStatus::Unknown, &unheard)
            })
        })
    }

    fn blocker(&self) -> Option<Problem> {
        let in_database =
            match &self.observation {
                Ok(observation) => observation.problems.first(),
                // Neither the operator's own lock timeout nor its want of a token makes a streaming relay unready.
                Err(Problem {
                    reason: Reason::DatabaseBusy | Reason::TokenUnavailable, ..
                }) if self.pod_streams() => None,
                Err(problem) => Some(problem),
            };
        let known = in_database.or(self.apply_error.as_ref()).cloned();
        known.or_else(|| self.suspension()).or_else(|| self.rollout()).or_else(|| self.detaching())
    }

    /// What stops the relay also holds up detaching, and says more.
    fn detaching(&self) -> Option<Problem> {
        self.pipeline.as_ref().filter(|pipeline| pipeline.spec.detached)?;
        let general =
            Problem::new(Reason::Detaching, "the relay is starting, to deliver the last events");
        let Some(report) = &self.report else {
            let mut reasons =
                self.relays.statuses.iter().map(|status| status.activity.detail.reason);
            let is_routine =
                reasons.all(|reason| matches!(reason, Reason::Starting | Reason::Detached));
            return (is_routine && self.relays.troubles.is_empty()).then_some(general);
        };
        report.activity.flowing.then(|| report.detaching.clone().unwrap_or(general))
    }

    fn pod_streams(&self) -> bool {
        self.relays.statuses.iter().any(|status| {
            status.role == Role::Leader
                && status.revision == self.revision
                && status.activity.flowing
        })
    }

    fn suspension(&self) -> Option<Problem> {
        let pipeline = self.pipeline.as_ref().filter(|pipeline| pipeline.spec.suspend)?;
        let slot = pipeline.slot.as_str();
        if pipeline.spec.detached {
            let cause = "spec.suspend is set, so no relay can deliver the last events and detach";
            return Some(Problem::new(Reason::Suspended, cause).with_remedy("Set suspend: false."));
        }
        if self.row().is_some_and(|row| !row.progress.started) {
            let cause = "spec.suspend is set, and there is no slot yet";
            return Some(Problem::new(Reason::Suspended, cause).with_remedy("Set suspend: false."));
        }
        let cause = format!("spec.suspend is set, so WAL is piling up behind the slot {slot}");
        Some(Problem::new(Reason::Suspended, cause))
    }

    fn rollout(&self) -> Option<Problem> {
        if self.report.is_none() || self.is_current() {
            return None;
        }
        let newcomers = self.relays.statuses.iter().filter(|s| s.revision == self.revision);
        let mut stuck = newcomers.filter(|status| status.role == Role::Starting);
        let own = stuck.find(|status| status.activity.detail.reason != Reason::Starting);
        Some(match (own, self.relays.troubles.as_slice()) {
            (Some(status), _) if !status.activity.flowing => status.activity.detail.clone(),
            (_, []) => Problem::new(Reason::RollingOut, Reason::RollingOut.meaning()),
            (_, troubles) => Problem::new(
                Reason::RollingOut,
                format!("the new relays do not run: {}", troubles.join("; ")),
            ),
        })
    }

    fn activity(&self, blocker: Option<&Problem>) -> Activity {
        if let Some(report) = &self.report {
            return report.activity.clone();
        }
        // A standby only repeats what it last read, and a leader is believed to stream only
        // where the row could not be read.
        let credible = self.relays.statuses.iter().filter(|status| {
            !status.activity.flowing || (status.role == Role::Leader && self.observation.is_err())
        });
        let best = credible
            .min_by_key(|status| (status.role != Role::Leader, status.revision != self.revision));
        match (best, blocker) {
            (Some(status), _) => status.activity.clone(),
            (None, Some(blocker)) => Activity::stopped(blocker.clone()),
            (None, None) => Activity::stopped(self.absence()),
        }
    }

    fn absence(&self) -> Problem {
        let ever_held = self.row().is_some_and(|row| row.progress.started);
        match self.relays.troubles.as_slice() {
            [] if ever_held => {
                Problem::new(Reason::RelayUnavailable, Reason::RelayUnavailable.meaning())
            }
            [] => Problem::new(Reason::Starting, "the relay's Pods are starting")
                .with_remedy("If this takes long, see their Events."),
            troubles => Problem::new(Reason::RelayUnavailable, troubles.join("; ")),
        }
    }

    /// Gives a halt the commands that end it.
    fn with_command(&self, problem: Problem) -> Problem {
        match (problem.reason, &self.pipeline) {
            (Reason::GapHalted, Some(pipeline)) => problem.with_remedy(commands(pipeline, "")),
            (Reason::BadEvent, Some(Pipeline { owner: Owner { namespace, name, .. }, .. }))
                if let Some((id, (general, _))) =
                    problem.event.as_ref().zip(problem.remedy().split_once(PARK_ONE)) =>
            {
                let remedy = format!(
                    "{general}{PARK_ONE} kubectl outbox park {name} -n {namespace} --id {id}"
                );
                problem.with_remedy(remedy)
            }
            _ => problem,
        }
    }

    /// Does the same for each table that a gap of its own has halted.
    pub(super) fn add_commands_for_tables(&self, tables: &mut Option<TablesStatus>) {
        for table in tables.iter_mut().flat_map(|tables| &mut tables.problems) {
            if let (Reason::GapHalted, Some(gap), Some(pipeline)) =
                (table.reason, &table.gap, &self.pipeline)
            {
                let cause =
                    table.message.strip_suffix(table.reason.remedy()).unwrap_or(&table.message);
                let commands = commands(pipeline, &format!(" --gap {gap}"));
                table.message = format!("{} {commands}", cause.trim_end());
            }
        }
    }
}

fn commands(pipeline: &Pipeline, flags: &str) -> String {
    let Owner { namespace, name, .. } = &pipeline.owner;
    let command = |verb| format!("kubectl outbox {verb} {name} -n {namespace}{flags}");
    let accept = format!("To go on without those events, run: {}", command("accept-gap"));
    match pipeline.tables.is_empty() {
        true => accept,
        false => format!("{accept}. To send what the table holds, run: {}", command("recover")),
    }
}
