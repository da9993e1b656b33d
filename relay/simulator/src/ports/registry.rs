//! No simulated pipeline has `record.schema`.

use outbox_crds::Problem;
use outbox_engine::ports::{RegisteredSchema, SchemaRegistry, SchemaText};

pub struct EmptyRegistry;

impl SchemaRegistry for EmptyRegistry {
    async fn version(&self, _: &str, _: Option<u32>) -> Result<Option<RegisteredSchema>, Problem> {
        Ok(None)
    }

    async fn schema(&self, _: &str, _: u32) -> Result<Option<SchemaText>, Problem> {
        Ok(None)
    }

    async fn ping(&self) -> Result<(), Problem> {
        Ok(())
    }
}
