//! The operator itself is killed, replaced and upgraded. Each test has the cluster to itself.

use std::{collections::BTreeSet, process::Command};

use anyhow::{Result, ensure};
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::{Cluster, DEADLINE, Postgres, Process, Proxy, Scratch, eventually, tools};
use serde_json::{Value, json};

use crate::shop::{PIPELINE, Shop, assert_names, items};

const CRD: &str = "crd/outboxpipelines.outbox-operator.io";
const SPEC: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";

/// The operator as a process beside the test, with the node's kubeconfig.
async fn spawn(cluster: &Cluster, namespace: &str, scratch: &Scratch) -> Result<Process> {
    let mut command = Command::new(tools::built("outbox-operator")?);
    command.args(["run", "--listen=127.0.0.1:0", "--relay-image-pull-policy=Never"]);
    command.args(["--namespace", namespace, "--relay-image", &cluster.image().await?]);
    let log = scratch.write(outbox_tests::unique("operator"), "")?;
    Process::spawn("outbox-operator", &mut command, &log)
}

#[tokio::test]
async fn killed_between_any_two_steps_of_provisioning_it_finishes_later() -> Result<()> {
    let mut shop = Shop::on(Cluster::exclusive().await?).await?;
    let (scratch, namespace) = (Scratch::new("operator")?, shop.namespace.name().to_owned());
    shop.cluster.uninstall().await?;
    shop.kubectl("delete crd/outboxtasks.outbox-operator.io --ignore-not-found").await?;
    let operator = spawn(&shop.cluster, &namespace, &scratch).await?;
    assert!(!operator.exited(DEADLINE).await?.success());
    assert_names(&operator.log(), "outbox-operator.io is not installed");
    assert_names(&shop.plugin("retry orders --dry-run=client", 0).await?, "(dry run)");
    shop.kubectl(&format!("delete {CRD} --ignore-not-found")).await?;
    for words in ["status", "status orders"] {
        assert_names(&shop.plugin(words, 1).await?, "lacks the CRDs");
    }
    shop.cluster.install(json!({"replicas": 0})).await?;

    shop.outbox.create_plain_table(&shop.postgres.client().await?).await?;
    let writers = shop.load();
    let proxy = Proxy::start(shop.postgres.address())?;
    shop.set_uri(&Postgres::uri_at(&[proxy.address()]));
    shop.apply(json!({"outbox": {"create": false, "existingRows": "Publish"}})).await?;

    // Each operator gets a few more requests through than the last, far fewer than a step takes.
    let mut stops = BTreeSet::new();
    for requests in (10..).step_by(12) {
        proxy.freeze_after(requests);
        let operator = spawn(&shop.cluster, &namespace, &scratch).await?;
        proxy.frozen().await?;
        drop(operator);
        proxy.cut();
        proxy.heal();
        let rows = "SELECT count(*) FROM outbox_operator.pipelines";
        let stop = (shop.postgres.value::<i64>(rows).await.ok(), shop.leftovers().await?[1]);
        if stop.0.is_some() {
            assert!(shop.namespace.get(PIPELINE).await?["metadata"]["finalizers"].is_array());
        }
        stops.insert(stop);
        if stop.1 == 1 {
            break;
        }
    }
    assert_eq!(Vec::from_iter(stops), [(None, 0), (Some(0), 0), (Some(1), 0), (Some(1), 1)]);

    let _operator = spawn(&shop.cluster, &namespace, &scratch).await?;
    shop.namespace.ready("orders").await?;
    writers.commit_more(20).await?;
    writers.stop().await?;
    shop.flows().await?.at_least_once()
}

#[tokio::test]
async fn delivery_survives_an_upgrade_an_uninstall_and_a_cluster_rebuilt_from_git() -> Result<()> {
    let mut shop = Shop::on(Cluster::exclusive().await?).await?;
    shop.cluster.install(json!({})).await?;
    // The CRD of another version: it lacks one field, and allows a value that this operator does not know.
    let other_version = json!([
        {"op": "remove", "path": format!("{SPEC}/relay/properties/podLabels")},
        {"op": "add", "path": format!("{SPEC}/deletionPolicy/enum/-"), "value": "Other"},
    ]);
    shop.kubectl(&format!("patch {CRD} --type=json --patch={other_version}")).await?;
    let odd = json!({"metadata": {"name": "odd"}, "spec": {"deletionPolicy": "Other"}});
    let odd = shop.manifest.clone().patch(odd);
    eventually("the CRD has changed", DEADLINE, || shop.namespace.apply(&odd)).await?;
    shop.stream(json!({"delivery": {"onGap": "Halt"}})).await?;
    let unreadable =
        shop.namespace.reports("odd", ConditionType::Stalled, Reason::InvalidSpec).await?;
    assert_names(&unreadable.message, "Other");
    shop.kubectl("delete outboxpipeline/odd --timeout=1m").await?;
    let (pods, writers) = (shop.pods(1).await?, shop.load());

    let first = lease_holder(&shop.cluster, None).await?;
    shop.cluster.kubectl(&["delete", "pod", &first, "--namespace", Cluster::SYSTEM]).await?;
    lease_holder(&shop.cluster, Some(&first)).await?;

    // The upgrade replaces the operator's Pods and brings the CRD its field back.
    shop.cluster.install(json!({"replicas": 1, "podLabels": {"release": "next"}})).await?;
    writers.commit_more(20).await?;
    assert_eq!(shop.pods(1).await?, pods);
    shop.stream(json!({"relay": {"podLabels": {"new": "field"}}})).await?;
    let replaced =
        |list: &Value| matches!(items(list), [pod] if pod["metadata"]["labels"]["new"] == "field");
    shop.namespace.until("pods", "the new field is in force", replaced).await?;
    let pods = shop.pods(1).await?;
    shop.cluster.uninstall().await?;
    let screen = shop.shows(4, &["unknown state: OperatorDown", "FAIL  Operator"]).await?;
    assert!(!screen.contains("\nok "), "{screen}");
    writers.stop().await?;
    shop.flows().await?.exactly_once()?;
    assert_eq!(shop.pods(1).await?, pods);

    // No finalizer runs, and the new pipeline has another UID.
    let forget = json!({"metadata": {"finalizers": null}});
    shop.kubectl(&format!("patch {PIPELINE} --type=merge --patch={forget}")).await?;
    shop.kubectl(&format!("delete {PIPELINE} --cascade=foreground --timeout=1m")).await?;
    shop.write(8).await?;
    let earlier = shop.cluster.requests()?.len();
    let namespaces = [shop.namespace.name(), "default"];
    shop.cluster.install(json!({"replicas": 1, "watchNamespaces": namespaces})).await?;
    shop.stream(json!({})).await?;
    shop.flows().await?.exactly_once()?;
    for request in &shop.cluster.requests()?[earlier..] {
        let refused = request["responseStatus"]["code"] == 403;
        assert!(!(refused && request["user"]["username"] == Cluster::OPERATOR), "{request}");
    }

    // A leader that finds another in its Lease ends, rather than work beside it.
    let leader = lease_holder(&shop.cluster, None).await?;
    let taken = format!("--patch={}", json!({"spec": {"holderIdentity": "another"}}));
    let lease = format!("lease/{}", Cluster::RELEASE);
    let system = ["--namespace", Cluster::SYSTEM];
    shop.cluster
        .kubectl(&[&["patch", &lease, "--type=merge", &taken], &system[..]].concat())
        .await?;
    let ended = "--for=jsonpath={.status.containerStatuses[0].restartCount}=1";
    shop.cluster
        .kubectl(&[&["wait", "pod", &leader, ended, "--timeout=1m"], &system[..]].concat())
        .await?;
    shop.cluster.kubectl(&[&["delete", &lease], &system[..]].concat()).await.map(drop)
}

/// Waits until some replica other than `except` leads, and returns its name.
async fn lease_holder(cluster: &Cluster, except: Option<&str>) -> Result<String> {
    let get = ["get", "lease", Cluster::RELEASE, "--namespace", Cluster::SYSTEM, "--output=json"];
    eventually("a replica leads", DEADLINE, || async {
        let lease: Value = serde_json::from_str(&cluster.kubectl(&get).await?)?;
        let holder = lease["spec"]["holderIdentity"].as_str();
        ensure!(holder.is_some() && holder != except, "{lease}");
        Ok(holder.unwrap_or_default().to_owned())
    })
    .await
}
