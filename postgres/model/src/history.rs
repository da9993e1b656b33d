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
    /// `file` is the timeline's history file, or empty if there is none.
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
        let may_be_lost = |letter: SentLsn| {
            self.shared_with(letter.timeline).is_none_or(|shared| letter.commit >= shared)
        };
        source_offset.commit < self.head && !source_offset.letter.is_some_and(may_be_lost)
    }

    /// Up to where this history is that of `timeline`, if the history file tells.
    fn shared_with(&self, timeline: u32) -> Option<Lsn> {
        if timeline >= self.current {
            return Some(self.head);
        }
        self.ends.iter().rfind(|(ancestor, _)| *ancestor <= timeline).map(|(_, end)| *end)
    }

    /// The stretch up to `sent` that is no part of this history.
    pub fn fork(&self, sent: SentLsn, now: jiff::Timestamp) -> Option<Fork> {
        let shared = self.shared_with(sent.timeline).unwrap_or(self.head);
        (sent.commit >= shared).then(|| Fork {
            timeline: sent.timeline.into(),
            from: shared.to_string(),
            to: sent.commit.to_string(),
            time: now.strftime("%FT%TZ").to_string(),
            ..Fork::default()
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

    #[test]
    fn with_no_history_file_nothing_is_skipped_past_a_dead_letter_of_an_earlier_timeline() {
        let history = History::new(2, Lsn(0x90), "");
        let may_hold = |timeline| {
            let (commit, letter) = (Lsn(0x30), Some(SentLsn { timeline, commit: Lsn(0x20) }));
            history.may_hold(&SourceOffset {
                commit,
                xid: 1,
                unix_millis: 1,
                index: 1,
                prefix: 0,
                letter,
            })
        };
        assert_eq!([may_hold(1), may_hold(2)], [false, true]);
        let fork =
            |commit| history.fork(SentLsn { timeline: 1, commit: Lsn(commit) }, Default::default());
        assert_eq!([fork(0x88).is_some(), fork(0x98).is_some()], [false, true]);
    }
}
