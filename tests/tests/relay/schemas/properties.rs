//! The encoders against Confluent's deserializers, on random schemas and events. `SEED` replays a run.

use std::rc::Rc;

use anyhow::{anyhow, ensure};
use outbox_schemas::{Encoder, Output, Schema, SchemaText};
use serde::Deserialize;

use super::*;

#[derive(Deserialize)]
struct Case {
    id: u32,
    #[serde(flatten)]
    text: SchemaText,
    subject: String,
    events: Vec<String>,
}

/// Each event's value in hex, or why it has none.
fn encode(case: &Case) -> Result<Vec<Result<String, String>>> {
    let schema = Schema::new(case.id, case.text.clone(), &[]);
    let schema = schema.map_err(|why| anyhow!("{why}: {}", case.text.schema))?;
    let (encoder, mut out) = (Encoder::new(Rc::new(schema), &case.subject), Output::default());
    let encode = |event: &String| {
        // No damage to an event may cause a panic.
        for _ in 0..10 {
            let mut damaged = event.clone().into_bytes();
            damaged[fastrand::usize(..event.len())] =
                *fastrand::choice(b"\"\\{}[],:-.e09 ").unwrap();
            let _ = encoder.encode(&damaged, &mut out);
        }
        let encoded = encoder.encode(event.as_bytes(), &mut out);
        encoded.map(|()| hex::encode(out.value())).map_err(|misfit| misfit.to_string())
    };
    Ok(case.events.iter().map(encode).collect())
}

#[tokio::test]
async fn confluent_reads_back_what_was_written() -> Result<()> {
    let seed = std::env::var("SEED").unwrap_or_else(|_| scale(1, fastrand::u32(..)).to_string());
    let program = ["properties.py", &seed, scale("100", "2000")];
    let cases: Vec<Case> = serde_json::from_value(confluent(&program, &Value::Null).await?)?;
    let encoded = cases.iter().map(encode).collect::<Result<Vec<_>>>()?;
    let values =
        encoded.iter().map(|values| Vec::from_iter(values.iter().map(|it| it.as_ref().ok())));
    let disagreements = confluent(&program, &json!(Vec::from_iter(values))).await?;
    let disagreements: Vec<String> = serde_json::from_value(disagreements)?;
    let shortest = disagreements.iter().min_by_key(|text| text.len());
    ensure!(
        shortest.is_none(),
        "SEED={seed} has {}, such as:\n{}",
        disagreements.len(),
        shortest.unwrap()
    );
    Ok(())
}
