//! One seed from start to end: faults under load, then none, until everything has been delivered.

use std::{
    cell::RefCell,
    pin::Pin,
    task::{Context, Waker},
    time::Duration,
};

use outbox_crds::Pipeline;

use super::{
    application::{self, Event, ROW_KEYS},
    audit::Audit,
    faults::Faults,
    kafka::Kafka,
    postgres::Postgres,
    relay::{self, Relay},
    run::Run,
    setup::Setup,
};

const TICKS: usize = 300;
/// How long the relays may deliver nothing, once nothing is wrong any more.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long they have in all. A re-read starts over for each batch that Kafka refuses, and here those are many.
const DEADLINE: Duration = Duration::from_secs(3600);

pub struct World<'a> {
    pub run: &'a Run,
    pub setup: Setup,
    pub pipeline: Pipeline,
    pub postgres: RefCell<Postgres<'a>>,
    pub kafka: RefCell<Kafka<'a>>,
    pub audit: RefCell<Audit<'a>>,
    pub relays: [Relay; 2],
}

/// A relay's memory, which is gone when this is dropped.
type Process<'w> = Option<Pin<Box<dyn Future<Output = ()> + 'w>>>;

/// Panics if a promise is broken.
pub fn play(run: &Run) {
    let setup = Setup::new(run);
    run.log(format_args!("{setup:?}"));
    let world = World {
        run,
        setup,
        pipeline: setup.pipeline(),
        postgres: Postgres::new(run, setup).into(),
        kafka: Kafka::new(run, setup).into(),
        audit: Audit::new(run, setup).into(),
        relays: ["a", "b"].map(|name| Relay::new(name, run.now())),
    };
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

impl World<'_> {
    fn step<'w>(&'w self, processes: &mut [Process<'w>; 2], under_load: bool) {
        {
            let mut postgres = self.postgres.borrow_mut();
            application::step(self.run, &self.setup, &mut postgres, under_load);
            // As the operator's repair does.
            if !postgres.is_published() && self.run.one_in(12) {
                postgres.alter_publication();
            }
            postgres.step();
        }
        self.kafka.borrow_mut().step();
        for (relay, process) in self.relays.iter().zip(processes) {
            if relay.is_killed.take() {
                *process = None;
                relay.reset(self.run.within(3000));
            }
            if self.run.now() < relay.frozen_until.get() {
                relay.excuse(self.run.now());
                continue;
            }
            let process = process.get_or_insert_with(|| Box::pin(relay::run(self, relay)));
            let _ = process.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        }
        let mut audit = self.audit.borrow_mut();
        audit.inspect(&self.postgres.borrow(), &mut self.kafka.borrow_mut(), &self.relays);
    }

    fn heal(&self) {
        self.run.log(format_args!("all is healed"));
        let (now, mut postgres, mut kafka) =
            (self.run.now(), self.postgres.borrow_mut(), self.kafka.borrow_mut());
        (postgres.silent_until, kafka.down_until) = (now, now);
        postgres.heal_standbys();
        (kafka.refuses, kafka.loses_report, kafka.loses_answer) = (None, false, false);
        (kafka.omits_topics_until, kafka.loses_request) = (now, false);
        self.relays.iter().for_each(|relay| relay.frozen_until.set(now));
    }

    fn write_to_each_key(&self) {
        let mut postgres = self.postgres.borrow_mut();
        let writer = postgres.begin();
        for key in 0..ROW_KEYS {
            let event = Event::new(postgres.events.len(), key, postgres.running[writer].xid);
            postgres.insert(writer, event);
        }
    }

    fn settle<'w>(&'w self, processes: &mut [Process<'w>; 2]) {
        let began = self.run.now();
        loop {
            for _ in 0..4 {
                self.run.tick(500);
                self.step(processes, false);
            }
            let Some(what) = self.audit.borrow().unfinished(&self.postgres.borrow(), &self.relays)
            else {
                return;
            };
            let moved_at = self.audit.borrow().moved_at.max(began);
            let has_time = self.run.now() < (moved_at + PATIENCE).min(began + DEADLINE);
            assert!(has_time, "no progress: long after the last fault, {what}");
        }
    }
}
