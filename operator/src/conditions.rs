//! Conditions as Kubernetes conditions.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition as KubeCondition, Time};
use kube::core::error_boundary::InvalidObject;
use outbox_crds::{
    Problem, Reason,
    status::{Activity, Condition, ConditionType},
};
use serde_json::{Value, json};

const MAX_MESSAGE_BYTES: usize = 8192;

/// A condition keeps its time for as long as its truth stays the same.
pub fn stamp(
    conditions: &[Condition],
    before: &[KubeCondition],
    generation: i64,
    now: Timestamp,
) -> Vec<KubeCondition> {
    let condition = |condition: &Condition| {
        let status = format!("{:?}", condition.status);
        let same = find(before, condition.kind).filter(|earlier| earlier.status == status);
        KubeCondition {
            type_: format!("{:?}", condition.kind),
            status,
            reason: condition.reason.to_string(),
            message: cut(&condition.message, MAX_MESSAGE_BYTES).into(),
            last_transition_time: same.map_or(Time(now), |same| same.last_transition_time.clone()),
            observed_generation: Some(generation),
        }
    };
    let mut conditions: Vec<_> = conditions.iter().map(condition).collect();
    // The API server may keep the items of a list in an order of its own.
    conditions.sort_by_key(|new| {
        before.iter().position(|earlier| earlier.type_ == new.type_).unwrap_or(usize::MAX)
    });
    conditions
}

pub fn find(conditions: &[KubeCondition], kind: ConditionType) -> Option<&KubeCondition> {
    conditions.iter().find(|condition| condition.type_ == format!("{kind:?}"))
}

/// `Ready`, and `Reconciling` or `Stalled` unless `finding` is good.
pub fn readiness(finding: &Problem) -> Vec<Condition> {
    let activity = Activity { flowing: finding.reason.is_good(), detail: finding.clone() };
    let mut conditions = activity.conditions(None);
    conditions.retain(|condition| condition.kind != ConditionType::Streaming);
    conditions
}

/// The status of a resource that this version cannot read. It is the same at every reconcile.
pub fn unreadable(object: &InvalidObject) -> Value {
    let meta = &object.metadata;
    let cause = format!("this version of the operator cannot read the resource: {}", object.error);
    let conditions = readiness(&Problem::new(Reason::InvalidSpec, cause));
    let generation = meta.generation.unwrap_or_default();
    let created = meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
    json!({"observedGeneration": generation, "conditions": stamp(&conditions, &[], generation, created)})
}

pub fn cut(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_moves_only_with_the_truth() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let next = |reason, before: &[KubeCondition], second| {
            stamp(&readiness(&Problem::new(reason, "cause")), before, 1, at(second))
        };
        let waiting = next(Reason::SecretMissing, &[], 1);
        assert_eq!(next(Reason::SecretMissing, &waiting, 2), waiting);
        let stalled = next(Reason::InvalidUri, &waiting, 3);
        let times: Vec<_> =
            stalled.iter().map(|c| (c.type_.as_str(), c.last_transition_time.0)).collect();
        assert_eq!(times, [("Ready", at(1)), ("Stalled", at(3))]);
    }
}
