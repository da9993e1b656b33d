//! Whatever keeps the relay from PostgreSQL or Kafka shows its reason, and heals once mended.

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use outbox_wire::FixedBuffer;
use serde_json::json;

use crate::stage::*;

#[tokio::test]
async fn an_unreachable_database() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.postgres.stop().await?;

    let relay = stage.start()?;
    let message = relay.stopped_by(Reason::DatabaseUnreachable).await?;
    assert_names(&message, stage.postgres.address().port());
    assert_eq!(relay.get("/healthz").await?.0, 200);
    assert_ne!(relay.get("/readyz").await?.0, 200);

    stage.postgres.start_again().await?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn an_unreachable_kafka_with_nothing_to_send() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let lane = stage.kafka_lane().await?;
    lane.block();

    let relay = stage.start()?;
    relay.stopped_by(Reason::KafkaUnreachable).await?;

    lane.heal();
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_missing_secret_then_a_wrong_password() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let password = json!({"secretKeyRef": {"name": "login", "key": "password"}});
    stage.spec(json!({"postgres": {"password": password}}));

    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::SecretMissing).await?, "login");
    relay.set_secret("login", "password", "not-the-s3cret")?;
    let message = relay.stopped_by(Reason::AuthenticationFailed).await?;
    relay.set_secret("login", "password", &format!("{}\n", Postgres::PASSWORD))?;

    let report = stage.flows(&relay).await?;
    assert!(!(message + &relay.log()).contains("s3cret"));
    report.exactly_once()
}

#[tokio::test]
async fn a_password_that_changes_under_a_running_relay() -> Result<()> {
    let stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let relay = stage.stream().await?;

    stage.postgres.execute("ALTER ROLE app PASSWORD 'p@ss/word'").await?;
    let disconnect = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                      WHERE application_name LIKE 'outbox-relay%'";
    stage.postgres.execute(disconnect).await?;
    relay.stopped_by(Reason::AuthenticationFailed).await?;
    stage.write(10).await?;

    let uri = stage.postgres.uri().replace(Postgres::PASSWORD, "p%40ss%2Fword");
    relay.set_secret("shop-app", "uri", &uri)?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn a_uri_that_is_malformed_then_names_no_database() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let uri = stage.postgres.uri();
    stage.set_uri(&uri.replace("postgresql://", "mysql://"));

    let relay = stage.start()?;
    relay.stopped_by(Reason::InvalidUri).await?;
    relay.set_secret("shop-app", "uri", &format!("{uri}_absent"))?;
    assert_names(&relay.stopped_by(Reason::DatabaseMissing).await?, "app_absent");
    relay.set_secret("shop-app", "uri", &uri)?;

    let report = stage.flows(&relay).await?;
    assert!(!relay.log().contains(Postgres::PASSWORD));
    report.exactly_once()
}

#[tokio::test]
async fn a_role_that_may_log_in_but_no_longer_replicate() -> Result<()> {
    on_each_postgres(async |version| {
        let stage = Stage::new(version, Table::Created).await?;
        let relay = stage.stream().await?;

        stage.postgres.execute("ALTER ROLE app NOREPLICATION").await?;
        stage.postgres.execute(&slot_is("pg_terminate_backend(active_pid)")).await?;
        assert_names(&relay.stopped_by(Reason::ReplicationDenied).await?, "REPLICATION");
        stage.write(10).await?;

        stage.postgres.execute("ALTER ROLE app REPLICATION").await?;
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn connections_that_freeze_without_closing() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (service, path) = (stage.postgres_proxy()?, Proxy::start(stage.postgres.address())?);
    service.move_to(path.address());
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;

    path.freeze();
    stage.write(10).await?;
    relay.stopped_by(Reason::DatabaseUnreachable).await?;

    // The old connections never thaw, so their backends keep the lease and the slot.
    service.move_to(stage.postgres.address());
    stage.flows(&relay).await?.at_least_once()
}

#[tokio::test]
async fn a_proxy_on_this_host_is_told_from_a_server_on_it() -> Result<()> {
    let fixed_buffer = async |stage: &Stage| -> Result<Option<FixedBuffer>> {
        let (target, _) = crate::roles::operator_target(&stage.manifest)?;
        Ok(target.replicate(&target.connect().await?).await?.fixed_buffer().await?)
    };
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Own).await?;
    assert!(matches!(fixed_buffer(&stage).await?, Some(FixedBuffer { bytes: 200_000.., .. })));
    let _sidecar = stage.postgres_proxy()?;
    assert_eq!(fixed_buffer(&stage).await?, None);
    Ok(())
}

#[tokio::test]
async fn a_proxy_that_claims_its_own_process_id_is_no_pooler() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let proxy = stage.postgres_proxy()?;
    // As Neon's does with BackendKeyData.
    proxy.rewrite_answers(|bytes| {
        let found = bytes.windows(9).position(|window| window.starts_with(b"K\0\0\0\x0c"));
        found.into_iter().for_each(|at| bytes[at + 5] ^= 0x55);
    });
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn a_pooler_is_refused_even_when_its_session_is_new() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let pooler = PgBouncer::start(&stage.postgres).await?;
    stage.set_uri(&pooler.uri());
    let of_app = "FROM pg_stat_activity WHERE usename = 'app'";
    stage.postgres.execute(&format!("SELECT pg_terminate_backend(pid) {of_app}")).await?;
    stage.postgres.until(&format!("SELECT count(*) = 0 {of_app}")).await?;
    assert_names(&Relay::check(&stage.manifest).await?.stdout, "ConnectionPooler");
    Ok(())
}

#[tokio::test]
async fn a_uri_that_leads_to_a_pooler_harms_none_of_its_connections() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let pooler = PgBouncer::start(&stage.postgres).await?;
    let application = connect(&pooler.uri()).await?;
    stage.set_uri(&pooler.uri());

    let relays = [stage.start()?, stage.start()?];
    for relay in &relays {
        assert_names(&relay.stopped_by(Reason::ConnectionPooler).await?, "direct");
    }
    // A lock left on a pooled backend would make it look like a holder to be ended.
    let no_lock = "SELECT count(*) = 0 FROM pg_locks WHERE locktype = 'advisory'";
    stage.postgres.until(no_lock).await?;
    application.batch_execute("BEGIN; SELECT 1").await?;

    relays[0].set_secret("shop-app", "uri", &stage.postgres.uri())?;
    let report = stage.flows(&relays[0]).await?;
    application.batch_execute("COMMIT").await?;
    assert!(!stage.postgres.log().contains("due to administrator command"));
    report.exactly_once()
}
