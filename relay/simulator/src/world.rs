//! One seed from start to end: faults under load, then none, until everything has been delivered.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use super::{
    application::{self, Event, ROW_KEYS},
    audit::Audit,
    faults::Faults,
    host::{Host, Process},
    kafka::Kafka,
    person,
    ports::Credentials,
    postgres::{Postgres, TABLE},
    run::Run,
    setup::Setup,
    tenants,
};

const TICKS: usize = 300;
/// How long the relays may deliver nothing, once nothing is wrong any more.
const LONGEST_STILLNESS: Duration = Duration::from_secs(120);
/// How long they have in all.
const DEADLINE: Duration = Duration::from_secs(1200);

pub struct World {
    pub run: Rc<Run>,
    pub setup: Setup,
    /// What the spec says now, and so the next process is given.
    pub halts_at_bad_events: Cell<bool>,
    pub is_detached: Cell<bool>,
    pub credentials: RefCell<Credentials>,
    /// The rows that each replay asks for, by its id.
    pub replays: RefCell<BTreeMap<i64, Vec<usize>>>,
    pub postgres: Rc<RefCell<Postgres>>,
    pub kafka: RefCell<Kafka>,
    pub audit: RefCell<Audit>,
    pub hosts: [Rc<Host>; 2],
}

/// Panics if a promise is broken.
pub fn play(run: &Rc<Run>) {
    let setup = Setup::new(run);
    run.log(format_args!("{setup:?}"));
    let world = Rc::new(World {
        run: run.clone(),
        setup,
        halts_at_bad_events: setup.halts_at_bad_events.into(),
        is_detached: false.into(),
        credentials: Credentials::new(run.now()).into(),
        replays: RefCell::default(),
        postgres: Rc::new(Postgres::new(run.clone(), setup).into()),
        kafka: Kafka::new(run.clone(), setup).into(),
        audit: Audit::new(run.clone(), setup).into(),
        hosts: ["a", "b"].map(|name| Host::new(name, run.now()).into()),
    });
    let (mut faults, mut processes) = (Faults::new(run, &setup), [None, None]);
    for _ in 0..TICKS {
        run.tick(setup.longest_tick_millis);
        faults.step(&world);
        world.step(&mut processes, true);
    }
    world.heal();
    world.settle(&mut processes);
    // An accepted gap may have excused every event so far, so some are written that nothing excuses.
    world.write_to_each_key();
    world.settle(&mut processes);
}

impl World {
    fn step(self: &Rc<Self>, processes: &mut [Process; 2], under_load: bool) {
        {
            let mut postgres = self.postgres.borrow_mut();
            application::step(&self.run, &self.setup, &mut postgres, under_load);
            // As the operator's repair does.
            if !postgres.is_published() && self.run.one_in(12) {
                postgres.alter_publication();
            }
            postgres.step();
        }
        if self.setup.has_tenants {
            tenants::step(self, under_load);
        }
        self.kafka.borrow_mut().step();
        person::step(self);
        if self.setup.detaches {
            person::detach_or_attach(self, under_load);
        }
        for (host, process) in self.hosts.iter().zip(processes) {
            host.step(self, process);
        }
        let mut audit = self.audit.borrow_mut();
        audit.inspect(&self.postgres.borrow(), &mut self.kafka.borrow_mut(), &self.hosts);
    }

    fn heal(&self) {
        self.run.log(format_args!("all is healed"));
        let (now, mut postgres, mut kafka) =
            (self.run.now(), self.postgres.borrow_mut(), self.kafka.borrow_mut());
        (postgres.silent_until, kafka.down_until) = (now, now);
        (postgres.slow_until, postgres.unreadable_until, kafka.throttled_until) = (now, now, now);
        (postgres.locked_until, kafka.under_replicated_until) = (now, now);
        (kafka.transaction_stuck_until, postgres.advances_slot_before_stream) = (now, false);
        postgres.heal_standbys();
        (kafka.refuses, kafka.loses_report, kafka.loses_answer) = (None, false, false);
        (kafka.omits_topics_until, kafka.loses_request) = (now, false);
        self.hosts.iter().for_each(|host| host.frozen_until.set(now));
    }

    fn write_to_each_key(&self) {
        let mut postgres = self.postgres.borrow_mut();
        let writer = postgres.begin();
        let tenants = Vec::from_iter(postgres.tables().filter(|table| *table != TABLE));
        for key in (0..ROW_KEYS).chain(tenants.into_iter().map(application::key_of)) {
            let event = Event::new(postgres.events.len(), key, postgres.running[writer].xid);
            postgres.insert(writer, event);
        }
    }

    fn settle(self: &Rc<Self>, processes: &mut [Process; 2]) {
        let began = self.run.now();
        loop {
            for _ in 0..4 {
                self.run.tick(500);
                self.step(processes, false);
            }
            let Some(what) = self.audit.borrow().unfinished(&self.postgres.borrow(), &self.hosts)
            else {
                return;
            };
            let moved_at = self.audit.borrow().moved_at.max(began);
            let has_time = self.run.now() < (moved_at + LONGEST_STILLNESS).min(began + DEADLINE);
            assert!(has_time, "no progress: long after the last fault, {what}");
        }
    }
}
