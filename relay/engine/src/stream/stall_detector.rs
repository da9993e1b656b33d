//! Whether a stream's events are flowing, as `Ready` claims. To be connected proves nothing.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, status::Activity};
use outbox_model::Lsn;

use crate::{kafka::Dispatcher, standbys::Quorum, stream::Decoder};

/// Heartbeats alone move the stream on more often than this.
const STILL: Duration = Duration::from_secs(7);
const STALLED: Duration = Duration::from_secs(20);
/// A stream that has brought nothing for this long no longer shows why the one before it ended.
const CATCHING_UP: Duration = Duration::from_secs(1);

/// What else is known of the stream.
pub struct Situation {
    /// The absent standbys that the server waits for.
    pub awaited: Vec<String>,
    /// The WAL sender has been still for a while, and is at work on a large transaction.
    pub is_decoding: bool,
    /// An event is held back, or on its way.
    pub has_event: bool,
    pub is_throttled: bool,
}

pub struct StallDetector {
    began_at: Instant,
    /// The end of the WAL, and the count of acknowledgements, when streaming began. Events are flowing once
    /// either is passed.
    start: Option<(Lsn, u64)>,
    progress: (Lsn, u64),
    moved_at: Instant,
}

impl StallDetector {
    pub fn new(end: Lsn, dispatcher: &Dispatcher, now: Instant) -> Self {
        Self {
            began_at: now,
            start: Some((end, dispatcher.count)),
            progress: (Lsn(0), 0),
            moved_at: now,
        }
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

    /// What status should say, unless it is too early to tell.
    pub fn activity(
        &self,
        situation: &Situation,
        quorum: &Quorum,
        now: Instant,
    ) -> Option<Activity> {
        let Situation { awaited, is_decoding, has_event, is_throttled } = situation;
        let plain = |reason: Reason| Problem::new(reason, reason.meaning());
        let problem = if !awaited.is_empty() {
            let cause = format!(
                "PostgreSQL waits for the absent standbys {awaited:?} of synchronized_standby_slots"
            );
            Problem::new(Reason::WaitingForStandby, cause)
        } else if now - self.moved_at >= STALLED {
            plain(if *is_decoding { Reason::CatchingUp } else { Reason::StreamStalled })
        } else if let Some(trouble) = quorum.trouble(now) {
            return Some(trouble);
        } else if self.start.is_none() {
            let throttled = Activity { flowing: true, detail: plain(Reason::Throttled) };
            return Some(if *is_throttled { throttled } else { Activity::streaming() });
        } else if now - self.began_at >= CATCHING_UP && !has_event {
            plain(Reason::CatchingUp)
        } else {
            return None;
        };
        Some(Activity::stopped(problem))
    }
}
