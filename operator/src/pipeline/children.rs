//! The objects that run a pipeline's relay, as values.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use outbox_crds::{
    OutboxPipeline, Owner, Pipeline, Reference, Store,
    manifest::{parse, revision},
    relay::{PIPELINE_LABEL, TOKEN_FILE, name, short_name},
    spec::Issuer,
};
use serde_json::{Value, json};

use crate::{identity::Permitted, settings::Image, sources::Sources};

pub const PORT: u16 = 8080;

const MANIFEST_ANNOTATION: &str = "outbox-operator.io/manifest";
const MANIFEST_DIRECTORY: &str = "/etc/outbox/manifest";
const MANIFEST_FILE: &str = "pipeline.yaml";
const SECRETS_DIRECTORY: &str = "/etc/outbox/secrets";
const HOSTS_OPTION: &str = "--identity-hosts=";
const BUNDLE_FILE: &str = "ca.outbox-operator.crt";

/// What the relay reads. It leaves out what only the operator acts on, so a change there restarts nothing.
pub fn manifest(pipeline: &Pipeline) -> String {
    let mut spec = json!(pipeline.spec);
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|field, _| !["suspend", "deletionPolicy", "relay"].contains(&field.as_str()));
        fields.retain(|field, value| field != "detached" || *value == true);
    }
    if let Some(fields) = spec["postgres"].as_object_mut() {
        fields.remove("owner");
    }
    let Owner { namespace, name, uid } = &pipeline.owner;
    let manifest = json!({
        "apiVersion": OutboxPipeline::api_version(&()),
        "kind": OutboxPipeline::kind(&()),
        "metadata": {"name": name, "namespace": namespace, "uid": uid},
        "spec": spec,
    });
    // JSON is YAML, and leaves no doubt about what is text.
    format!("{manifest:#}\n")
}

/// Whether no Pod may run. Those that had a service account's permission stop when it is withdrawn.
pub fn are_stopped(pipeline: &Pipeline, sources: &Sources) -> bool {
    pipeline.spec.suspend || sources.refusal().is_some()
}

/// The identity that a Pod was started with.
pub struct Grant {
    pub account: String,
    pub issuers: Vec<Issuer>,
    pub hosts: Vec<String>,
}

impl Grant {
    pub fn of(pod: &Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let mut arguments =
            spec.containers.iter().flat_map(|container| container.args.iter().flatten());
        let hosts = arguments.find_map(|argument| argument.strip_prefix(HOSTS_OPTION))?;
        Some(Self {
            account: spec.service_account_name.clone()?,
            issuers: parse(pod.annotations().get(MANIFEST_ANNOTATION)?)
                .ok()?
                .spec
                .issuers()
                .ok()?,
            hosts: hosts.split(',').map(String::from).collect(),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Children {
    pub config_map: Value,
    pub deployment: Value,
    pub budget: Value,
}

impl Children {
    pub fn new(pipeline: &Pipeline, sources: &Sources, image: &Image) -> Self {
        let (owner, spec) = (&pipeline.owner, &pipeline.spec);
        let metadata = json!({
            "name": name(&owner.name),
            "labels": labels(owner),
            "ownerReferences": [{
                "apiVersion": OutboxPipeline::api_version(&()),
                "kind": OutboxPipeline::kind(&()),
                "name": owner.name,
                "uid": owner.uid,
                "controller": true,
                "blockOwnerDeletion": true,
            }],
        });
        let mut data = BTreeMap::from([(MANIFEST_FILE.to_owned(), manifest(pipeline))]);
        for reference in Reference::all(spec).unwrap_or_default() {
            if reference.key().is_none() {
                data.insert(bundle_key(&reference), sources.certificates(&reference));
            }
        }
        // The relays that work stay until others have reached the database. But one that stayed would attach again.
        let rollout = match spec.detached {
            true => json!({"maxSurge": 0, "maxUnavailable": "100%"}),
            false => json!({"maxSurge": 1, "maxUnavailable": 0}),
        };
        Self {
            config_map: json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": metadata,
                "data": data,
            }),
            deployment: json!({
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": metadata,
                "spec": {
                    "replicas": if are_stopped(pipeline, sources) { 0 } else { spec.relay.replicas },
                    "paused": false,
                    "revisionHistoryLimit": 1,
                    "strategy": {
                        "type": "RollingUpdate",
                        "rollingUpdate": rollout,
                    },
                    "selector": selector(owner),
                    "template": pod(pipeline, sources.permitted(), image),
                },
            }),
            budget: json!({
                "apiVersion": "policy/v1",
                "kind": "PodDisruptionBudget",
                "metadata": metadata,
                "spec": {
                    "maxUnavailable": 1,
                    // Or a database that is down would keep nodes from being drained.
                    "unhealthyPodEvictionPolicy": "AlwaysAllow",
                    "selector": selector(owner),
                },
            }),
        }
    }
}

/// None is the pipeline's own, and none is `app.kubernetes.io/instance`: Argo CD would track the child.
fn labels(owner: &Owner) -> BTreeMap<String, String> {
    BTreeMap::from([
        ("app.kubernetes.io/name".into(), "outbox-relay".into()),
        ("app.kubernetes.io/managed-by".into(), crate::NAME.into()),
        (PIPELINE_LABEL.into(), short_name(&owner.name)),
    ])
}

fn selector(owner: &Owner) -> Value {
    json!({"matchLabels": labels(owner)})
}

fn pod(pipeline: &Pipeline, permitted: Option<&Permitted>, image: &Image) -> Value {
    let (owner, relay) = (&pipeline.owner, &pipeline.spec.relay);
    let mut all_labels = relay.pod_labels.clone().unwrap_or_default();
    all_labels.extend(labels(owner));
    let mut projections = projections(pipeline);
    for issuer in permitted.and(pipeline.spec.issuers().ok()).unwrap_or_default() {
        match issuer {
            // Azure's webhook acts only on Pods with this label.
            Issuer::Azure => {
                drop(all_labels.insert("azure.workload.identity/use".into(), "true".into()))
            }
            Issuer::Kubernetes { audience } => projections.push(json!({"serviceAccountToken": {
                "audience": audience, "path": TOKEN_FILE, "expirationSeconds": 3600,
            }})),
            Issuer::Aws { .. } | Issuer::Google => {}
        }
    }
    let mut annotations = relay.pod_annotations.clone().unwrap_or_default();
    annotations.insert("outbox-operator.io/revision".into(), revision(&manifest(pipeline)));
    // Each Pod carries its own, or a container that restarts would run a spec meant for other Pods.
    annotations.insert(MANIFEST_ANNOTATION.into(), manifest(pipeline));
    let from = json!({"apiVersion": "v1", "fieldPath": format!("metadata.annotations['{MANIFEST_ANNOTATION}']")});
    let mut spec = json!({
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container(pipeline, permitted, image)],
        "volumes": [
            {"name": "manifest", "downwardAPI": {"items": [{"path": MANIFEST_FILE, "fieldRef": from}]}},
            {"name": "secrets", "projected": {"sources": projections}},
        ],
        "topologySpreadConstraints": [{
            "topologyKey": "kubernetes.io/hostname",
            "maxSkew": 1,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": selector(owner),
            "matchLabelKeys": ["pod-template-hash"],
        }],
    });
    let pull_secrets = Vec::from_iter(image.pull_secrets.iter().map(|name| json!({"name": name})));
    for (field, value) in [
        ("imagePullSecrets", json!((!pull_secrets.is_empty()).then_some(pull_secrets))),
        ("nodeSelector", json!(relay.node_selector)),
        ("tolerations", json!(relay.tolerations)),
        ("affinity", json!(relay.affinity)),
        ("topologySpreadConstraints", json!(relay.topology_spread_constraints)),
        ("priorityClassName", json!(relay.priority_class_name)),
        ("serviceAccountName", json!(relay.service_account_name)),
        // The API server fills in this older name, and would restore the field above from it.
        ("serviceAccount", json!(relay.service_account_name)),
    ] {
        if !value.is_null() {
            spec[field] = value;
        }
    }
    json!({"metadata": {"labels": all_labels, "annotations": annotations}, "spec": spec})
}

fn container(pipeline: &Pipeline, permitted: Option<&Permitted>, image: &Image) -> Value {
    let resources = pipeline.spec.relay.resources.as_ref().map_or_else(
        || json!({"requests": {"cpu": "20m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}}),
        |given| json!(given),
    );
    let mut arguments = vec![
        "run".into(),
        format!("{MANIFEST_DIRECTORY}/{MANIFEST_FILE}"),
        "--no-provision".into(),
        format!("--secrets-dir={SECRETS_DIRECTORY}"),
        format!("--listen=[::]:{PORT}"),
    ];
    arguments.extend(permitted.map(|permitted| format!("{HOSTS_OPTION}{}", permitted.hosts)));
    json!({
        "name": "relay",
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "command": ["outbox-relay"],
        "args": arguments,
        "env": environment(pipeline),
        "ports": [{"name": "http", "containerPort": PORT, "protocol": "TCP"}],
        "livenessProbe": {"httpGet": {"path": "/healthz", "port": "http"}, "timeoutSeconds": 5},
        "readinessProbe": {
            "httpGet": {"path": "/readyz", "port": "http"},
            "periodSeconds": 2,
            "timeoutSeconds": 5,
        },
        "resources": resources,
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "manifest", "mountPath": MANIFEST_DIRECTORY, "readOnly": true},
            {"name": "secrets", "mountPath": SECRETS_DIRECTORY, "readOnly": true},
        ],
    })
}

fn environment(pipeline: &Pipeline) -> Vec<Value> {
    let mut all = vec![
        json!({"name": "LOG_FORMAT", "value": "json"}),
        json!({"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
    ];
    if let Some(tracing) = &pipeline.spec.relay.tracing {
        all.push(json!({"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": tracing.endpoint}));
        all.extend(tracing.headers.iter().map(|source| {
            // Events must not wait for a Secret that only spans need.
            let mut from = json!(source);
            from["secretKeyRef"]["optional"] = true.into();
            json!({"name": "OTEL_EXPORTER_OTLP_HEADERS", "valueFrom": from})
        }));
    }
    all
}

/// Where the relay's ConfigMap holds the certificates of every `ca*.crt` of an object.
fn bundle_key(reference: &Reference) -> String {
    format!("{}.crt", revision(&reference.directory().display().to_string()))
}

/// One source for each key, since one with no items would mount every key of its object.
///
/// They follow from the spec alone, or a new `ca-DATE.crt` would replace the Pods. So keys of that
/// kind arrive as one bundle, and `ca.crt` also directly, which works while the operator is down.
fn projections(pipeline: &Pipeline) -> Vec<Value> {
    let mut by_path = BTreeMap::new();
    for reference in Reference::all(&pipeline.spec).unwrap_or_default() {
        let store = match reference.store {
            Store::Secret => "secret",
            Store::ConfigMap => "configMap",
        };
        let mut mount = |store: &str, name: &str, key: &str, file: &str| {
            let path = reference.directory().join(file).display().to_string();
            let (items, optional) =
                (json!([{"key": key, "path": path}]), reference.key().is_none());
            by_path
                .insert(path, json!({store: {"name": name, "items": items, "optional": optional}}));
        };
        let key = reference.key().unwrap_or("ca.crt");
        mount(store, &reference.name, key, key);
        if reference.key().is_none() {
            mount("configMap", &name(&pipeline.owner.name), &bundle_key(&reference), BUNDLE_FILE);
        }
    }
    by_path.into_values().collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;

    use super::{super::fixtures::pipeline, *};

    fn children(spec: Value) -> Children {
        let keys = ["uri", "password", "ca.crt", "ca-2027.crt", "ca.key"];
        children_with(spec, &keys.map(|key| (key, "s3cret")))
    }

    /// Every Secret and ConfigMap holds `keys`.
    fn children_with(spec: Value, keys: &[(&str, &str)]) -> Children {
        let pipeline = pipeline(spec);
        let content = keys.iter().map(|&(key, text)| (key.into(), text.into())).collect();
        let mut sources = Sources::default();
        for reference in Reference::all(&pipeline.spec).unwrap() {
            sources.add(&reference, &content);
        }
        let image = Image { name: "a:1".into(), pull_policy: "Never".into(), pull_secrets: vec![] };
        Children::new(&pipeline, &sources, &image)
    }

    fn template(spec: Value) -> Value {
        children(spec).deployment["spec"]["template"].take()
    }

    #[test]
    fn the_relay_reads_back_the_pipeline_whatever_its_text() {
        let headers = json!({"no": "null", "1e3": " a: b\n#\t\"é\u{85}\u{2028}😀\\", "<<": "~"});
        let given = pipeline(json!({"record": {"headers": headers, "key": ""}}));
        let read =
            Pipeline::new(&outbox_crds::manifest::parse(&manifest(&given)).unwrap()).unwrap();
        assert_eq!((read.owner, read.spec), (given.owner, given.spec));
    }

    #[test]
    fn only_what_concerns_the_relay_restarts_it() {
        let plain = template(json!({}));
        let password = json!({"secretKeyRef": {"name": "owner", "key": "password"}});
        let unrelated = json!({
            "suspend": true,
            "deletionPolicy": "Retain",
            "relay": {"replicas": 3},
            "postgres": {"owner": {"username": {"value": "owner"}, "password": password}},
        });
        assert_eq!(template(unrelated), plain);
        assert_ne!(template(json!({"record": {"topic": "other"}})), plain);
    }

    #[test]
    fn only_the_keys_in_use_are_mounted_and_no_content_is_copied() {
        let ca = json!([{"secretName": "ca"}, {"secretName": "ca", "key": "ca.crt"},
            {"configMapName": "ca", "key": "ca.crt"}]);
        let children = children(json!({"postgres": {"tls": {"ca": ca}}}));
        assert!(!format!("{children:?}").contains("s3cret"));
        let volume = &children.deployment["spec"]["template"]["spec"]["volumes"][1];
        let sources = volume["projected"]["sources"].as_array().unwrap().iter();
        let paths = sources.flat_map(|source| source.as_object().unwrap().values());
        assert_eq!(
            Vec::from_iter(paths.map(|source| &source["items"][0]["path"])),
            ["_configmaps/ca/ca.crt", "app/uri", "ca/ca.crt", "ca/ca.outbox-operator.crt"]
        );
    }

    #[test]
    fn a_further_authority_changes_no_pod_and_only_its_certificate_is_copied() {
        let pem = |label, body| format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n");
        let (old, new) = (pem("CERTIFICATE", "old"), pem("CERTIFICATE", "new"));
        let with_key =
            format!("-----BEGIN CERTIFICATE-----\n{}{new}", pem("PRIVATE KEY", "s3cret"));
        let spec = json!({"kafka": {"tls": {"ca": [{"secretName": "ca"}]}}});
        let before = children_with(spec.clone(), &[("ca.crt", &old)]);
        let after = children_with(spec, &[("ca.crt", &with_key), ("ca-2027.crt", &old)]);
        assert_eq!(after.deployment, before.deployment);
        assert_eq!(after.config_map["data"][format!("{}.crt", revision("ca"))], old + &new);
    }

    #[test]
    fn a_users_labels_cannot_replace_the_selectors() {
        let labels = json!({PIPELINE_LABEL: "other", "team": "shop"});
        let deployment = children(json!({"relay": {"podLabels": labels}})).deployment;
        let labels = &deployment["spec"]["template"]["metadata"]["labels"];
        assert_eq!([&labels[PIPELINE_LABEL], &labels["team"]], ["orders", "shop"]);
        serde_json::from_value::<Deployment>(deployment).unwrap();
    }

    #[test]
    fn the_longest_names_stay_valid_and_distinct() {
        let long = |last| name(&format!("{}.{}{last}", "a".repeat(39), "b".repeat(212)));
        assert_ne!(long('x'), long('y'));
        assert!(long('x').len() <= 63 && !long('x').contains(".-"));
        assert_eq!(name("orders"), "orders-relay");
    }
}
