//! Since when an event may have been waiting. All times are Unix milliseconds of the database's clock.
//!
//! An event in hand gives its commit time. Of those that the stream has yet to bring, only this is known: they
//! were committed after the last probe that was delivered. That bound stands in wherever the stream is not read,
//! or does not keep up with the probes.

use std::collections::VecDeque;

use outbox_model::Lsn;

#[derive(Default)]
pub struct Backlog {
    /// Kafka has every event committed before this.
    since: Option<i64>,
    /// The oldest and the newest end of the WAL that is not delivered yet, each with its time.
    probes: VecDeque<(Lsn, i64)>,
    /// The stream is being read, and has passed each probe before the next was taken.
    keeps_up: bool,
    in_hand: bool,
}

impl Backlog {
    /// For a new term, given how far the last leader had come.
    pub fn resume(&mut self, since: Option<i64>) {
        *self = Self { since: self.since.max(since), ..Self::default() };
    }

    /// Notes that every commit before `time` lies before `end`.
    pub fn probe(&mut self, end: Lsn, time: i64) {
        self.keeps_up &= self.probes.is_empty();
        self.probes.truncate(1);
        self.probes.push_back((end, time));
        self.since.get_or_insert(time);
    }

    /// Takes the stream's progress, and the commit time of the oldest event in hand.
    pub fn advance(&mut self, delivered: Lsn, oldest: Option<i64>) {
        while let Some((_, time)) = self.probes.pop_front_if(|(end, _)| *end <= delivered) {
            self.since = self.since.max(Some(time));
            self.keeps_up = self.probes.is_empty();
        }
        (self.since, self.in_hand) = (oldest.or(self.since), oldest.is_some());
    }

    /// Notes that the stream is no longer read.
    pub fn interrupt(&mut self) {
        self.keeps_up = false;
    }

    pub fn since(&self) -> Option<i64> {
        self.since
    }

    /// `None` when caught up.
    pub fn waiting_since(&self) -> Option<i64> {
        self.since.filter(|_| self.in_hand || !self.keeps_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caught_up() -> Backlog {
        let mut backlog = Backlog::default();
        backlog.probe(Lsn(10), 100);
        backlog.advance(Lsn(10), None);
        backlog.probe(Lsn(20), 200);
        assert_eq!(backlog.waiting_since(), None);
        backlog
    }

    #[test]
    fn an_event_in_hand_waits_through_a_reconnect_and_a_new_term() {
        let mut backlog = caught_up();
        backlog.advance(Lsn(20), Some(250));
        assert_eq!(backlog.waiting_since(), Some(250));
        backlog.interrupt();
        backlog.probe(Lsn(30), 300);
        backlog.advance(Lsn(20), None);
        assert_eq!(backlog.waiting_since(), Some(250));
        backlog.resume(Some(100));
        backlog.probe(Lsn(40), 400);
        assert_eq!(backlog.waiting_since(), Some(250));
        backlog.advance(Lsn(40), None);
        assert_eq!(backlog.waiting_since(), None);
    }

    #[test]
    fn a_stream_that_is_held_back_counts_from_its_last_probe_until_it_has_passed_them_all() {
        let mut backlog = caught_up();
        backlog.probe(Lsn(30), 300);
        assert_eq!(backlog.waiting_since(), Some(100));
        backlog.probe(Lsn(40), 400);
        backlog.advance(Lsn(35), None);
        assert_eq!(backlog.waiting_since(), Some(200));
        backlog.advance(Lsn(40), None);
        assert_eq!(backlog.waiting_since(), None);
    }
}
