//! Holds what Kafka and PostgreSQL have against the promises, after every tick.

use std::time::{Duration, Instant};

use outbox_postgres::Lsn;

use super::{
    application::{Event, Fate},
    kafka::{Kafka, Sent},
    postgres::{Postgres, is_visible},
    relay::Relay,
    run::Run,
    setup::Setup,
};

/// How long `Ready` may stay true, and the WAL sender may be kept waiting for Kafka, while nothing moves.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
struct Account {
    is_delivered: bool,
    /// A person has agreed to do without it, or it precedes what the pipeline was ever to send.
    is_waived: bool,
    /// It had committed when a relay said that it did not wait for the standbys.
    is_unguarded: bool,
    /// The eras in which a stream delivered it.
    eras: Vec<u32>,
}

pub struct Audit<'a> {
    run: &'a Run,
    setup: Setup,
    accounts: Vec<Account>,
    /// Goes up with whatever allows `ExactlyOnce` to repeat an event.
    pub era: u32,
    has_given_up: bool,
    /// When a consumer last got anything.
    pub moved_at: Instant,
    /// The end of the WAL at the last inspection.
    head: Lsn,
    /// How far the standbys let the stream go, and since when.
    released: (Lsn, Instant),
}

impl<'a> Audit<'a> {
    pub fn new(run: &'a Run, setup: Setup) -> Self {
        Self {
            run,
            setup,
            accounts: Vec::new(),
            era: 0,
            has_given_up: false,
            moved_at: run.now(),
            head: Lsn(0),
            released: (Lsn(0), run.now()),
        }
    }

    pub fn waive(&mut self, postgres: &Postgres<'_>, which: impl Fn(&Event) -> bool) {
        self.accounts.resize(postgres.events.len(), Account::default());
        for (event, account) in postgres.events.iter().zip(&mut self.accounts) {
            if !account.is_delivered && !account.is_waived && which(event) {
                self.run.log(format_args!("audit: {event} is waived"));
                account.is_waived = true;
            }
        }
    }

    pub fn gave_up(&mut self, postgres: &Postgres<'_>) {
        let may = self.setup.quorum == 0 && self.setup.synchronous.is_empty();
        assert!(may, "gave up: with no timeout, only the wait for an asynchronous standby ends");
        self.accounts.resize(postgres.events.len(), Account::default());
        for (event, account) in postgres.events.iter().zip(&mut self.accounts) {
            account.is_unguarded |= event.commit().is_some();
        }
        self.has_given_up = true;
    }

    pub fn failed_over(&mut self) {
        self.era += u32::from(!self.setup.waits() || self.has_given_up);
        self.head = Lsn(0);
    }

    pub fn inspect(&mut self, postgres: &Postgres<'_>, kafka: &mut Kafka<'_>, relays: &[Relay]) {
        self.accounts.resize(postgres.events.len(), Account::default());
        for sent in kafka.readable.drain(..) {
            self.read(postgres, sent);
        }
        if std::mem::replace(&mut self.head, postgres.head()) != self.head {
            self.nothing_is_rolled_back(postgres);
            self.the_row_claims_no_more_than_is_delivered(postgres);
        }
        if self.setup.holds_stream && self.released.0 != postgres.released() {
            self.released = (postgres.released(), self.run.now());
        }
        the_slot_is_not_ahead_of_the_row(postgres);
        relays.iter().for_each(|relay| self.a_stalled_relay_says_so_and_lets_go(postgres, relay));
    }

    /// The committed events that are neither delivered, parked nor waived.
    fn owed<'p>(&'p self, postgres: &'p Postgres<'_>) -> impl Iterator<Item = &'p Event> {
        postgres.events.iter().filter(|event| {
            let account = &self.accounts[event.id];
            !(account.is_delivered || account.is_waived || event.is_parked)
                && event.commit().is_some()
        })
    }

    fn read(&mut self, postgres: &Postgres<'_>, sent: Sent) {
        let (event, account) = (&postgres.events[sent.event], &self.accounts[sent.event]);
        self.run.log(format_args!("consumer: reads {event}, streamed in era {:?}", sent.era));
        if account.is_delivered {
            self.run.see("an event is repeated");
            let is_excused = sent.era.is_none_or(|era| !account.eras.contains(&era));
            assert!(is_excused || !self.setup.exactly_once, "repeated: {event}");
        } else if !account.is_waived && event.fate != Fate::Lost {
            let precedes = |other: &&Event| other.key == event.key && other.id < event.id;
            if let Some(earlier) =
                self.owed(postgres).filter(precedes).find(|other| other.flaw.is_none())
            {
                panic!("out of order: {event} came before {earlier}");
            }
        }
        let account = &mut self.accounts[sent.event];
        account.is_delivered = true;
        account.eras.extend(sent.era);
        (self.moved_at, self.head) = (self.run.now(), Lsn(0));
    }

    fn nothing_is_rolled_back(&self, postgres: &Postgres<'_>) {
        for (event, account) in postgres.events.iter().zip(&self.accounts) {
            let is_due = match event.fate {
                Fate::Committed(..) => true,
                Fate::Lost => {
                    (!self.setup.waits() || account.is_unguarded) && !self.setup.holds_stream
                }
                Fate::Open | Fate::RolledBack => false,
            };
            assert!(is_due || !account.is_delivered, "rolled back: {event} was delivered");
        }
    }

    /// A crash at this moment would go on from the row, so what it passes over is as good as lost.
    fn the_row_claims_no_more_than_is_delivered(&self, postgres: &Postgres<'_>) {
        let (row, mut sees) = (postgres.row(), None);
        for event in self.owed(postgres) {
            let is_passed = event.commit() < row.delivered && !event.left_out;
            assert!(!is_passed, "lost: delivered is {:?}, and Kafka lacks {event}", row.delivered);
            if let Some(snapshot) = row.snapshot.as_ref().filter(|_| !event.is_message()) {
                let is_covered = sees.get_or_insert_with(|| is_visible(snapshot, true))(event.xid);
                assert!(
                    !is_covered,
                    "lost: the checkpoint {snapshot} sees {event}, which Kafka lacks"
                );
            }
        }
    }

    fn a_stalled_relay_says_so_and_lets_go(&self, postgres: &Postgres<'_>, relay: &Relay) {
        let is_long = |since: Instant| self.run.now() - since > GRACE;
        // A stream that follows a slow standby is behind, and not stalled.
        let is_still = is_long(self.moved_at.max(self.released.1));
        if relay.flowing_since.get().is_some_and(is_long) && is_still {
            let waits =
                |event: &&Event| matches!(event.fate, Fate::Committed(_, at) if is_long(at));
            if let Some(event) = self.owed(postgres).find(waits) {
                panic!("untrue status: relay {} is ready, and {event} waits", relay.name);
            }
        }
        let blocks = relay.unread_since.get().is_some_and(is_long);
        assert!(
            !blocks,
            "database held up: relay {} keeps a stream that it does not read",
            relay.name
        );
    }

    /// What is still to happen before the pipeline is as if nothing had gone wrong.
    pub fn unfinished(&self, postgres: &Postgres<'_>, relays: &[Relay]) -> Option<String> {
        let (row, last) = (postgres.row(), postgres.events.iter().filter_map(Event::commit).max());
        let has_checkpoint = || {
            let Some(sees) = row.snapshot.as_ref().map(|stored| is_visible(stored, true)) else {
                return false;
            };
            postgres.events.iter().all(|event| event.commit().is_none() || sees(event.xid))
        };
        let what = if let Some(event) = self.owed(postgres).next() {
            return Some(format!("Kafka lacks {event}"));
        } else if !postgres.running.is_empty() || !postgres.is_published() {
            "the application has not ended"
        } else if row.gap.is_some() || row.recovery.is_some() {
            "a gap is open"
        } else if postgres.backends.sender.is_none()
            || relays.iter().all(|relay| relay.flowing_since.get().is_none())
        {
            "no relay is ready"
        } else if postgres.slot.map(|slot| slot.confirmed) <= last {
            "the slot pins WAL"
        } else if !has_checkpoint() {
            "the checkpoint lags"
        } else {
            return None;
        };
        Some(what.into())
    }
}

/// That would be taken for a gap. Under `synchronized_standby_slots` not even a failover brings it about.
fn the_slot_is_not_ahead_of_the_row(postgres: &Postgres<'_>) {
    let row = postgres.row();
    if let Some(slot) = postgres.slot.filter(|slot| !slot.is_foreign && row.recovery.is_none()) {
        let (confirmed, delivered) = (slot.confirmed, row.delivered);
        assert!(
            Some(confirmed) <= delivered,
            "confirmed early: the slot is at {confirmed}, and the row at {delivered:?}"
        );
    }
}
