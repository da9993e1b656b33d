//! What the API server makes of the CRDs.

use anyhow::{Context, Result, bail, ensure};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, PostParams};
use outbox_crds::definition;
use outbox_tests::Flow;
use outbox_tests::{Cluster, Manifest, Namespace, unique};
use serde_json::{Value, json};

const PIPELINE: &str = "OutboxPipeline";
const TASK: &str = "OutboxTask";

/// Specs that between them set every field.
pub fn examples(kind: &str) -> Vec<Value> {
    if kind == TASK {
        let task = |action: &str| json!({"pipeline": "orders", action: {"gap": "0a1b"}});
        return vec![
            task("recover"),
            task("acceptGap"),
            json!({"pipeline": "orders", "retryDeadLetters": {"ids": ["7"]}}),
            json!({"pipeline": "orders", "discardDeadLetters": {"ids": ["7"]}}),
            json!({"pipeline": "orders", "parkEvent": {"id": "7"}}),
            json!({"pipeline": "orders", "replay": {
                "from": "2026-03-01T08:00:00Z", "to": "2026-03-01T10:00:00.5+01:00", "key": "42", "topic": "a.b",
                "table": "shop.events",
            }}),
            json!({"pipeline": "orders", "verify": {
                "from": "2026-03-01T08:00:00Z", "to": "2026-03-01T10:00:00Z", "key": "42", "id": "7",
                "table": "shop.events", "repair": true,
            }}),
            json!({"pipeline": "orders", "cancel": {"task": "mistake"}}),
        ];
    }
    let secret = json!({"secretKeyRef": {"name": "shop-app", "key": "some.key"}});
    let relay = json!({
        "replicas": 3,
        "resources": {"limits": {"memory": "1Gi"}},
        "nodeSelector": {"pool": "data"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "topologySpreadConstraints": [{"topologyKey": "zone"}],
        "priorityClassName": "high",
        "serviceAccountName": "relay",
        "podLabels": {"team": "shop"},
        "podAnnotations": {"note": "text"},
        "tracing": {"endpoint": "https://collector.example:4318/otlp", "headers": secret},
    });
    let text = json!({"value": "text"});
    let ca = json!([{"secretName": "ca", "key": "ca.crt"}, {"configMapName": "roots"}]);
    let tls = json!({
        "verify": "Ca",
        "ca": ca,
        "clientCertificate": {"secretName": "me", "certKey": "c", "keyKey": "k"},
    });
    let scram =
        |source| json!({"mechanism": "SCRAM-SHA-256", "username": source, "password": secret});
    let oauth = |source| {
        json!({"mechanism": "OAUTHBEARER", "oauth": {
            "tokenEndpoint": "https://login.example:8443/token?realm=shop",
            "clientId": source,
            "clientSecret": secret,
            "scope": "kafka write",
            "extensions": {"logicalCluster": "lkc-1"},
            "ca": ca,
        }})
    };
    let pipeline = |source: &Value, sasl: Value| {
        json!({
            "suspend": true,
            "detached": true,
            "deletionPolicy": "Retain",
            "postgres": {
                "uri": source,
                "username": source,
                "password": secret,
                "owner": {"username": source, "password": secret},
                "tls": tls,
                "slot": "a_slot",
                "publication": "A publication",
                "stateSchema": "state",
                "adopt": true,
                "standbys": {"hosts": ["standby:5433"], "wait": "Never", "quorum": 1, "timeout": "30s"},
            },
            "outbox": {
                "table": "shop.events",
                "messagePrefix": "outbox",
                "create": true,
                "existingRows": "Skip",
                "timeColumn": "at",
                "orderColumn": "n",
                "retention": "3d",
                "partitions": {"interval": "Hour", "ahead": "2d"},
            },
            "record": {
                "topic": "shop.$(kind)",
                "id": "$(n)",
                "key": "",
                "valueColumn": "body",
                "headers": {"kind": "$(kind)"},
                "headersColumn": "",
                "timestampColumn": "at",
                "kafkaPartitionColumn": "shard",
                "format": "CloudEvents",
                "schema": {"subject": "shop.$(kind)", "version": if *source == text { json!("latest") } else { json!(3) }},
            },
            "kafka": {
                "bootstrapServers": source,
                "tls": tls,
                "sasl": sasl,
                "maxRecordBytes": 1_000_000,
                "schemaRegistry": {"url": source, "username": source, "password": secret, "tls": tls},
                "createTopics": {"partitions": 6, "replicationFactor": 3, "config": {"retention.ms": "-1"}},
                "producer": {
                    "compression.type": "zstd",
                    "client.id": "shop",
                    "linger.ms": 20,
                    "batch.size": 65536,
                    "batch.num.messages": 500,
                    "request.timeout.ms": 60000,
                    "connections.max.idle.ms": 180000,
                    "metadata.max.age.ms": 180000,
                    "socket.send.buffer.bytes": 1048576,
                },
            },
            "delivery": {"guarantee": "ExactlyOnce", "onBadEvent": "DeadLetter", "onGap": "Halt", "verifyEvery": "1h"},
            "relay": relay,
        })
    };
    let both = |source| [pipeline(source, scram(source)), pipeline(source, oauth(source))];
    let mut migrated = pipeline(&text, scram(&text));
    migrated["record"] = json!({"debezium": {"transforms": "outbox"}});
    let mut tenants = pipeline(&text, scram(&text));
    tenants["outbox"] = json!({"tables": ["tenant_*.outbox", "shop.events"], "messagePrefixes": ["outbox.*"], "create": false});
    let by_identity = |postgres: &Value, kafka: &Value| {
        let mut spec = pipeline(&text, json!({"mechanism": "OAUTHBEARER", "identity": kafka}));
        let login = json!({"password": null, "identity": postgres, "owner": {"password": null, "identity": postgres}});
        json_patch::merge(&mut spec["postgres"], &login);
        spec
    };
    let clouds = [Flow::Irsa, Flow::Entra, Flow::GoogleMetadata].map(Flow::identity);
    let own_token = by_identity(&clouds[0], &json!({"serviceAccountToken": {"audience": "kafka"}}));
    let clouds = clouds.map(|identity| by_identity(&identity, &identity));
    [&both(&secret)[..], &both(&text), &[migrated, tenants, own_token], &clouds].concat()
}

fn smallest(kind: &str) -> Value {
    match kind {
        TASK => examples(TASK).swap_remove(0),
        _ => Manifest::new("", "kafka:9092").pipeline["spec"].take(),
    }
}

fn patched(mut spec: Value, patch: &Value) -> Value {
    json_patch::merge(&mut spec, patch);
    spec
}

/// Every node of the schema of a kind's spec, under its JSON pointer. `0` stands for any item.
fn fields(kind: &str) -> Result<Vec<(String, Value)>> {
    let mut all = definition::all().into_iter();
    let crd = serde_json::to_value(all.find(|crd| crd.spec.names.kind == kind))?;
    let root = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    let (mut pending, mut found) = (vec![(String::new(), root)], Vec::new());
    while let Some((pointer, schema)) = pending.pop() {
        let properties = schema["properties"].as_object().into_iter().flatten();
        pending.extend(properties.map(|(name, child)| (format!("{pointer}/{name}"), child)));
        pending.extend(schema.get("items").map(|item| (format!("{pointer}/0"), item)));
        found.push((pointer, schema.clone()));
    }
    Ok(found)
}

/// An example that sets a field, and where it does.
fn example_with(kind: &str, pointer: &str) -> Result<(Value, String)> {
    for example in examples(kind) {
        for pointer in [pointer.to_owned(), pointer.replace("/0", "/1")] {
            if example.pointer(&pointer).is_some() {
                return Ok((example, pointer));
            }
        }
    }
    bail!("no example of {kind} sets {pointer}; add it in {}", file!())
}

struct Server {
    client: kube::Client,
    namespace: Namespace,
    _cluster: Cluster,
}

impl Server {
    async fn new() -> Result<Self> {
        let cluster = Cluster::with_definitions().await?;
        let (client, namespace) = (cluster.client().await?, cluster.namespace().await?);
        Ok(Self { client, namespace, _cluster: cluster })
    }

    fn object(kind: &str, spec: &Value) -> Value {
        let (version, metadata) = ("outbox-operator.io/v1", json!({"name": unique("x")}));
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    }

    /// What would be stored.
    async fn try_create(&self, kind: &str, spec: &Value) -> Result<Value> {
        let resource =
            ApiResource::from_gvk(&GroupVersionKind::gvk("outbox-operator.io", "v1", kind));
        let api: Api<DynamicObject> =
            Api::namespaced_with(self.client.clone(), self.namespace.name(), &resource);
        let object = serde_json::from_value(Self::object(kind, spec))?;
        Ok(api.create(&PostParams { dry_run: true, field_manager: None }, &object).await?.data)
    }

    async fn try_change(&self, kind: &str, before: &Value, after: &Value) -> Result<Value> {
        let mut object = Self::object(kind, before);
        self.namespace.apply_object(&object).await?;
        object["spec"] = after.clone();
        self.namespace.apply_object(&object).await
    }
}

fn refused(outcome: Result<Value>, complaint: &str) -> Result<()> {
    match outcome {
        Ok(stored) => bail!("expected {complaint:?}, but this was accepted: {}", stored["spec"]),
        Err(error) if format!("{error:#}").contains(complaint) => Ok(()),
        Err(error) => Err(error.context(format!("expected {complaint:?}"))),
    }
}

#[tokio::test]
async fn every_field_that_is_sent_is_kept() -> Result<()> {
    let server = Server::new().await?;
    for kind in [PIPELINE, TASK] {
        for (pointer, _) in fields(kind)? {
            example_with(kind, &pointer)?;
        }
        for spec in examples(kind) {
            assert_eq!(server.try_create(kind, &spec).await?["spec"], spec);
        }
    }
    Ok(())
}

#[tokio::test]
async fn defaults_are_applied_and_a_new_object_does_not_look_reconciled() -> Result<()> {
    let server = Server::new().await?;
    let defaults = json!({
        "suspend": false,
        "detached": false,
        "deletionPolicy": "Delete",
        "postgres": {"stateSchema": "outbox_operator", "adopt": false, "standbys": {"wait": "Auto", "quorum": 0}},
        "record": {},
        "delivery": {"guarantee": "AtLeastOnce", "onBadEvent": "Halt"},
        "relay": {"replicas": 2},
    });
    for (kind, defaults) in [(PIPELINE, defaults), (TASK, json!({}))] {
        let stored = server.namespace.apply_object(&Server::object(kind, &smallest(kind))).await?;
        assert_eq!(stored["spec"], patched(smallest(kind), &defaults));
        assert_eq!(stored["status"], json!({"observedGeneration": -1}));
    }
    Ok(())
}

/// For each bound of a schema, a value just beyond it and what the server says to that.
fn violations(schema: &Value, valid: &Value) -> Vec<(Value, String)> {
    let bounds = schema.as_object().into_iter().flatten();
    let violation = |(keyword, bound): (&String, &Value)| {
        let limit = bound.as_f64().unwrap_or_default() as i64;
        let beyond = 0..=limit;
        Some(match keyword.as_str() {
            "maxLength" => (beyond.map(|_| 'a').collect::<String>().into(), "Too long".into()),
            "minLength" => (json!(""), format!("should be at least {limit} chars long")),
            "pattern" => (json!("? "), "should match".into()),
            "enum" => (json!("Other"), "Unsupported value".into()),
            "maximum" => (json!(limit + 1), format!("less than or equal to {limit}")),
            "minimum" => (json!(limit - 1), format!("greater than or equal to {limit}")),
            "maxItems" => (beyond.map(|_| valid[0].clone()).collect(), "Too many".into()),
            "maxProperties" => (beyond.map(|n| (format!("h{n}"), "")).collect(), "Too many".into()),
            "required" => (json!({}), "Required value".into()),
            _ => return None,
        })
    };
    bounds.filter_map(violation).collect()
}

#[tokio::test]
async fn every_bound_is_enforced() -> Result<()> {
    let server = Server::new().await?;
    for kind in [PIPELINE, TASK] {
        let mut tried = 0;
        for (pointer, schema) in fields(kind)? {
            let (example, pointer) = example_with(kind, &pointer)?;
            for (value, complaint) in violations(&schema, example.pointer(&pointer).unwrap()) {
                let mut spec = example.clone();
                *spec.pointer_mut(&pointer).unwrap() = value;
                let outcome = server.try_create(kind, &spec).await;
                refused(outcome, &complaint).with_context(|| format!("{kind} {pointer}"))?;
                tried += 1;
            }
        }
        ensure!(tried > 0, "{kind} has no bounds");
    }
    Ok(())
}

fn uri(text: &str) -> Value {
    json!({"postgres": {"uri": {"value": text, "secretKeyRef": null}}})
}

/// Patches to the smallest spec that a rule refuses, with its message.
fn bad_creations() -> Vec<(&'static str, Value, &'static str)> {
    let one_source = "give either value or secretKeyRef";
    let one_ca = "give either secretName or configMapName";
    let one_action = "give exactly one of recover, acceptGap, retryDeadLetters, discardDeadLetters, parkEvent, replay, verify and cancel";
    let backwards = json!({"from": "2026-03-01T08:00:00Z", "to": "2026-03-01T08:30:00+01:00"});
    let no_password =
        "a URI given as text may hold no password; use postgres.password or uri.secretKeyRef";
    let one_login = "OAUTHBEARER takes either oauth or identity, and any other mechanism takes username and password";
    let sasl = |sasl: Value| json!({"kafka": {"sasl": sasl}});
    let ca = |source: Value| json!({"postgres": {"tls": {"ca": [source]}}});
    let (azure, secret) =
        (json!({"azure": {}}), json!({"secretKeyRef": {"name": "a", "key": "b"}}));
    vec![
        (PIPELINE, json!({"postgres": {"identity": {}}}), "give one of aws, azure and google"),
        (
            PIPELINE,
            json!({"kafka": {"schemaRegistry": {"url": {"value": "https://a"}, "password": secret}}}),
            "give both username and password, or neither",
        ),
        (
            PIPELINE,
            json!({"postgres": {"identity": azure, "password": secret}}),
            "give password or identity, not both",
        ),
        (
            PIPELINE,
            json!({"postgres": {"owner": {"username": {"value": "a"}}}}),
            "give either password or identity",
        ),
        (
            PIPELINE,
            sasl(json!({"mechanism": "OAUTHBEARER", "identity": {"azure": {}, "google": {}}})),
            "give one of aws, azure, google and serviceAccountToken",
        ),
        (
            PIPELINE,
            json!({"record": {"key": "", "debezium": {}}}),
            "debezium takes the place of all other fields of record",
        ),
        (PIPELINE, json!({"postgres": {"uri": {"value": "postgresql://db"}}}), one_source),
        (PIPELINE, json!({"postgres": {"username": {}}}), one_source),
        (
            PIPELINE,
            json!({"outbox": {"table": null, "create": null}}),
            "give table, messagePrefix or both, or their lists tables and messagePrefixes",
        ),
        (PIPELINE, json!({"outbox": {"tables": ["a"]}}), "give table or tables, and not both"),
        (
            PIPELINE,
            json!({"outbox": {"messagePrefix": "a", "messagePrefixes": ["a"]}}),
            "give messagePrefix or messagePrefixes, and not both",
        ),
        (
            PIPELINE,
            json!({"outbox": {"table": null, "messagePrefix": "outbox"}}),
            "create, timeColumn, orderColumn, retention and partitions need a table",
        ),
        (PIPELINE, json!({"kafka": {"bootstrapServers": {"value": null}}}), one_source),
        (PIPELINE, sasl(json!({"username": {"value": "shop"}})), one_login),
        (PIPELINE, sasl(json!({"mechanism": "OAUTHBEARER"})), one_login),
        (PIPELINE, ca(json!({})), one_ca),
        (PIPELINE, ca(json!({"secretName": "a", "configMapName": "b"})), one_ca),
        (PIPELINE, uri("postgresql://app:s3cret@db/app"), no_password),
        (PIPELINE, uri("postgresql://db/app?password=s3cret"), no_password),
        (PIPELINE, uri("postgresql://db/app?user=app&sslpassword=s3cret"), no_password),
        (TASK, json!({"recover": null}), one_action),
        (TASK, json!({"acceptGap": {"gap": "0a1b"}}), one_action),
        (TASK, json!({"recover": null, "replay": backwards}), "from must be before to"),
        (TASK, json!({"recover": null, "verify": backwards}), "from must be before to"),
        (TASK, json!({"recover": null, "verify": {"repair": true}}), "give from, id or both"),
    ]
}

/// Pairs of patches to the smallest spec, between which a rule refuses to move, with its message.
fn bad_changes() -> Vec<(&'static str, [Value; 2], String)> {
    let mut changes = vec![(
        TASK,
        [json!({}), json!({"recover": {"gap": "b"}})],
        "a task's spec is immutable; create another task".into(),
    )];
    let stays = "table may be changed, or give way to tables, and is neither added nor removed";
    changes.push((
        PIPELINE,
        [json!({"outbox": {"table": null, "tables": ["a"]}}), json!({})],
        stays.into(),
    ));
    for pair in [[Some("a"), Some("b")], [None, Some("a")], [Some("a"), None]] {
        let outbox =
            |table| json!({"outbox": {"table": table, "create": null, "messagePrefix": "p"}});
        if pair.contains(&None) {
            changes.push((PIPELINE, pair.map(outbox), stays.into()));
        }
        for field in ["slot", "publication", "stateSchema"] {
            let patches = pair.map(|value| json!({"postgres": {field: value}}));
            changes.push((PIPELINE, patches, format!("{field} is immutable")));
        }
    }
    changes
}

#[tokio::test]
async fn every_rule_is_enforced_with_its_message() -> Result<()> {
    let server = Server::new().await?;
    let mut seen = Vec::new();
    for (kind, patch, message) in bad_creations() {
        refused(server.try_create(kind, &patched(smallest(kind), &patch)).await, message)?;
        seen.push(json!(message));
    }
    for (kind, patches, message) in bad_changes() {
        let [before, after] = patches.map(|patch| patched(smallest(kind), &patch));
        refused(server.try_change(kind, &before, &after).await, &message)?;
        seen.push(json!(message));
    }
    for (pointer, schema) in [fields(PIPELINE)?, fields(TASK)?].concat() {
        for rule in schema["x-kubernetes-validations"].as_array().into_iter().flatten() {
            ensure!(seen.contains(&rule["message"]), "nothing here breaks {rule} at {pointer}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_rules_allow_what_is_sound() -> Result<()> {
    let server = Server::new().await?;
    for text in [
        "postgresql://app@db:5432/app",
        "postgresql://app@one:5432,two:5433/app?sslmode=require",
        "postgresql://[::1]:5432/app?application_name=me@shop",
    ] {
        server.try_create(PIPELINE, &patched(smallest(PIPELINE), &uri(text))).await?;
    }
    let before = examples(PIPELINE).swap_remove(0);
    let after = patched(before.clone(), &uri("postgresql://elsewhere"));
    assert_eq!(server.try_change(PIPELINE, &before, &after).await?["spec"], after);
    Ok(())
}
