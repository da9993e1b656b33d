//! What `verify` needs beyond delivery: its state tables, and a consumer.

use jiff::Timestamp;
use outbox_crds::Problem;
use outbox_model::verify::{
    BadEvents, Finding, Loss, Marks, Milestone, Verdict, Verification, WrittenTopic,
};
use outbox_records::Headers;
use outbox_wire::Result;

use super::Request;

/// `task` is the id of a verification's task, or `PERIODIC`.
pub trait VerifyStore {
    /// Why the tables cannot be used. While there is one, no other call may be made.
    async fn verify_obstacle(&self) -> Result<Option<Problem>>;

    /// Oldest first.
    async fn milestones(&self) -> Result<Vec<Milestone>>;

    async fn add_milestone(&self, milestone: &Milestone) -> Result<()>;

    async fn bad_events(&self) -> Result<BadEvents>;

    /// Whether the server has counted a delete in one of these relations since it last lost its counts.
    async fn has_deletes(&self, relations: &[u32]) -> Result<bool>;

    /// When the oldest open transaction that has written began.
    async fn writing_since(&self) -> Result<Option<Timestamp>>;

    async fn written_topics(&self) -> Result<Vec<WrittenTopic>>;

    /// With no `loss`, the stored one stays.
    async fn store_topic(&self, topic: &str, marks: &Marks, loss: Option<&Loss>) -> Result<()>;

    /// Forgets the losses that were noticed before `to`, of the topics that were first written to after `from`.
    async fn forget_losses(&self, from: Timestamp, to: Timestamp) -> Result<()>;

    async fn read_verification(&self, task: i64) -> Result<Option<Verification>>;

    async fn store_verification(&self, task: i64, progress: &Verification) -> Result<()>;

    async fn read_verdict(&self) -> Result<Verdict>;

    /// With no trouble in it, the round has ended, and its verification is forgotten.
    async fn store_verdict(&self, verdict: &Verdict) -> Result<()>;

    async fn add_findings(&self, task: i64, findings: &[Finding]) -> Result<()>;

    /// Deletes some of the task's findings from `digest` on, and gives whether there may be more.
    async fn delete_findings(&self, task: i64, digest: i64) -> Result<bool>;

    /// The same for the findings of old tasks.
    async fn delete_expired_findings(&self) -> Result<bool>;

    /// Those of `digests` whose events the task is to send, each with whether it has.
    async fn repairs(&self, task: i64, digests: &[i64]) -> Result<Vec<(i64, bool)>>;

    async fn mark_repaired(&self, task: i64, digests: &[i64]) -> Result<()>;
}

/// An offset to ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seek {
    Start,
    /// Past every record that was acknowledged.
    End,
    /// As far as a `read_committed` consumer can read.
    StableEnd,
    /// The first record with a timestamp from this one on, or else `i64::MAX`.
    Time(i64),
}

/// How a topic gets rid of records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cleanup {
    pub is_compacted: bool,
    pub retention_millis: Option<i64>,
    pub has_size_limit: bool,
}

#[derive(Default)]
pub struct ConsumedRecord {
    pub partition: usize,
    pub offset: i64,
    pub unix_millis: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Headers,
}

#[derive(Default)]
pub struct Fetched {
    pub records: Vec<ConsumedRecord>,
    /// The partitions that had no more after those.
    pub ended: Vec<usize>,
}

/// It joins no group, commits nothing and creates no topic. Each request ends within seconds.
pub trait Consumer {
    /// For each of `seeks` in turn, the offset in each partition. A topic that does not exist has no partitions.
    fn offsets<const N: usize>(&self, topic: &str, seeks: [Seek; N]) -> Request<[Vec<i64>; N]>;

    /// `None` unless Kafka tells.
    fn cleanup(&self, topic: &str) -> Request<Option<Cleanup>>;

    /// Reads these partitions from these offsets on, as `read_committed`, and no others.
    fn assign(&self, topic: &str, starts: Vec<(usize, i64)>) -> Request<()>;

    /// The next records of the assigned `topic`, which may be none. They take little memory, unless one does.
    fn fetch(&self, topic: &str) -> Request<Fetched>;

    /// Explains that `what` has stalled.
    fn unreachable(&self, what: &str) -> Problem;
}
