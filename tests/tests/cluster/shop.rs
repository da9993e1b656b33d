//! What most scenarios begin with: a namespace, a database, a topic and a pipeline's manifest.

use std::{
    process::{Output, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::{Value, json};

pub const PIPELINE: &str = "outboxpipeline/orders";
pub const RELAY: &str = "deployment/orders-relay";

pub struct Shop {
    pub namespace: Namespace,
    pub postgres: Postgres,
    pub kafka: Kafka,
    pub outbox: Outbox,
    /// The smallest pipeline, but with one replica, since starting Pods is most of a test's time.
    pub manifest: Manifest,
    pub cluster: Cluster,
}

impl Shop {
    pub async fn new() -> Result<Self> {
        Self::on(Cluster::shared().await?).await
    }

    pub async fn on(cluster: Cluster) -> Result<Self> {
        Self::with(cluster, Kafka::shared()).await
    }

    pub async fn with(
        cluster: Cluster,
        kafka: impl Future<Output = Result<Kafka>>,
    ) -> Result<Self> {
        let (namespace, postgres, kafka) =
            tokio::try_join!(cluster.namespace(), Postgres::start(NEWEST_POSTGRES, &[]), kafka)?;
        let outbox = Outbox::unique("orders");
        kafka.create_topic(&outbox.topic(), 3, &[]).await?;
        let manifest = Manifest::new(&postgres.uri(), &kafka.bootstrap())
            .spec(json!({"relay": {"replicas": 1}}));
        Ok(Self { namespace, postgres, kafka, outbox, manifest, cluster })
    }

    /// Merges `patch` into the spec, and applies the manifest.
    pub async fn apply(&mut self, patch: Value) -> Result<Value> {
        self.manifest = self.manifest.clone().spec(patch);
        self.namespace.apply(&self.manifest).await
    }

    /// Like [`apply`](Self::apply), and waits until the pipeline is ready.
    pub async fn stream(&mut self, patch: Value) -> Result<()> {
        self.apply(patch).await?;
        self.namespace.ready("orders").await
    }

    pub fn set_uri(&mut self, uri: &str) {
        self.manifest = self.manifest.clone().secret("shop-app", "uri", uri);
    }

    pub async fn write(&self, count: u32) -> Result<()> {
        self.outbox.insert_many(&self.postgres.superuser().await?, count, 8, 0).await
    }

    pub fn load(&self) -> Writers {
        Workload::steady().start(&self.outbox, &self.postgres.uri())
    }

    /// Writes more events, and waits until Kafka has those and all earlier ones.
    pub async fn flows(&self) -> Result<Report> {
        self.write(8).await?;
        self.outbox.delivered(&self.postgres.superuser().await?, &self.kafka).await
    }

    /// Waits until `Ready` is false for this reason, and returns its message.
    pub async fn reports(&self, reason: Reason) -> Result<String> {
        let kind =
            if reason.stalls() { ConditionType::Stalled } else { ConditionType::Reconciling };
        Ok(self.namespace.reports("orders", kind, reason).await?.message)
    }

    /// A field of the pipeline's status that is text.
    pub async fn status(&self, field: &str) -> Result<String> {
        let pipeline = self.namespace.get(PIPELINE).await?;
        let text = pipeline["status"][field].as_str().map(String::from);
        text.with_context(|| format!("no {field} in {}", pipeline["status"]))
    }

    /// Waits until there are exactly `count` Pods, all of them ready, and returns their names.
    pub async fn pods(&self, count: usize) -> Result<Vec<String>> {
        let is_ready = |pod: &Value| {
            pod["status"]["containerStatuses"][0]["ready"] == true
                && pod["metadata"]["deletionTimestamp"].is_null()
        };
        let settled = |list: &Value| items(list).len() == count && items(list).iter().all(is_ready);
        let list = self.namespace.until("pods", &format!("{count} are ready"), settled).await?;
        Ok(items(&list)
            .iter()
            .flat_map(|pod| pod["metadata"]["name"].as_str())
            .map(From::from)
            .collect())
    }

    /// Runs kubectl with words that hold no spaces.
    pub async fn kubectl(&self, line: &str) -> Result<String> {
        self.namespace.kubectl(&Vec::from_iter(line.split(' '))).await
    }

    /// Runs a command line as a user with the plugin would, whatever its exit status.
    pub async fn shell(&self, line: &str) -> Result<Finished> {
        let directory = tools::built("kubectl-outbox")?.with_file_name("");
        let path = format!("{}:{}", directory.display(), std::env::var("PATH")?);
        let mut shell = tokio::process::Command::new("bash");
        shell.args(["-o", "pipefail", "-c", line]).env("PATH", path).stdin(Stdio::null());
        let output = tokio::time::timeout(2 * DEADLINE, shell.kill_on_drop(true).output()).await;
        let Output { status, stdout, stderr } = output.with_context(|| line.to_owned())??;
        let (stdout, stderr) = (String::from_utf8(stdout)?, String::from_utf8(stderr)?);
        Ok(Finished { status, stdout, stderr })
    }

    /// Runs `kubectl outbox` here, and returns its output and then its messages if it exits with `code`.
    pub async fn plugin(&self, words: &str, code: i32) -> Result<String> {
        let done =
            self.shell(&format!("kubectl outbox -n {} {words}", self.namespace.name())).await?;
        let all = done.stdout + &done.stderr;
        ensure!(done.status.code() == Some(code), "{words}: {}\n{all}", done.status);
        Ok(all)
    }

    /// Waits until `kubectl outbox status` exits with `code` and has all of `parts`, and returns its screen.
    pub async fn shows(&self, code: i32, parts: &[&str]) -> Result<String> {
        let screen = eventually(&format!("status shows {parts:?}"), 2 * DEADLINE, || async {
            let screen = self.plugin("status", code).await.and_then(|screen| {
                ensure!(parts.iter().all(|part| screen.contains(part)), "{screen}");
                Ok(screen)
            });
            if screen.is_err() {
                // Each run of kubectl takes processor time from the Pods that are awaited.
                tokio::time::sleep(Duration::from_millis(400)).await;
            }
            screen
        })
        .await?;
        println!("$ kubectl outbox status\n{screen}");
        Ok(screen)
    }

    /// Runs the last command of a message or a screen that holds `part`, as its reader would.
    pub async fn obey(&self, text: &str, part: &str) -> Result<String> {
        let mut commands = text.lines().filter_map(|line| Some(&line[line.rfind("kubectl ")?..]));
        let command = commands.rfind(|line| line.contains(part)).context("it gives no command")?;
        let done = self.shell(command).await?;
        ensure!(done.status.success(), "{command}: {done:?}");
        println!("$ {command}\n{}{}", done.stdout, done.stderr);
        Ok(done.stdout)
    }

    /// Waits until the pipeline is deleted.
    pub async fn gone(&self) -> Result<()> {
        let none = |list: &Value| items(list).is_empty();
        self.namespace.until("outboxpipelines", "none is left", none).await.map(drop)
    }

    /// How many slots and how many publications the database has.
    pub async fn leftovers(&self) -> Result<[i64; 2]> {
        let slots = self.postgres.value("SELECT count(*) FROM pg_replication_slots").await?;
        Ok([slots, self.postgres.value("SELECT count(*) FROM pg_publication").await?])
    }

    /// The operator's requests in this namespace so far.
    pub fn requests(&self) -> Result<Vec<Value>> {
        let mut requests = self.cluster.requests()?;
        requests.retain(|request| {
            request["user"]["username"] == Cluster::OPERATOR
                && request["objectRef"]["namespace"] == self.namespace.name()
        });
        Ok(requests)
    }

    /// Fails if the chart's roles did not suffice here, or a password shows outside its Secret.
    /// Every password of these tests holds `s3cret`.
    pub async fn audit(&self) -> Result<()> {
        let requests = self.requests()?;
        ensure!(!requests.is_empty(), "the audit log has no request of the operator");
        let refused = requests.iter().find(|request| request["responseStatus"]["code"] == 403);
        ensure!(refused.is_none(), "{refused:?}");
        let visible = [
            self.kubectl("get outboxpipelines,events,configmaps,deployments,pods --output=json")
                .await?,
            self.kubectl("logs --selector=!none --ignore-errors --tail=-1")
                .await
                .unwrap_or_default(),
            self.cluster.operator_log().await?,
        ];
        let leak = visible.iter().flat_map(|text| text.lines()).find(|l| l.contains("s3cret"));
        ensure!(leak.is_none(), "{leak:?}");
        Ok(())
    }
}

pub fn items(list: &Value) -> &[Value] {
    list["items"].as_array().map_or(&[], Vec::as_slice)
}

/// Fails unless `message` holds `part`.
#[track_caller]
pub fn assert_names(message: &str, part: impl ToString) {
    let part = part.to_string();
    assert!(message.contains(&part), "{part:?} is not in {message:?}");
}
