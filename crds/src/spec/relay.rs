use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RelaySpec {
    /// How many relays run. One streams, and the rest stand by.
    #[schemars(range(min = 1, max = 9))]
    pub replicas: i32,
}

impl Default for RelaySpec {
    fn default() -> Self {
        Self { replicas: 2 }
    }
}
