//! The objects that the operator makes for a pipeline, and how it treats the pipeline itself.

use anyhow::{Result, ensure};
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::{DEADLINE, eventually};
use serde_json::{Value, json};

use crate::shop::{PIPELINE, RELAY, Shop, assert_names, items};

const CHILDREN: &str = "configmap/orders-relay deployment/orders-relay pdb/orders-relay";

async fn children(shop: &Shop) -> Result<Vec<Value>> {
    let list = shop.kubectl(&format!("get {CHILDREN} --output=json")).await?;
    Ok(items(&serde_json::from_str(&list)?).to_vec())
}

/// Waits for this many of the operator's passes, each of which is one session in the database.
async fn passes(shop: &Shop, count: usize) -> Result<()> {
    let sessions = || shop.postgres.log().matches("application_name=outbox-operator").count();
    let goal = sessions() + count;
    eventually("the operator has passed again", DEADLINE, || async {
        ensure!(sessions() >= goal, "not yet");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn an_idle_pipeline_and_a_second_apply_cause_no_writes_and_drift_is_mended() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.postgres.set("log_connections", "on").await?;
    let tracking = json!({"metadata": {
        "labels": {"app.kubernetes.io/instance": "tracked"},
        "annotations": {"argocd.argoproj.io/tracking-id": "tracked"},
    }});
    shop.manifest = shop.manifest.clone().patch(tracking);
    let sent = shop.apply(json!({})).await?;
    shop.namespace.ready("orders").await?;
    shop.kubectl(&format!("rollout status {RELAY} --timeout=2m")).await?;
    passes(&shop, 3).await?;

    let writes = |shop: &Shop| {
        let mut requests = shop.requests()?;
        requests.retain(|request| request["verb"] != "get" && request["verb"] != "list");
        anyhow::Ok(requests)
    };
    let (settled, earlier) = (shop.namespace.get(PIPELINE).await?, writes(&shop)?.len());
    assert_eq!(shop.apply(json!({})).await?, settled);
    // A change to the Secret that the pipeline does not use makes the operator look at everything.
    shop.kubectl("label secret/shop-app touched=true").await?;
    shop.flows().await?.exactly_once()?;
    passes(&shop, 3).await?;
    assert_eq!(writes(&shop)?[earlier..], [] as [Value; 0]);

    assert_eq!((&settled["spec"], &settled["metadata"]["generation"]), (&sent["spec"], &json!(1)));
    let made = children(&shop).await?;
    for child in &made {
        assert_eq!(child["metadata"]["ownerReferences"][0]["uid"], sent["metadata"]["uid"]);
        assert!(!child.to_string().contains("tracked"), "{child}");
    }

    let edit = json!({"data": {"pipeline.yaml": "edited"}});
    shop.kubectl(&format!("patch configmap/orders-relay --patch={edit}")).await?;
    shop.kubectl("delete pdb/orders-relay").await?;
    shop.kubectl(&format!("scale {RELAY} --replicas=0")).await?;
    shop.kubectl(&format!("rollout pause {RELAY}")).await?;
    let content = |all: &[Value]| Vec::from_iter(all.iter().map(|c| json!([c["data"], c["spec"]])));
    let mended = || async {
        let now = children(&shop).await?;
        ensure!(content(&now) == content(&made), "{now:?}");
        Ok(())
    };
    eventually("the edits are undone", DEADLINE, mended).await?;
    shop.kubectl(&format!("delete {RELAY} --cascade=foreground")).await?;
    eventually("the Deployment is back", DEADLINE, mended).await?;

    let publication = shop.status("publication").await?;
    shop.postgres.execute(&format!("DROP PUBLICATION {publication}")).await?;
    shop.flows().await?.at_least_once()?;
    shop.audit().await
}

#[tokio::test]
async fn suspending_stops_the_relay_and_says_that_wal_piles_up() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({"delivery": {"onGap": "Halt"}})).await?;
    assert_names(&shop.plugin("suspend orders", 0).await?, "WAL piles up");
    shop.pods(0).await?;
    shop.namespace.reports("orders", ConditionType::Streaming, Reason::Suspended).await?;
    let ready = shop.namespace.reports("orders", ConditionType::Ready, Reason::Suspended).await?;
    assert_names(&ready.message, "WAL is piling up");
    shop.write(8).await?;
    assert_names(&shop.plugin("retry orders --timeout=1s", 4).await?, "It goes on");
    let screen =
        shop.shows(3, &["Cause Suspended", "Task      orders-retry-", "is Pending"]).await?;
    shop.obey(&screen, "resume").await?;
    shop.namespace.ready("orders").await?;
    shop.flows().await?.exactly_once()?;

    // The WAL goes on, but holds no event, so nothing is in the way of a deletion.
    shop.apply(json!({"suspend": true})).await?;
    shop.pods(0).await?;
    shop.postgres.execute("CREATE TABLE unrelated AS SELECT 1").await?;
    shop.kubectl(&format!("delete {PIPELINE} --timeout=1m")).await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    shop.namespace.events(Reason::Deleted).await?;
    assert!(!shop.kubectl("events").await?.contains("UndeliveredEvents"));
    Ok(())
}

#[tokio::test]
async fn a_rollout_that_cannot_work_leaves_events_flowing_and_the_next_spec_mends_it() -> Result<()>
{
    let mut shop = Shop::new().await?;
    shop.postgres.set("log_connections", "on").await?;
    shop.stream(json!({"delivery": {"onGap": "Halt"}})).await?;
    let old = shop.pods(1).await?.remove(0);

    shop.apply(json!({"relay": {"affinity": {"nodeAfinity": {}}}})).await?;
    assert_names(&shop.reports(Reason::RelayRejected).await?, "nodeAfinity");
    let attempts = |shop: &Shop| {
        let mut requests = shop.requests()?;
        requests.retain(|r| r["verb"] == "patch" && r["objectRef"]["resource"] == "deployments");
        anyhow::Ok(requests.len())
    };
    let earlier = attempts(&shop)?;
    passes(&shop, 5).await?;
    assert!(attempts(&shop)? <= earlier + 2, "a refusal is not asked for at every pass");

    // A change of spec.relay alone leaves it Ready, and the plugin looks further.
    shop.stream(json!({"relay": {"affinity": null, "nodeSelector": {"pool": "none"}}})).await?;
    shop.shows(3, &["is streaming, but a relay cannot start", "cannot be scheduled"]).await?;

    shop.apply(json!({"record": {"headersColumn": ""}})).await?;
    let says =
        |part: &'static str| move |pipeline: &Value| pipeline["status"].to_string().contains(part);
    shop.namespace
        .until(PIPELINE, "it names the Pod's trouble", says("cannot be scheduled"))
        .await?;
    shop.reports(Reason::RollingOut).await?;
    shop.flows().await?.exactly_once()?;

    // A container that restarts meanwhile comes back with its Pod's own spec.
    let report = "SELECT report ->> 'revision' FROM outbox_operator.pipelines";
    let revision: String = shop.postgres.value(report).await?;
    let epoch: i64 = shop.postgres.value("SELECT epoch FROM outbox_operator.pipelines").await?;
    shop.kubectl(&format!("annotate pod/{old} refresh=volumes")).await?;
    shop.namespace.signal(&old, "SIGTERM").await?;
    let back = format!(
        "SELECT epoch > {epoch} AND holder IS NOT NULL AND report IS NOT NULL FROM outbox_operator.pipelines"
    );
    shop.postgres.until(&back).await?;
    shop.flows().await?.exactly_once()?;
    assert_eq!(shop.postgres.value::<String>(report).await?, revision);

    shop.apply(json!({"relay": {"nodeSelector": null, "serviceAccountName": "relay"}})).await?;
    shop.namespace.until(PIPELINE, "it names the account", says("no Pod can be made")).await?;

    shop.kubectl("create serviceaccount relay").await?;
    let priority = shop.namespace.name().to_owned();
    shop.kubectl(&format!("create priorityclass {priority} --value=1")).await?;
    let linux = json!({"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]});
    let preferred = json!([{"weight": 1, "preference": {"matchExpressions": [linux]}}]);
    let spread =
        json!({"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": "ScheduleAnyway"});
    let placement = json!({
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
        "topologySpreadConstraints": [spread],
        "priorityClassName": priority,
        "serviceAccountName": "relay",
    });
    let resources = json!({"requests": {"memory": "70Mi"}});
    let mut relay = json!({"resources": resources, "podLabels": {"team": "a"}, "podAnnotations": {"note": "b"}});
    json_patch::merge(&mut relay, &placement);
    shop.stream(json!({"relay": relay})).await?;
    let pod = shop.namespace.get(&format!("pod/{}", shop.pods(1).await?[0])).await?;
    for (field, value) in placement.as_object().unwrap() {
        assert_eq!(&pod["spec"][field], value, "{field}");
    }
    assert_eq!(pod["spec"]["containers"][0]["resources"], resources);
    assert_eq!(
        [&pod["metadata"]["labels"]["team"], &pod["metadata"]["annotations"]["note"]],
        ["a", "b"]
    );
    assert!(!pod["spec"]["volumes"].to_string().contains("serviceAccountToken"), "{pod}");

    shop.apply(json!({"relay": {"serviceAccountName": null}})).await?;
    let unset = |relay: &Value| relay["spec"]["template"]["spec"]["serviceAccountName"].is_null();
    shop.namespace.until(RELAY, "the account is unset", unset).await?;
    shop.flows().await?.exactly_once()
}

#[tokio::test]
async fn the_longest_name_works_and_anothers_object_is_never_overwritten() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.kubectl("create configmap orders-relay --from-literal=mine=yes").await?;
    shop.apply(json!({})).await?;
    assert_names(&shop.reports(Reason::RelayRejected).await?, "ConfigMap orders-relay");
    let slot = shop.status("slot").await?;
    let foreign = format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')");
    shop.postgres.execute(&foreign).await?;
    shop.kubectl(&format!("delete {PIPELINE} --timeout=1m")).await?;
    assert_names(&shop.namespace.events(Reason::SlotAbandoned).await?[0], &slot);
    assert_eq!(shop.leftovers().await?, [1, 0]);
    assert_eq!(shop.namespace.get("configmap/orders-relay").await?["data"], json!({"mine": "yes"}));

    let name = format!("{}.{}", "a".repeat(39), "b".repeat(213));
    shop.namespace.apply(&shop.manifest.clone().patch(json!({"metadata": {"name": name}}))).await?;
    shop.namespace.ready(&name).await?;
    shop.namespace.events(Reason::Streaming).await?;
    shop.flows().await?.exactly_once()?;
    shop.audit().await
}
