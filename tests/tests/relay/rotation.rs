//! Credentials and authorities change under running relays, and nobody restarts anything.

use anyhow::Result;
use outbox_crds::{Reason, status::Role};
use outbox_tests::*;
use serde_json::json;

use crate::{secured::secret, stage::*};

const MOVED: &str = "the connections are made anew";
const SCRAM: &str = "SCRAM-SHA-512";

/// The pipeline logs in to PostgreSQL as `first`, by the Secret `login`. `second` has the same rights.
async fn log_in_as_first(stage: &mut Stage) -> Result<()> {
    stage
        .postgres
        .execute(
            "CREATE ROLE first LOGIN REPLICATION PASSWORD 'one' IN ROLE app;
             CREATE ROLE second LOGIN REPLICATION PASSWORD 'two' IN ROLE first",
        )
        .await?;
    let (username, password) = (secret("login", "username"), secret("login", "password"));
    stage.spec(json!({"postgres": {"username": username, "password": password}}));
    stage.secret("login", &[("username", "first"), ("password", "one")]);
    Ok(())
}

async fn pair(stage: &Stage) -> Result<[Relay; 2]> {
    let (leader, standby) = (stage.stream().await?, stage.start()?);
    standby.role(Role::Follower).await?;
    Ok([leader, standby])
}

fn set_login(relay: &Relay, name: &str, (username, password): (&str, &str)) -> Result<()> {
    relay.set_secret(name, "username", username)?;
    relay.set_secret(name, "password", password)
}

#[tokio::test]
async fn both_logins_are_revoked_and_cut_before_the_new_ones_arrive() -> Result<()> {
    let (mut stage, broker, lane) = Stage::secured(Door::SaslTls).await?;
    tokio::try_join!(broker.add_user("shop-1", SCRAM, "one"), log_in_as_first(&mut stage))?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.log_in_to_kafka(SCRAM, "shop-1", "one");
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;

    broker.remove_user("shop-1", SCRAM).await?;
    lane.cut();
    stage.write(10).await?;
    relay.stopped_by(Reason::KafkaDenied).await?;
    let revoke = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'first'";
    stage.postgres.execute("ALTER ROLE first NOLOGIN").await?;
    stage.postgres.execute(revoke).await?;
    relay.stopped_by(Reason::AuthenticationFailed).await?;

    set_login(&relay, "login", ("second", "two"))?;
    set_login(&relay, "kafka-user", ("shop", SecuredKafka::PASSWORD))?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn leader_and_standby_move_to_a_new_login_once_it_works_and_repeat_nothing() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    log_in_as_first(&mut stage).await?;
    stage.postgres.execute("ALTER ROLE second NOLOGIN").await?;
    let relays = pair(&stage).await?;
    let streamer: i32 = stage.postgres.value(&slot_is("active_pid")).await?;
    let writers = Workload::steady().start(&stage.outbox, &stage.postgres.superuser_uri());

    // Neither the same content written again nor a login that does not work yet ends a connection.
    relays.iter().try_for_each(|relay| set_login(relay, "login", ("first", "one")))?;
    stage.heartbeats(3).await?;
    relays.iter().try_for_each(|relay| set_login(relay, "login", ("second", "two")))?;
    for relay in &relays {
        relay.logged("do not work yet").await?;
        assert!(!relay.log().contains(MOVED));
    }
    assert_eq!(stage.postgres.value::<i32>(&slot_is("active_pid")).await?, streamer);

    stage.postgres.execute("ALTER ROLE second LOGIN").await?;
    let unused = "SELECT count(*) = 0 FROM pg_stat_activity WHERE usename = 'first'";
    stage.postgres.until(unused).await?;
    writers.stop().await?;
    stage.write(8).await?;
    stage.delivered().await?.exactly_once()
}

#[tokio::test]
async fn a_producer_whose_connections_are_all_open_follows_its_secret() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let (old, new) = (stage.kafka.lane().await?, stage.kafka.lane().await?);
    let servers = json!({"value": null, "secretKeyRef": {"name": "kafka", "key": "servers"}});
    stage.spec(json!({"kafka": {"bootstrapServers": servers}}));
    stage.secret("kafka", &[("servers", &old.bootstrap())]);
    let relay = stage.stream().await?;
    stage.flows(&relay).await?;

    relay.set_secret("kafka", "servers", &new.bootstrap())?;
    relay.logged(MOVED).await?;
    old.block();
    let report = stage.flows(&relay).await?;
    assert!(!relay.log().contains("KafkaUnreachable"));
    report.exactly_once()
}

#[tokio::test]
async fn a_new_authority_is_trusted_beside_the_old_and_then_the_broker_changes_over() -> Result<()>
{
    let (mut stage, broker, lane) = Stage::secured(Door::Renewable).await?;
    let (old, new) = (&broker.cluster_ca, Authority::new("renewed")?);
    stage.trust_kafka(old)?;
    let relays = pair(&stage).await?;
    stage.flows(&relays[0]).await?;

    for relay in &relays {
        relay.set_secret("kafka-ca", "ca-2027-01-01T00-00-00Z.crt", &old.certificate()?)?;
        relay.set_secret("kafka-ca", "ca.crt", &new.certificate()?)?;
    }
    for relay in &relays {
        relay.logged(MOVED).await?;
    }
    stage.write(8).await?;
    stage.delivered().await?;

    broker.present(&lane, &new.server(&[&host().to_string()])?).await?;
    lane.cut();
    stage.write(8).await?;
    let (_, by_old_alone) = tokio::try_join!(stage.delivered(), Relay::check(&stage.manifest))?;
    assert_names(&by_old_alone.stdout, "KafkaTlsFailed");

    let [first, second] = relays;
    first.terminate().await?;
    let report = stage.flows(&second).await?;
    assert!(!(first.log() + &second.log()).contains("KafkaTlsFailed"));
    report.exactly_once()
}
