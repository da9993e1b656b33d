use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Duration;

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeliverySpec {
    /// AtLeastOnce may repeat an event after a crash. ExactlyOnce writes in Kafka transactions, so that a
    /// consumer with isolation.level=read_committed sees each event once.
    #[serde(default)]
    pub guarantee: Guarantee,
    /// What to do with an event that has no valid topic, is too large, or that Kafka refuses for good. Halt
    /// stops before it. DeadLetter parks it in the table dead_letters of postgres.stateSchema, and goes on.
    #[serde(default)]
    pub on_bad_event: OnBadEvent,
    /// What to do when the slot may have missed events. Recover reads them from the table, and halts if the
    /// table's journal shows that one is gone. On a table with no journal, to set it is to say that the
    /// application never deletes or changes rows. Halt waits for an OutboxTask. Unset: Recover if the table
    /// has a journal, as that of outbox.create does, else Halt. With outbox.messagePrefix a gap always halts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_gap: Option<OnGap>,
    /// Compares the new events with what Kafka holds this often, such as 1h, and sets the condition Verified.
    /// The relay then needs Read on its topics. Unset: only an OutboxTask does that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify_every: Option<Duration>,
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnGap {
    Recover,
    Halt,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Guarantee {
    #[default]
    AtLeastOnce,
    ExactlyOnce,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnBadEvent {
    #[default]
    Halt,
    DeadLetter,
}
