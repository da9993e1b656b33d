//! `spec.record` with its defaults, some of which depend on the table's columns.

use outbox_crds::{
    ID_HEADER, Problem, RESEND_HEADER, Reason,
    spec::{Format, RecordSpec, SchemaSpec},
};

use outbox_model::Table;

use crate::{Template, lookalike::Lookalike};

const DEFAULT_HEADERS: [(&str, &str); 2] =
    [("eventType", "event_type"), ("traceparent", "traceparent")];

/// Text that looks like a reference to one of these is a mistake even where no table says so.
const DEFAULT_COLUMNS: [&str; 4] = ["id", "aggregate_type", "aggregate_id", "event_type"];

/// The CloudEvents attributes that come from `id`, `timestampColumn` and the format itself.
const DERIVED_ATTRIBUTES: [&str; 3] = ["id", "time", "specversion"];

/// The fields that take only some types: their `typname`s, and the same in words.
const TYPED_FIELDS: [(&str, &[&str], &str); 3] = [
    (
        "headersColumn",
        &["json", "jsonb", "text", "varchar", "bpchar", "citext", "bytea"],
        "json, jsonb or text",
    ),
    ("timestampColumn", &["timestamptz", "timestamp", "int8"], "timestamptz, timestamp or bigint"),
    ("kafkaPartitionColumn", &["int2", "int4", "int8"], "smallint, integer or bigint"),
];

/// Which columns go where in a Kafka record.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub topic: Template,
    pub id: Template,
    pub key: Option<Template>,
    pub value_column: String,
    pub headers: Vec<(String, Template)>,
    pub headers_column: Option<String>,
    pub timestamp_column: Option<String>,
    pub partition_column: Option<String>,
    pub format: Format,
    /// With the template of its subject.
    pub schema: Option<(SchemaSpec, Template)>,
    lookalikes: Vec<Lookalike>,
}

impl Layout {
    /// Fails only on what the spec says; `has_column` decides which optional defaults apply.
    pub fn resolve(spec: &RecordSpec, has_column: impl Fn(&str) -> bool) -> Result<Self, Problem> {
        let mut lookalikes = Vec::new();
        let mut template = |field: &'static str, text: &str| {
            lookalikes.extend(Lookalike::all(field, text));
            Template::parse(text).map_err(|why| Problem::invalid(&format!("record.{field}"), why))
        };
        let required = |field: &str, given: &Option<String>, default: &str| match given.as_deref() {
            Some("") => Err(Problem::invalid(&format!("record.{field}"), "it may not be empty")),
            given => Ok(given.unwrap_or(default).to_owned()),
        };
        let optional = |given: &Option<String>| given.clone().filter(|name| !name.is_empty());
        let format = spec.format.unwrap_or_default();
        let topic = required("topic", &spec.topic, "events.$(aggregate_type)")?;
        let mut headers: Vec<(String, String)> = match &spec.headers {
            Some(given) => given.clone().into_iter().collect(),
            None => DEFAULT_HEADERS
                .into_iter()
                .filter(|(name, _)| format == Format::Raw || *name != "eventType")
                .filter(|(_, column)| has_column(column))
                .map(|(name, column)| (name.to_owned(), format!("$({column})")))
                .collect(),
        };
        if let Some((name, _)) =
            headers.iter().find(|(name, _)| ["", ID_HEADER, RESEND_HEADER].contains(&name.as_str()))
        {
            return Err(Problem::invalid(
                "record.headers",
                format!("the name {name:?} is reserved"),
            ));
        }
        if format == Format::CloudEvents {
            complete_attributes(&mut headers, &topic)?;
        }
        let schema = spec.schema.as_ref().map(|schema| {
            let subject = required("schema.subject", &schema.subject, &format!("{topic}-value"))?;
            Ok::<_, Problem>((schema.clone(), subject))
        });
        let layout = Self {
            topic: template("topic", &topic)?,
            id: template("id", &required("id", &spec.id, "$(id)")?)?,
            key: match spec.key.as_deref().unwrap_or("$(aggregate_id)") {
                "" => None,
                key => Some(template("key", key)?),
            },
            value_column: required("valueColumn", &spec.value_column, "payload")?,
            headers: headers
                .into_iter()
                .map(|(name, text)| Ok((name, template("headers", &text)?)))
                .collect::<Result<_, Problem>>()?,
            headers_column: match spec.headers_column.as_deref() {
                None => has_column("headers").then(|| "headers".to_owned()),
                Some("") => None,
                Some(column) => Some(column.to_owned()),
            },
            timestamp_column: optional(&spec.timestamp_column),
            partition_column: optional(&spec.kafka_partition_column),
            format,
            schema: match schema.transpose()? {
                Some((schema, subject)) => Some((schema, template("schema.subject", &subject)?)),
                None => None,
            },
            lookalikes,
        };
        layout.refuse_lookalikes(|name| DEFAULT_COLUMNS.contains(&name))?;
        if !layout.id.varies_by_row() {
            let why =
                "it names no column, so consumers would take every event for a repeat of the first";
            return Err(Problem::invalid("record.id", why)
                .with_remedy("Write $(column), with a column that tells the events apart."));
        }
        Ok(layout)
    }

    /// For the rows of `table`.
    pub fn bound_to(mut self, table: &Table) -> Self {
        let headers = self.headers.iter_mut().map(|(_, template)| template);
        let optional = self.key.iter_mut().chain(self.schema.as_mut().map(|(_, subject)| subject));
        for template in [&mut self.topic, &mut self.id].into_iter().chain(optional).chain(headers) {
            template.bind(&table.name, |name| table.column(name).is_some());
        }
        self
    }

    /// Names the first text that was surely meant as a reference, since it has the name of a column.
    pub fn refuse_lookalikes(&self, has_column: impl Fn(&str) -> bool) -> Result<(), Problem> {
        let mistake = self.lookalikes.iter().find(|found| has_column(&found.name));
        mistake.map_or(Ok(()), |mistake| Err(mistake.problem()))
    }

    /// Each column that a record is made of, after the field that names it.
    pub fn columns(&self) -> Vec<(&'static str, &str)> {
        let templates = [("topic", &self.topic), ("id", &self.id)]
            .into_iter()
            .chain(self.key.iter().map(|key| ("key", key)))
            .chain(self.schema.iter().map(|(_, subject)| ("schema.subject", subject)))
            .chain(self.headers.iter().map(|(_, template)| ("headers", template)));
        templates
            .flat_map(|(field, template)| template.columns().map(move |column| (field, column)))
            .chain([("valueColumn", self.value_column.as_str())])
            .chain(self.headers_column.as_deref().map(|column| ("headersColumn", column)))
            .chain(self.timestamp_column.as_deref().map(|column| ("timestampColumn", column)))
            .chain(self.partition_column.as_deref().map(|column| ("kafkaPartitionColumn", column)))
            .collect()
    }

    /// Names the first column that is needed and not among `columns`.
    pub fn require(&self, columns: &[&str]) -> Result<(), Problem> {
        match self.columns().into_iter().find(|(_, column)| !columns.contains(column)) {
            None => Ok(()),
            Some((field, column)) => Err(Problem::new(
                Reason::ColumnMissing,
                format!(
                    "record.{field} needs the column {column:?}, and the table has {columns:?}"
                ),
            )),
        }
    }

    /// Names the first column whose type, given by `type_of` as a `typname`, its field cannot use.
    pub fn require_types<'a>(
        &self,
        type_of: impl Fn(&str) -> Option<&'a str>,
    ) -> Result<(), Problem> {
        for (field, column) in self.columns() {
            if let Some((_, usable, words)) = TYPED_FIELDS.iter().find(|(name, ..)| *name == field)
                && let Some(found) = type_of(column).filter(|found| !usable.contains(found))
            {
                let cause =
                    format!("record.{field} takes {words}, and the column {column:?} is {found}");
                return Err(Problem::new(Reason::ColumnUnsupported, cause));
            }
        }
        Ok(())
    }

    /// The same layout as a spec that leaves nothing to defaults, for status.
    pub fn to_spec(&self) -> RecordSpec {
        RecordSpec {
            topic: Some(self.topic.to_string()),
            id: Some(self.id.to_string()),
            key: Some(self.key.as_ref().map(Template::to_string).unwrap_or_default()),
            value_column: Some(self.value_column.clone()),
            headers: Some(self.headers.iter().map(|(n, t)| (n.clone(), t.to_string())).collect()),
            headers_column: Some(self.headers_column.clone().unwrap_or_default()),
            timestamp_column: self.timestamp_column.clone(),
            kafka_partition_column: self.partition_column.clone(),
            format: (self.format != Format::Raw).then_some(self.format),
            schema: self.schema.as_ref().map(|(schema, subject)| SchemaSpec {
                subject: Some(subject.to_string()),
                ..schema.clone()
            }),
            debezium: None,
        }
    }
}

/// Checks the CloudEvents attributes among `headers`, and adds the required ones that are not there.
fn complete_attributes(headers: &mut Vec<(String, String)>, topic: &str) -> Result<(), Problem> {
    for (name, text) in headers.iter() {
        let Some(attribute) = name.strip_prefix("ce_") else { continue };
        let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
        let why = if DERIVED_ATTRIBUTES.contains(&attribute) {
            "is reserved; ce_id comes from record.id, and ce_time from record.timestampColumn"
        } else if attribute.is_empty() || attribute == "data" || !attribute.bytes().all(is_plain) {
            "is no CloudEvents attribute, whose name is of a-z and 0-9, and is not data"
        } else if text.is_empty() {
            "may not be empty"
        } else {
            continue;
        };
        return Err(Problem::invalid("record.headers", format!("{name:?} {why}")));
    }
    for (name, text) in [("ce_source", format!("/{topic}")), ("ce_type", "$(event_type)".into())] {
        if !headers.iter().any(|(given, _)| given == name) {
            headers.push((name.into(), text));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn resolve(spec: serde_json::Value, columns: &[&str]) -> Result<Layout, Problem> {
        Layout::resolve(&serde_json::from_value(spec).unwrap(), |name| columns.contains(&name))
    }

    #[test]
    fn optional_defaults_apply_only_where_the_column_exists() {
        let layout = resolve(json!({}), &["event_type"]).unwrap();
        assert_eq!(
            serde_json::to_value(layout.to_spec()).unwrap(),
            json!({"topic": "events.$(aggregate_type)", "id": "$(id)", "key": "$(aggregate_id)",
                "valueColumn": "payload", "headers": {"eventType": "$(event_type)"}, "headersColumn": ""})
        );
    }

    #[test]
    fn a_missing_column_is_named_with_its_field() {
        let columns = ["id", "aggregate_type", "payload"];
        let problem = resolve(json!({}), &columns).unwrap().require(&columns).unwrap_err();
        assert!(problem.cause.starts_with(r#"record.key needs the column "aggregate_id""#));
        assert_eq!(resolve(json!({"key": ""}), &columns).unwrap().require(&columns), Ok(()));
    }

    #[test]
    fn cloudevents_get_a_source_and_a_type_and_only_sound_attributes() {
        let with = |headers| {
            resolve(json!({"format": "CloudEvents", "headers": headers}), &["event_type"])
        };
        assert_eq!(
            json!(with(json!(null)).unwrap().to_spec().headers),
            json!({"ce_source": "/events.$(aggregate_type)", "ce_type": "$(event_type)"})
        );
        for (name, text) in [("ce_time", "x"), ("ce_Tenant", "x"), ("ce_type", "")] {
            assert!(with(json!({name: text})).unwrap_err().cause.contains(name));
        }
    }

    #[test]
    fn a_reference_in_another_spelling_is_refused_in_every_field() {
        for text in
            ["${aggregate_id}", "a.{{ aggregate_id }}", "{{.aggregate_id}}", "a-$aggregate_id"]
        {
            for (field, value) in [
                ("topic", json!(text)),
                ("id", json!(text)),
                ("key", json!(text)),
                ("headers", json!({"a": text})),
            ] {
                let message = resolve(json!({field: value}), &[]).unwrap_err().message();
                assert!(message.contains(&format!("record.{field}")), "{message}");
                assert!(message.contains("$(aggregate_id)"), "{message}");
            }
        }
    }

    #[test]
    fn a_key_that_spells_a_column_of_the_table_is_refused() {
        for key in ["tenant", ":tenant", "(tenant)", "<tenant>", "{tenant}-$(id)", "$tenant"] {
            let layout = resolve(json!({"key": key}), &[]).unwrap();
            assert_eq!(layout.refuse_lookalikes(|name| name == "other"), Ok(()));
            let problem = layout.refuse_lookalikes(|name| name == "tenant").unwrap_err();
            assert!(problem.message().contains("$(tenant)"), "{key}");
        }
    }

    #[test]
    fn text_that_only_mentions_a_column_stays_text() {
        let headers =
            json!({"by": "aggregate_id", "route": "/orders/{id}", "json": r#"{"id":{"id":1}}"#});
        for key in ["id=$(id)", "id$(id)", "$${id}", "$$id", "$identity", "all-id"] {
            let layout = resolve(json!({"topic": "id", "key": key, "headers": headers}), &[]);
            assert_eq!(layout.map(drop), Ok(()), "{key}");
        }
    }

    #[test]
    fn a_constant_id_is_refused() {
        for id in ["order", "$(@schema).$(@table)"] {
            let problem = resolve(json!({"id": id}), &[]).unwrap_err();
            assert!(
                problem.cause.contains("record.id") && problem.cause.contains("names no column")
            );
        }
    }

    #[test]
    fn the_id_header_cannot_be_overridden() {
        let problem = resolve(json!({"headers": {"id": "x"}}), &[]).unwrap_err();
        assert!(problem.cause.contains(r#""id" is reserved"#));
    }
}
