//! The examples in `deploy/examples`, each with Secrets as its operator writes them. Only addresses change.

use anyhow::Result;
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::{Value, json};

use crate::stage::*;

/// Replaces the stage's pipeline, and keeps its way to Kafka.
fn follow(stage: &mut Stage, example: &str) -> Result<()> {
    let file = tools::repository().join(format!("deploy/examples/{example}.yaml"));
    let pipeline: Value = serde_saphyr::from_str(&std::fs::read_to_string(file)?)?;
    let servers = stage.manifest.pipeline["spec"]["kafka"]["bootstrapServers"].take();
    stage.manifest.pipeline = pipeline;
    stage.spec(
        json!({"kafka": {"bootstrapServers": servers}, "postgres": {"standbys": {"hosts": null}}}),
    );
    Ok(())
}

/// A server that takes only TLS, and the authority that signed its certificate.
async fn database(example: &str) -> Result<(Stage, Authority)> {
    let (mut stage, authority) =
        (Stage::new(NEWEST_POSTGRES, Table::Created).await?, Authority::new("shop")?);
    stage.postgres.enable_tls(&authority.server(&[&host().to_string()])?, &authority).await?;
    stage.postgres.set_hba("hostssl all all all scram-sha-256").await?;
    stage.manifest.secrets.clear();
    follow(&mut stage, example)?;
    Ok((stage, authority))
}

#[tokio::test]
async fn cloudnativepg() -> Result<()> {
    let (mut stage, ca) = database("cloudnativepg").await?;
    let uri = stage.postgres.uri();
    let keys = [("username", "app"), ("password", Postgres::PASSWORD), ("uri", &uri)];
    stage.secret("shop-app", &keys);
    stage.secret("shop-ca", &[("ca.crt", &ca.certificate()?), ("ca.key", &ca.key()?)]);
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn tenants() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    follow(&mut stage, "tenants")?;
    let (relay, client) = (stage.start()?, stage.postgres.client().await?);
    relay.stopped_by(Reason::TableMissing).await?;
    let page = std::fs::read_to_string(tools::repository().join("docs/tenants.md"))?;
    let sql = page.split("```sql\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let schemas = [unique("tenant_a"), unique("tenant_b")].map(|name| name.replace('-', "_"));
    for schema in &schemas {
        client.batch_execute(&sql.replace("tenant_acme", schema)).await?;
    }
    for schema in schemas {
        let records = stage.kafka.wait_for(&format!("{schema}.account"), 1).await?;
        assert_eq!(records[0].key_text(), Some("1"));
    }
    relay.reports(ConditionType::TablesReady, Reason::TablesStreamed).await.map(drop)
}

#[tokio::test]
async fn crunchy() -> Result<()> {
    let (mut stage, ca) = database("crunchy").await?;
    let password = "a@b/c?d:e[f]<g>,=+";
    let user = format!(
        "ALTER ROLE app PASSWORD '{password}'; ALTER DATABASE app OWNER TO postgres;
         GRANT ALL ON DATABASE app TO app"
    );
    stage.postgres.execute(&user).await?;
    let uri =
        stage.postgres.uri().replace(Postgres::PASSWORD, "a%40b%2Fc%3Fd%3Ae%5Bf%5D%3Cg%3E,=+");
    stage.secret("shop-pguser-app", &[("user", "app"), ("password", password), ("uri", &uri)]);
    let Identity { certificate, key } = ca.server(&["shop-primary"])?;
    let keys = [("ca.crt", &*ca.certificate()?), ("tls.crt", &certificate), ("tls.key", &key)];
    stage.secret("shop-cluster-cert", &keys);
    stage.outbox.table = "shop.outbox_events".into();
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn zalando_and_its_rotation_to_a_dated_role() -> Result<()> {
    let (mut stage, _) = database("zalando").await?;
    // The operator runs in another namespace, so the host has its own.
    let uri = stage.manifest.pipeline["spec"]["postgres"]["uri"]["value"].as_str().unwrap();
    let uri = uri.replace("acid-shop.shop:5432", &stage.postgres.address().to_string());
    stage.spec(json!({"postgres": {"uri": {"value": uri}}}));
    let roles = "ALTER ROLE app NOREPLICATION; CREATE ROLE relay LOGIN REPLICATION PASSWORD 'one';
        CREATE ROLE relay270101 LOGIN REPLICATION PASSWORD 'two' IN ROLE relay";
    stage.postgres.execute(roles).await?;
    let name = |user| format!("{user}.acid-shop.credentials.postgresql.acid.zalan.do");
    stage.secret(&name("app"), &[("username", "app"), ("password", Postgres::PASSWORD)]);
    stage.secret(&name("relay"), &[("username", "relay"), ("password", "one")]);
    let relay = stage.start()?;
    stage.flows(&relay).await?;

    relay.set_secret(&name("relay"), "username", "relay270101")?;
    relay.set_secret(&name("relay"), "password", "two")?;
    stage
        .postgres
        .until("SELECT count(*) = 0 FROM pg_stat_activity WHERE usename = 'relay'")
        .await?;
    stage.flows(&relay).await?.exactly_once()
}

/// The database is not the role's own, and gives every new table in `public` to the roles of its Data API.
#[tokio::test]
async fn supabase() -> Result<()> {
    let (mut stage, ca) = database("supabase").await?;
    stage.mark_with("supautils.reserved_roles").await?;
    let project = "ALTER DATABASE app OWNER TO postgres; GRANT ALL ON DATABASE app TO app;
        CREATE ROLE anon; ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT ALL ON TABLES TO anon";
    stage.postgres.execute(project).await?;
    stage
        .secret("shop-supabase", &[("uri", &stage.postgres.uri()), ("ca.crt", &ca.certificate()?)]);
    stage.outbox.table = "outbox.events".into();
    let relay = stage.start()?;
    stage.flows(&relay).await?.exactly_once()?;
    let is_open = "SELECT has_table_privilege('anon', 'outbox.events', 'SELECT, INSERT')";
    assert!(!stage.postgres.value::<bool>(is_open).await?);
    relay.reports(ConditionType::FailoverSafe, Reason::PlatformFailsOver).await.map(drop)
}

#[tokio::test]
async fn neon() -> Result<()> {
    let (mut stage, ca) = database("neon").await?;
    stage.mark_with("neon.timeline_id").await?;
    let uri = format!("{}?sslmode=require&channel_binding=require", stage.postgres.uri());
    // In place of the system's roots.
    stage.spec(json!({"postgres": {"tls": {"ca": [{"secretName": "shop-neon"}]}}}));
    stage.secret("shop-neon", &[("uri", &uri), ("ca.crt", &ca.certificate()?)]);
    let relay = stage.start()?;
    stage.flows(&relay).await?.exactly_once()?;
    relay.reports(ConditionType::WalHealthy, Reason::WalCapUnavailable).await.map(drop)
}

async fn strimzi(example: &str, door: Door) -> Result<(Stage, &'static SecuredKafka, Lane)> {
    let (mut stage, broker, lane) = Stage::secured(door).await?;
    follow(&mut stage, example)?;
    let ca = broker.cluster_ca.certificate()?;
    let keys = [("ca.crt", &*ca), ("ca.p12", "\0\u{2}"), ("ca.password", "store")];
    stage.secret("events-cluster-ca-cert", &keys);
    Ok((stage, broker, lane))
}

#[tokio::test]
async fn strimzi_with_scram() -> Result<()> {
    let (mut stage, _, _lane) = strimzi("strimzi-scram", Door::SaslTls).await?;
    let jaas = ("sasl.jaas.config", "org.apache.kafka.common.security.scram.ScramLoginModule");
    stage.secret("shop", &[("password", SecuredKafka::PASSWORD), jaas]);
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn strimzi_with_tls() -> Result<()> {
    let (mut stage, broker, _lane) = strimzi("strimzi-tls", Door::MutualTls).await?;
    let (user, ca) = (broker.clients_ca.client("shop")?, broker.clients_ca.certificate()?);
    stage.secret(
        "shop",
        &[("user.crt", &user.certificate), ("user.key", &user.key), ("ca.crt", &ca)],
    );
    stage.flows(&stage.start()?).await?.exactly_once()
}
