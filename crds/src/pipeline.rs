//! A pipeline with its names resolved and its spec checked.

use std::fmt;

use crate::{
    Identifier, OutboxPipeline, Problem, Reason, Reference, SlotName, TableName,
    spec::{NEEDS_TABLE, NO_SOURCE, OnGap, PipelineSpec},
};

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

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub owner: Owner,
    pub slot: SlotName,
    pub publication: Identifier,
    pub state_schema: Identifier,
    /// `None` where the events are logical messages alone.
    pub table: Option<TableName>,
    pub spec: PipelineSpec,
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
        Ok(Self {
            slot: SlotName::new(postgres.slot.as_deref().unwrap_or(derived.as_str()))
                .map_err(at("postgres.slot"))?,
            publication: Identifier::new(
                postgres.publication.as_deref().unwrap_or(derived.as_str()),
            )
            .map_err(at("postgres.publication"))?,
            state_schema: Identifier::new(&postgres.state_schema)
                .map_err(at("postgres.stateSchema"))?,
            table: spec
                .outbox
                .table
                .as_deref()
                .map(TableName::parse)
                .transpose()
                .map_err(at("outbox.table"))?,
            owner,
            spec: spec.clone(),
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
            |text: &str| (1..=255).contains(&text.chars().count()) && !text.contains('\0');
        match (&self.table, self.message_prefix()) {
            (None, None) => Err(Problem::invalid("outbox", NO_SOURCE)),
            (None, _) if needs_table => Err(Problem::invalid("outbox", NEEDS_TABLE)),
            (_, Some(prefix)) if !is_prefix(prefix) => Err(Problem::invalid(
                "outbox.messagePrefix",
                "it takes 1 to 255 characters, and no NUL",
            )),
            _ => Ok(()),
        }
    }

    pub fn message_prefix(&self) -> Option<&str> {
        self.spec.outbox.message_prefix.as_deref()
    }

    /// Schema and name of the table, to look up in the catalog. With no table they are empty, and match nothing.
    pub fn table_names(&self) -> [&str; 2] {
        self.table.as_ref().map_or([""; 2], |table| [table.schema.as_str(), table.name.as_str()])
    }

    /// Names the table in a message.
    pub fn outbox(&self) -> String {
        self.table.as_ref().map_or("the outbox".into(), TableName::to_string)
    }

    /// `delivery.onGap` with its default, which is `Recover` where the table can prove a recovery.
    pub fn on_gap(&self, has_journal: bool) -> OnGap {
        let default = if has_journal { OnGap::Recover } else { OnGap::Halt };
        match self.message_prefix() {
            Some(_) => OnGap::Halt,
            None => self.spec.delivery.on_gap.unwrap_or(default),
        }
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
