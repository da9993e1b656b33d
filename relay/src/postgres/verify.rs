//! The port for the state tables of `verify`.

use jiff::Timestamp;
use outbox_crds::Problem;
use outbox_engine::ports::VerifyStore;
use outbox_model::verify::{
    BadEvents, Finding, Loss, Marks, Milestone, Verdict, Verification, WrittenTopic,
};
use outbox_postgres::state::verify::{self, findings, past, topics};
use outbox_wire::Result;

use super::Primary;

impl VerifyStore for Primary {
    async fn verify_obstacle(&self) -> Result<Option<Problem>> {
        verify::obstacle(&self.session, &self.pipeline).await
    }

    async fn milestones(&self) -> Result<Vec<Milestone>> {
        past::milestones(&self.session, &self.pipeline).await
    }

    async fn add_milestone(&self, milestone: &Milestone) -> Result<()> {
        past::add_milestone(&self.session, &self.pipeline, milestone).await
    }

    async fn bad_events(&self) -> Result<BadEvents> {
        past::bad_events(&self.session, &self.pipeline).await
    }

    async fn has_deletes(&self, relations: &[u32]) -> Result<bool> {
        past::has_deletes(&self.session, relations).await
    }

    async fn writing_since(&self) -> Result<Option<Timestamp>> {
        past::writing_since(&self.session).await
    }

    async fn written_topics(&self) -> Result<Vec<WrittenTopic>> {
        topics::read(&self.session, &self.pipeline).await
    }

    async fn store_topic(&self, topic: &str, marks: &Marks, loss: Option<&Loss>) -> Result<()> {
        topics::store(&self.session, &self.pipeline, topic, marks, loss).await
    }

    async fn forget_losses(&self, from: Timestamp, to: Timestamp) -> Result<()> {
        topics::forget_losses(&self.session, &self.pipeline, from, to).await
    }

    async fn read_verification(&self, task: i64) -> Result<Option<Verification>> {
        findings::read_progress(&self.session, &self.pipeline, task).await
    }

    async fn store_verification(&self, task: i64, progress: &Verification) -> Result<()> {
        findings::store_progress(&self.session, &self.pipeline, task, progress).await
    }

    async fn read_verdict(&self) -> Result<Verdict> {
        findings::read_verdict(&self.session, &self.pipeline).await
    }

    async fn store_verdict(&self, verdict: &Verdict) -> Result<()> {
        findings::store_verdict(&self.session, &self.pipeline, verdict).await
    }

    async fn add_findings(&self, task: i64, findings: &[Finding]) -> Result<()> {
        findings::add(&self.session, &self.pipeline, task, findings).await
    }

    async fn delete_findings(&self, task: i64, digest: i64) -> Result<bool> {
        findings::delete_from(&self.session, &self.pipeline, task, digest).await
    }

    async fn delete_expired_findings(&self) -> Result<bool> {
        findings::delete_expired(&self.session, &self.pipeline).await
    }

    async fn repairs(&self, task: i64, digests: &[i64]) -> Result<Vec<(i64, bool)>> {
        findings::repairs(&self.session, &self.pipeline, task, digests).await
    }

    async fn mark_repaired(&self, task: i64, digests: &[i64]) -> Result<()> {
        findings::mark_repaired(&self.session, &self.pipeline, task, digests).await
    }
}
