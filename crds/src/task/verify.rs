//! The task that compares the tables with Kafka.

use jiff::Timestamp;
use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use super::BACKWARDS;
use crate::{Problem, TableName};

const FROM_OR_ID: &str = "give from, id or both";

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(
    validation = Rule::new("has(self.from) || has(self.id)").message(FROM_OR_ID),
    validation = Rule::new("!has(self.from) || !has(self.to) || self.from < self.to").message(BACKWARDS)
)]
pub struct Verify {
    /// The earliest value of outbox.timeColumn to check, such as 2026-03-01T08:00:00Z. With id it may be
    /// unset, and then all rows are searched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub from: Option<Timestamp>,
    /// Only events from before this are checked. Unset: the time at which the task is recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub to: Option<Timestamp>,
    /// Only the events with this record key. With record.debezium, the text of the key's column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub key: Option<String>,
    /// Only the event with this id. The result says where its record is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub id: Option<String>,
    /// Only the events of this table, written as in outbox.table. Unset: those of every streamed table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 260))]
    pub table: Option<String>,
    /// Sends the missing events again, with the header outbox-resend: repair. An event that was withheld
    /// on purpose is sent only if id names it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repair: bool,
}

impl Verify {
    /// What the schema checks, for where there is no API server, and what it cannot.
    pub fn check(&self) -> Result<(), Problem> {
        let has_nul = |text: &Option<String>| text.as_ref().is_some_and(|text| text.contains('\0'));
        let (field, why) = if self.from.is_none() && self.id.is_none() {
            ("verify", FROM_OR_ID)
        } else if self.from.zip(self.to).is_some_and(|(from, to)| to <= from) {
            ("verify", BACKWARDS)
        } else if has_nul(&self.key) {
            ("verify.key", "it may hold no NUL")
        } else if has_nul(&self.id) || self.id.as_deref() == Some("") {
            ("verify.id", "it may not be empty, or hold a NUL")
        } else if self.table.as_deref().is_some_and(|name| TableName::parse(name).is_err()) {
            ("verify.table", "write it as table or schema.table")
        } else {
            return Ok(());
        };
        Err(Problem::invalid(field, why).with_remedy("Correct the task, and create it again."))
    }
}
