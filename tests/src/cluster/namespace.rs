//! A namespace of a test's own.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use outbox_crds::Reason;
use outbox_crds::status::{Condition, ConditionStatus, ConditionType};
use serde_json::{Value, json};

use super::clients::{kubectl, kubectl_blocking, kubectl_with_input};
use super::show_pods;
use crate::process::{logs_are_shown, run};
use crate::{DEADLINE, Manifest, eventually};

const POLL: Duration = Duration::from_millis(400);

/// Dropping it prints its Events and its Pods' logs, and deletes it past any finalizer.
#[derive(Debug)]
pub struct Namespace {
    name: String,
}

impl Namespace {
    /// For a name that matters; otherwise see [`Cluster::namespace`](super::Cluster::namespace).
    pub async fn new(name: &str) -> Result<Self> {
        create(name).await?;
        Ok(Self { name: name.into() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs kubectl here as an administrator, and returns its output. An error holds its complaint.
    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.kubectl_with_input(arguments, "").await
    }

    /// Like [`kubectl`](Self::kubectl), for `--filename=-`.
    pub async fn kubectl_with_input(&self, arguments: &[&str], input: &str) -> Result<String> {
        kubectl_with_input(&[&["--namespace", &self.name], arguments].concat(), input).await
    }

    /// Applies a manifest's Secrets and then its pipeline, and returns the pipeline as stored.
    pub async fn apply(&self, manifest: &Manifest) -> Result<Value> {
        for (name, keys) in &manifest.secrets {
            let secret = json!({
                "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": keys,
            });
            self.apply_object(&secret).await?;
        }
        self.apply_object(&manifest.pipeline).await
    }

    /// Applies an object here, whatever namespace it names, and returns it as stored.
    pub async fn apply_object(&self, object: &Value) -> Result<Value> {
        let mut object = object.clone();
        json_patch::merge(&mut object, &json!({"metadata": {"namespace": self.name}}));
        let apply =
            ["apply", "--server-side", "--force-conflicts", "--filename=-", "--output=json"];
        Ok(serde_json::from_str(&self.kubectl_with_input(&apply, &object.to_string()).await?)?)
    }

    /// One object, such as `outboxpipeline/orders`, or a list of `items`, such as `pods`.
    pub async fn get(&self, resource: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&["get", resource, "--output=json"]).await?)?)
    }

    /// Waits until [`get`](Self::get) gives something that `accept`s, and returns it.
    pub async fn until(
        &self,
        resource: &str,
        what: &str,
        accept: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        eventually(&format!("{resource}: {what}"), 2 * DEADLINE, || async {
            let object = self.get(resource).await?;
            if !accept(&object) {
                // Each run of kubectl takes processor time from the Pods that are awaited.
                tokio::time::sleep(POLL).await;
                bail!("it is {object:#}");
            }
            Ok(object)
        })
        .await
    }

    /// Ends a Pod's first container with SIGKILL, which no request to Kubernetes does.
    pub async fn kill(&self, pod: &str) -> Result<()> {
        self.signal(pod, "SIGKILL").await
    }

    /// Sends a signal to a Pod's first container.
    pub async fn signal(&self, pod: &str, signal: &str) -> Result<()> {
        let pod = self.get(&format!("pod/{pod}")).await?;
        let id = pod["status"]["containerStatuses"][0]["containerID"].as_str();
        let id = id.and_then(|id| id.strip_prefix("containerd://")).context("it does not run")?;
        let kill = ["--namespace=k8s.io", "tasks", "kill", "--signal", signal, id];
        run(Command::new("ctr").args(kill)).await.map(drop)
    }

    /// The messages of the Events that have this reason, once there is one.
    pub async fn events(&self, reason: Reason) -> Result<Vec<String>> {
        let messages = |list: &Value| -> Vec<String> {
            let events = list["items"].as_array().into_iter().flatten();
            let events = events.filter(|event| event["reason"] == json!(reason));
            events.filter_map(|event| Some(event["message"].as_str()?.into())).collect()
        };
        let what = format!("one says {reason}");
        Ok(messages(&self.until("events", &what, |list| !messages(list).is_empty()).await?))
    }

    /// Waits until a pipeline's present generation is `Ready`.
    pub async fn ready(&self, pipeline: &str) -> Result<()> {
        self.until_condition(pipeline, ConditionType::Ready, "status", json!(ConditionStatus::True))
            .await
            .map(drop)
    }

    /// Waits until a condition of a pipeline's present generation has this reason, and returns it.
    pub async fn reports(
        &self,
        pipeline: &str,
        kind: ConditionType,
        reason: Reason,
    ) -> Result<Condition> {
        self.until_condition(pipeline, kind, "reason", json!(reason)).await
    }

    async fn until_condition(
        &self,
        pipeline: &str,
        kind: ConditionType,
        field: &str,
        value: Value,
    ) -> Result<Condition> {
        let find = |object: &Value| {
            let mut conditions = object["status"]["conditions"].as_array()?.iter();
            let condition = conditions.find(|condition| condition["type"] == json!(kind))?;
            let current =
                object["status"]["observedGeneration"] == object["metadata"]["generation"];
            (current && condition[field] == value).then(|| condition.clone())
        };
        let resource = format!("outboxpipeline/{pipeline}");
        let what = format!("the {field} of {kind:?} is {value}");
        let object = self.until(&resource, &what, |object| find(object).is_some()).await?;
        Ok(serde_json::from_value(find(&object).unwrap_or_default())?)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let kubectl = |arguments: &[&str]| kubectl_blocking(&self.name, arguments);
        if logs_are_shown() {
            eprintln!("----- Events of {}\n{}", self.name, kubectl(&["events"]));
        }
        show_pods(&self.name);
        // The test's database is going too, so a finalizer might wait for good.
        let deleted = kubectl(&["delete", "outboxpipelines", "--all", "--wait=false", "-o=name"]);
        for pipeline in deleted.lines() {
            kubectl(&["patch", pipeline, "--type=merge", r#"-p={"metadata":{"finalizers":null}}"#]);
        }
        kubectl(&["delete", "namespace", &self.name, "--wait=false"]);
    }
}

/// Returns once Pods can be made in it.
pub(super) async fn create(name: &str) -> Result<()> {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let namespace = json!({
        "apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels},
    });
    kubectl_with_input(&["apply", "--server-side", "--filename=-"], &namespace.to_string()).await?;
    let account = ["get", "serviceaccount/default", "--namespace", name];
    eventually("it has a service account", DEADLINE, || kubectl(&account)).await.map(drop)
}
