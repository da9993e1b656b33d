//! Whether a stream's events are flowing, as `Ready` claims. To be connected proves nothing.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, status::Activity};
use outbox_model::Lsn;

use crate::{kafka::Dispatcher, standbys::Quorum, stream::Decoder};

/// Heartbeats alone move the stream on more often than this.
const STILL: Duration = Duration::from_secs(7);
const STALLED: Duration = Duration::from_secs(20);

pub struct StallDetector {
    /// The end of the WAL, and the count of acknowledgements, when streaming began. Events are flowing once
    /// either is passed.
    start: Option<(Lsn, u64)>,
    progress: (Lsn, u64),
    moved_at: Instant,
}

impl StallDetector {
    pub fn new(end: Lsn, dispatcher: &Dispatcher, now: Instant) -> Self {
        Self { start: Some((end, dispatcher.count)), progress: (Lsn(0), 0), moved_at: now }
    }

    /// What status should say, if events have just begun to flow.
    pub fn begins(
        &mut self,
        dispatcher: &Dispatcher,
        quorum: &Quorum,
        now: Instant,
    ) -> Option<Activity> {
        self.start
            .take_if(|(end, count)| dispatcher.delivered() >= *end || dispatcher.count > *count)?;
        Some(quorum.trouble(now).unwrap_or_else(Activity::streaming))
    }

    /// Notes that the server was not read until now, so its silence says nothing.
    pub fn held(&mut self, now: Instant) {
        self.moved_at = now;
    }

    /// Whether the server has sent nothing new for so long that it should be asked what it waits for.
    pub fn is_still(&mut self, decoder: &Decoder, now: Instant) -> bool {
        if self.progress != decoder.progress {
            (self.progress, self.moved_at) = (decoder.progress, now);
        }
        now - self.moved_at >= STILL
    }

    /// What status should say, unless it is too early to tell. The server waits for the standbys `awaited`.
    pub fn activity(&self, awaited: &[String], quorum: &Quorum, now: Instant) -> Option<Activity> {
        let problem = if !awaited.is_empty() {
            let cause = format!(
                "PostgreSQL waits for the absent standbys {awaited:?} of synchronized_standby_slots"
            );
            Problem::new(Reason::WaitingForStandby, cause)
        } else if now - self.moved_at >= STALLED {
            Problem::new(Reason::StreamStalled, Reason::StreamStalled.meaning())
        } else {
            return quorum.trouble(now).or_else(|| self.start.is_none().then(Activity::streaming));
        };
        Some(Activity::stopped(problem))
    }
}
