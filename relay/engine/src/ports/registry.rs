//! A schema registry, which is only ever read.

use outbox_crds::Problem;
use outbox_schemas::SchemaText;

/// One version of a subject.
pub struct RegisteredSchema {
    pub id: u32,
    pub version: u32,
    pub text: SchemaText,
}

/// Each call ends within seconds. `None` is the registry's own word that it has no such thing.
pub trait SchemaRegistry {
    /// With no `version`, the latest.
    async fn version(
        &self,
        subject: &str,
        version: Option<u32>,
    ) -> Result<Option<RegisteredSchema>, Problem>;

    /// `context` is empty, or the start of a subject that names a context.
    async fn schema(&self, context: &str, id: u32) -> Result<Option<SchemaText>, Problem>;

    /// Succeeds if it answers, and takes the credentials.
    async fn ping(&self) -> Result<(), Problem>;
}
