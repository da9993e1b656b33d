use outbox_crds::TableName;
use outbox_model::{Column, Table};
use serde_json::{Value, json};

use super::{partitioning::Relation, readers::Reader, *};
use crate::{provision::tests::pipeline, state::SweepCursor};

const NOW: &str = "2030-03-10T12:30:00Z";

fn outbox(mut fields: Value) -> Pipeline {
    fields["table"] = "outbox".into();
    pipeline(json!({"outbox": fields}))
}

fn name() -> TableName {
    TableName::parse("outbox").unwrap()
}

fn policy(
    pipeline: &Pipeline,
    kind: &str,
    partitioned: bool,
    key: Option<&str>,
) -> std::result::Result<Option<Policy>, Reason> {
    let column = Column { name: "created_at".into(), base_type: kind.into(), ..Column::default() };
    let table = Table { partitioned, columns: vec![column], ..Table::named(1, name()) };
    Policy::new(pipeline, &table, key, NOW.parse().unwrap()).map_err(|problem| problem.reason)
}

/// Each partition is a name and its bounds in March 2030, such as `09T00`. Without any, the table is flat.
fn observed(pipeline: &Pipeline, partitions: &[(&str, &str, &str)]) -> Observed {
    let time = |text: &str| format!("2030-03-{text}:00:00Z").parse().unwrap();
    let key = (!partitions.is_empty()).then_some("created_at");
    let partitions = partitions.iter().zip(2..).map(|((name, from, to), oid)| Partition {
        relation: Relation { oid, name: TableName::parse(name).unwrap() },
        range: Some(Range { from: time(from), to: time(to) }),
        plain: true,
    });
    let partitioning = json!({"oid": 1, "key": key, "full_identity": false, "tx_indexed": false});
    Observed {
        now: NOW.parse().unwrap(),
        policy: policy(pipeline, "timestamp with time zone", key.is_some(), key).unwrap().unwrap(),
        partitioning: serde_json::from_value(partitioning).unwrap(),
        print: TablePrint::named(1, name()),
        partitions: partitions.collect(),
        has_default_rows: false,
        readers: Readers {
            pipelines: vec![reader("shop/orders", Some(100))],
            ..Readers::default()
        },
        notes: Notes::default(),
    }
}

fn reader(name: &str, horizon: Option<u64>) -> Reader {
    Reader { name: name.into(), horizon, print: None, table_list: None }
}

fn names(relations: &[Relation]) -> Vec<&str> {
    relations.iter().map(|relation| relation.name.name.as_str()).collect()
}

#[test]
fn new_partitions_fill_exactly_what_others_leave() {
    let pipeline = outbox(json!({"partitions": {"ahead": "3d"}}));
    let observed = observed(&pipeline, &[("a", "10T05", "11T05"), ("b", "12T07", "12T09")]);
    let missing = DueWork::new(&observed).missing;
    let suffixes: Vec<String> = missing.iter().map(|range| range.suffix()).collect();
    assert_eq!(suffixes, ["_20300311_050000", "_20300312_000000", "_20300312_090000", "_20300313"]);
    assert_eq!(
        missing[1].bounds(),
        "FOR VALUES FROM ('2030-03-12 00:00:00+00') TO ('2030-03-12 07:00:00+00')"
    );
}

#[test]
fn the_horizon_is_the_first_hole() {
    let pipeline = outbox(json!({"partitions": {"ahead": "3d"}}));
    let horizon = |partitions: &[(&str, &str, &str)]| {
        let observed = observed(&pipeline, partitions);
        observed.policy.calendar.unwrap().stats(&observed.ranges()).horizon.to_string()
    };
    let days = [("a", "10T00", "11T00"), ("b", "11T00", "12T00"), ("d", "13T00", "14T00")];
    assert_eq!(horizon(&days), "2030-03-12T00:00:00Z");
    assert_eq!(horizon(&days[1..]), NOW);
}

#[test]
fn the_next_period_is_always_made() {
    let pipeline = outbox(json!({"partitions": {"interval": "Hour", "ahead": "0s"}}));
    let missing = DueWork::new(&observed(&pipeline, &[("a", "10T12", "10T13")])).missing;
    assert_eq!(Vec::from_iter(missing.iter().map(|range| range.suffix())), ["_20300310_13"]);
}

#[test]
fn only_wholly_expired_partitions_of_our_shape_are_dropped() {
    let pipeline = outbox(json!({"retention": "1d"}));
    let partitions = [
        ("week", "01T00", "06T05"),
        ("outbox_20300306_050000", "06T05", "07T00"),
        ("day", "07T00", "08T00"),
        ("local_day", "08T05", "09T05"),
        ("hour", "09T11", "09T12"),
        ("partly", "09T12", "09T13"),
    ];
    let plan = DueWork::new(&observed(&pipeline, &partitions));
    assert_eq!(names(&plan.drops), ["outbox_20300306_050000", "day", "hour"]);
    assert_eq!(names(&plan.left_alone), ["week", "local_day"]);

    let forever = outbox(json!({"retention": "999999d"}));
    assert!(DueWork::new(&observed(&forever, &partitions)).is_idle());
}

#[test]
fn the_slowest_reader_sets_the_horizon_and_is_named() {
    let pipelines = vec![reader("a/fast", Some(100)), reader("a/slow", Some(50))];
    let mut readers = Readers { pipelines, ..Readers::default() };
    assert_eq!(readers.horizon(), Ok(50));
    assert_eq!(readers.awaiting(50).cause, "retention waits for a/slow to deliver expired rows");
    readers.pipelines.push(reader("a/new", None));
    assert!(readers.horizon().unwrap_err().cause.starts_with("retention waits for a/new to have"));
}

#[test]
fn a_sweep_rests_until_it_is_due_or_what_it_left_is_delivered() {
    let pipeline = outbox(json!({"retention": "10h"}));
    let start = |swept: &str, awaited, cursor| {
        let swept = format!("2030-03-10T{swept}:00Z").parse().ok();
        let notes = Notes { swept, awaited, cursor, ..Notes::default() };
        DueWork::new(&Observed { notes, ..observed(&pipeline, &[]) }).sweep.map(|(_, block)| block)
    };
    assert_eq!(start("11:31", None, None), None);
    assert_eq!(start("11:30", None, None), Some(0));
    assert_eq!(start("11:31", Some(100), None), None);
    assert_eq!(start("11:31", Some(99), None), Some(0));
    assert_eq!(start("11:31", None, Some(SweepCursor { relation: 1, block: 512 })), Some(512));
    assert_eq!(start("11:31", None, Some(SweepCursor { relation: 9, block: 512 })), None);
}

#[test]
fn what_the_table_does_not_allow_is_refused_only_if_asked_for() {
    let refusal =
        |fields, kind, partitioned, key| match policy(&outbox(fields), kind, partitioned, key) {
            Ok(policy) => policy.and_then(|policy| policy.refusal).map(|problem| problem.reason),
            Err(reason) => Some(reason),
        };
    let (by_time, unsupported) = (Some("created_at"), Some(Reason::ShapeUnsupported));
    assert_eq!(refusal(json!({"create": true}), "date", false, None), None);
    assert_eq!(refusal(json!({"partitions": {}}), "date", false, None), unsupported);
    assert_eq!(refusal(json!({"retention": "1d"}), "date", true, Some("id")), unsupported);
    assert_eq!(refusal(json!({"retention": "1d"}), "bigint", false, None), unsupported);
    assert_eq!(
        refusal(json!({"partitions": {"interval": "Hour"}}), "date", true, by_time),
        unsupported
    );
    let far = json!({"partitions": {"ahead": "1001d"}});
    assert_eq!(refusal(far, "date", true, by_time), Some(Reason::InvalidSpec));
}

#[test]
fn the_verdict_stays_the_same_while_only_time_passes() {
    let pipeline = outbox(json!({"partitions": {"ahead": "1d"}, "retention": "3d"}));
    let verdict = |now: &str| {
        let mut observed = observed(&pipeline, &[("a", "10T00", "11T00"), ("b", "11T00", "12T00")]);
        observed.now = format!("2030-03-{now}Z").parse().unwrap();
        observed.policy.calendar = pipeline
            .spec
            .outbox
            .partitions
            .map(|spec| crate::calendar::Calendar::new(spec, observed.now));
        condition::judge(&observed, &DueWork::new(&observed)).unwrap()
    };
    let ready = verdict("10T00:00:00");
    assert_eq!(
        ready.message,
        "partitions reach 2030-03-12T00:00:00Z; rows are removed as they expire."
    );
    assert_eq!(verdict("11T00:00:30"), ready);
    assert_eq!(verdict("11T00:01:30").reason, Reason::PartitionsBehind);
}
