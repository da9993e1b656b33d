//! `kubectl outbox`, run by kubectl itself. `--nocapture` shows the screens.

use std::fs;

use anyhow::{Result, ensure};
use outbox_tests::{
    Cluster, DEADLINE, Kafka, Namespace, Outbox, Port, Postgres, Scratch, eventually, scale, tools,
    unique,
};
use serde_json::{Value, json};

use crate::shop::{Shop, assert_names, items};

#[tokio::test]
async fn each_breakage_is_diagnosed_from_status_alone_and_mended_as_it_says() -> Result<()> {
    let mut shop = Shop::new().await?;
    // As in the README.
    shop.namespace = Namespace::new("shop").await?;
    let scratch = Scratch::new("plugin")?;
    shop.postgres.set("max_slot_wal_keep_size", "10GB").await?;
    let no_broker = Port::reserve()?;
    let brokers = |list: String| json!({"kafka": {"bootstrapServers": {"value": list}}});
    shop.manifest = shop.manifest.clone().spec(brokers(no_broker.address().to_string()));
    shop.manifest.secrets.clear();
    let nowhere = json!({"nodeSelector": {"pool": "none"}});
    shop.apply(json!({"delivery": {"onGap": "Halt"}, "relay": nowhere})).await?;

    let screen = shop.shows(3, &["FAIL  Spec", "SecretMissing", "\"shop-app\""]).await?;
    let wrong = shop.postgres.uri().replace(Postgres::PASSWORD, "wrong-s3cret");
    let wrong = scratch.write("uri", wrong + "\n")?;
    shop.obey(&screen.replace("=FILE", &format!("={}", wrong.display())), "create secret").await?;

    let screen =
        shop.shows(3, &["FAIL  Database", "AuthenticationFailed", "edit secret shop-app"]).await?;
    assert!(!screen.contains("s3cret"), "{screen}");
    shop.set_uri(&shop.postgres.uri());
    shop.apply(json!({})).await?;

    let screen = shop.shows(3, &["ok    Database", "FAIL  Relay", "cannot be scheduled"]).await?;
    assert_names(&shop.obey(&screen, "describe").await?, "pool=none");
    shop.apply(json!({"relay": {"nodeSelector": null}})).await?;

    shop.shows(3, &["FAIL  Kafka", "KafkaUnreachable", &no_broker.address().to_string()]).await?;
    shop.apply(brokers(shop.kafka.bootstrap())).await?;
    shop.shows(
        0,
        &[
            "is streaming",
            "ok    Relay",
            "ok    Kafka",
            "ok    Lag       under 30s",
            "ok    Operator",
        ],
    )
    .await?;
    shop.flows().await?.exactly_once()?;

    shop.postgres.drop_slot(&shop.status("slot").await?).await?;
    shop.write(100).await?;
    let screen = shop
        .shows(3, &["FAIL  Slot", "does not exist", "GapHalted", "outbox accept-gap orders"])
        .await?;
    assert_is_in_the_readme(&screen)?;
    let manifest = shop.plugin("accept-gap orders --dry-run -o yaml", 0).await?;
    let check = ["create", "--dry-run=server", "--validate=strict", "--filename=-"];
    shop.namespace.kubectl_with_input(&check, &manifest).await?;
    assert_eq!(items(&shop.namespace.get("outboxtasks").await?), [] as [Value; 0]);
    shop.obey(&screen, "recover").await?;
    shop.flows().await?.at_least_once()?;

    let client = shop.postgres.client().await?;
    let padding = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(2_000_000));
    let large = shop.outbox.insert_payload(&client, "key", &json!({"s3cret": padding})).await?;
    let screen = shop.shows(3, &["FAIL  Kafka", "BadEvent", "may be waiting", &large]).await?;
    shop.obey(&screen, "patch").await?;
    let odd = Outbox { aggregate_type: "\x1b[2J".into(), ..shop.outbox.clone() };
    let odd = odd.insert(&client, "key").await?;
    let screen = shop.shows(0, &["warn  Parked    2 dead letters"]).await?;
    let letters = shop.obey(&screen, "dead-letters").await?;
    assert!(!letters.contains('\x1b') && !letters.contains("s3cret"), "{letters}");
    let listed: Value = serde_json::from_str(&shop.plugin("dead-letters -o json", 0).await?)?;
    assert_eq!(Vec::from_iter(items(&listed).iter().map(|letter| &letter["id"])), [&odd, &large]);
    assert_names(&letters, r#"it would go to "events.\u{1b}[2J""#);
    assert_names(&letters, shop.outbox.topic());
    shop.kafka.configure_topic(&shop.outbox.topic(), "max.message.bytes", "6000000").await?;
    assert_names(&shop.plugin("retry orders", 3).await?, "Failed, 1 event sent");
    shop.flows().await?.at_least_once()?;

    a_replay_is_followed_and_cancelled(&shop).await?;
    a_gap_is_given_up_only_when_asked_twice(&shop).await?;
    a_user_with_few_rights_sees_what_there_is_to_see(&shop).await?;
    mistakes_are_named(&shop, &scratch).await?;
    shop.audit().await?;
    if scale(false, true) {
        let Shop { cluster, .. } = shop;
        the_other_commands_that_status_gives_mend_too(cluster).await?;
    }
    Ok(())
}

async fn the_other_commands_that_status_gives_mend_too(cluster: Cluster) -> Result<()> {
    let kafka = Kafka::private(&[("auto.create.topics.enable", "false")]);
    let mut shop = Shop::with(cluster, kafka).await?;
    shop.apply(json!({"outbox": {"create": false}})).await?;
    let screen = shop.shows(3, &["FAIL  Table", "TableMissing"]).await?;
    shop.obey(&screen, "patch").await?;
    shop.shows(0, &["is streaming"]).await?;

    shop.outbox = Outbox::unique("new");
    shop.write(8).await?;
    let screen = shop.shows(3, &["FAIL  Kafka", "TopicMissing", &shop.outbox.topic()]).await?;
    shop.obey(&screen, "patch").await?;
    shop.flows().await?.exactly_once()?;

    // A second pipeline finds those rows, and makes the screen a table.
    let late = shop.manifest.clone().patch(json!({"metadata": {"name": "late"}}));
    shop.namespace.apply(&late).await?;
    let table = shop.shows(3, &["Healthy", "ExistingRows", "outbox status late"]).await?;
    let screen = shop.plugin("status late", 3).await?;
    assert_names(&table, "MAX LAG");
    shop.obey(&screen, "Skip").await?;
    shop.shows(0, &["late ", "orders "]).await.map(drop)
}

/// Word for word, but for those with a digit, which are addresses, ids and ages.
fn assert_is_in_the_readme(screen: &str) -> Result<()> {
    let readme = fs::read_to_string(tools::repository().join("README.md"))?;
    let shown = readme.split("$ kubectl outbox status -n shop\n").nth(1);
    let shown = shown.and_then(|rest| rest.split("```").next()).unwrap_or_default();
    let [shown, real] = [shown, screen].map(|text| Vec::from_iter(text.split_whitespace()));
    let agree = |(shown, real): (&&str, &&str)| shown == real || shown.contains(char::is_numeric);
    let is_same = shown.len() == real.len() && shown.iter().zip(&real).all(agree);
    ensure!(is_same, "the README should show:\n{screen}");
    Ok(())
}

async fn a_replay_is_followed_and_cancelled(shop: &Shop) -> Result<()> {
    let copy = unique("copy");
    let replay = format!("replay orders --from 1h --key bulk-0 --topic {copy} -o json 2>/dev/null");
    let task: Value = serde_json::from_str(&shop.plugin(&replay, 0).await?)?;
    let rows = "SELECT count(*) FROM outbox_events WHERE aggregate_id = 'bulk-0'";
    let rows: i64 = shop.postgres.value(rows).await?;
    assert!(rows > 0);
    assert_eq!([&task["status"]["events"], &json!(shop.kafka.count(&copy).await?)], [rows, rows]);

    // With no relay it stays pending. Under its name it is taken up again, and under no other spec.
    shop.plugin("suspend orders", 0).await?;
    shop.shows(3, &["warn  Relay", "Cause Suspended"]).await?;
    shop.pods(0).await?;
    let replay = "replay orders --name mistake --from 2001-01-01T00:00:00+01:00";
    assert_names(&shop.plugin(&format!("{replay} --wait=false"), 0).await?, "mistake created");
    assert_names(&shop.plugin(&format!("{replay} --key a"), 1).await?, "something else");
    shop.shows(3, &["Task      mistake is Pending"]).await?;
    assert_names(&shop.plugin("cancel orders --task mistake", 0).await?, "is cancelled");
    assert_names(&shop.plugin(replay, 3).await?, "mistake unchanged");
    Ok(())
}

/// Begins suspended, and ends streaming.
async fn a_gap_is_given_up_only_when_asked_twice(shop: &Shop) -> Result<()> {
    shop.postgres.drop_slot(&shop.status("slot").await?).await?;
    shop.plugin("resume orders", 0).await?;
    shop.shows(3, &["GapHalted"]).await?;
    let before = items(&shop.namespace.get("outboxtasks").await?).len();
    assert_names(&shop.plugin("accept-gap orders", 1).await?, "add --yes");
    assert_eq!(items(&shop.namespace.get("outboxtasks").await?).len(), before);
    assert_names(&shop.plugin("accept-gap orders --yes", 0).await?, "Succeeded");
    shop.shows(0, &["is streaming"]).await?;
    shop.flows().await?.at_least_once()
}

/// `view` reads no Secret. Bound in one namespace, it does not reach the operator's Lease either.
async fn a_user_with_few_rights_sees_what_there_is_to_see(shop: &Shop) -> Result<()> {
    let user = shop.namespace.name();
    let status = format!("status orders --as {user}");
    assert_names(&shop.plugin(&status, 1).await?, "forbidden");
    let bind = format!("create rolebinding {user} --user={user} --clusterrole");
    shop.kubectl(&format!("{bind}=view")).await?;
    let screen = eventually("it may read", DEADLINE, || shop.plugin(&status, 4)).await?;
    assert_names(&screen, "you may not read the operator's Lease");
    shop.obey(&format!("kubectl {bind}=outbox-operator-view -n {}", Cluster::SYSTEM), "").await?;
    eventually("it may read the Lease", DEADLINE, || shop.plugin(&status, 0)).await?;
    assert_names(&shop.plugin(&format!("suspend orders --as {user}"), 1).await?, "forbidden");
    Ok(())
}

async fn mistakes_are_named(shop: &Shop, scratch: &Scratch) -> Result<()> {
    assert_names(&shop.plugin("status other", 1).await?, "no OutboxPipeline \"other\"");
    assert_names(&shop.plugin("recover orders", 1).await?, "no open gap");
    assert_names(&shop.plugin("status --context none", 1).await?, "get-contexts");
    assert_names(&shop.plugin("status --user none", 1).await?, "get-users");
    assert_eq!(
        shop.plugin("status -o name", 0).await?,
        "outboxpipeline.outbox-operator.io/orders\n"
    );
    assert_names(&shop.shell("kubectl outbox status -A").await?.stdout, shop.namespace.name());
    assert_eq!(shop.plugin("status | true", 0).await?, "");

    // The namespace is the context's, from the first file in KUBECONFIG that is there and has one.
    let closed = Port::reserve()?;
    let mut config: Value =
        serde_json::from_str(&shop.kubectl("config view --raw --output=json").await?)?;
    config["contexts"][0]["context"]["namespace"] = shop.namespace.name().into();
    let file = scratch.write("config", config.to_string())?;
    let line =
        format!("KUBECONFIG={0}.absent:{0} kubectl outbox status orders -o json", file.display());
    let seen: Value = serde_json::from_str(&shop.shell(&line).await?.stdout)?;
    assert_eq!([&seen["health"], &seen["namespace"]], ["Healthy", shop.namespace.name()]);

    config["clusters"][0]["cluster"]["server"] = format!("https://{}", closed.address()).into();
    let file = scratch.write("config", config.to_string())?;
    let refused = shop.plugin(&format!("status --kubeconfig {}", file.display()), 1).await?;
    assert_names(&refused, format!("cannot reach the cluster at https://{}", closed.address()));
    Ok(())
}
