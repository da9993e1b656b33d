use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ValueSource;

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KafkaSpec {
    /// Brokers to connect to first, as host:port separated by commas.
    pub bootstrap_servers: ValueSource,
}
