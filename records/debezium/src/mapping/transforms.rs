//! The chain of transforms: the outbox router, and the few that may stand around it.

use outbox_crds::Problem;

use super::{Properties, Rewrite, java_regex::JavaRegex, refuse};

const ROUTER: &str = "io.debezium.transforms.outbox.EventRouter";
const DECODER: &str =
    "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent";
const REGEX_ROUTER: &str = "org.apache.kafka.connect.transforms.RegexRouter";
const TOPIC_MATCHES: &str = "org.apache.kafka.connect.transforms.predicates.TopicNameMatches";
const IS_TOMBSTONE: &str = "org.apache.kafka.connect.transforms.predicates.RecordIsTombstone";
const FILTER: &str = "org.apache.kafka.connect.transforms.Filter";

/// Each with its default, today's option, and what to set that to.
const OLDER_OPTIONS: [(&str, &str, &str, &str); 2] = [
    (
        "table.fields.additional.error.on.missing",
        "true",
        "table.field.additional.missing",
        "ignore for false, or error for true",
    ),
    ("table.field.event.payload.id", "aggregateid", "table.field.event.key", "the key's column"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Header,
    Envelope,
    Partition,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub column: String,
    pub place: Place,
    pub alias: String,
}

/// A predicate on the topic that a change has before it is routed.
#[derive(Clone, Debug)]
pub(super) struct Guard {
    pattern: JavaRegex,
    negated: bool,
}

impl Guard {
    pub fn holds_for(&self, topic: &str) -> bool {
        self.pattern.matches(topic).is_ok_and(|matches| matches != self.negated)
    }
}

/// The options of `EventRouter`. The texts are names of columns.
#[derive(Clone, Debug)]
pub struct Router {
    alias: String,
    pub id: String,
    pub key: String,
    pub payload: String,
    pub route: String,
    pub timestamp: Option<String>,
    /// Gives the version of the envelope's schema.
    pub version: Option<String>,
    pub placements: Vec<Placement>,
    pub ignores_missing: bool,
    /// From the route to the topic: the router's own, then each `RegexRouter` after it.
    pub rewrites: Vec<Rewrite>,
    pub tombstones: bool,
    pub expands: bool,
    pub keeps_nulls: bool,
    pub keeps_empty_arrays: bool,
    /// Like `keeps_nulls`, for the members of a logical message.
    pub keeps_message_nulls: bool,
    pub(super) condition: Option<Guard>,
}

enum Predicate {
    Topic(Box<Guard>),
    Tombstone { negated: bool },
}

impl Predicate {
    fn holds_for_messages(&self, prefix: Option<&str>) -> bool {
        match self {
            Self::Topic(condition) => {
                prefix.is_some_and(|prefix| condition.holds_for(&format!("{prefix}.message")))
            }
            Self::Tombstone { negated } => *negated,
        }
    }
}

/// Connect takes a class by its simple name too.
fn is_class(given: &str, class: &str) -> bool {
    given == class || class.rsplit('.').next() == Some(given)
}

/// The router, and whether logical messages reach it.
pub(super) fn parse(
    properties: &mut Properties<'_>,
    prefix: Option<&str>,
) -> Result<(Router, bool), Problem> {
    let (mut router, mut message_nulls) = (None::<Router>, None);
    let aliases = properties.list("transforms");
    let predicates = Predicates::read(properties);
    for alias in aliases {
        let key = |option: &str| format!("transforms.{alias}.{option}");
        let class = properties.text(&key("type")).ok_or_else(|| {
            refuse(&key("type"), "it is missing", "Name the transform's class, once.")
        })?;
        let predicate = predicates.of(properties, alias)?;
        match (&mut router, predicate) {
            (None, predicate) if is_class(class, ROUTER) => {
                let condition = match predicate {
                    Some(Predicate::Topic(condition)) => Some(*condition),
                    None | Some(Predicate::Tombstone { negated: true }) => None,
                    Some(Predicate::Tombstone { negated: false }) => {
                        let why = "it keeps every event from the router";
                        return Err(refuse(&key("predicate"), why, "Remove it."));
                    }
                };
                router = Some(Router::parse(properties, alias, condition)?);
            }
            (None, predicate)
                if is_class(class, DECODER)
                    && predicate.as_ref().is_none_or(|it| it.holds_for_messages(prefix)) =>
            {
                message_nulls = Some(properties.flag(&key("fields.null.include"), false)?);
            }
            // Before the router, only a DELETE makes a tombstone.
            (None, Some(Predicate::Tombstone { negated: false })) if is_class(class, FILTER) => {}
            (Some(router), None) if is_class(class, REGEX_ROUTER) => {
                let [regex, replacement] = ["regex", "replacement"].map(|option| {
                    let text = properties.text(&key(option));
                    let text = text.ok_or_else(|| refuse(&key(option), "it is missing", "Set it."));
                    text.map(|text| (key(option), text))
                });
                router.rewrites.push(Rewrite::parse(regex?, replacement?, &mut properties.budget)?);
            }
            _ => {
                return Err(refuse(
                    &key("type"),
                    format!("{class:?} is not supported at this place or with this predicate"),
                    "Keep one EventRouter. DecodeLogicalDecodingMessageContent may come before \
                     it, and RegexRouter after it.",
                ));
            }
        }
        properties.ignore_below(&key(""), "the transform has no such option");
    }
    properties.ignore_below("transforms.", "transforms does not list it");
    let mut router = router.ok_or_else(|| {
        refuse(
            "transforms",
            "it lists no outbox router, and plain change events are not sent",
            &format!("List a transform whose type is {ROUTER}."),
        )
    })?;
    router.keeps_message_nulls = message_nulls == Some(true);
    Ok((router, message_nulls.is_some()))
}

/// Name, class and pattern.
struct Predicates<'a>(Vec<(&'a str, &'a str, &'a str)>);

impl<'a> Predicates<'a> {
    fn read(properties: &mut Properties<'a>) -> Self {
        let names = properties.list("predicates");
        let mut read = |name: &str, option: &str| {
            properties.text(&format!("predicates.{name}.{option}")).unwrap_or_default()
        };
        let all = names.into_iter().map(|name| (name, read(name, "type"), read(name, "pattern")));
        let all = Self(all.collect());
        properties.ignore_below("predicates.", "no transform depends on it");
        all
    }

    fn of(
        &self,
        properties: &mut Properties<'_>,
        alias: &str,
    ) -> Result<Option<Predicate>, Problem> {
        let key = format!("transforms.{alias}.predicate");
        let negated = properties.flag(&format!("transforms.{alias}.negate"), false)?;
        let Some(name) = properties.text(&key).filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        match self.0.iter().find(|(found, ..)| *found == name) {
            Some((_, class, pattern)) if is_class(class, TOPIC_MATCHES) => {
                let key = format!("predicates.{name}.pattern");
                let pattern = JavaRegex::new(&key, pattern, &mut properties.budget)?;
                Ok(Some(Predicate::Topic(Box::new(Guard { pattern, negated }))))
            }
            Some((_, class, _)) if is_class(class, IS_TOMBSTONE) => {
                Ok(Some(Predicate::Tombstone { negated }))
            }
            _ => Err(refuse(
                &key,
                format!("predicates lists no TopicNameMatches or RecordIsTombstone named {name:?}"),
                "Correct it, or remove it.",
            )),
        }
    }
}

impl Router {
    fn parse(
        properties: &mut Properties<'_>,
        alias: &str,
        condition: Option<Guard>,
    ) -> Result<Self, Problem> {
        let key = |option: &str| format!("transforms.{alias}.{option}");
        for (option, why) in [
            ("table.field.event.type", "Debezium does not use it either"),
            ("table.op.invalid.behavior", "an UPDATE is always passed over"),
            ("debezium.op.invalid.behavior", "an UPDATE is always passed over"),
        ] {
            properties.ignore(&key(option), why);
        }
        properties.ignore_below(
            &key("tracing."),
            "no span is made; place a column as a header to pass a trace on",
        );
        for (old, default, new, value) in OLDER_OPTIONS {
            if properties.has(&key(new)) {
                properties.ignore(&key(old), "a newer option takes its place");
            } else if properties.text(&key(old)).is_some_and(|given| given != default) {
                let why = "it is an older option, which changes the records where it is still read";
                return Err(refuse(&key(old), why, &format!("Set {} to {value}.", key(new))));
            }
        }
        properties.choice(&key("field.name.adjustment.mode"), &[("none", ())])?;
        let [regex, replacement] = [
            ("route.topic.regex", "(?<routedByValue>.*)"),
            ("route.topic.replacement", "outbox.event.${routedByValue}"),
        ]
        .map(|(option, default)| (key(option), properties.text(&key(option)).unwrap_or(default)));
        let rewrite = Rewrite::parse(regex, replacement, &mut properties.budget)?;
        let mut text = |option: &str, default: &'static str| {
            properties.text(&key(option)).unwrap_or(default).to_owned()
        };
        let given = |column: String| Some(column).filter(|column| !column.is_empty());
        let mut router = Self {
            alias: alias.into(),
            id: text("table.field.event.id", "id"),
            key: text("table.field.event.key", "aggregateid"),
            payload: text("table.field.event.payload", "payload"),
            route: text("route.by.field", "aggregatetype"),
            timestamp: given(text("table.field.event.timestamp", "")),
            version: given(text("table.field.event.schema.version", "")),
            placements: placements(properties, &key("table.fields.additional.placement"))?,
            ignores_missing: properties.choice(
                &key("table.field.additional.missing"),
                &[("error", false), ("ignore", true)],
            )?,
            rewrites: vec![rewrite],
            tombstones: properties.flag(&key("route.tombstone.on.empty.payload"), false)?,
            expands: properties.flag(&key("table.expand.json.payload"), false)?,
            keeps_nulls: properties.choice(
                &key("table.json.payload.null.behavior"),
                &[("ignore", false), ("optional_bytes", true)],
            )?,
            keeps_empty_arrays: properties.choice(
                &key("table.json.payload.empty.array.behavior"),
                &[("ignore", false), ("optional_string", true)],
            )?,
            keeps_message_nulls: false,
            condition,
        };
        if !router.has_envelope() {
            router.version = None;
        }
        Ok(router)
    }

    /// The full name of one of its options.
    pub fn key(&self, option: &str) -> String {
        format!("transforms.{}.{option}", self.alias)
    }

    pub fn has_envelope(&self) -> bool {
        self.placements.iter().any(|placement| placement.place == Place::Envelope)
    }
}

fn placements(properties: &mut Properties<'_>, key: &str) -> Result<Vec<Placement>, Problem> {
    let mut all = Vec::<Placement>::new();
    for item in properties.list(key) {
        let malformed = || {
            let remedy = "Write column:header, column:envelope or column:partition, \
                          with :name after it for another name.";
            refuse(key, format!("{item:?} is not a placement"), remedy)
        };
        let parts: Vec<_> = item.trim_end_matches(':').split(':').map(str::trim).collect();
        let (column, place, alias) = match parts[..] {
            [column, place] if !column.is_empty() => (column, place, column),
            [column, place, alias] if !column.is_empty() => (column, place, alias),
            _ => return Err(malformed()),
        };
        let place = match place.to_ascii_lowercase().as_str() {
            "header" => Place::Header,
            "envelope" => Place::Envelope,
            "partition" => Place::Partition,
            _ => return Err(malformed()),
        };
        let is_taken = alias == "payload"
            || all.iter().any(|other| other.place == Place::Envelope && other.alias == alias);
        if place == Place::Envelope && is_taken {
            let why = format!("the envelope would have two members named {alias:?}");
            return Err(refuse(key, why, "Give one of them another name."));
        }
        all.push(Placement { column: column.into(), place, alias: alias.into() });
    }
    Ok(all)
}
