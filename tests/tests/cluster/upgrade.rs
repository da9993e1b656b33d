//! This version takes the resources of each release, and leaves a later one's pipeline alone.

use std::fs;

use anyhow::Result;
use outbox_crds::{OutboxTask, Reason, manifest};
use outbox_tests::{Cluster, fixtures};
use serde_json::{Value, json};

use crate::{
    definitions::examples,
    shop::{PIPELINE, RELAY, Shop, assert_names},
};

#[tokio::test]
async fn the_resources_of_every_release_are_accepted_whole() -> Result<()> {
    if let Some(directory) = fixtures::requested()? {
        let mut text = String::new();
        for kind in ["OutboxPipeline", "OutboxTask"] {
            for (number, spec) in examples(kind).into_iter().enumerate() {
                let (version, metadata) =
                    ("outbox-operator.io/v1", json!({"name": format!("example-{number}")}));
                let resource = json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec});
                text += &format!("---\n{}", serde_saphyr::to_string(&resource)?);
            }
        }
        fs::write(directory.join("resources.yaml"), text)?;
    }
    let cluster = Cluster::with_definitions().await?;
    let namespace = cluster.namespace().await?;
    for fixture in fixtures::all()? {
        let text = fs::read_to_string(fixture.join("resources.yaml"))?;
        // Strict, so a field that is no longer known is an error.
        let create = ["create", "--dry-run=server", "--validate=strict", "--filename=-"];
        assert_names(&namespace.kubectl_with_input(&create, &text).await?, "example-0");
        for resource in serde_saphyr::from_multiple::<Value>(&text)? {
            if resource["kind"] == "OutboxTask" {
                serde_json::from_value::<OutboxTask>(resource)?.spec.action()?;
            } else {
                manifest::parse(&resource.to_string())?;
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_pipeline_of_a_newer_format_keeps_its_row_and_its_relays() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.apply(json!({"suspend": true})).await?;
    shop.namespace.until(RELAY, "it exists", |relay| relay["spec"]["replicas"] == 0).await?;
    let newer = "UPDATE outbox_operator.pipelines SET format_version = format_version + 1 RETURNING pipelines::text";
    let before: String = shop.postgres.value(newer).await?;

    let generation = shop.apply(json!({"suspend": false})).await?["metadata"]["generation"].take();
    let is_seen = |pipeline: &Value| pipeline["status"]["observedGeneration"] == generation;
    shop.namespace.until(PIPELINE, "the change is seen", is_seen).await?;
    assert_names(&shop.reports(Reason::StateTooNew).await?, "Run that version");
    assert_eq!(shop.namespace.get(RELAY).await?["spec"]["replicas"], 0);
    let row = "SELECT pipelines::text FROM outbox_operator.pipelines";
    assert_eq!(shop.postgres.value::<String>(row).await?, before);
    Ok(())
}
