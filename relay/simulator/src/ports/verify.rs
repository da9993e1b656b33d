//! The ports of `verify`. The model has none of its tables, so the engine delivers without them and calls nothing else.

use jiff::Timestamp;
use outbox_crds::{Problem, Reason};
use outbox_engine::ports::{Cleanup, Consumer, Fetched, Request, Seek, VerifyStore};
use outbox_model::verify::{
    BadEvents, Finding, Loss, Marks, Milestone, Verdict, Verification, WrittenTopic,
};
use outbox_wire::Result;

use super::store::Session;

pub struct NoConsumer;

impl Consumer for NoConsumer {
    fn offsets<const N: usize>(&self, _: &str, _: [Seek; N]) -> Request<[Vec<i64>; N]> {
        unreachable!()
    }

    fn cleanup(&self, _: &str) -> Request<Option<Cleanup>> {
        unreachable!()
    }

    fn assign(&self, _: &str, _: Vec<(usize, i64)>) -> Request<()> {
        unreachable!()
    }

    fn fetch(&self, _: &str) -> Request<Fetched> {
        unreachable!()
    }

    fn unreachable(&self, _: &str) -> Problem {
        unreachable!()
    }
}

impl VerifyStore for Session {
    async fn verify_obstacle(&self) -> Result<Option<Problem>> {
        Ok(Some(Problem::new(Reason::NotProvisioned, "the model has no such tables")))
    }

    async fn milestones(&self) -> Result<Vec<Milestone>> {
        unreachable!()
    }

    async fn add_milestone(&self, _: &Milestone) -> Result<()> {
        unreachable!()
    }

    async fn bad_events(&self) -> Result<BadEvents> {
        unreachable!()
    }

    async fn has_deletes(&self, _: &[u32]) -> Result<bool> {
        unreachable!()
    }

    async fn writing_since(&self) -> Result<Option<Timestamp>> {
        unreachable!()
    }

    async fn written_topics(&self) -> Result<Vec<WrittenTopic>> {
        unreachable!()
    }

    async fn store_topic(&self, _: &str, _: &Marks, _: Option<&Loss>) -> Result<()> {
        unreachable!()
    }

    async fn forget_losses(&self, _: Timestamp, _: Timestamp) -> Result<()> {
        unreachable!()
    }

    async fn read_verification(&self, _: i64) -> Result<Option<Verification>> {
        unreachable!()
    }

    async fn store_verification(&self, _: i64, _: &Verification) -> Result<()> {
        unreachable!()
    }

    async fn read_verdict(&self) -> Result<Verdict> {
        unreachable!()
    }

    async fn store_verdict(&self, _: &Verdict) -> Result<()> {
        unreachable!()
    }

    async fn add_findings(&self, _: i64, _: &[Finding]) -> Result<()> {
        unreachable!()
    }

    async fn delete_findings(&self, _: i64, _: i64) -> Result<bool> {
        unreachable!()
    }

    async fn delete_expired_findings(&self) -> Result<bool> {
        unreachable!()
    }

    async fn repairs(&self, _: i64, _: &[i64]) -> Result<Vec<(i64, bool)>> {
        unreachable!()
    }

    async fn mark_repaired(&self, _: i64, _: &[i64]) -> Result<()> {
        unreachable!()
    }
}
