use outbox_crds::{
    Problem,
    status::{Activity, Fork, RelayStatus, Role},
};
use outbox_model::{PipelineState, Report};
use outbox_postgres::observation::Observation;
use serde_json::{Value, json};

use super::*;
use crate::pipeline::fixtures::{pipeline, resource};

const PRESENT: &str = "present";

fn problem(reason: Reason) -> Problem {
    Problem::new(reason, "cause")
}

/// A provisioned pipeline that has streamed, and whose row now holds `report`.
fn observed(spec: Value, report: Option<(&str, Activity)>) -> Observed {
    let mut row = PipelineState::default();
    row.progress.started = true;
    let observation = Observation {
        on_gap: outbox_crds::spec::OnGap::Recover,
        problems: vec![],
        pending: vec![],
        done: vec![],
        row: Some(row),
        has_let_go: false,
        letters: vec![],
        record: None,
        recovery_order: None,
        tables: None,
        conditions: vec![Condition::of(
            ConditionType::WalHealthy,
            &problem(Reason::WalWithinLimits),
        )],
        stats: Default::default(),
    };
    let report = report.map(|(revision, activity)| Report {
        token_failure: None,
        detaching: None,
        revision: revision.into(),
        activity,
        sent_lsn: None,
        undelivered_since: None,
        standby_wait: None,
        tables: vec![],
    });
    Observed {
        report,
        revision: PRESENT.into(),
        ..Observed::new(Some(&pipeline(spec)), Ok(observation))
    }
}

fn streaming() -> Observed {
    observed(json!({}), Some((PRESENT, Activity::streaming())))
}

fn row(observed: &mut Observed) -> &mut PipelineState {
    observed.observation.as_mut().unwrap().row.as_mut().unwrap()
}

fn pod(role: Role, activity: Activity) -> RelayStatus {
    let status = json!({"role": role, "revision": PRESENT, "activity": activity, "conditions": []});
    serde_json::from_value(status).unwrap()
}

fn after(before: Option<&PipelineStatus>, observed: &Observed) -> (PipelineStatus, Vec<Reason>) {
    let resource = OutboxPipeline { status: before.cloned(), ..resource(json!({})) };
    let (status, notices) = conclude(&resource, observed, Timestamp::now());
    (status, notices.into_iter().map(|notice| notice.reason).collect())
}

fn summary(status: &PipelineStatus) -> String {
    let each = status.conditions.iter().map(|c| format!("{}={}/{}", c.type_, c.status, c.reason));
    each.collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_begins(observed: &Observed, expected: &str) -> String {
    let status = after(None, observed).0;
    assert!(summary(&status).starts_with(expected), "{}", summary(&status));
    status.conditions[0].message.clone()
}

#[test]
fn a_second_pass_changes_nothing_and_tells_nothing() {
    let (first, told) = after(None, &streaming());
    assert!(is_ready(&first));
    assert_eq!(told, [Reason::Streaming, Reason::WalWithinLimits]);
    assert_eq!(after(Some(&first), &streaming()), (first, vec![]));
}

#[test]
fn a_relay_with_an_earlier_spec_is_not_ready_and_does_not_stall_the_new_one() {
    let mut found = observed(json!({}), Some(("earlier", Activity::streaming())));
    found.relays.troubles.push("the Pod p is in ErrImagePull".into());
    let rolling = "Ready=False/RollingOut Reconciling=True/RollingOut";
    assert!(assert_begins(&found, &format!("{rolling} Streaming=True")).contains("ErrImagePull"));

    let halted = Activity::stopped(problem(Reason::BadEvent));
    let mut found = observed(json!({}), Some(("earlier", halted)));
    assert_begins(&found, &format!("{rolling} Streaming=False/BadEvent"));
    let refused = Activity::stopped(problem(Reason::AuthenticationFailed));
    found.relays.statuses.push(pod(Role::Starting, refused));
    assert_begins(&found, "Ready=False/AuthenticationFailed");
}

#[test]
fn with_a_stale_row_the_pods_may_explain_but_never_make_it_ready() {
    let mut found = observed(json!({}), None);
    found.relays.statuses.push(pod(Role::Leader, Activity::streaming()));
    assert_begins(&found, "Ready=False/RelayUnavailable Reconciling=True");
    let denied = Activity::stopped(problem(Reason::ReplicationDenied));
    found.relays.statuses.push(pod(Role::Starting, denied));
    assert_begins(&found, "Ready=False/ReplicationDenied Stalled=True");
}

#[test]
fn without_the_database_its_health_is_unknown() {
    let mut found = Observed::from_error(None, problem(Reason::DatabaseUnreachable));
    found.relays.statuses.push(pod(Role::Leader, Activity::streaming()));
    let (status, told) = after(Some(&after(None, &streaming()).0), &found);
    assert_eq!(
        summary(&status),
        "Ready=False/DatabaseUnreachable Streaming=True/Streaming \
         WalHealthy=Unknown/DatabaseUnreachable Reconciling=True/DatabaseUnreachable"
    );
    assert_eq!((told, status.slot.is_some()), (vec![Reason::DatabaseUnreachable], true));
}

#[test]
fn while_the_operator_waits_its_turn_the_relay_says_whether_it_is_ready() {
    let busy = Observed::from_error(None, problem(Reason::DatabaseBusy));
    let mut found = Observed { revision: PRESENT.into(), ..busy };
    assert_begins(&found, "Ready=False/DatabaseBusy");
    found.relays.statuses.push(pod(Role::Leader, Activity::streaming()));
    assert_begins(&found, "Ready=True/Streaming");
}

#[test]
fn a_suspended_pipeline_says_that_wal_is_piling_up() {
    let found = observed(json!({"suspend": true}), None);
    let message = assert_begins(&found, "Ready=False/Suspended Streaming=False/Suspended Wal");
    assert!(message.contains("piling up behind the slot outbox_shop_orders_"), "{message}");
}

#[test]
fn a_halt_gives_the_commands_that_can_end_it() {
    let message = |spec: Value| {
        let halted = Activity::stopped(problem(Reason::GapHalted));
        assert_begins(
            &observed(spec, Some((PRESENT, halted))),
            "Ready=False/GapHalted Stalled=True",
        )
    };
    assert!(message(json!({})).ends_with("run: kubectl outbox recover orders -n shop"));
    let tableless = json!({"outbox": {"table": null, "create": false, "messagePrefix": "events"}});
    assert!(message(tableless).ends_with("run: kubectl outbox accept-gap orders -n shop"));
}

#[test]
fn each_fork_is_told_once() {
    let mut status = after(None, &streaming()).0;
    for (from, to, times) in [("0/1", "0/2", 1), ("0/1", "0/3", 0), ("0/5", "0/6", 1)] {
        let mut found = streaming();
        let (from, to) = (from.into(), to.into());
        row(&mut found).fork = Some(Fork { timeline: 1, from, to, ..Fork::default() });
        let (next, told) = after(Some(&status), &found);
        assert_eq!(told, vec![Reason::TimelineForked; times]);
        status = next;
    }
}
