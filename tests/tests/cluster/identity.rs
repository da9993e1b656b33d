//! The identity of a service account: IRSA for PostgreSQL, and its own token for Strimzi's validator.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use openssl::base64::encode_block;
use outbox_crds::{Pipeline, Reason, manifest, status::ConditionType};
use outbox_tests::*;
use serde_json::{Value, json};

use crate::shop::*;

const ROLE: &str = "eks.amazonaws.com/role-arn";
const AUDIENCES: &str = "outbox-operator.io/identity-audiences";

/// Has the stand-in change the namespace's Pods as the webhook of EKS would.
fn webhook(namespace: &str, cloud: &Cloud, authority: &str) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": namespace},
        "webhooks": [{
            "name": "irsa.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": cloud.url("/webhook"), "caBundle": encode_block(authority.as_bytes())},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        }],
    })
}

impl Shop {
    /// Waits for a refusal that names `part`, and gives its message.
    async fn refused_for(&self, part: &str) -> Result<String> {
        eventually(&format!("a refusal names {part}"), DEADLINE, || async {
            let message = self.reports(Reason::IdentityNotPermitted).await?;
            ensure!(message.contains(part), "{message}");
            Ok(message)
        })
        .await
    }

    /// Runs all the commands at the end of a message.
    async fn follow(&self, message: &str) -> Result<()> {
        let done = self.shell(message.split_once(" run: ").unwrap_or_default().1).await?;
        ensure!(done.status.success(), "{message}: {done:?}");
        Ok(())
    }

    /// Has the operator read the service account again at once, which it otherwise does within a minute.
    async fn annotate_account(&self, annotation: &str) -> Result<()> {
        self.kubectl(&format!("annotate --overwrite serviceaccount relay {annotation}")).await?;
        self.kubectl(&format!("annotate --overwrite secret shop-app seen={}", unique("at")))
            .await
            .map(drop)
    }
}

#[tokio::test]
async fn the_manifest_on_each_clouds_page_is_accepted() -> Result<()> {
    let cluster = Cluster::with_definitions().await?;
    let namespace = cluster.namespace().await?;
    for page in ["aws", "azure", "google", "confluent-cloud"] {
        let text = fs::read_to_string(tools::repository().join(format!("docs/{page}.md")))?;
        let blocks = text.split("```").filter_map(|block| block.strip_prefix("yaml"));
        let manifest = String::from_iter(blocks);
        Pipeline::new(&manifest::parse(&manifest)?)?;
        namespace
            .kubectl_with_input(&["apply", "--dry-run=server", "--filename=-"], &manifest)
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_identity_works_only_as_far_as_its_service_account_permits() -> Result<()> {
    // Every Pod trusts the cluster's authority, so the stand-in and PostgreSQL borrow the API server's certificate.
    let of_node = |name| anyhow::Ok(fs::read_to_string(node::directory()?.join(name))?);
    let identity = Identity { certificate: of_node("server.crt")?, key: of_node("server.key")? };
    let (authority, scratch) = (of_node("ca.crt")?, Scratch::new("identity")?);
    let cloud = Cloud::start(&authority, &identity, Duration::from_secs(12)).await?;
    let cluster = Cluster::exclusive().await?;
    let token = cluster.kubectl(&["create", "token", "default", "--namespace=default"]).await?;
    let environment = [
        ("AWS_ENDPOINT_URL_STS", cloud.url("/")),
        ("SSL_CERT_FILE", "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt".into()),
        // The operator's own identity, which no login may show.
        ("AWS_ACCESS_KEY_ID", "OPERATOR".into()),
        ("AWS_SECRET_ACCESS_KEY", "its-own".into()),
    ];
    let environment = environment.map(|(name, value)| json!({"name": name, "value": value}));
    let token = scratch.write("token", token.trim())?;
    let (broker, ()) = tokio::try_join!(
        ValidatingKafka::for_kubernetes(&token),
        cluster.install(json!({"env": environment}))
    )?;
    let (mut shop, lane) =
        (Shop::with(cluster, async { Ok(broker.direct()) }).await?, broker.door().await?);
    let namespace = shop.namespace.name().to_owned();
    shop.namespace.apply_object(&webhook(&namespace, &cloud, &authority)).await?;
    shop.postgres.enable_tls(&identity, &Authority::new("unused")?).await?;
    shop.postgres
        .execute("CREATE ROLE relay LOGIN REPLICATION; CREATE ROLE keeper LOGIN IN ROLE app")
        .await?;
    cloud.guard(&shop.postgres, "aws", "relay,keeper").await?;
    shop.set_uri(&format!("postgresql://relay@{}/app", shop.postgres.address()));
    shop.manifest =
        shop.manifest.clone().secret("kafka-ca", "ca.crt", &broker.authority.certificate()?);
    let for_audience = |audience| json!({"kafka": {"sasl": {"identity": {"serviceAccountToken": {"audience": audience}}}}});
    shop.manifest = shop.manifest.clone().spec(for_audience("kafka"));
    shop.apply(json!({
        "postgres": {
            "identity": Flow::Irsa.identity(),
            "owner": {"username": {"value": "keeper"}, "identity": Flow::Irsa.identity()},
            "tls": {"ca": [{"configMapName": "kube-root-ca.crt"}]},
        },
        "kafka": {
            "bootstrapServers": {"value": lane.bootstrap()},
            "tls": {"ca": [{"secretName": "kafka-ca"}]},
            "sasl": {"mechanism": "OAUTHBEARER"},
            "createTopics": {},
        },
        "delivery": {"guarantee": "ExactlyOnce"},
        "relay": {"serviceAccountName": "relay"},
    }))
    .await?;
    shop.outbox = Outbox::unique("invoices");

    // Each refusal gives the command that ends it, and until then nothing is asked of the cloud.
    shop.reports(Reason::IdentityMissing).await?;
    shop.kubectl("create serviceaccount relay").await?;
    shop.annotate_account(&format!("{ROLE}=arn:aws:iam::123456789012:role/relay")).await?;
    shop.follow(&shop.refused_for("does not permit its identity").await?).await?;
    let not_granted = shop.refused_for("may not request a token").await?;
    assert_eq!(cloud.seen().await?.requests.len(), 0);
    shop.follow(&not_granted).await?;
    shop.namespace.ready("orders").await?;
    shop.flows().await?.exactly_once()?;
    let ask = format!(
        "auth can-i create serviceaccounts/default --subresource=token --as={}",
        Cluster::OPERATOR
    );
    assert!(shop.kubectl(&ask).await.is_err());
    let account = Some(format!("system:serviceaccount:{namespace}:relay"));
    let logins = cloud.seen().await?.logins;
    assert!(logins.iter().all(|login| login.subject == account), "{logins:?}");

    // The operator can no longer connect, and the relay's connections live.
    cloud.set_down(true).await?;
    shop.namespace.reports("orders", ConditionType::WalHealthy, Reason::TokenUnavailable).await?;
    shop.namespace
        .reports("orders", ConditionType::IdentityReady, Reason::TokenUnavailable)
        .await?;
    shop.namespace.ready("orders").await?;
    shop.flows().await?.exactly_once()?;
    cloud.set_down(false).await?;

    // Even a service account that lists it cannot permit the audience of the API server.
    let api_server = "https://kubernetes.default.svc";
    shop.annotate_account(&format!("{AUDIENCES}=aws,kafka,{api_server}")).await?;
    shop.apply(for_audience(api_server)).await?;
    shop.refused_for("is the API server's").await?;
    shop.pods(0).await?;
    assert!(
        shop.namespace.get(RELAY).await?["spec"]["template"]
            .to_string()
            .matches("serviceAccountToken\":")
            .count()
            == 0
    );

    // With no role to name, as under Pod Identity, the operator needs a login of its own.
    shop.annotate_account(&format!("{ROLE}-")).await?;
    shop.apply(for_audience("kafka")).await?;
    assert_names(&shop.reports(Reason::OwnerNeedsLogin).await?, "postgres.owner");
    shop.postgres.execute("ALTER ROLE keeper PASSWORD 'keeper-s3cret'").await?;
    cloud.guard(&shop.postgres, "aws", "relay").await?;
    shop.manifest = shop.manifest.clone().secret("keeper", "password", "keeper-s3cret");
    let password = json!({"secretKeyRef": {"name": "keeper", "key": "password"}});
    shop.stream(json!({"postgres": {"owner": {"identity": null, "password": password}}})).await?;
    shop.flows().await?.exactly_once()?;
    shop.namespace.reports("orders", ConditionType::IdentityReady, Reason::TokensFresh).await?;
    let shown = shop.kubectl("get outboxpipelines,events,configmaps,pods --output=json").await?
        + &shop.kubectl("logs --selector=!none --tail=-1").await?
        + &shop.cluster.operator_log().await?;
    assert_eq!(shown.lines().find(|line| line.contains("s3cret") || line.contains("eyJ")), None);

    // Pods are left to run under a spec that cannot be used, but not once their permission is withdrawn.
    shop.apply(json!({"kafka": {"tls": null}})).await?;
    shop.reports(Reason::InvalidSpec).await?;
    shop.pods(1).await?;
    shop.annotate_account(&format!("{AUDIENCES}-")).await?;
    shop.pods(0).await?;

    shop.kubectl("delete outboxpipeline orders --wait=false").await?;
    assert_names(&shop.reports(Reason::PrivilegeMissing).await?, "REPLICATION");
    shop.postgres.execute("ALTER ROLE keeper REPLICATION").await?;
    shop.gone().await?;
    assert_eq!(shop.leftovers().await?, [0, 0]);
    shop.kubectl(&format!("delete mutatingwebhookconfiguration {namespace}")).await.map(drop)
}
