//! One term as the holder of the lease: the heartbeat, and beside it the courses that the core decides on.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::pin,
    task::Poll,
};

use outbox_crds::{Problem, task::Action};
use outbox_postgres::{
    Lsn,
    state::{Frontier, Gap, GapCause, Letter, Progress, Row, Timeline},
};
use serde_json::json;

use super::{Relay, outlet::Outlet};
use crate::{
    core::{
        Checkpoints, Quorum,
        course::{self, Course, Facts},
    },
    simulator::{
        application::Event,
        postgres::{Change, Connection},
        world::World,
    },
};

pub struct Term<'w, 'a> {
    pub world: &'w World<'a>,
    pub relay: &'w Relay,
    pub session: Connection<'w, 'a>,
    pub checkpoints: RefCell<Checkpoints>,
    row: Row,
    is_writing: Cell<bool>,
}

pub struct Tools<'w, 'a> {
    pub outlet: Outlet<'w, 'a>,
    pub quorum: Quorum,
    pub letter: Option<Frontier>,
}

pub async fn lead<'w, 'a>(
    world: &'w World<'a>,
    relay: &'w Relay,
    session: Connection<'w, 'a>,
) -> Result<(), Problem> {
    let mut row = Row::default();
    row.progress = session.call(|postgres| postgres.row().clone()).await?;
    let mut tools = Tools {
        outlet: Outlet::new(world, relay, row.progress.bookmark),
        quorum: Quorum::of(&world.pipeline, None),
        letter: None,
    };
    let checkpoints = Checkpoints::new(row.progress.clone()).into();
    let term = Term { world, relay, session, checkpoints, row, is_writing: false.into() };
    let (mut work, mut beat) = (pin!(term.work(&mut tools)), pin!(term.beat()));
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Pending => beat.as_mut().poll(context),
        ended => ended,
    })
    .await
}

impl<'w, 'a> Term<'w, 'a> {
    pub fn log(&self, what: std::fmt::Arguments<'_>) {
        self.world.run.log(format_args!("{}: {what}", self.relay.name));
    }

    pub fn post(&self, flowing: bool) {
        let now = self.world.run.now();
        self.relay.flowing_since.update(|since| since.or(Some(now)).filter(|_| flowing));
    }

    pub fn progress(&self) -> Progress {
        self.checkpoints.borrow().progress.clone()
    }

    pub async fn record(&self, change: impl FnOnce(&mut Checkpoints)) -> Result<(), Problem> {
        change(&mut self.checkpoints.borrow_mut());
        self.store().await
    }

    async fn store(&self) -> Result<(), Problem> {
        while self.is_writing.replace(true) {
            self.world.run.pause().await;
        }
        let outcome = self.write().await;
        self.is_writing.set(false);
        outcome
    }

    async fn write(&self) -> Result<(), Problem> {
        let progress = self.progress();
        let delivered = progress.delivered;
        let write = self.session.call(|postgres| {
            let (at, snapshot) = (postgres.head(), &progress.snapshot);
            self.log(format_args!("stores at {at}: delivered {delivered:?}, {snapshot:?}"));
            postgres.backends.beats += 1;
            postgres.write(Change::Row(progress.into()));
        });
        write.await?;
        if let Some(delivered) = delivered {
            let written = self.flushed().await?;
            self.checkpoints.borrow_mut().stored(delivered, written);
        }
        Ok(())
    }

    pub async fn flushed(&self) -> Result<Lsn, Problem> {
        self.session.call(|postgres| postgres.flushed()).await
    }

    pub async fn observe_standbys(&self, quorum: &mut Quorum) -> Result<(), Problem> {
        let asked = self.world.run.now();
        quorum.observe(self.session.call(|postgres| postgres.replication()).await?, asked);
        Ok(())
    }

    /// Tells the audit of what may be sent now with no standby, if status says so.
    pub fn own_up(&self, quorum: &Quorum) {
        if quorum.trouble(self.world.run.now()).is_some_and(|trouble| trouble.flowing) {
            self.world.run.see("the wait for a standby is given up");
            self.world.audit.borrow_mut().gave_up(&self.world.postgres.borrow());
        }
    }

    async fn beat(&self) -> Result<(), Problem> {
        loop {
            let sample = self.session.call(|postgres| postgres.sample()).await?;
            self.checkpoints.borrow_mut().offer(sample);
            self.store().await?;
            self.world.run.sleep(self.world.run.pick(&[100, 1000, 1000, 1000, 1000, 5000])).await;
        }
    }

    async fn work(&self, tools: &mut Tools<'w, 'a>) -> Result<(), Problem> {
        loop {
            if let Err(problem) = self.act(tools).await {
                self.log(format_args!("fails with {}: {}", problem.reason, problem.cause));
                self.post(false);
                self.world.run.sleep(self.world.run.pick(&[100, 1000])).await;
            }
        }
    }

    async fn act(&self, tools: &mut Tools<'w, 'a>) -> Result<(), Problem> {
        self.session.call(|postgres| postgres.backends.evict(self.session.pid)).await?;
        let wire = Connection::open(&self.world.postgres)?;
        wire.call(|postgres| postgres.backends.marked.push(wire.pid)).await?;
        let history = wire.call(|postgres| postgres.history()).await?;
        loop {
            let facts = self.facts(history.timeline()).await?;
            let course = course::decide(&self.world.pipeline, &self.row, &self.progress(), &facts)?;
            self.log(format_args!("decides on {course:?}"));
            match course {
                Course::Adopt(position) => {
                    self.world.run.see("a slot is adopted");
                    self.waive(|event| event.commit().is_some_and(|commit| commit < position));
                    self.record(|checkpoints| checkpoints.adopt(position)).await?;
                }
                Course::OpenGap(cause) => self.open_gap(cause).await?,
                Course::Halt(_) => self.halt(&facts).await?,
                course if course.sends() && !tools.outlet.is_prepared() => {
                    drop(wire);
                    return tools.outlet.prepare().await;
                }
                Course::Recover(rows) => self.recover(&wire, rows, &facts, tools).await?,
                Course::Stream => return self.stream(wire, &facts, &history, tools).await,
            }
        }
    }

    pub async fn facts(&self, timeline: Timeline) -> Result<Facts, Problem> {
        let sample = self.session.call(|postgres| postgres.sample()).await?;
        let slot = self.session.call(|postgres| postgres.slot_as_listed()).await?;
        Ok(Facts { sample, slot, timeline })
    }

    pub async fn open_gap(&self, cause: GapCause) -> Result<(), Problem> {
        self.log(format_args!("opens a gap: {cause}"));
        let gap = Gap { id: self.world.run.below(usize::MAX).to_string(), cause, finding: None };
        self.record(|checkpoints| checkpoints.progress.gap = Some(gap)).await
    }

    async fn halt(&self, facts: &Facts) -> Result<(), Problem> {
        let (run, pipeline, progress) = (self.world.run, &self.world.pipeline, self.progress());
        let tasks = self.session.call(|postgres| postgres.tasks.clone()).await?;
        let Some(task) = course::task_for_gap(&progress, tasks) else {
            self.post(false);
            run.sleep(1000).await;
            return self.ask_a_person(&progress).await;
        };
        facts.require_ready(pipeline)?;
        if course::against_task(&task, pipeline, &progress, facts).is_some() {
            return self.session.call(|postgres| postgres.tasks.clear()).await;
        }
        self.log(format_args!("takes up {:?}", task.action));
        self.checkpoints.borrow_mut().take_up(&task, facts);
        match (task.action, self.progress()) {
            (Action::Recover(_), _) => run.see("a task recovers"),
            (_, Progress { recovery: None, delivered: Some(position), .. }) => {
                self.accept(position)
            }
            _ => {}
        }
        self.store().await
    }

    /// Who reads in status that the pipeline has halted, and runs either task.
    async fn ask_a_person(&self, progress: &Progress) -> Result<(), Problem> {
        let (run, Some(gap)) = (self.world.run, &progress.gap) else { return Ok(()) };
        let action = run.pick(&["recover", "recover", "acceptGap"]);
        let task = serde_json::from_value(json!({
            "id": run.below(1 << 30), "name": "t", "action": {action: {"gap": gap.id}},
            "created_at": "2000-01-01T00:00:00Z", "phase": "Pending", "events": 0, "message": "",
        }));
        let task = task.unwrap();
        self.session.call(|postgres| postgres.tasks = vec![task]).await
    }

    /// To accept a gap is to do without all that a slot at `position` lacks.
    pub fn accept(&self, position: Lsn) {
        self.world.run.see("a task accepts a gap");
        self.waive(|event| {
            event.left_out || event.commit().is_some_and(|commit| commit < position)
        });
    }

    pub fn waive(&self, which: impl Fn(&Event) -> bool) {
        self.world.audit.borrow_mut().waive(&self.world.postgres.borrow(), which);
    }

    pub async fn park(&self, letter: &Letter) -> Result<(), Problem> {
        let id: usize = letter.id.as_ref().and_then(|id| id.parse().ok()).expect("each has an id");
        self.world.run.see("an event is parked");
        let park = self.session.call(|postgres| {
            let event = postgres.events[id];
            assert!(event.flaw.is_some(), "parked for no fault of its own: {event}");
            self.log(format_args!("parks at {}: {event}", postgres.head()));
            if !event.is_parked {
                postgres.write(Change::Letter(id));
            }
        });
        park.await
    }
}
