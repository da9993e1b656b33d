//! `OutboxTask`: a request that runs once, however often it is applied.

mod verify;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::verify::Verify;
use crate::{Problem, Reason, TableName};

const ONE_ACTION: &str = "give exactly one of recover, acceptGap, retryDeadLetters, discardDeadLetters, parkEvent, replay, verify and cancel";
/// In the remedy for a bad event, these words are followed by the command that parks it, and by nothing else.
pub const PARK_ONE: &str = "To park only this one, run:";
const NO_IDS: &str = "ids must name at least one dead letter";
const BACKWARDS: &str = "from must be before to";

/// The pipeline, and one thing to do to it. Immutable.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "outbox-operator.io",
    version = "v1",
    kind = "OutboxTask",
    doc = "A one-time request to an OutboxPipeline. It is recorded in the database by name and spec, so it runs once.",
    namespaced,
    status = "TaskStatus",
    derive = "PartialEq",
    printcolumn(name = "Pipeline", type_ = "string", json_path = ".spec.pipeline"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Events", type_ = "integer", json_path = ".status.events"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    validation = Rule::new("self == oldSelf").message("a task's spec is immutable; create another task"),
    validation = Rule::new("[has(self.recover), has(self.acceptGap), has(self.retryDeadLetters), has(self.discardDeadLetters), has(self.parkEvent), has(self.replay), has(self.verify), has(self.cancel)].exists_one(given, given)").message(ONE_ACTION)
)]
#[serde(rename_all = "camelCase")]
pub struct TaskSpec {
    /// An OutboxPipeline in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub pipeline: String,
    /// Closes a gap by sending every row of the table that may not have been delivered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recover: Option<GapRef>,
    /// Goes on without the events that the slot no longer holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accept_gap: Option<GapRef>,
    /// Sends dead letters again, from their rows as those are now and under the present spec.record. One that Kafka
    /// takes is removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_dead_letters: Option<LetterRefs>,
    /// Removes dead letters for good, and notes their ids in the table discarded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discard_dead_letters: Option<NamedLetters>,
    /// Parks the one bad event that the pipeline halts at, as delivery.onBadEvent: DeadLetter would.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub park_event: Option<EventRef>,
    /// Sends the table's events of a time range again, with their ids, beside the live ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay: Option<Replay>,
    /// Compares the table's events of a time range with what Kafka holds. It fails if one is missing or altered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verify>,
    /// Stops a replay or a verification. Deleting its task does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancel: Option<TaskRef>,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("!has(self.to) || self.from < self.to").message(BACKWARDS))]
pub struct Replay {
    /// The earliest value of outbox.timeColumn to send, such as 2026-03-01T08:00:00Z.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub from: Timestamp,
    /// Only events from before this are sent. Unset: the time at which the task is recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub to: Option<Timestamp>,
    /// Only the events with this record key. With record.debezium, the text of the key's column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub key: Option<String>,
    /// Sends every event to this topic. Unset: each goes to its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 249), regex(pattern = r"^[a-zA-Z0-9._-]+$"))]
    pub topic: Option<String>,
    /// Only the events of this table, written as in outbox.table. Unset: those of each table in turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 260))]
    pub table: Option<String>,
}

impl Replay {
    /// What the schema checks, for where there is no API server, and what it cannot.
    pub fn check(&self) -> Result<(), Problem> {
        let is_topic = |name: &str| {
            name.len() <= 249
                && !matches!(name, "" | "." | "..")
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        let (field, why) = if self.to.is_some_and(|to| to <= self.from) {
            ("replay", BACKWARDS)
        } else if self.topic.as_deref().is_some_and(|name| !is_topic(name)) {
            ("replay.topic", "a topic has 1 to 249 of a-z, A-Z, 0-9, ., _ and -")
        } else if self.key.as_ref().is_some_and(|key| key.contains('\0')) {
            ("replay.key", "it may hold no NUL")
        } else if self.table.as_deref().is_some_and(|name| TableName::parse(name).is_err()) {
            ("replay.table", "write it as table or schema.table")
        } else {
            return Ok(());
        };
        Err(Problem::invalid(field, why).with_remedy("Correct the task, and create it again."))
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskRef {
    /// The name of its task, which need not exist any more.
    #[schemars(length(min = 1, max = 253))]
    pub task: String,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LetterRefs {
    /// The ids of the events. Unset: every dead letter that is there when the task is recorded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(length(max = 1024)))]
    pub ids: Vec<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedLetters {
    /// The ids of the events. An empty one stands for the events that have none.
    #[schemars(length(min = 1, max = 1000), inner(length(max = 1024)))]
    pub ids: Vec<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventRef {
    /// What the pipeline shows in status.badEvent: the event's id, unless it has none or an odd one.
    #[schemars(length(min = 1, max = 128))]
    pub id: String,
}

/// Whether an id from a database can stand in a command as it is.
pub fn is_plain_word(id: &str) -> bool {
    id.len() <= 128
        && id.starts_with(|first: char| first.is_ascii_alphanumeric())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._:-".contains(&byte))
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GapRef {
    /// The id that the pipeline shows in status.gap.id, or for one table in status.tables.problems.
    #[schemars(length(min = 1, max = 63))]
    pub gap: String,
}

/// The one thing that a task asks for, as the database records it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Recover(GapRef),
    AcceptGap(GapRef),
    RetryDeadLetters(LetterRefs),
    DiscardDeadLetters(NamedLetters),
    ParkEvent(EventRef),
    Replay(Replay),
    Verify(Verify),
    Cancel(TaskRef),
}

impl Action {
    /// The gap that it is to close, if it is about one.
    pub fn gap(&self) -> Option<&str> {
        match self {
            Self::Recover(named) | Self::AcceptGap(named) => Some(&named.gap),
            Self::DiscardDeadLetters(_) | Self::ParkEvent(_) => None,
            Self::RetryDeadLetters(_) | Self::Replay(_) | Self::Cancel(_) => None,
            Self::Verify(_) => None,
        }
    }
}

impl TaskSpec {
    pub fn action(&self) -> Result<Action, Problem> {
        let given = [
            self.recover.clone().map(Action::Recover),
            self.accept_gap.clone().map(Action::AcceptGap),
            self.retry_dead_letters.clone().map(Action::RetryDeadLetters),
            self.discard_dead_letters.clone().map(Action::DiscardDeadLetters),
            self.park_event.clone().map(Action::ParkEvent),
            self.replay.clone().map(Action::Replay),
            self.verify.clone().map(Action::Verify),
            self.cancel.clone().map(Action::Cancel),
        ];
        self.replay.as_ref().map_or(Ok(()), Replay::check)?;
        self.verify.as_ref().map_or(Ok(()), Verify::check)?;
        if self.discard_dead_letters.as_ref().is_some_and(|letters| letters.ids.is_empty()) {
            return Err(Problem::invalid("discardDeadLetters", NO_IDS));
        }
        match <[Action; 1]>::try_from(Vec::from_iter(given.into_iter().flatten())) {
            Ok([action]) => Ok(action),
            Err(_) => Err(Problem::new(Reason::InvalidSpec, ONE_ACTION)),
        }
    }
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl Phase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// How far the task has come.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskStatus {
    /// The generation that this status describes.
    #[serde(default = "crate::status::unobserved")]
    pub observed_generation: i64,
    /// Pending, Running, Succeeded or Failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<Phase>,
    /// How many events the task has sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub events: Option<i64>,
    /// Ready once the task has succeeded, Reconciling until then, and Stalled if it failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}
