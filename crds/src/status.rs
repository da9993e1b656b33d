//! What a pipeline says of itself: in its resource, in its row, and at the relay's `/status`.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition as KubeCondition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Past, Problem, Reason,
    spec::{OnGap, RecordSpec},
};

/// What the operator last saw.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PipelineStatus {
    /// The generation that this status describes.
    #[serde(default = "unobserved")]
    pub observed_generation: i64,
    /// Ready means that events are flowing now. While they are not, either Reconciling or Stalled
    /// (a person must act) says why. Streaming, WalHealthy and FailoverSafe describe the parts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<KubeCondition>,
    /// The database that postgres.uri last led to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<DatabaseStatus>,
    /// The database that it led to before. If that still exists, the slot was left there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_database: Option<DatabaseStatus>,
    /// Where the pipeline's state row was last seen. If it vanishes from there, nothing is made in that database.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<StateStatus>,
    /// The replication slot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<String>,
    /// The publication.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub publication: Option<String>,
    /// The relay that holds the lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// The WAL behind the slot. Absent while there is no usable slot, or the database cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wal: Option<WalStatus>,
    /// Events committed since this time, by the database's clock, may still wait for Kafka. Absent while
    /// the relay streams less than 30 s behind. Its age may be up to twice the true lag.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undelivered_since: Option<String>,
    /// spec.record with the defaults in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<RecordSpec>,
    /// delivery.onGap with its default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_gap: Option<OnGap>,
    /// How rows are ordered when the table is read again, and whether that is sure to be commit order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery_order: Option<String>,
    /// With outbox.tables: how many tables there are, and the first few that need a person.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<TablesStatus>,
    /// Present while the slot may have missed events, be it of one table alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap: Option<GapStatus>,
    /// The last gap that has closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_gap: Option<GapStatus>,
    /// The bad event that the pipeline halts at, as the task parkEvent takes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bad_event: Option<String>,
    /// How many bad events are parked, counted up to 10,000.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dead_letters: Option<i64>,
    /// The newest 20 of them, without their payloads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recent_dead_letters: Vec<DeadLetter>,
    /// The last failover or restore that undid transactions whose events had been sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_fork: Option<Fork>,
    /// The Lease of the operator that wrote this status. The status is current only while that is renewed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operator_lease: Option<LeaseRef>,
}

impl PipelineStatus {
    /// A relay that streams has no `undelivered_since` until it is this far behind.
    pub const NOTABLE_LAG: SignedDuration = SignedDuration::from_secs(30);

    /// Whether the pipeline was seen to have let go of its database.
    pub fn is_detached(&self) -> bool {
        let detached = Reason::Detached.to_string();
        self.conditions.iter().any(|it| it.type_ == "Ready" && it.reason == detached)
    }

    pub fn undelivered_since(&self) -> Option<Timestamp> {
        self.undelivered_since.as_ref()?.parse().ok()
    }
}

/// With no `observedGeneration`, kstatus would take a new resource for a healthy one.
pub(crate) fn unobserved() -> i64 {
    -1
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseStatus {
    /// The URI's hosts and ports.
    pub servers: String,
    /// The name of the database.
    pub name: String,
    /// What a primary and its standbys share. Absent if the role may not call pg_control_system().
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system_identifier: Option<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateStatus {
    /// The row's id, which the annotation outbox-operator.io/start-over takes.
    pub id: String,
    /// The URI's hosts and ports at that time.
    pub servers: String,
    /// The name of the database.
    pub database: String,
    /// The pipeline has been detached since, so the row is expected wherever the URI leads.
    #[serde(default)]
    pub detached: bool,
}

impl StateStatus {
    pub fn new(id: &str, DatabaseStatus { servers, name, .. }: &DatabaseStatus) -> Self {
        Self { id: id.into(), servers: servers.clone(), database: name.clone(), detached: false }
    }

    /// What it means if the database that the URI leads to `now` lacks the row.
    pub fn past(&self, now: &DatabaseStatus) -> Past {
        let is_same = (&self.servers, &self.database) == (&now.servers, &now.name);
        if is_same || self.detached { Past::HadState } else { Past::StartsOver }
    }
}

/// Bounds, so that status does not change with every write. Each is a power of two from 16 MiB up,
/// and is lowered once the figure is under an eighth of it.
#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WalStatus {
    /// A bound on the WAL that the relay has yet to confirm: a power of two, and 16 MiB at least.
    pub lag_bytes_at_most: i64,
    /// Such a bound on all the WAL that the slot keeps.
    pub retained_bytes_at_most: i64,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeadLetter {
    /// The event's id, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// When it was parked.
    pub parked_at: String,
    /// What is wrong with it.
    pub reason: String,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LeaseRef {
    /// The namespace of the Lease.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TablesStatus {
    /// How many tables the relay takes events of.
    pub streamed: i64,
    /// How many others match, or have left with a gap.
    pub waiting: i64,
    /// Up to 10 tables that something is wrong with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<TableProblem>,
}

impl TablesStatus {
    pub const MAX_PROBLEMS: usize = 10;
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableProblem {
    /// The table, as schema.table.
    pub table: String,
    /// One of the reasons that a condition can have.
    #[schemars(with = "String")]
    pub reason: Reason,
    /// The cause and the remedy.
    pub message: String,
    /// The id of the table's own gap, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap: Option<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GapStatus {
    /// What an OutboxTask names to close this gap.
    pub id: String,
    /// What happened.
    pub cause: String,
    /// True if an attached pipeline waits only for your word that every event written meanwhile left a row.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaits_confirmation: Option<bool>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fork {
    /// The timeline that was given up.
    pub timeline: i64,
    /// The WAL position at which the database left it.
    pub from: String,
    /// The WAL position up to which its events had been sent.
    pub to: String,
    /// When the relay noticed.
    pub time: String,
    /// The undone transactions committed after this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// The command that lists their events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify: Option<String>,
}

impl Fork {
    pub fn problem(&self) -> Problem {
        let Self { timeline, from, to, .. } = self;
        let problem = Problem::new(
            Reason::TimelineForked,
            format!(
                "events committed between {from} and {to} on timeline {timeline} were sent to Kafka, \
                 and the database no longer has them"
            ),
        );
        match &self.verify {
            Some(command) => problem.with_remedy(format!(
                "{} To list them, run: {command}",
                Reason::TimelineForked.remedy()
            )),
            None => problem,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConditionType {
    Ready,
    Reconciling,
    Stalled,
    Streaming,
    WalHealthy,
    FailoverSafe,
    PartitionsReady,
    TablesReady,
    Verified,
    TopicsIntact,
    IdentityReady,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

/// A condition without its time stamps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: ConditionType,
    pub status: ConditionStatus,
    pub reason: Reason,
    pub message: String,
}

impl Condition {
    pub fn new(kind: ConditionType, status: ConditionStatus, problem: &Problem) -> Self {
        Self { kind, status, reason: problem.reason, message: problem.message() }
    }

    /// True if `finding` has a good reason, else false.
    pub fn of(kind: ConditionType, finding: &Problem) -> Self {
        Self::new(
            kind,
            if finding.reason.is_good() { ConditionStatus::True } else { ConditionStatus::False },
            finding,
        )
    }
}

/// What the relay is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    pub flowing: bool,
    /// Why events are not flowing, or how they are.
    pub detail: Problem,
}

impl Activity {
    pub fn streaming() -> Self {
        Self { flowing: true, detail: Problem::new(Reason::Streaming, Reason::Streaming.meaning()) }
    }

    pub fn stopped(detail: Problem) -> Self {
        Self { flowing: false, detail }
    }

    /// `Ready`, `Reconciling` or `Stalled` if either holds, and `Streaming`, as kstatus reads them.
    /// `blocker` is what keeps the pipeline from being provisioned; it outranks its effect on the relay.
    pub fn conditions(&self, blocker: Option<&Problem>) -> Vec<Condition> {
        let flow = if self.flowing { ConditionStatus::True } else { ConditionStatus::False };
        let mut conditions = match blocker.or((!self.flowing).then_some(&self.detail)) {
            None => vec![Condition::new(ConditionType::Ready, ConditionStatus::True, &self.detail)],
            Some(problem) => {
                let kind = if problem.reason.stalls() {
                    ConditionType::Stalled
                } else {
                    ConditionType::Reconciling
                };
                vec![
                    Condition::new(ConditionType::Ready, ConditionStatus::False, problem),
                    Condition::new(kind, ConditionStatus::True, problem),
                ]
            }
        };
        conditions.push(Condition::new(ConditionType::Streaming, flow, &self.detail));
        conditions
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Not connected to the primary, or not yet allowed to hold the lease.
    Starting,
    #[serde(rename = "Standby")]
    Follower,
    Leader,
}

/// As `/status` spells it.
impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The body of the relay's `/status`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RelayStatus {
    pub role: Role,
    /// [`crate::manifest::revision`] of the manifest that this relay runs.
    pub revision: String,
    /// A standby repeats the leader's.
    pub activity: Activity,
    pub conditions: Vec<Condition>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recovery_order: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<TablesStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap: Option<GapStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dead_letters: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_fork: Option<Fork>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(
        activity: &Activity,
        blocker: Option<Reason>,
    ) -> Vec<(ConditionType, ConditionStatus, Reason)> {
        let blocker = blocker.map(|reason| Problem::new(reason, "cause"));
        let conditions = activity.conditions(blocker.as_ref());
        conditions.into_iter().map(|v| (v.kind, v.status, v.reason)).collect()
    }

    #[test]
    fn a_pipeline_is_ready_or_reconciling_or_stalled() {
        use {ConditionStatus::*, ConditionType::*};
        let flowing = (Streaming, True, Reason::Streaming);
        assert_eq!(
            summary(&Activity::streaming(), None),
            [(Ready, True, Reason::Streaming), flowing]
        );
        assert_eq!(
            summary(&Activity::streaming(), Some(Reason::SecretMissing)),
            [
                (Ready, False, Reason::SecretMissing),
                (Reconciling, True, Reason::SecretMissing),
                flowing
            ]
        );
        let bad = Reason::BadEvent;
        assert_eq!(
            summary(&Activity::stopped(Problem::new(bad, "cause")), None),
            [(Ready, False, bad), (Stalled, True, bad), (Streaming, False, bad)]
        );
    }

    #[test]
    fn a_reason_from_a_newer_relay_still_reads() {
        let problem: Problem = serde_json::from_str(r#"{"reason":"New","cause":"x"}"#).unwrap();
        assert_eq!(problem.reason, Reason::Unrecognized);
    }
}
