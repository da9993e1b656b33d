use outbox_crds::{Past, Pipeline, Reason};
use outbox_model::Progress;
use serde_json::{Value, json};

use super::{step::Step, *};

/// The smallest pipeline, with the given parts of its spec replaced.
pub(crate) fn pipeline(parts: Value) -> Pipeline {
    let mut spec = json!({
        "postgres": {"uri": {"value": "postgresql://app@db/shop"}},
        "outbox": {"table": "outbox", "create": true},
        "kafka": {"bootstrapServers": {"value": "kafka:9092"}},
    });
    spec.as_object_mut().unwrap().extend(parts.as_object().unwrap().clone());
    let resource =
        json!({"metadata": {"namespace": "shop", "name": "orders", "uid": "1"}, "spec": spec});
    Pipeline::new(&serde_json::from_value(resource).unwrap()).unwrap()
}

fn adopting() -> Pipeline {
    pipeline(json!({"postgres": {"uri": {"value": "postgresql://app@db/shop"}, "adopt": true}}))
}

fn fresh() -> Inventory {
    let server = Server {
        role: "app".into(),
        database: "shop".into(),
        wal_level: "logical".into(),
        free_slots: 1,
        may_create: true,
        table_schema: Some(true),
        ..Server::default()
    };
    Inventory { server, ..Inventory::default() }
}

fn provisioned() -> Inventory {
    let publication = pipeline(json!({})).publication.as_str().to_owned();
    let row = PipelineState {
        owner_namespace: "shop".into(),
        owner_name: "orders".into(),
        owner_uid: "1".into(),
        made_publication: Some(publication.clone()),
        publication,
        progress: Progress { started: true, ..Progress::default() },
        ..PipelineState::default()
    };
    Inventory {
        state: Presence::Usable,
        row: Some(row),
        table: Some(table::foreseen(&outbox_crds::TableName::parse("outbox").unwrap())),
        publication: Some(Publication {
            owned: true,
            operations: vec!["insert".into()],
            via_root: true,
            has_table: true,
            ..Publication::default()
        }),
        slot: Some(Slot { fits: true, ..Slot::default() }),
        ..fresh()
    }
}

fn outcome(pipeline: &Pipeline, seen: &Inventory) -> (Vec<Step>, Vec<Reason>) {
    let plan = Plan::new(pipeline, seen);
    (plan.steps, plan.problems.iter().map(|problem| problem.reason).collect())
}

#[test]
fn a_fresh_database_gets_everything_and_a_provisioned_one_nothing() {
    use Step::*;
    let (steps, problems) = outcome(&pipeline(json!({})), &fresh());
    assert!(matches!(
        steps[..],
        [CreateState(_), Claim { found_empty: true }, CreateTable(_), CreatePublication(_)]
    ));
    assert_eq!(problems, []);
    assert_eq!(outcome(&pipeline(json!({})), &provisioned()), (vec![], vec![]));
}

#[test]
fn a_table_that_comes_later_is_remembered_as_empty() {
    let (steps, problems) = outcome(&pipeline(json!({"outbox": {"table": "outbox"}})), &fresh());
    assert!(matches!(steps[..], [Step::CreateState(_), Step::Claim { found_empty: true }]));
    assert_eq!(problems, [Reason::TableMissing]);
}

#[test]
fn nothing_is_touched_while_something_is_someone_elses() {
    let slot = Inventory { slot: provisioned().slot, ..fresh() };
    let publication = Inventory { publication: provisioned().publication, ..fresh() };
    let mut row = Inventory { publication: None, ..provisioned() };
    row.row.as_mut().unwrap().owner_name = "other".into();
    for seen in [&slot, &publication, &row] {
        assert_eq!(outcome(&pipeline(json!({})), seen), (vec![], vec![Reason::OwnershipConflict]));
    }
    assert_eq!(outcome(&adopting(), &slot).1, []);
    assert_eq!(outcome(&adopting(), &row), (vec![], vec![Reason::AwaitingTakeover]));
}

#[test]
fn a_pipeline_of_the_same_name_takes_over_once_the_lease_is_stale() {
    let mut seen = provisioned();
    seen.row.as_mut().unwrap().owner_uid = "0".into();
    assert_eq!(outcome(&pipeline(json!({})), &seen), (vec![], vec![Reason::AwaitingTakeover]));
    seen.row.as_mut().unwrap().silent_seconds = 11.0;
    assert!(matches!(outcome(&pipeline(json!({})), &seen).0[..], [Step::Claim { .. }]));
}

#[test]
fn an_adopted_publication_is_widened_and_never_narrowed() {
    let mut seen = provisioned();
    seen.row.as_mut().unwrap().made_publication = None;
    seen.publication.as_mut().unwrap().operations = vec!["delete".into()];
    let (steps, _) = outcome(&adopting(), &seen);
    assert!(steps[0].sql(&adopting()).ends_with("SET (publish = 'insert, delete');"));
    seen.publication.as_mut().unwrap().filtered = true;
    assert_eq!(outcome(&adopting(), &seen), (vec![], vec![Reason::PublicationFiltered]));
}

#[test]
fn a_repair_that_could_harm_others_is_left_to_a_person() {
    let mut adopted = provisioned();
    adopted.row.as_mut().unwrap().made_publication = None;
    adopted.publication.as_mut().unwrap().via_root = false;

    let mut keyless = provisioned();
    keyless.table.as_mut().unwrap().identified = false;
    let publication = keyless.publication.as_mut().unwrap();
    publication.has_table = false;
    publication.operations.push("delete".into());

    for seen in [adopted, keyless] {
        assert_eq!(outcome(&adopting(), &seen), (vec![], vec![Reason::PublicationUnfit]));
    }
}

#[test]
fn a_missing_privilege_comes_with_its_grant() {
    let mut seen = fresh();
    seen.server.may_create = false;
    let plan = Plan::new(&pipeline(json!({})), &seen);
    assert_eq!(plan.steps, []);
    assert_eq!(plan.problems[0].remedy(), "Run GRANT CREATE ON DATABASE shop TO app;");

    (seen.server.table_schema, seen.server.denied_replication) = (Some(false), Some("app".into()));
    let problems = Plan::new(&pipeline(json!({})), &seen).problems;
    assert_eq!(
        Vec::from_iter(problems.iter().map(|problem| problem.remedy())),
        [
            r#"Run GRANT CREATE ON DATABASE shop TO app; GRANT USAGE, CREATE ON SCHEMA "public" TO app; ALTER ROLE app REPLICATION;"#
        ]
    );
}

#[test]
fn nothing_is_made_where_the_row_has_vanished_or_the_pipeline_is_detached() {
    let with_past = |past| Pipeline { past, ..pipeline(json!({})) };
    assert_eq!(
        outcome(&with_past(Past::HadState), &fresh()),
        (vec![], vec![Reason::StateVanished])
    );
    assert_eq!(outcome(&with_past(Past::HadState), &provisioned()), (vec![], vec![]));
    assert_eq!(outcome(&with_past(Past::StartsOver), &fresh()).0.len(), 4);
    assert_eq!(outcome(&pipeline(json!({"detached": true})), &fresh()), (vec![], vec![]));
}
