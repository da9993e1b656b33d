use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Problem;

const ALONE: &str = "debezium takes the place of all other fields of record";

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("!has(self.debezium) || !(has(self.topic) || has(self.id) || has(self.key) || has(self.valueColumn) || has(self.headers) || has(self.headersColumn) || has(self.timestampColumn) || has(self.kafkaPartitionColumn) || has(self.format) || has(self.schema))").message(ALONE))]
#[serde(rename_all = "camelCase")]
pub struct RecordSpec {
    /// The topic. Unset: events.$(aggregate_type).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub topic: Option<String>,
    /// The event's id, sent as the header "id", by which consumers recognise a repeat. Unset: $(id).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub id: Option<String>,
    /// The key, which decides the partition and so the order. Unset: $(aggregate_id). "" or a NULL sends no key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub key: Option<String>,
    /// The column that is the record's value. Unset: payload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub value_column: Option<String>,
    /// Headers by name; a NULL sends none. Unset: eventType from event_type and traceparent from
    /// traceparent, where the table has those columns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxProperties" = 64))]
    pub headers: Option<BTreeMap<String, String>>,
    /// A column with a JSON object, each member of which is a header unless headers gave one of that name.
    /// Unset: headers, where the table has it. "" turns it off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub headers_column: Option<String>,
    /// The column that is the record's timestamp: timestamptz, timestamp in UTC, or bigint milliseconds
    /// since 1970. Unset, or for a NULL: the commit time, and the present when the table is read again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub timestamp_column: Option<String>,
    /// An integer column that is the record's partition. Unset, or for a NULL: the key decides.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub kafka_partition_column: Option<String>,
    /// Raw, or CloudEvents, which adds the headers of CloudEvents 1.0 in binary mode. Unset: Raw.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<Format>,
    /// Encodes the value, which must be JSON, with a schema of kafka.schemaRegistry: Avro, Protobuf or JSON
    /// Schema, in Confluent's framing. Unset: the value is sent as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<SchemaSpec>,
    /// Instead of all other fields: the properties of a Debezium connector that decide its records, such
    /// as transforms.* and value.converter, under their own names. kubectl-outbox import writes them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxProperties" = 128))]
    pub debezium: Option<BTreeMap<String, String>>,
}

impl RecordSpec {
    /// The properties of `debezium`, if it is set.
    pub fn debezium(&self) -> Result<Option<&BTreeMap<String, String>>, Problem> {
        let Some(properties) = &self.debezium else { return Ok(None) };
        if (Self { debezium: None, ..self.clone() }) != Self::default() {
            return Err(Problem::invalid("record", ALONE));
        }
        Ok(Some(properties))
    }

    /// `schema.version`, if that is a number.
    pub fn pinned_version(&self) -> Result<Option<u32>, Problem> {
        let number = match self.schema.as_ref().and_then(|schema| schema.version.as_ref()) {
            None => return Ok(None),
            Some(IntOrString::String(text)) if text == "latest" => return Ok(None),
            Some(IntOrString::String(text)) => text.parse().unwrap_or(0),
            Some(IntOrString::Int(number)) => *number,
        };
        match number {
            1.. => Ok(Some(number.unsigned_abs())),
            _ => Err(Problem::invalid(
                "record.schema.version",
                "it must be latest, or a number from 1 up",
            )),
        }
    }
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SchemaSpec {
    /// The subject, as a template. Unset: the topic and -value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub subject: Option<String>,
    /// The number of a version, or latest, which follows new versions within a minute. Unset: latest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("minimum" = 1, "pattern" = "^(latest|[1-9][0-9]*)$"))]
    pub version: Option<IntOrString>,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    #[default]
    Raw,
    CloudEvents,
}
