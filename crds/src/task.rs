//! `OutboxTask`: a request that runs once, however often it is applied.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Problem, Reason};

const ONE_ACTION: &str = "give exactly one of recover, acceptGap and retryDeadLetters";

/// The pipeline, and one thing to do to it. Immutable.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    validation = Rule::new("[has(self.recover), has(self.acceptGap), has(self.retryDeadLetters)].exists_one(given, given)").message(ONE_ACTION)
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
    /// Sends dead letters again, under the present spec.record. One that Kafka takes is removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_dead_letters: Option<LetterRefs>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LetterRefs {
    /// The ids of the events. Unset: every dead letter that is there when the task is recorded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(length(max = 1024)))]
    pub ids: Vec<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GapRef {
    /// The id that the pipeline shows in status.gap.id.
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
}

impl Action {
    /// The gap that it is to close, if it is about one.
    pub fn gap(&self) -> Option<&str> {
        match self {
            Self::Recover(named) | Self::AcceptGap(named) => Some(&named.gap),
            Self::RetryDeadLetters(_) => None,
        }
    }
}

impl TaskSpec {
    pub fn action(&self) -> Result<Action, Problem> {
        let given = [
            self.recover.clone().map(Action::Recover),
            self.accept_gap.clone().map(Action::AcceptGap),
            self.retry_dead_letters.clone().map(Action::RetryDeadLetters),
        ];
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
