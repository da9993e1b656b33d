//! Holds what Kafka and PostgreSQL have against the promises, after every tick.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use outbox_crds::{
    Reason,
    task::{Action, Phase},
};
use outbox_model::{Gap, GapCause, Lsn, Progress, Recovery, Rows, Task};

use super::{
    application::{Detour, Event, Fate},
    host::Host,
    kafka::{Kafka, Sent, Source},
    ports::PAGE_ROWS,
    postgres::{Postgres, TABLE, TENANTS, is_visible, leaf_of, name},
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
    /// The eras in which a stream or a scan delivered it.
    eras: Vec<u32>,
}

pub struct Audit {
    run: Rc<Run>,
    setup: Setup,
    accounts: Vec<Account>,
    /// Goes up with whatever allows `ExactlyOnce` to repeat an event.
    pub era: u32,
    has_given_up: bool,
    dropped: Vec<u32>,
    /// When a consumer last got anything.
    pub moved_at: Instant,
    /// The end of the WAL at the last inspection.
    head: Lsn,
    /// How far the standbys let the stream go, and since when.
    released: (Lsn, Instant),
}

impl Audit {
    pub fn new(run: Rc<Run>, setup: Setup) -> Self {
        Self {
            setup,
            accounts: Vec::new(),
            era: 0,
            has_given_up: false,
            dropped: Vec::new(),
            moved_at: run.now(),
            head: Lsn(0),
            released: (Lsn(0), run.now()),
            run,
        }
    }

    /// Waives what the pipeline may do without from this write on, because a person has said so or it precedes the start.
    pub fn row_is_written(&mut self, postgres: &Postgres, new: &Progress) {
        let (old, run) = (postgres.row(), self.run.clone());
        match new.gap {
            Some(Gap { cause: GapCause::SlotUnreadable(_), .. }) => {
                run.cover("a slot is found unreadable")
            }
            Some(Gap { cause: GapCause::FirstSlotLost, .. }) => {
                run.cover("the first slot is lost with its messages")
            }
            _ => {}
        }
        self.work_goes_on_from_where_it_was(postgres, new);
        self.tables_are_written(postgres, new);
        if !new.is_whole() || old.is_whole() || old.is_joining() {
            return;
        }
        if old.gap.as_ref().is_some_and(|gap| gap.cause == GapCause::Detached) {
            run.cover("the pipeline is attached");
        }
        let has_left =
            |event: &Event| !waits(old, event) && new.waiting_table(event.table()).is_none();
        let is_concerned = |event: &Event| !waits(new, event) || has_left(event);
        let precedes = |event: &Event, end: Option<Lsn>| {
            event.commit().is_some() && event.commit() < end && is_concerned(event)
        };
        let is_passed = |event: &Event| precedes(event, new.delivered);
        let is_for_gap = |task: &&Task| {
            task.phase == Phase::Running
                && old.gap.as_ref().is_some_and(|gap| task.action.gap() == Some(&gap.id))
        };
        match postgres.state().tasks.iter().find(is_for_gap).map(|task| &task.action) {
            Some(Action::AcceptGap(_)) => {
                run.cover("a task accepts a gap");
                // A stale sender may lack a tenant's rows up to where the stream connects anew.
                let end = new.fingerprint.as_ref().and_then(|it| it.reconnect_at);
                self.waive(postgres, |event| event.table() != TABLE && precedes(event, end));
                self.waive(postgres, |event| {
                    (event.left_out && is_concerned(event)) || is_passed(event)
                });
            }
            Some(_) => {
                run.cover("a task recovers");
                self.waive(postgres, |event| {
                    (event.is_message() && is_passed(event))
                        || (event.is_deleted && (event.left_out || is_passed(event)))
                        || (postgres.is_dropped(event.table()) && has_left(event))
                });
            }
            None if old.started => run.cover("a gap is recovered from"),
            None if old.recovery.is_none() => {
                run.cover("a slot is adopted");
                self.waive(postgres, is_passed);
            }
            None => self.waive(postgres, |event| {
                event.is_message() && precedes(event, postgres.first_slot())
            }),
        }
    }

    fn tables_are_written(&mut self, postgres: &Postgres, new: &Progress) {
        let (old, run) = (postgres.row(), self.run.clone());
        if new.is_joining() {
            run.cover("a table's rows are sent as it joins");
        }
        if new.tables().iter().any(|table| old.waiting_table(table.id()).is_some()) {
            run.cover("a table joins");
        }
        if old.tables().iter().any(|table| new.waiting_table(table.id()).is_some()) {
            run.cover("a table is set aside");
        }
        for table in old.waiting().iter().chain(new.waiting()) {
            let Some((_, rows)) = table.task else { continue };
            run.cover("a task closes the gap of one table");
            self.waive(postgres, |row| {
                !row.is_message()
                    && name(row.table()) == table.print.name
                    && (rows == Rows::None || row.is_deleted)
            });
        }
    }

    /// Nothing can tell of the rows of a table that was dropped before it joined, or while it was not published.
    fn waive_dropped_tables(&mut self, postgres: &Postgres) {
        for table in TENANTS {
            let is_dropped = postgres.is_dropped(table);
            if is_dropped && !self.dropped.contains(&table) {
                let row = postgres.row();
                let is_known =
                    row.tables().iter().any(|it| it.id() == table && it.joined.is_none())
                        || row.waiting_table(table).is_some_and(|it| it.gap.is_some());
                self.waive(postgres, |event| {
                    event.table() == table && (event.left_out || !is_known)
                });
            }
            self.dropped.retain(|other| *other != table);
            self.dropped.extend(is_dropped.then_some(table));
        }
    }

    fn work_goes_on_from_where_it_was(&self, postgres: &Postgres, new: &Progress) {
        let (old, run) = (postgres.row(), &self.run);
        let has_halted = old.recovery.as_ref().and_then(Recovery::halt_cause).is_some();
        if let Some((before, now)) =
            old.scan().zip(new.scan()).filter(|(old, new)| old.end == new.end)
        {
            if now.lacks_rows {
                run.cover("a recovery finds a row gone");
                let is_gone = |row: &Event| {
                    (row.is_deleted || postgres.is_dropped(row.table()))
                        && now.tables.iter().any(|it| it.scope.until.sees(row.xid))
                };
                assert!(
                    postgres.events.iter().any(is_gone),
                    "untrue status: no row of the scan is gone"
                );
            }
            let step = now.done().saturating_sub(before.done());
            // The last page of a table is stored with the next table's first.
            let pages = if self.setup.has_tenants { 2 } else { 1 };
            assert!(
                step <= pages * PAGE_ROWS as u64,
                "work does not end: a crash would repeat {step} rows"
            );
            let ties = before.cursor.as_ref().map_or(0, |cursor| cursor.ties);
            assert!(
                now.done() + ties >= before.done() || now.tables.len() < before.tables.len(),
                "work does not end: the cursor has gone back"
            );
        } else if old.scan().is_some() && !new.is_whole() && !old.is_joining() {
            let is_mended = postgres.events.iter().any(|row| row.is_deleted && row.flaw.is_some());
            // One write may both end a recovery and detach.
            let has_ended = new.was_detached()
                && new.gap.is_none()
                && old.scan().is_some_and(|scan| scan.done() >= scan.total());
            assert!(
                has_halted || is_mended || has_ended,
                "work does not end: a recovery starts over"
            );
        }
        if let Some(scan) = old.scan().filter(|scan| {
            scan.restart.as_ref().is_some_and(|it| new.delivered == Some(it.delivered))
                && new.is_whole()
        }) {
            assert!(
                scan.done() >= scan.total() || has_halted || self.setup.has_tenants,
                "work does not end: the cursor is not stored"
            );
        }
    }

    fn waive(&mut self, postgres: &Postgres, which: impl Fn(&Event) -> bool) {
        self.accounts.resize(postgres.events.len(), Account::default());
        for (event, account) in postgres.events.iter().zip(&mut self.accounts) {
            if !account.is_delivered && !account.is_waived && which(event) {
                self.run.log(format_args!("audit: {event} is waived"));
                account.is_waived = true;
            }
        }
    }

    pub fn gave_up(&mut self, postgres: &Postgres) {
        self.run.cover("the wait for a standby is given up");
        let may = self.setup.quorum == 0 && self.setup.synchronous.is_empty();
        assert!(may, "gave up: with no timeout, only the wait for an asynchronous standby ends");
        self.accounts.resize(postgres.events.len(), Account::default());
        for (event, account) in postgres.events.iter().zip(&mut self.accounts) {
            account.is_unguarded |= matches!(event.fate, Fate::Committed(..) | Fate::Lost);
        }
        self.has_given_up = true;
    }

    pub fn failed_over(&mut self) {
        self.era += u32::from(!self.setup.waits() || self.has_given_up);
        self.head = Lsn(0);
    }

    pub fn inspect(&mut self, postgres: &Postgres, kafka: &mut Kafka, hosts: &[Rc<Host>]) {
        self.accounts.resize(postgres.events.len(), Account::default());
        for sent in kafka.readable.drain(..) {
            self.read(postgres, sent);
        }
        if std::mem::replace(&mut self.head, postgres.head()) != self.head {
            self.waive_dropped_tables(postgres);
            self.nothing_is_rolled_back(postgres);
            self.the_row_claims_no_more_than_is_delivered(postgres);
        }
        if self.setup.holds_stream && self.released.0 != postgres.released() {
            self.released = (postgres.released(), self.run.now());
        }
        the_slot_is_not_ahead_of_the_row(postgres);
        hosts.iter().for_each(|host| self.a_stalled_relay_says_so_and_lets_go(postgres, host));
    }

    /// The committed events that are neither delivered, parked nor waived.
    fn owed<'p>(&'p self, postgres: &'p Postgres) -> impl Iterator<Item = &'p Event> {
        postgres.events.iter().filter(|event| {
            let account = &self.accounts[event.id];
            !(account.is_delivered || account.is_waived || event.is_parked)
                && event.commit().is_some()
        })
    }

    fn read(&mut self, postgres: &Postgres, sent: Sent) {
        let (event, account) = (&postgres.events[sent.event], &self.accounts[sent.event]);
        self.run.log(format_args!("consumer: reads {event}, from {:?}", sent.source));
        let era = match sent.source {
            Source::Stream(era) | Source::Scan(era) => Some(era),
            Source::Replay | Source::DeadLetter => None,
        };
        // A failover can undo the parking of a bad event while its replay is on the way.
        if sent.source == Source::Replay && event.flaw.is_none() {
            let is_owed = self.owed(postgres).any(|owed| owed.id == event.id && !owed.left_out);
            assert!(!is_owed, "out of order: a replay brings {event} first");
        }
        // Promised to come in order only where it comes for the first time, by the stream or in its place.
        let may_be_late =
            event.detour.is_some() || matches!(sent.source, Source::Replay | Source::DeadLetter);
        if account.is_delivered {
            self.run.cover("an event is repeated");
            let is_excused = match sent.source {
                Source::Stream(_) if sent.is_marked => {
                    self.run.cover("a stream marks a repeat");
                    true
                }
                Source::Stream(era) => !account.eras.contains(&era),
                Source::Scan(_) | Source::Replay | Source::DeadLetter => true,
            };
            assert!(is_excused || !self.setup.exactly_once, "repeated: {event}");
        } else if !account.is_waived && event.fate != Fate::Lost && !may_be_late {
            let precedes = |other: &&Event| other.key == event.key && other.id < event.id;
            if let Some(earlier) = self
                .owed(postgres)
                .filter(precedes)
                .find(|other| other.flaw.is_none() && !other.is_deleted)
            {
                panic!("out of order: {event} came before {earlier}");
            }
        }
        let account = &mut self.accounts[sent.event];
        account.is_delivered = true;
        account.eras.extend(era);
        (self.moved_at, self.head) = (self.run.now(), Lsn(0));
    }

    fn nothing_is_rolled_back(&self, postgres: &Postgres) {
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
    fn the_row_claims_no_more_than_is_delivered(&self, postgres: &Postgres) {
        let (row, mut sees) = (postgres.row(), None);
        for event in self.owed(postgres) {
            if waits(row, event) {
                let table =
                    row.waiting_table(event.table()).and_then(|it| it.checkpoint()?.snapshot);
                let is_covered =
                    table.is_some_and(|it| it.sees(event.xid)) && event.detour.is_none();
                assert!(
                    !is_covered,
                    "lost: the checkpoint of its table sees {event}, which Kafka lacks"
                );
                continue;
            }
            let is_passed = event.commit() < row.delivered && !event.left_out;
            assert!(!is_passed, "lost: delivered is {:?}, and Kafka lacks {event}", row.delivered);
            if let Some(snapshot) = row.snapshot.as_ref().filter(|_| !event.is_message()) {
                // A recovery reads all of an attached partition that the checkpoint does not know.
                let is_covered = match event.detour {
                    Some(Detour::Attached) => row
                        .tables()
                        .iter()
                        .any(|it| it.id() == TABLE && it.leaf(leaf_of(event)).is_some()),
                    _ => sees.get_or_insert_with(|| is_visible(snapshot, true))(event.xid),
                };
                assert!(
                    !is_covered,
                    "lost: the checkpoint {snapshot} sees {event}, which Kafka lacks"
                );
            }
        }
    }

    fn a_stalled_relay_says_so_and_lets_go(&self, postgres: &Postgres, host: &Host) {
        let is_long = |since: Instant| self.run.now() - since > GRACE;
        // A stream that follows a slow standby is behind, and not stalled.
        let is_still = is_long(self.moved_at.max(self.released.1));
        if host.flowing_since.get().is_some_and(is_long) && is_still {
            let is_overdue = |event: &&Event| {
                matches!(event.fate, Fate::Committed(_, at) if is_long(at))
                    && !waits(postgres.row(), event)
            };
            if let Some(event) = self.owed(postgres).find(is_overdue) {
                panic!("untrue status: relay {} is ready, and {event} waits", host.name);
            }
        }
        if host.reason() == Reason::WaitingForStandby {
            host.unread_since.update(|since| since.and(Some(self.run.now())));
        }
        let blocks = host.unread_since.get().is_some_and(is_long);
        assert!(
            !blocks,
            "database held up: relay {} keeps a stream that it does not read",
            host.name
        );
    }

    /// What is still to happen before the pipeline is as if nothing had gone wrong.
    pub fn unfinished(&self, postgres: &Postgres, hosts: &[Rc<Host>]) -> Option<String> {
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
        } else if !row.waiting().is_empty() || row.oids() != Vec::from_iter(postgres.tables()) {
            "a table has not joined or left"
        } else if !postgres.state().tasks.is_empty() {
            "a task has not ended"
        } else if postgres.backends.sender.is_none()
            || hosts.iter().all(|host| host.flowing_since.get().is_none())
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

/// Whether it is a row of a table that is not streamed, and so has a status and a checkpoint of its own.
fn waits(row: &Progress, event: &Event) -> bool {
    let table = event.table();
    // Once a table is gone, attaching keeps its gap under another OID.
    let has_gap =
        || row.waiting().iter().any(|it| it.print.name == name(table) && it.gap.is_some());
    !event.is_message() && (row.tables().iter().all(|it| it.id() != table) || has_gap())
}

/// That would be taken for a gap. Under `synchronized_standby_slots` not even a failover brings it about.
fn the_slot_is_not_ahead_of_the_row(postgres: &Postgres) {
    let row = postgres.row();
    let is_in_use = row.recovery.is_none() && !row.is_void();
    if let Some(slot) = postgres.slot.filter(|slot| !slot.is_foreign && is_in_use) {
        let (confirmed, delivered) = (slot.confirmed, row.delivered);
        assert!(
            Some(confirmed) <= delivered,
            "confirmed early: the slot is at {confirmed}, and the row at {delivered:?}"
        );
    }
}
