//! A pipeline with its names resolved and its spec checked.

use std::fmt;

use crate::{
    Identifier, Layout, OutboxPipeline, Problem, Reason, Reference, SlotName, TableName,
    spec::{OnGap, PipelineSpec},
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
    pub table: TableName,
    pub spec: PipelineSpec,
}

impl Pipeline {
    /// Checks what the API server would, since a manifest may never have met one, and what it cannot.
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
            table: TableName::parse(&spec.outbox.table).map_err(at("outbox.table"))?,
            owner,
            spec: spec.clone(),
        })
    }

    /// What [`locate`](Self::locate) leaves unchecked.
    pub fn check(&self) -> Result<(), Problem> {
        let spec = &self.spec;
        match spec.record.mapping()? {
            Some(mapping) => mapping.require_routed(&self.table)?,
            None => drop(Layout::resolve(&spec.record, |_| false)?),
        }
        Reference::all(spec)?;
        Reference::postgres(spec)?;
        spec.kafka.check()?;
        if !(0..=16).contains(&spec.postgres.standbys.quorum) {
            return Err(Problem::invalid("postgres.standbys.quorum", "it must be from 0 to 16"));
        }
        Ok(())
    }

    pub fn on_gap(&self) -> OnGap {
        let default = if self.spec.outbox.create { OnGap::Recover } else { OnGap::Halt };
        self.spec.delivery.on_gap.unwrap_or(default)
    }

    /// How many standbys must have an event before it is sent.
    pub fn quorum(&self) -> usize {
        usize::try_from(self.spec.postgres.standbys.quorum).unwrap_or(0)
    }
}
