//! A pipeline in a YAML file, with no API server to check it.

use kube::Resource;
use serde_json::Value;

use crate::{OutboxPipeline, Problem, Reason};

/// No resource that Kubernetes stores is larger.
pub const MAX_BYTES: usize = 1 << 20;

/// Finds the one `OutboxPipeline` among the documents of `text`. Unknown fields are refused, as kubectl does.
pub fn parse(text: &str) -> Result<OutboxPipeline, Problem> {
    let invalid = |cause: String| Problem::new(Reason::InvalidSpec, cause);
    if text.len() > MAX_BYTES {
        return Err(
            invalid("the manifest is larger than 1 MiB".into()).with_remedy("Split the file.")
        );
    }
    // A snippet could show a Secret from the same file.
    let options = serde_saphyr::options! { with_snippet: false };
    let mut documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|e| {
            invalid(format!("the manifest is not YAML: {e}")).with_remedy("Correct the file.")
        })?;
    documents.retain(|document| document["kind"] == *OutboxPipeline::kind(&()));
    let [mut document] = <[Value; 1]>::try_from(documents).map_err(|found| {
        invalid(format!("the manifest has {} documents of kind OutboxPipeline", found.len()))
            .with_remedy("Give a file with exactly one.")
    })?;
    let api_version = OutboxPipeline::api_version(&());
    if document["apiVersion"] != *api_version {
        return Err(invalid(format!(
            "apiVersion is {}, not {api_version:?}",
            document["apiVersion"]
        )));
    }
    document["status"].take();
    drop_nulls(&mut document);

    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| unknown.push(path.to_string().replace(".?", ""));
    let parsed =
        serde_path_to_error::deserialize(serde_ignored::Deserializer::new(document, &mut note));
    unknown.retain(|path| path.starts_with("spec."));
    if !unknown.is_empty() {
        return Err(invalid(format!("unknown field {}", unknown.join(", "))));
    }
    parsed.map_err(|error| invalid(error.to_string()))
}

/// To Kubernetes, a field with no value is a field left out.
fn drop_nulls(value: &mut Value) {
    if let Value::Object(members) = value {
        members.retain(|_, member| !member.is_null());
        members.values_mut().for_each(drop_nulls);
    }
}

/// Tells one text of a manifest from another, so that the operator knows which one a relay runs.
pub fn revision(text: &str) -> String {
    hex::encode(&openssl::sha::sha256(text.as_bytes())[..8])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pipeline;

    const SMALLEST: &str = "\
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata: {name: orders, namespace: shop}
spec:
  postgres:
    uri: {secretKeyRef: {name: shop-app, key: uri}}
  outbox: {table: outbox_events, create: true}
  kafka:
    bootstrapServers: {value: \"kafka:9092\"}
";

    #[test]
    fn the_default_slot_name_never_changes() {
        let pipeline = Pipeline::new(&parse(SMALLEST).unwrap()).unwrap();
        assert_eq!(pipeline.slot.as_str(), "outbox_shop_orders_644f7b8c");
        assert_eq!(pipeline.publication.as_str(), pipeline.slot.as_str());
    }

    #[test]
    fn a_file_as_people_write_it_reads_like_a_clean_one() {
        let text = format!(
            "\u{feff}# ours\n---\nkind: Secret\nstringData: {{a: b}}\n---\n{SMALLEST}  record: # later\n---\n"
        );
        assert_eq!(parse(&text.replace('\n', "\r\n")), parse(SMALLEST));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            (SMALLEST.replace("create:", "craete:"), "unknown field spec.outbox.craete"),
            (
                SMALLEST.replace("key: uri", "key: uri, kye: x"),
                "spec.postgres.uri.secretKeyRef.kye",
            ),
            (SMALLEST.replace("true", "7"), "spec.outbox.create: invalid type"),
            (SMALLEST.replace("/v1", "/v2"), "apiVersion is"),
            (format!("{SMALLEST}---\n{SMALLEST}"), "has 2 documents"),
            (String::new(), "has 0 documents"),
            ("password: hunter2\n  b: [".into(), "not YAML"),
        ] {
            let problem = parse(&text).unwrap_err();
            assert!(
                problem.cause.contains(cause) && !problem.cause.contains("hunter2"),
                "{problem}"
            );
        }
    }
}
