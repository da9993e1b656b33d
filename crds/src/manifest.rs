//! A pipeline in a YAML file, with no API server to check it.

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::Resource;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{OutboxPipeline, Pipeline, Problem, Reason, Reference, Secrets, Store, yaml};

/// No resource that Kubernetes stores is larger.
pub const MAX_BYTES: usize = 1 << 20;

fn invalid(cause: String) -> Problem {
    Problem::new(Reason::InvalidSpec, cause)
}

/// The resources in `text`, with those of a `List` in its place.
fn documents(text: &str) -> Result<Vec<Value>, Problem> {
    if text.len() > MAX_BYTES {
        return Err(
            invalid("the manifest is larger than 1 MiB".into()).with_remedy("Split the file.")
        );
    }
    let documents = yaml::documents(text).map_err(|e| {
        invalid(format!("the manifest is not YAML: {e}")).with_remedy("Correct the file.")
    })?;
    let resources = |document: Value| match &document["items"] {
        Value::Array(items) if document["kind"] == "List" => items.clone(),
        _ => vec![document],
    };
    Ok(documents.into_iter().flat_map(resources).collect())
}

/// Finds the one `OutboxPipeline` among the documents of `text`. Unknown fields are refused, as kubectl does.
pub fn parse(text: &str) -> Result<OutboxPipeline, Problem> {
    let mut documents = documents(text)?;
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

/// What the `Secret` documents of `text` hold for the references of `pipeline`.
pub fn secrets(text: &str, pipeline: &Pipeline) -> Result<Secrets, Problem> {
    let references =
        [Reference::all(&pipeline.spec)?, Reference::postgres(&pipeline.spec)?].concat();
    let mut secrets = Secrets::default();
    for document in documents(text)?.iter().filter(|document| document["kind"] == "Secret") {
        let metadata = &document["metadata"];
        if metadata["namespace"].as_str().is_some_and(|other| other != pipeline.owner.namespace) {
            continue;
        }
        let is_named = |r: &&Reference| r.store == Store::Secret && metadata["name"] == r.name;
        for reference in references.iter().filter(is_named) {
            // The later wins, as in Kubernetes.
            for (field, form) in [("data", "base64"), ("stringData", "text in quotes")] {
                let entries = document[field].as_object().into_iter().flatten();
                for (key, value) in entries.filter(|(key, _)| reference.selects(key)) {
                    let content = value.as_str().and_then(|text| match field {
                        "data" => BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok(),
                        _ => Some(text.into()),
                    });
                    let content = content.ok_or_else(|| {
                        let cause = format!("{reference} in the manifest is not {form}");
                        Problem::new(Reason::InvalidSecret, cause).with_remedy("Correct the file.")
                    })?;
                    secrets.insert(reference, key, content);
                }
            }
        }
    }
    Ok(secrets)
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
    hex::encode(&Sha256::digest(text.as_bytes())[..8])
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn a_list_reads_like_its_items() {
        let list = format!("kind: List\nitems:\n- {}", SMALLEST.replace('\n', "\n  "));
        assert_eq!(parse(&list), parse(SMALLEST));
    }

    #[test]
    fn a_secret_beside_the_pipeline_is_read_as_kubernetes_would() {
        let pipeline = Pipeline::new(&parse(SMALLEST).unwrap()).unwrap();
        let uri = |namespace: &str, data: &str| {
            let secret = format!("kind: Secret\nmetadata: {{name: shop-app{namespace}}}\n{data}");
            let found = secrets(&format!("{SMALLEST}---\n{secret}"), &pipeline);
            let uri = found.and_then(|found| found.value(&pipeline.spec.postgres.uri));
            uri.map(|uri| uri.expose().to_owned()).map_err(|problem| problem.reason)
        };
        assert_eq!(uri("", "data: {uri: YQ==}"), Ok("a".into()));
        assert_eq!(
            uri(", namespace: shop", "stringData: {uri: b}\ndata: {uri: YQ==}"),
            Ok("b".into())
        );
        assert_eq!(uri(", namespace: other", "stringData: {uri: b}"), Err(Reason::SecretMissing));
        assert_eq!(uri("", "data: {uri: '!'}"), Err(Reason::InvalidSecret));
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
