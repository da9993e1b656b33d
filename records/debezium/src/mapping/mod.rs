//! `record.debezium`: the properties that decide what Debezium's outbox router puts on the wire.
//!
//! Each property is followed, listed as having no effect, or refused by name.

mod converter;
mod java_regex;
mod kind;
mod properties;
mod rewrite;
mod transforms;
mod types;

use std::collections::BTreeMap;

use outbox_crds::{Problem, Reason, TableName, spec::RecordSpec};
use properties::Properties;

pub use converter::Converter;
pub use kind::{ColumnType, Kind};
pub use rewrite::Rewrite;
pub use transforms::{Place, Router};
pub use types::{BinaryMode, DecimalMode, Modes, TimeMode};

/// Properties of these names, and all below them.
const FAMILIES: [&str; 8] = [
    "transforms",
    "predicates",
    "key.converter",
    "value.converter",
    "header.converter",
    "column",
    "converters",
    "post.processors",
];

const SINGLES: [&str; 14] = [
    "topic.prefix",
    "topic.delimiter",
    "topic.naming.strategy",
    "decimal.handling.mode",
    "time.precision.mode",
    "binary.handling.mode",
    "interval.handling.mode",
    "hstore.handling.mode",
    "money.fraction.digits",
    "include.unknown.datatypes",
    "schema.name.adjustment.mode",
    "field.name.adjustment.mode",
    "datatype.propagate.source.type",
    "extended.headers.enabled",
];

/// Whether a connector's property belongs in `record.debezium`. [`Mapping::parse`] may still refuse it.
pub fn is_mapping_key(key: &str) -> bool {
    let is_in = |family: &&str| {
        key.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    SINGLES.contains(&key) || FAMILIES.iter().any(is_in)
}

/// A property that is accepted and changes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inert {
    pub key: String,
    pub why: &'static str,
}

#[derive(Clone, Debug)]
pub struct Mapping {
    pub router: Router,
    pub key_converter: Converter,
    pub value_converter: Converter,
    pub header_converter: Converter,
    pub modes: Modes,
    /// `topic.prefix`, which starts the name of an envelope's schema.
    pub prefix: Option<String>,
    /// `schema.name.adjustment.mode=avro`.
    pub avro_names: bool,
    /// `DecodeLogicalDecodingMessageContent` comes before the router, so logical messages are events too.
    pub decodes_messages: bool,
    /// In the order of their keys.
    pub inert: Vec<Inert>,
}

impl Mapping {
    /// `None` unless `record.debezium` is set.
    pub fn of(record: &RecordSpec) -> Result<Option<Self>, Problem> {
        record.debezium()?.map(Self::parse).transpose()
    }

    pub fn parse(given: &BTreeMap<String, String>) -> Result<Self, Problem> {
        let mut properties = Properties::new(given);
        let prefix = properties.text("topic.prefix");
        let (router, decodes_messages) = transforms::parse(&mut properties, prefix)?;
        let mut mapping = Self {
            router,
            key_converter: Converter::parse(&mut properties, "key.converter")?,
            value_converter: Converter::parse(&mut properties, "value.converter")?,
            header_converter: Converter::parse(&mut properties, "header.converter")?,
            modes: Modes::parse(&mut properties)?,
            prefix: prefix.map(str::to_owned),
            avro_names: properties
                .choice("schema.name.adjustment.mode", &[("none", false), ("avro", true)])?,
            decodes_messages,
            inert: Vec::new(),
        };
        mapping.refuse_what_cannot_be_written()?;
        mapping.take_the_rest(&mut properties)?;
        mapping.inert = properties.finish()?;
        Ok(mapping)
    }

    fn refuse_what_cannot_be_written(&self) -> Result<(), Problem> {
        let router = &self.router;
        let is_json = matches!(self.value_converter.delegate(), Converter::Json { .. });
        let structured = [
            (router.has_envelope(), "table.fields.additional.placement"),
            // A raw converter fails on text, and expansion leaves bytes alone.
            (
                router.expands && *self.value_converter.delegate() == Converter::String,
                "table.expand.json.payload",
            ),
        ];
        if let Some((_, option)) = structured.into_iter().find(|(is_set, _)| *is_set && !is_json) {
            return Err(refuse(
                &router.key(option),
                "it makes the value a structure, which only JsonConverter writes as JSON; \
                 StringConverter gives Java's debug text, Struct{...}",
                "Set value.converter to org.apache.kafka.connect.json.JsonConverter and \
                 value.converter.schemas.enable to false, or remove the property.",
            ));
        }
        let names_envelope = router.has_envelope() && self.value_converter.has_schemas();
        if self.prefix.is_none() && (names_envelope || router.condition.is_some()) {
            return Err(refuse(
                "topic.prefix",
                "it is missing, and a predicate or the name of the envelope's schema depends on it",
                "Copy it from the connector.",
            ));
        }
        Ok(())
    }

    fn take_the_rest(&self, properties: &mut Properties<'_>) -> Result<(), Problem> {
        properties.choice("field.name.adjustment.mode", &[("none", ())])?;
        properties.choice("topic.delimiter", &[(".", ())])?;
        properties.choice(
            "topic.naming.strategy",
            &[("io.debezium.schema.SchemaTopicNamingStrategy", ())],
        )?;
        properties.ignore("extended.headers.enabled", "no __debezium.context header is sent");
        for key in ["include.unknown.datatypes", "hstore.handling.mode", "money.fraction.digits"] {
            properties.ignore(key, "a column of such a type is refused if a record needs it");
        }
        // Otherwise the lists decide which placements are left out.
        if !self.router.ignores_missing {
            for key in ["column.include.list", "column.exclude.list"] {
                properties.ignore(key, "only the columns that the router names are sent");
            }
        }
        Ok(())
    }

    /// Fails if a predicate keeps the rows of `table` from the router.
    pub fn require_routed(&self, table: &TableName) -> Result<(), Problem> {
        let (Some(condition), Some(prefix)) = (&self.router.condition, &self.prefix) else {
            return Ok(());
        };
        let topic = format!("{prefix}.{}.{}", table.schema.as_str(), table.name.as_str());
        if condition.holds_for(&topic) {
            return Ok(());
        }
        Err(refuse(
            &self.router.key("predicate"),
            format!("it keeps {topic:?} from the router, and plain change events are not sent"),
            "Correct outbox.table, or remove the predicate.",
        ))
    }

    /// Each column that must exist, after the property that names it.
    pub fn columns(&self) -> Vec<(String, &str)> {
        let router = &self.router;
        let placed = router.placements.iter().filter(|_| !router.ignores_missing);
        [
            ("table.field.event.id", Some(&router.id)),
            ("route.by.field", Some(&router.route)),
            ("table.field.event.key", Some(&router.key)),
            ("table.field.event.payload", Some(&router.payload)),
            ("table.field.event.timestamp", router.timestamp.as_ref()),
            ("table.field.event.schema.version", router.version.as_ref()),
        ]
        .into_iter()
        .chain(placed.map(|placed| ("table.fields.additional.placement", Some(&placed.column))))
        .filter_map(|(option, column)| Some((router.key(option), column?.as_str())))
        .collect()
    }

    /// Names the first column that is needed and not among `columns`.
    pub fn require(&self, columns: &[&str]) -> Result<(), Problem> {
        match self.columns().into_iter().find(|(_, column)| !columns.contains(column)) {
            None => Ok(()),
            Some((key, column)) => Err(Problem::new(
                Reason::ColumnMissing,
                format!(
                    "{key} in record.debezium needs the column {column:?}, and the table \
                     replicates {columns:?}"
                ),
            )),
        }
    }
}

fn refuse(key: &str, why: impl std::fmt::Display, remedy: &str) -> Problem {
    Problem::invalid("record.debezium", format!("{}: {why}", key.escape_debug()))
        .with_remedy(remedy)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use outbox_crds::spec::RecordSpec;

    fn properties(more: Value) -> BTreeMap<String, String> {
        let base = json!({"transforms": "o", "transforms.o.type": "EventRouter",
            "key.converter": "StringConverter", "value.converter": "StringConverter"});
        [base, more].into_iter().flat_map(from_json::<BTreeMap<_, _>>).collect()
    }

    fn from_json<T: serde::de::DeserializeOwned>(json: Value) -> T {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn what_has_no_effect_is_listed() {
        let inert = [
            "extended.headers.enabled",
            "transforms.o.table.field.event.type",
            "transforms.o.tracing.span.context.field",
            "transforms.unlisted.type",
            "value.converter.schemas.enable",
        ];
        let given = properties(inert.into_iter().map(|key| (key, "x")).collect());
        assert!(given.keys().all(|key| is_mapping_key(key)) && !is_mapping_key("columnist"));
        let found = Mapping::parse(&given).unwrap().inert;
        assert_eq!(Vec::from_iter(found.iter().map(|it| &it.key)), inert);
    }

    #[test]
    fn a_predicate_must_let_the_outbox_reach_the_router() {
        let routes = |pattern: &str, negate: &str| {
            let given = properties(json!({"topic.prefix": "shop", "predicates": "p",
                "predicates.p.type": "TopicNameMatches", "predicates.p.pattern": pattern,
                "transforms.o.predicate": "p", "transforms.o.negate": negate}));
            let table = TableName::parse("outbox").unwrap();
            Mapping::parse(&given).unwrap().require_routed(&table).is_ok()
        };
        assert!(routes(r"shop\.public\..*", "false") && routes("__debezium-heartbeat.*", "true"));
        assert!(!routes("outbox", "false") && !routes(".*", "true"));
    }

    #[test]
    fn an_older_option_is_refused_until_its_successor_is_set() {
        for (old, value, new, same) in [
            (
                "table.fields.additional.error.on.missing",
                "false",
                "table.field.additional.missing",
                "ignore",
            ),
            ("table.field.event.payload.id", "k", "table.field.event.key", "k"),
        ] {
            let mut given = properties(json!({format!("transforms.o.{old}"): value}));
            let message = Mapping::parse(&given).unwrap_err().message();
            assert!(message.contains(old) && message.contains(new), "{message}");
            given.insert(format!("transforms.o.{new}"), same.into());
            assert!(Mapping::parse(&given).is_ok());
        }
    }

    #[test]
    fn a_predicate_must_let_messages_reach_the_decoder() {
        let decodes = |pattern: &str| {
            let given = properties(json!({"topic.prefix": "shop", "predicates": "p",
                "predicates.p.type": "TopicNameMatches", "predicates.p.pattern": pattern,
                "transforms": "d,o", "transforms.d.predicate": "p",
                "transforms.d.type": "DecodeLogicalDecodingMessageContent"}));
            Mapping::parse(&given).ok().map(|mapping| mapping.decodes_messages)
        };
        assert_eq!([decodes("shop.message"), decodes("shop.public.*")], [Some(true), None]);
    }

    #[test]
    fn the_expressions_of_a_mapping_share_one_limit() {
        let routers = |count: usize| {
            let aliases = Vec::from_iter((0..count).map(|n| format!("r{n}")));
            let mut given = properties(json!({"transforms": format!("o,{}", aliases.join(","))}));
            let options = [("type", "RegexRouter"), ("regex", ".{1,249}"), ("replacement", "$0")];
            for alias in aliases {
                given.extend(
                    options.map(|(key, it)| (format!("transforms.{alias}.{key}"), it.into())),
                );
            }
            Mapping::parse(&given).map(drop).map_err(|problem| problem.cause)
        };
        assert_eq!(routers(3), Ok(()));
        assert!(routers(4).unwrap_err().contains("too large once their repeats are written out"));
    }

    #[test]
    fn it_stands_alone_in_record() {
        let spec: RecordSpec = from_json(json!({"key": "", "debezium": properties(json!({}))}));
        assert!(
            Mapping::of(&spec).unwrap_err().cause.contains("takes the place of all other fields")
        );
    }
}
