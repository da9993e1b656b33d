//! `spec.record` with its defaults, some of which depend on the table's columns.

use crate::{Problem, Reason, Template, spec::RecordSpec};

/// Carries the event's id. Nothing overrides it.
pub const ID_HEADER: &str = "id";
/// Marks a record that a recovery or a task may have repeated.
pub const RESEND_HEADER: &str = "outbox-resend";

const DEFAULT_HEADERS: [(&str, &str); 2] =
    [("eventType", "event_type"), ("traceparent", "traceparent")];

/// Which columns go where in a Kafka record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub topic: Template,
    pub id: Template,
    pub key: Option<Template>,
    pub value_column: String,
    pub headers: Vec<(String, Template)>,
    pub headers_column: Option<String>,
}

impl Layout {
    /// Fails only on what the spec says; `has_column` decides which optional defaults apply.
    pub fn resolve(spec: &RecordSpec, has_column: impl Fn(&str) -> bool) -> Result<Self, Problem> {
        let template = |field: &str, text: &str| {
            Template::parse(text).map_err(|why| Problem::invalid(&format!("record.{field}"), why))
        };
        let required = |field: &str, given: &Option<String>, default: &str| match given.as_deref() {
            Some("") => Err(Problem::invalid(&format!("record.{field}"), "it may not be empty")),
            given => Ok(given.unwrap_or(default).to_owned()),
        };
        let headers: Vec<(String, String)> = match &spec.headers {
            Some(given) => given.clone().into_iter().collect(),
            None => DEFAULT_HEADERS
                .into_iter()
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
        Ok(Self {
            topic: template("topic", &required("topic", &spec.topic, "events.$(aggregate_type)")?)?,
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
        })
    }

    /// Each column that a record is made of, after the field that names it.
    pub fn columns(&self) -> Vec<(&'static str, &str)> {
        let templates = [("topic", &self.topic), ("id", &self.id)]
            .into_iter()
            .chain(self.key.iter().map(|key| ("key", key)))
            .chain(self.headers.iter().map(|(_, template)| ("headers", template)));
        templates
            .flat_map(|(field, template)| template.columns().map(move |column| (field, column)))
            .chain([("valueColumn", self.value_column.as_str())])
            .chain(self.headers_column.as_deref().map(|column| ("headersColumn", column)))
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

    /// The same layout as a spec that leaves nothing to defaults, for status.
    pub fn to_spec(&self) -> RecordSpec {
        RecordSpec {
            topic: Some(self.topic.to_string()),
            id: Some(self.id.to_string()),
            key: Some(self.key.as_ref().map(Template::to_string).unwrap_or_default()),
            value_column: Some(self.value_column.clone()),
            headers: Some(self.headers.iter().map(|(n, t)| (n.clone(), t.to_string())).collect()),
            headers_column: Some(self.headers_column.clone().unwrap_or_default()),
            debezium: None,
        }
    }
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
    fn the_id_header_cannot_be_overridden() {
        let problem = resolve(json!({"headers": {"id": "x"}}), &[]).unwrap_err();
        assert!(problem.cause.contains(r#""id" is reserved"#));
    }
}
