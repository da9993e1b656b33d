//! What the scenarios about security begin with.

use anyhow::Result;
use outbox_tests::*;
use serde_json::{Value, json};

use crate::stage::*;

pub fn secret(name: &str, key: &str) -> Value {
    json!({"secretKeyRef": {"name": name, "key": key}})
}

impl Stage {
    /// A pipeline that reaches the secured broker by `door`, and has no `kafka.tls` or `kafka.sasl` yet.
    pub async fn secured(door: Door) -> Result<(Self, &'static SecuredKafka, Lane)> {
        let broker = SecuredKafka::shared().await?;
        let lane = broker.door(door).await?;
        let postgres = Postgres::start(NEWEST_POSTGRES, &[]).await?;
        let mut stage = Self::on(postgres, broker.direct(), Table::Created).await?;
        stage.kafka.create_topic(&stage.outbox.topic(), 3, &[]).await?;
        stage.spec(json!({"kafka": {"bootstrapServers": {"value": lane.bootstrap()}}}));
        Ok((stage, broker, lane))
    }

    /// Sets keys of a Secret for relays that start from now on.
    pub fn secret(&mut self, name: &str, keys: &[(&str, &str)]) {
        for (key, value) in keys {
            self.manifest = self.manifest.clone().secret(name, key, value);
        }
    }

    /// Requires TLS to Kafka, with `authority` as `ca.crt` of the Secret `kafka-ca`.
    pub fn trust_kafka(&mut self, authority: &Authority) -> Result<()> {
        self.spec(json!({"kafka": {"tls": {"ca": [{"secretName": "kafka-ca"}]}}}));
        self.secret("kafka-ca", &[("ca.crt", &authority.certificate()?)]);
        Ok(())
    }

    /// Logs in to Kafka with `username` and `password` of the Secret `kafka-user`.
    pub fn log_in_to_kafka(&mut self, mechanism: &str, username: &str, password: &str) {
        self.spec(json!({"kafka": {"sasl": {
            "mechanism": mechanism,
            "username": secret("kafka-user", "username"),
            "password": secret("kafka-user", "password"),
        }}}));
        self.secret("kafka-user", &[("username", username), ("password", password)]);
    }
}
