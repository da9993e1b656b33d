//! What of a pipeline's Secrets reaches its Pods, and how those follow every change with no restart.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::shop::{PIPELINE, RELAY, Shop, assert_names};

const SCRAM: &str = "SCRAM-SHA-512";

fn secret(name: &str, key: &str) -> Value {
    json!({"secretKeyRef": {"name": name, "key": key}})
}

fn login(name: &str) -> Value {
    json!({"username": secret(name, "username"), "password": secret(name, "password")})
}

fn set(shop: &mut Shop, name: &str, keys: &[(&str, &str)]) {
    for (key, value) in keys {
        shop.manifest = shop.manifest.clone().secret(name, key, value);
    }
}

/// The files of a Pod's volume of Secrets. A source with no items would mount its whole object.
fn mounted(pod: &Value) -> Vec<&Value> {
    let sources = pod["spec"]["volumes"][1]["projected"]["sources"].as_array().unwrap();
    let sources = sources.iter().flat_map(|source| source.as_object().unwrap().values());
    sources.flat_map(|s| s["items"].as_array().unwrap()).map(|item| &item["path"]).collect()
}

#[tokio::test]
async fn a_pod_gets_only_its_own_keys_and_outlasts_new_logins_and_a_new_authority() -> Result<()> {
    let (cluster, broker) = tokio::try_join!(Cluster::shared(), SecuredKafka::shared())?;
    let mut shop = Shop::with(cluster, async { Ok(broker.direct()) }).await?;
    let lane = broker.door(Door::SaslTls).await?;
    broker.add_user("shop-1", SCRAM, "one-s3cret").await?;
    let roles =
        "ALTER ROLE app NOREPLICATION; CREATE ROLE first LOGIN REPLICATION PASSWORD 'one-s3cret';
        CREATE ROLE second LOGIN REPLICATION PASSWORD 'two-s3cret'";
    shop.postgres.execute(roles).await?;
    let (old, new) = (&broker.cluster_ca, Authority::new("renewed")?);
    set(&mut shop, "owner", &[("username", "app"), ("password", Postgres::PASSWORD)]);
    set(&mut shop, "kafka-ca", &[("ca.crt", &old.certificate()?), ("ca.key", &old.key()?)]);
    let (address, scratch) = (shop.postgres.address(), Scratch::new("trust")?);
    let uri = |login: &str| format!("postgresql://{login}@{address}/app");

    // The operator opens no file for a pipeline, and finds no Secret in another namespace.
    let file = scratch.write("passwords", "")?;
    shop.set_uri(&format!("{}?passfile={}", uri("first:one-s3cret"), file.display()));
    let elsewhere = shop.cluster.namespace().await?;
    let literals = ["--from-literal=username=shop-1", "--from-literal=password=one-s3cret"];
    elsewhere.kubectl(&[&["create", "secret", "generic", "kafka"], &literals[..]].concat()).await?;
    let kafka = json!({
        "bootstrapServers": {"value": lane.bootstrap()},
        "tls": {"ca": [{"secretName": "kafka-ca"}]},
        "sasl": login("kafka"),
        "producer": {"compression.type": "zstd"},
    });
    shop.apply(json!({"postgres": {"owner": login("owner")}, "kafka": kafka})).await?;
    assert_names(&shop.reports(Reason::InvalidUri).await?, "names a file in passfile");
    shop.set_uri(&uri("first:one-s3cret"));
    shop.apply(json!({})).await?;
    assert_names(&shop.reports(Reason::SecretMissing).await?, "Secret \"kafka\"");

    set(&mut shop, "kafka", &[("username", "shop-1"), ("password", "one-s3cret")]);
    shop.stream(json!({})).await?;
    shop.flows().await?.exactly_once()?;
    let name = format!("pod/{}", shop.pods(1).await?[0]);
    let files = [
        "kafka-ca/ca.crt",
        "kafka-ca/ca.outbox-operator.crt",
        "kafka/password",
        "kafka/username",
        "shop-app/uri",
    ];
    assert_eq!(mounted(&shop.namespace.get(&name).await?), files);

    // The broker stays under the old authority, which only the dated key holds from here on.
    let (current, dated) = (new.certificate()?, old.certificate()?);
    set(&mut shop, "kafka-ca", &[("ca.crt", &current), ("ca-2027-01-01T00-00-00Z.crt", &dated)]);
    shop.apply(json!({})).await?;
    broker.remove_user("shop-1", SCRAM).await?;
    lane.cut();
    let revoke = "ALTER ROLE first NOLOGIN; ALTER ROLE app PASSWORD 'next-s3cret'";
    shop.postgres.execute(revoke).await?;
    let cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'first'";
    shop.postgres.execute(cut).await?;
    shop.reports(Reason::AuthenticationFailed).await?;
    shop.write(8).await?;
    shop.set_uri(&uri("second:two-s3cret"));
    set(&mut shop, "owner", &[("password", "next-s3cret")]);
    set(&mut shop, "kafka", &[("username", "shop"), ("password", SecuredKafka::PASSWORD)]);
    shop.stream(json!({})).await?;
    shop.flows().await?.at_least_once()?;

    broker.present(&lane, &new.server(&[&host().to_string()])?).await?;
    lane.cut();
    shop.flows().await?.at_least_once()?;
    assert_eq!(shop.namespace.get(RELAY).await?["metadata"]["generation"], 1);
    let pod = shop.namespace.get(&name).await?;
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    shop.audit().await?;

    shop.kubectl(&format!("delete {PIPELINE} --timeout=2m")).await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    Ok(())
}
