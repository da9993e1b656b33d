//! Logins with short-lived tokens. The token services are stand-ins, and PostgreSQL and Kafka check every token.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::{secured::secret, stage::*};

/// Half of it, the time for a renewal, must outlast a pause of a busy machine.
const LIFETIME: Duration = Duration::from_secs(12);

async fn start_cloud(authority: &Authority, lifetime: Duration) -> Result<Cloud> {
    Cloud::start(&authority.certificate()?, &authority.server(&[&host().to_string()])?, lifetime)
        .await
}

async fn broker() -> Result<&'static ValidatingKafka> {
    static SHARED: OnceCell<(Cloud, ValidatingKafka)> = OnceCell::const_new();
    let start = async || {
        let checker = start_cloud(&Authority::new("cloud")?, LIFETIME).await?;
        let broker = ValidatingKafka::for_clouds(&checker).await?;
        anyhow::Ok((checker, broker))
    };
    Ok(&SHARED.get_or_try_init(start).await?.1)
}

struct Scene {
    stage: Stage,
    cloud: Cloud,
    authority: Authority,
}

impl Scene {
    /// The role `relay` can log in only with a token, and the application keeps its password.
    async fn new(flow: Flow, kafka: Kafka, lifetime: Duration) -> Result<Self> {
        let authority = Authority::new("cloud")?;
        let (postgres, cloud) = tokio::try_join!(
            Postgres::start(NEWEST_POSTGRES, &[]),
            start_cloud(&authority, lifetime)
        )?;
        postgres.enable_tls(&authority.server(&[&host().to_string()])?, &authority).await?;
        postgres.execute("CREATE ROLE relay LOGIN REPLICATION IN ROLE app").await?;
        cloud.guard(&postgres, flow.cloud(), "relay").await?;
        let mut stage = Stage::on(postgres, kafka, Table::Own).await?;
        stage.set_uri(&format!("postgresql://relay@{}/app", stage.postgres.address()));
        stage.secret("db-ca", &[("ca.crt", &authority.certificate()?)]);
        stage.spec(json!({
            "postgres": {"identity": flow.identity(), "tls": {"ca": [{"secretName": "db-ca"}]}},
            "kafka": {"createTopics": {"partitions": 3}},
        }));
        stage.manifest.environment = cloud.environment(flow)?;
        Ok(Self { stage, cloud, authority })
    }

    /// Logs in to Kafka with `sasl` too.
    async fn with_kafka(flow: Flow, sasl: Value) -> Result<(Self, Lane)> {
        let broker = broker().await?;
        let (mut scene, lane) =
            (Self::new(flow, broker.direct(), LIFETIME).await?, broker.door().await?);
        scene.stage.trust_kafka(&broker.authority)?;
        scene.stage.spec(
            json!({"kafka": {"bootstrapServers": {"value": lane.bootstrap()}, "sasl": sasl}}),
        );
        Ok((scene, lane))
    }

    async fn requests_reach(&self, count: usize) -> Result<()> {
        eventually("tokens are renewed", 2 * DEADLINE, || async {
            let mut requests = self.cloud.seen().await?.requests;
            requests.retain(|request| request["fields"]["recursive"].is_null());
            ensure!(requests.len() >= count, "{} requests", requests.len());
            Ok(())
        })
        .await
    }

    /// Waits until every token that was issued so far has expired.
    async fn outlast_tokens(&self) -> Result<()> {
        let now: f64 = self.stage.postgres.value("SELECT date_part('epoch', now())").await?;
        let end = now + LIFETIME.as_secs_f64() + 1.0;
        self.stage.postgres.until(&format!("SELECT now() > to_timestamp({end})")).await
    }
}

fn by_identity(identity: Value) -> Value {
    json!({"mechanism": "OAUTHBEARER", "identity": identity})
}

#[track_caller]
fn assert_shows_no_token(text: &str) {
    let leak = text.lines().find(|line| {
        ["s3cret", "eyJ", "X-Amz-", "aHR0cHM6"].iter().any(|part| line.contains(part))
    });
    assert_eq!(leak, None);
}

#[tokio::test]
async fn under_each_cloud_events_flow_once_through_several_expiries_with_no_interruption()
-> Result<()> {
    let scenario = async |flow: Flow| {
        let (mut scene, lane) = Scene::with_kafka(flow, by_identity(flow.identity())).await?;
        scene.stage.spec(json!({"delivery": {"guarantee": "ExactlyOnce"}}));
        scene.stage.manifest.environment.insert("RUST_LOG".into(), "debug".into());
        let (stage, relay) = (&scene.stage, scene.stage.stream().await?);
        stage.flows(&relay).await?;
        let sender = async || stage.postgres.value::<i32>(&slot_is("active_pid")).await;
        let first_sender = sender().await?;

        let writers = Workload::steady().start(&stage.outbox, &stage.postgres.uri());
        let credentials = if flow.cloud() == "aws" { 1 } else { 2 };
        scene
            .requests_reach(scene.cloud.seen().await?.requests.len() / 2 + 6 * credentials)
            .await?;
        writers.stop().await?;
        stage.delivered().await?.exactly_once()?;
        assert_eq!(sender().await?, first_sender, "{flow:?}: the stream was interrupted");
        relay.reports(ConditionType::IdentityReady, Reason::TokensFresh).await?;

        // New connections, with tokens that did not exist at the start.
        lane.cut();
        stage
            .postgres
            .execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay'",
            )
            .await?;
        stage.flows(&relay).await?.exactly_once()?;
        let logins = scene.cloud.seen().await?.logins;
        assert!(logins.iter().all(|login| login.refusal.is_none()), "{logins:?}");
        assert!(
            logins[logins.len() - 1].expiry
                > logins[0].expiry.map(|it| it + LIFETIME.as_secs_f64())
        );
        assert_shows_no_token(&(relay.log() + &relay.get("/status").await?.1));
        anyhow::Ok(())
    };
    try_join_all([Flow::Irsa, Flow::Entra, Flow::GoogleMetadata].map(scenario)).await.map(drop)
}

#[tokio::test]
async fn each_request_for_a_credential_is_that_of_the_clouds_own_library() -> Result<()> {
    let mut scene =
        Scene::new(Flow::Irsa, Kafka::shared().await?, Duration::from_secs(3600)).await?;
    for flow in Flow::ALL {
        let Scene { stage, cloud, .. } = &mut scene;
        cloud.guard(&stage.postgres, flow.cloud(), "relay").await?;
        stage.spec(json!({"postgres": {"identity": null}}));
        stage.spec(json!({"postgres": {"identity": flow.identity()}}));
        stage.manifest.environment = cloud.environment(flow)?;
        let before = cloud.seen().await?.requests.len();
        let checked = Relay::check(&stage.manifest).await?;
        assert!(checked.status.success(), "{flow:?}: {checked:?}");
        let ours = cloud.seen().await?.requests.split_off(before);
        cloud.ask_as_its_maker(flow, &stage.manifest.environment).await?;
        let theirs = cloud.seen().await?.requests.split_off(before + ours.len());
        assert_eq!(ours, theirs, "{flow:?}");
    }
    Ok(())
}

#[tokio::test]
async fn an_outage_of_the_token_service_is_named_and_costs_nothing_while_connections_live()
-> Result<()> {
    let scene = Scene::new(Flow::PodIdentity, Kafka::shared().await?, LIFETIME).await?;
    let (stage, relay) = (&scene.stage, scene.stage.stream().await?);
    scene.cloud.set_down(true).await?;
    let named = relay.reports(ConditionType::IdentityReady, Reason::TokenUnavailable).await?;
    assert_names(&named.message, "503");
    scene.outlast_tokens().await?;
    stage.flows(&relay).await?.exactly_once()?;

    stage
        .postgres
        .execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay'")
        .await?;
    relay.stopped_by(Reason::TokenUnavailable).await?;
    stage.write(10).await?;
    scene.cloud.set_down(false).await?;
    stage.flows(&relay).await?.at_least_once()?;
    relay.reports(ConditionType::IdentityReady, Reason::TokensFresh).await.map(drop)
}

#[tokio::test]
async fn a_broker_that_ends_an_expired_session_is_not_blamed_for_the_outage() -> Result<()> {
    let (scene, _lane) =
        Scene::with_kafka(Flow::Entra, by_identity(Flow::Entra.identity())).await?;
    let (stage, relay) = (&scene.stage, scene.stage.stream().await?);
    stage.flows(&relay).await?;
    scene.cloud.set_down(true).await?;
    scene.outlast_tokens().await?;
    stage.write(10).await?;
    relay.stopped_by(Reason::TokenUnavailable).await?;
    scene.cloud.set_down(false).await?;
    stage.flows(&relay).await?.at_least_once()?;

    // The consumers log in with tokens too.
    let verified = stage.verify(&[crate::verify::EVER]).await?;
    assert_names(&verified.stdout, "Kafka has all of these events");
    if scale(true, false) {
        return Ok(());
    }
    // The one that watches the topics outlives its first.
    stage.postgres.until("SELECT EXISTS (TABLE outbox_operator.topics)").await?;
    scene.outlast_tokens().await?;
    stage.kafka.delete_topic(&stage.outbox.topic()).await?;
    relay.reports(ConditionType::TopicsIntact, Reason::TopicLost).await.map(drop)
}

#[tokio::test]
async fn confluent_cloud_is_sent_its_extensions() -> Result<()> {
    let (mut scene, _lane) =
        Scene::with_kafka(Flow::Entra, json!({"mechanism": "OAUTHBEARER"})).await?;
    let Scene { stage, cloud, .. } = &mut scene;
    stage.secret("oauth", &[("secret", "oauth-s3cret")]);
    stage.spec(json!({"delivery": {"guarantee": "ExactlyOnce"}, "kafka": {"sasl": {"oauth": {
        "tokenEndpoint": cloud.url("/confluent/token"),
        "clientId": {"value": "shop"},
        "clientSecret": secret("oauth", "secret"),
        "ca": [{"secretName": "db-ca"}],
    }}}}));
    assert_names(&Relay::check(&stage.manifest).await?.stdout, "KafkaDenied");

    let extensions = |value| json!({"kafka": {"sasl": {"oauth": {"extensions": value}}}});
    stage.spec(extensions(json!({"logicalCluster": "lkc-1,identityPoolId=pool-1"})));
    assert_names(&Relay::check(&stage.manifest).await?.stdout, "no comma");
    stage.spec(extensions(json!({"logicalCluster": "lkc-1", "identityPoolId": "pool-1"})));
    stage.flows(&stage.start()?).await?.exactly_once()
}

#[tokio::test]
async fn a_refusal_names_its_remedy_and_quotes_no_token() -> Result<()> {
    let Scene { mut stage, cloud, .. } =
        Scene::new(Flow::Irsa, Kafka::shared().await?, Duration::from_secs(3600)).await?;
    let refusal = async |stage: &Stage, parts: [&str; 2]| {
        let checked = Relay::check(&stage.manifest).await?;
        parts.iter().for_each(|part| assert_names(&checked.stdout, part));
        assert_shows_no_token(&(checked.stdout + &checked.stderr));
        anyhow::Ok(())
    };
    stage.spec(json!({"postgres": {"identity": {"aws": {"region": "us-east-1"}}}}));
    refusal(&stage, ["AuthenticationFailed", "rds.iam_auth_for_replication"]).await?;
    // Whatever the region, the one request went where the environment says.
    assert_eq!(cloud.seen().await?.requests.len(), 1);
    stage.spec(json!({"postgres": {"identity": {"aws": {"region": "other.test/"}}}}));
    refusal(&stage, ["InvalidSpec", "aws.region"]).await?;

    stage.spec(json!({"postgres": {"identity": Flow::Irsa.identity()}}));
    let other_token = cloud.environment(Flow::Entra)?["AZURE_FEDERATED_TOKEN_FILE"].clone();
    stage.manifest.environment.insert("AWS_WEB_IDENTITY_TOKEN_FILE".into(), other_token);
    refusal(&stage, ["TokenRefused", "trust policy"]).await?;
    stage.manifest.environment.remove("SSL_CERT_FILE");
    refusal(&stage, ["TokenUnavailable", "certificate verify failed"]).await?;
    stage.manifest.environment.remove("AWS_ROLE_ARN");
    refusal(&stage, ["IdentityMissing", "eks.amazonaws.com/role-arn"]).await
}

#[tokio::test]
async fn a_token_goes_only_to_a_permitted_host_and_over_verified_tls() -> Result<()> {
    let Scene { mut stage, cloud, authority } =
        Scene::new(Flow::Entra, Kafka::shared().await?, Duration::from_secs(3600)).await?;
    let (fit, address) = (stage.manifest.clone(), stage.postgres.address());
    let for_kafka =
        |tls| json!({"kafka": {"tls": tls, "sasl": by_identity(Flow::Entra.identity())}});
    for unverified in [
        json!({"postgres": {"tls": null}}),
        json!({"postgres": {"tls": {"verify": "Ca", "ca": null}}}),
        for_kafka(Value::Null),
        for_kafka(json!({"verify": "Ca"})),
    ] {
        let checked = Relay::check(&fit.clone().spec(unverified)).await?;
        assert_names(&checked.stdout, "only over verified TLS");
    }
    let untrusted = fit.clone().secret("db-ca", "ca.crt", &Authority::new("other")?.certificate()?);
    assert_names(&Relay::check(&untrusted).await?.stdout, "DatabaseTlsFailed");

    // The certificate has both names, so only the list stands in the way.
    let both = authority.server(&["db.test", &host().to_string()])?;
    stage.postgres.enable_tls(&both, &authority).await?;
    let managed = |manifest: &Manifest, hosts: &str| {
        Relay::start_with(manifest, |command| {
            command.args(["--no-provision", "--identity-hosts", hosts])
        })
    };
    let (ip, port) = (address.ip().to_string(), address.port());
    let by_address = format!("postgresql://relay@db.test:{port}/app?hostaddr={ip}");
    for (manifest, hosts, named) in [
        (fit.clone(), "", ip.as_str()),
        (fit.clone().secret("shop-app", "uri", &by_address), "db.test", &ip),
        (
            fit.clone().spec(json!({"postgres": {"standbys": {"hosts": ["localhost"]}}})),
            &ip,
            "localhost",
        ),
    ] {
        assert_names(
            &managed(&manifest, hosts)?.stopped_by(Reason::IdentityNotPermitted).await?,
            named,
        );
    }
    assert_eq!(cloud.seen().await?.logins.len(), 0);

    // A Secret that comes to name another host is tried, and gets no token either.
    stage.stream_and_stop().await?;
    let relay = managed(&stage.manifest, &ip)?;
    relay.ready().await?;
    relay.set_secret("shop-app", "uri", &by_address)?;
    relay.logged(r#"does not permit a token to go to "db.test""#).await?;
    stage.stop(relay).await?;
    stage.spec(for_kafka(json!({})));
    stage.spec(json!({"kafka": {"bootstrapServers": {"value": "localhost:1"}}}));
    assert_names(
        &managed(&stage.manifest, &ip)?.stopped_by(Reason::IdentityNotPermitted).await?,
        "localhost",
    );
    Ok(())
}
