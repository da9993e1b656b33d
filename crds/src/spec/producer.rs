//! The only settings of librdkafka that a pipeline may choose. Others name files, libraries and commands,
//! or decide order, durability and the size of the queue.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Problem;

macro_rules! producer {
    ($(#[doc = $doc:literal] $field:ident: $key:literal in $min:literal..=$max:literal,)*) => {
        #[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct ProducerSpec {
            /// How batches are compressed. Unset: none.
            #[serde(rename = "compression.type", default, skip_serializing_if = "Option::is_none")]
            pub compression: Option<Compression>,
            /// The name under which brokers log the relay and apply quotas. Unset: outbox-relay.SLOT.
            #[serde(rename = "client.id", default, skip_serializing_if = "Option::is_none")]
            #[schemars(length(min = 1, max = 255))]
            pub client_id: Option<String>,
            $(
                #[doc = $doc]
                #[serde(rename = $key, default, skip_serializing_if = "Option::is_none")]
                #[schemars(range(min = $min, max = $max))]
                pub $field: Option<i32>,
            )*
        }

        impl ProducerSpec {
            pub fn check(&self) -> Result<(), Problem> {
                $(within($key, self.$field, $min, $max)?;)*
                Ok(())
            }
        }
    };
}

// The relay takes 5 s with no acknowledgement for an outage, so linger.ms stays far below that.
producer! {
    /// How long a record waits for others to share its batch. Unset: 0.
    linger_ms: "linger.ms" in 0..=500,
    /// The most bytes in a batch. The relay lowers it while a topic refuses batches as too large. Unset: 262144.
    batch_size: "batch.size" in 1024..=1_000_000,
    /// The most records in a batch. Unset: 10000.
    batch_num_messages: "batch.num.messages" in 1..=20_000,
    /// How long a broker waits for its replicas before a batch is sent again. Unset: 30000.
    request_timeout_ms: "request.timeout.ms" in 1000..=300_000,
    /// Closes a connection that has been idle this long, before a load balancer drops it. Unset or 0: never.
    connections_max_idle_ms: "connections.max.idle.ms" in 0..=86_400_000,
    /// How long the cluster's metadata is cached. Unset: 900000.
    metadata_max_age_ms: "metadata.max.age.ms" in 10_000..=86_400_000,
    /// The size of each socket's send buffer. Unset or 0: the system's.
    socket_send_buffer_bytes: "socket.send.buffer.bytes" in 0..=4_194_304,
}

fn within(key: &str, value: Option<i32>, min: i32, max: i32) -> Result<(), Problem> {
    if value.is_some_and(|value| !(min..=max).contains(&value)) {
        let why = format!("{key} must be from {min} to {max}");
        return Err(Problem::invalid("kafka.producer", why));
    }
    Ok(())
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}
