//! A pipeline with its names resolved and its spec checked.

use std::fmt;

use crate::{
    Identifier, OutboxPipeline, Pattern, Problem, Reason, Reference, SlotName, TableName,
    TablePattern,
    spec::{NEEDS_TABLE, NO_SOURCE, OnGap, PREFIX_OR_PREFIXES, PipelineSpec, TABLE_OR_TABLES},
};

/// How many tables one pipeline streams.
pub const MAX_TABLES: usize = 2000;
/// How many entries of a list may have a star.
const MAX_PATTERNS: usize = 64;

/// Whose a pipeline row is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub namespace: String,
    pub name: String,
    /// Empty without Kubernetes.
    pub uid: String,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// What is known of a pipeline from outside its database. It counts only where that has no row for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Past {
    #[default]
    Unknown,
    /// The row has vanished, and a restore may be about to bring it back.
    HadState,
    /// It begins anew, and may have sent rows of its tables before.
    StartsOver,
}

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub owner: Owner,
    pub slot: SlotName,
    pub publication: Identifier,
    pub state_schema: Identifier,
    /// `outbox.table`, which stands for one table whatever that is called. Another table is a gap.
    pub table: Option<TableName>,
    /// `outbox.table` or `outbox.tables`. Empty where the events are logical messages alone.
    pub tables: Vec<TablePattern>,
    pub spec: PipelineSpec,
    pub past: Past,
}

impl Pipeline {
    /// Checks what the API server would, since a manifest may never have met one, and what it cannot. Whether
    /// `spec.record` makes sense is for `outbox_records::check`.
    pub fn new(resource: &OutboxPipeline) -> Result<Self, Problem> {
        let pipeline = Self::locate(resource)?;
        pipeline.check().map(|()| pipeline)
    }

    /// Resolves the names alone, which is enough to look after the database, and not to run a relay.
    pub fn locate(resource: &OutboxPipeline) -> Result<Self, Problem> {
        let (meta, spec) = (&resource.metadata, &resource.spec);
        let name = meta.name.clone().filter(|name| !name.is_empty());
        let owner = Owner {
            namespace: meta.namespace.clone().unwrap_or_else(|| "default".into()),
            name: name
                .ok_or_else(|| Problem::new(Reason::InvalidSpec, "metadata.name is missing"))?,
            uid: meta.uid.clone().unwrap_or_default(),
        };
        let derived = SlotName::derive(&owner.namespace, &owner.name);
        let postgres = &spec.postgres;
        let at = |field| move |why| Problem::invalid(field, why);
        let table = spec.outbox.table.as_deref().map(TableName::parse);
        let table = table.transpose().map_err(at("outbox.table"))?;
        let patterns = spec.outbox.tables.iter().flatten().map(|text| TablePattern::parse(text));
        let mut tables = patterns.collect::<Result<Vec<_>, _>>().map_err(at("outbox.tables"))?;
        tables.extend(table.as_ref().map(TablePattern::from));
        Ok(Self {
            slot: SlotName::new(postgres.slot.as_deref().unwrap_or(derived.as_str()))
                .map_err(at("postgres.slot"))?,
            publication: Identifier::new(
                postgres.publication.as_deref().unwrap_or(derived.as_str()),
            )
            .map_err(at("postgres.publication"))?,
            state_schema: Identifier::new(&postgres.state_schema)
                .map_err(at("postgres.stateSchema"))?,
            table,
            tables,
            owner,
            spec: spec.clone(),
            past: Past::Unknown,
        })
    }

    /// What [`locate`](Self::locate) leaves unchecked.
    pub fn check(&self) -> Result<(), Problem> {
        let spec = &self.spec;
        self.check_source()?;
        spec.record.debezium()?;
        Reference::all(spec)?;
        Reference::postgres(spec)?;
        spec.kafka.check()?;
        if spec.record.schema.is_some() {
            spec.record.pinned_version()?;
            spec.kafka.schema_registry()?;
        }
        spec.issuers()?;
        if spec.delivery.verify_every.is_some_and(|every| every.get().is_zero()) {
            return Err(Problem::invalid("delivery.verifyEvery", "it must be 1s or longer"));
        }
        if !(0..=16).contains(&spec.postgres.standbys.quorum) {
            return Err(Problem::invalid("postgres.standbys.quorum", "it must be from 0 to 16"));
        }
        Ok(())
    }

    fn check_source(&self) -> Result<(), Problem> {
        let outbox = &self.spec.outbox;
        let needs_table = outbox.create
            || outbox.time_column.is_some()
            || outbox.order_column.is_some()
            || outbox.retention.is_some()
            || outbox.partitions.is_some();
        let is_prefix =
            |text: &String| (1..=255).contains(&text.chars().count()) && !text.contains('\0');
        let prefix = "it takes 1 to 255 characters, and no NUL";
        let patterns = self.tables.iter().filter(|pattern| pattern.exact().is_none()).count();
        let has_length = |list: &Option<Vec<String>>, most| {
            list.as_ref().is_none_or(|list| (1..=most).contains(&list.len()))
        };
        let (field, why) = if outbox.table.is_some() && outbox.tables.is_some() {
            ("outbox", TABLE_OR_TABLES.into())
        } else if outbox.message_prefix.is_some() && outbox.message_prefixes.is_some() {
            ("outbox", PREFIX_OR_PREFIXES.into())
        } else if !has_length(&outbox.tables, MAX_TABLES) || patterns > MAX_PATTERNS {
            let why = format!(
                "it takes 1 to {MAX_TABLES} entries, up to {MAX_PATTERNS} of them with a *"
            );
            ("outbox.tables", why)
        } else if !has_length(&outbox.message_prefixes, MAX_PATTERNS) {
            ("outbox.messagePrefixes", format!("it takes 1 to {MAX_PATTERNS} entries"))
        } else if self.tables.is_empty() && !self.has_messages() {
            ("outbox", NO_SOURCE.into())
        } else if self.tables.is_empty() && needs_table {
            ("outbox", NEEDS_TABLE.into())
        } else if outbox.create && patterns > 0 {
            let why = "it takes exact names, and outbox.tables has a pattern. List the tables, or make them yourself";
            ("outbox.create", why.into())
        } else if !outbox.message_prefix.iter().all(is_prefix) {
            ("outbox.messagePrefix", prefix.into())
        } else if !outbox.message_prefixes.iter().flatten().all(is_prefix) {
            ("outbox.messagePrefixes", prefix.into())
        } else {
            return Ok(());
        };
        Err(Problem::invalid(field, why))
    }

    /// Whether logical messages are events.
    pub fn has_messages(&self) -> bool {
        self.spec.outbox.message_prefix.is_some() || self.spec.outbox.message_prefixes.is_some()
    }

    /// `outbox.messagePrefix` or `outbox.messagePrefixes`.
    pub fn message_prefixes(&self) -> Vec<Pattern> {
        let outbox = &self.spec.outbox;
        let patterns = outbox.message_prefixes.iter().flatten().map(|text| Pattern::new(text));
        outbox.message_prefix.as_deref().map(Pattern::exactly).into_iter().chain(patterns).collect()
    }

    /// `outbox.tables` as written. With that, tables may come and go.
    pub fn table_list(&self) -> &[String] {
        self.spec.outbox.tables.as_deref().unwrap_or_default()
    }

    pub fn has_table_list(&self) -> bool {
        !self.table_list().is_empty()
    }

    pub fn matches(&self, schema: &str, name: &str) -> bool {
        self.tables.iter().any(|pattern| pattern.matches(schema, name))
    }

    /// The same pipeline, as far as it concerns one table of its list.
    pub fn for_table(&self, name: &TableName) -> Self {
        let mut spec = self.spec.clone();
        spec.outbox.tables = Some(vec![name.to_string()]);
        Self {
            owner: self.owner.clone(),
            slot: self.slot.clone(),
            publication: self.publication.clone(),
            state_schema: self.state_schema.clone(),
            table: Some(name.clone()),
            tables: vec![name.into()],
            spec,
            past: self.past,
        }
    }

    /// Whether it comes from [`Pipeline::for_table`].
    pub fn is_for_table(&self) -> bool {
        self.table.is_some() && self.has_table_list()
    }

    /// Names the table or tables in a message.
    pub fn outbox(&self) -> String {
        match &self.table {
            Some(table) => table.to_string(),
            None if self.has_table_list() => "the outbox tables".into(),
            None => "the outbox".into(),
        }
    }

    /// `delivery.onGap` with its default, for a gap of the slot. No table holds its messages.
    pub fn on_gap(&self, has_journal: bool) -> OnGap {
        if self.has_messages() { OnGap::Halt } else { self.on_gap_of_table(has_journal) }
    }

    /// `delivery.onGap` with its default, which is `Recover` where the table can prove a recovery.
    pub fn on_gap_of_table(&self, has_journal: bool) -> OnGap {
        self.spec.delivery.on_gap.unwrap_or(if has_journal { OnGap::Recover } else { OnGap::Halt })
    }

    /// Whether the user has said that nothing but retention removes or changes rows.
    pub fn vouches_for_table(&self) -> bool {
        self.spec.delivery.on_gap == Some(OnGap::Recover)
    }

    /// How many standbys must have an event before it is sent.
    pub fn quorum(&self) -> usize {
        usize::try_from(self.spec.postgres.standbys.quorum).unwrap_or(0)
    }
}
