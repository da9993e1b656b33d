use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Duration;

pub(crate) const NO_SOURCE: &str =
    "give table, messagePrefix or both, or their lists tables and messagePrefixes";
pub(crate) const NEEDS_TABLE: &str =
    "create, timeColumn, orderColumn, retention and partitions need a table";
pub(crate) const TABLE_OR_TABLES: &str = "give table or tables, and not both";
pub(crate) const PREFIX_OR_PREFIXES: &str = "give messagePrefix or messagePrefixes, and not both";

// The rule for the table sits here, because one on the field is bypassed by unsetting it.
#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(
    validation = Rule::new("(has(self.table) || has(self.tables)) == (has(oldSelf.table) || has(oldSelf.tables)) && (!has(self.table) || has(oldSelf.table))").message("table may be changed, or give way to tables, and is neither added nor removed"),
    validation = Rule::new("has(self.table) || has(self.tables) || has(self.messagePrefix) || has(self.messagePrefixes)").message(NO_SOURCE),
    validation = Rule::new("has(self.table) || has(self.tables) || !(self.create || has(self.timeColumn) || has(self.orderColumn) || has(self.retention) || has(self.partitions))").message(NEEDS_TABLE),
    validation = Rule::new("!(has(self.table) && has(self.tables))").message(TABLE_OR_TABLES),
    validation = Rule::new("!(has(self.messagePrefix) && has(self.messagePrefixes))").message(PREFIX_OR_PREFIXES),
)]
#[serde(rename_all = "camelCase")]
pub struct OutboxSpec {
    /// The table, in public unless written as schema.table. Case matters. Change it to follow a table that was
    /// renamed or moved: any other table is a gap. tables may take its place. With neither, the events are logical messages alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 260))]
    pub table: Option<String>,
    /// Instead of table: names, or patterns in which * stands for any text, such as tenant_*.outbox. It may be
    /// changed. A table that comes to match is streamed with all of its rows. Up to 2000 tables may match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 2000), inner(length(min = 1, max = 260)))]
    pub tables: Option<Vec<String>>,
    /// Also publishes the transactional messages of pg_logical_emit_message that have exactly this prefix.
    /// Each is a JSON object whose members act as columns. Any role that can connect can emit one.
    /// No table holds them, so a gap always halts the pipeline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub message_prefix: Option<String>,
    /// Instead of messagePrefix: prefixes, or patterns in which * stands for any text. It may be changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64), inner(length(min = 1, max = 255)))]
    pub message_prefixes: Option<Vec<String>>,
    /// Makes the table, partitioned by time, if it does not exist. A table of that shape also gets a journal.
    /// With tables, it takes exact names.
    #[serde(default)]
    pub create: bool,
    /// What to do with the rows that are in the table when the first slot is made, or when an edit of tables
    /// brings it in: Publish or Skip.
    /// Unset: Publish if the table was absent or empty when first seen; otherwise the pipeline stalls and asks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub existing_rows: Option<ExistingRows>,
    /// The column that says when a row was written, for partitions and retention.
    /// Unset: created_at, if the table has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub time_column: Option<String>,
    /// The column that orders rows when the table is read again. Unset: seq, or else timeColumn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub order_column: Option<String>,
    /// Removes rows older than this, such as 3d, once every pipeline on the table has delivered them.
    /// Unset: keeps everything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Duration>,
    /// Makes partitions ahead of time, on a table that is partitioned by range of timeColumn.
    /// Unset: daily with create, else none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<PartitionsSpec>,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionsSpec {
    /// What one partition spans, in UTC: Day or Hour.
    #[serde(default)]
    pub interval: Interval,
    /// How far ahead partitions are made: at least one interval, and at most 1000. Unset: 7d.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ahead: Option<Duration>,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interval {
    #[default]
    Day,
    Hour,
}

#[derive(JsonSchema, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExistingRows {
    Publish,
    Skip,
}
