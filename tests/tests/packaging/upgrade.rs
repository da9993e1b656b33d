//! The chart takes the values of each release.

use std::fs;

use anyhow::Result;
use outbox_tests::{fixtures, tools};
use serde_json::Value;

use crate::render;

/// The JSON pointers that `schema` describes and `values` leaves unset.
fn unset(schema: &Value, values: &Value, pointer: &str) -> Vec<String> {
    let properties = schema["properties"].as_object().into_iter().flatten();
    let missing = |(name, schema): (&String, &Value)| match values.get(name) {
        Some(value) => unset(schema, value, &format!("{pointer}/{name}")),
        None => vec![format!("{pointer}/{name}")],
    };
    properties.flat_map(missing).collect()
}

#[tokio::test]
async fn the_values_of_every_release_are_accepted() -> Result<()> {
    for fixture in fixtures::all()? {
        let values: Value =
            serde_saphyr::from_str(&fs::read_to_string(fixture.join("values.yaml"))?)?;
        if fixtures::requested()? == Some(fixture) {
            let schema =
                serde_json::from_slice(&fs::read(tools::chart().join("values.schema.json"))?)?;
            assert_eq!(
                unset(&schema, &values, ""),
                [""; 0],
                "the fixture's values.yaml must set these"
            );
        }
        assert!(render(values).await?.contains("kind: Deployment"));
    }
    Ok(())
}
