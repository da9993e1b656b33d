//! The server's timelines, and whether it still has what was sent to Kafka.

use outbox_crds::status::Fork;

use crate::{Lsn, SentLsn, SourceOffset, Timeline};

pub struct History {
    current: u32,
    /// How far the WAL reaches.
    pub head: Lsn,
    /// Each ancestor, and where it was left.
    ends: Vec<(u32, Lsn)>,
}

impl History {
    /// `file` is the timeline's history file.
    pub fn new(current: u32, head: Lsn, file: &str) -> Self {
        let end = |line: &str| {
            let mut fields = line.split_whitespace();
            Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
        };
        Self { current, head, ends: file.lines().filter_map(end).collect() }
    }

    pub fn timeline(&self) -> Timeline {
        Timeline { id: self.current, start: self.ends.last().map(|(_, end)| *end) }
    }

    /// Whether the WAL reaches the source offset, and still has the dead letters before it.
    pub fn may_hold(&self, source_offset: &SourceOffset) -> bool {
        let is_lost = |letter| self.fork(letter, jiff::Timestamp::UNIX_EPOCH).is_some();
        source_offset.commit < self.head && !source_offset.letter.is_some_and(is_lost)
    }

    /// The stretch up to `sent` that is no part of this history.
    pub fn fork(&self, sent: SentLsn, now: jiff::Timestamp) -> Option<Fork> {
        let shared = match self.ends.iter().rfind(|(timeline, _)| *timeline <= sent.timeline) {
            _ if sent.timeline >= self.current => self.head,
            ancestor => ancestor?.1,
        };
        (sent.commit >= shared).then(|| Fork {
            timeline: sent.timeline.into(),
            from: shared.to_string(),
            to: sent.commit.to_string(),
            time: now.strftime("%FT%TZ").to_string(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_from_the_end_of_its_timeline_on_is_lost() {
        let history = History::new(4, Lsn(0x90), "1\t0/20\tno target\n\n2\t0/50\tno target\n");
        assert_eq!(history.timeline(), Timeline { id: 4, start: Some(Lsn(0x50)) });
        let from = |timeline, commit| {
            history
                .fork(SentLsn { timeline, commit: Lsn(commit) }, Default::default())
                .map(|fork| fork.from)
        };
        assert_eq!([from(1, 0x18), from(2, 0x48), from(4, 0x88)], [None, None, None]);
        assert_eq!(
            [from(1, 0x20), from(3, 0x58), from(4, 0x98)].map(Option::unwrap),
            ["0/20", "0/50", "0/90"]
        );
    }
}
