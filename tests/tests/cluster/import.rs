//! What the API server makes of the output of `kubectl-outbox import`.

use anyhow::Result;
use outbox_tests::{Cluster, Manifest};
use serde_json::{Value, json};

#[tokio::test]
async fn an_imported_pipeline_and_its_secret_are_stored_as_printed() -> Result<()> {
    let cluster = Cluster::with_definitions().await?;
    let namespace = cluster.namespace().await?;
    let connector = json!({
        "name": "Orders_Outbox.v2",
        "database.hostname": "db.shop",
        "database.dbname": "app",
        "database.user": "${secrets:db:user}",
        // To kubectl, these three are no text unless they are quoted.
        "database.password": "0123",
        "slot.name": "on",
        "value.converter.schemas.enable": false,
        "database.sslmode": "verify-full",
        "database.sslrootcert": "/ca.crt",
        "database.sslcert": "/tls.crt",
        "table.include.list": "public.outbox",
        "transforms": "outbox",
        "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
        "key.converter": "StringConverter",
        "value.converter": "JsonConverter",
        "errors.tolerance": "all",
        "topic.creation.default.partitions": 3,
        "topic.creation.default.retention.ms": 1000,
        "producer.override.linger.ms": 5,
        "producer.override.security.protocol": "SASL_SSL",
        "producer.override.sasl.mechanism": "OAUTHBEARER",
        "producer.override.sasl.oauthbearer.token.endpoint.url": "https://login.example/token",
        "producer.override.sasl.jaas.config": "Module required clientId='me' clientSecret='s';",
    });
    let flags = ["--bootstrap-servers", "kafka:9092", "--namespace", namespace.name()];
    let text = Manifest::imported_text(&connector, &flags).await?;

    let apply =
        ["create", "--dry-run=server", "--validate=strict", "--output=json", "--filename=-"];
    let stored = namespace.kubectl_with_input(&apply, &text).await?;
    let stored = serde_json::Deserializer::from_str(&stored).into_iter();
    let stored = stored.collect::<Result<Vec<Value>, _>>()?;

    let mut with_printed = stored[0].clone();
    json_patch::merge(&mut with_printed, &Manifest::import(&connector, &flags).await?.pipeline);
    assert_eq!(with_printed, stored[0]);
    assert_eq!(stored[1]["data"], json!({"password": "MDEyMw==", "kafka-client-secret": "cw=="}));
    Ok(())
}
