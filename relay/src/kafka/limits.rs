//! Reads from a topic's configuration what it refuses.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use outbox_engine::kafka::TopicLimits;
use rdkafka::admin::{AdminOptions, ResourceSpecifier};
use tokio::runtime::Handle;

use super::clients::{Admin, Clients, give_token};

const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct LimitsReader {
    clients: Arc<Clients>,
    /// Made at the first use, which most producers never come to.
    admin: OnceLock<Option<Admin>>,
}

impl LimitsReader {
    pub fn new(clients: &Arc<Clients>) -> Self {
        Self { clients: clients.clone(), admin: OnceLock::new() }
    }

    pub fn give_token(&self) {
        self.admin.get().into_iter().flatten().for_each(|admin| give_token(admin.inner()));
    }

    /// `None` unless Kafka tells, for which it wants `DescribeConfigs` on the topic. It blocks.
    pub fn read(&self, topic: &str) -> Option<TopicLimits> {
        let connect = || self.clients.admin(&[]).ok();
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
        let topic = ResourceSpecifier::Topic(topic);
        let answer = self.admin.get_or_init(connect).as_ref()?.describe_configs([&topic], &options);
        let found = Handle::current().block_on(answer).ok()?.pop()?.ok()?;
        (!found.entries.is_empty()).then(|| limits(|name| found.get(name)?.value.as_deref()))
    }
}

fn limits<'a>(setting: impl Fn(&str) -> Option<&'a str>) -> TopicLimits {
    // Before Kafka 3.6 one setting stood for both sides.
    let millis = |side: &str| {
        let of =
            |side: &str| setting(&format!("message.timestamp.{side}.max.ms"))?.parse::<i64>().ok();
        of(side).or_else(|| of("difference"))
    };
    let is_checked = setting("message.timestamp.type") == Some("CreateTime");
    TopicLimits {
        max_bytes: setting("max.message.bytes").and_then(|bytes| bytes.parse().ok()),
        timestamps: (millis("before").zip(millis("after")).filter(|_| is_checked))
            .map(|(before, after)| before.saturating_neg()..=after),
        is_compacted: setting("cleanup.policy").is_some_and(|policy| policy.contains("compact")),
    }
}
