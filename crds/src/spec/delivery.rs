use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeliverySpec {
    /// What to do when the slot may have missed events. Recover reads them from the table; to set it is
    /// to say that the application never deletes or changes rows. Halt waits for an OutboxTask.
    /// Unset: Recover with outbox.create, else Halt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_gap: Option<OnGap>,
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnGap {
    Recover,
    Halt,
}
