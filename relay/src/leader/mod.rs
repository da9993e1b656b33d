//! One term as the holder of the lease. It ends with the SQL session, and takes the stream with it, so that
//! the relay never outstays a shutdown or a takeover.

mod gaps;
mod heartbeat;
mod letters;
mod new_slot;
mod recover;
mod replay;
mod reread;
mod standbys;
mod stream;
mod unreadable;

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use outbox_crds::{
    Pipeline, Problem, Reason, Secrets,
    spec::Guarantee,
    status::{Activity, Role},
};
use outbox_postgres::{
    Error, Session, Target, Wire,
    catalog::{ReplicationReader, Sample, Server, Slot},
    state::{Frontier, Lease, Progress, Row, Timeline},
};
use tokio::{
    sync::{Mutex, Notify},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use crate::{
    backoff::Backoff,
    board,
    core::{
        Checkpoints, History, Quorum,
        course::{self, Course, Facts},
        slot_errors::SlotErrors,
    },
    kafka::Outlet,
    replica::Replica,
    walsender,
};

/// What winning the lease comes with.
pub struct Office {
    pub secrets: Secrets,
    pub target: Target,
    pub session: Session,
    pub lease: Lease,
    pub row: Row,
    /// Ends the term in good order: the relay is stopping, or moving to new Secrets.
    pub stop: CancellationToken,
}

/// Shared by the work and the heartbeat, which take turns on one thread.
struct Term<'a> {
    replica: &'a Replica,
    pipeline: &'a Pipeline,
    office: Office,
    checkpoints: RefCell<Checkpoints>,
    /// Keeps writes to the row in the order in which their contents were read.
    writing: Mutex<()>,
    /// Asks for a heartbeat at once.
    news: Notify,
    /// Says that a task waits to send dead letters again.
    chores: Notify,
    /// The same for a replay.
    replays: Notify,
    /// Events were delivered since the last heartbeat.
    busy: Cell<bool>,
    /// How many events the present or last recovery has sent.
    recovered: Cell<u64>,
    replication: Mutex<ReplicationReader>,
}

/// The work's own, kept from one try to the next.
struct Tools {
    outlet: Outlet,
    quorum: Quorum,
    /// How long a new slot may wait for one transaction.
    patience: Duration,
    /// Where the last dead letter was written.
    letter: Option<Frontier>,
    /// The last try read the table, and so may repeat events.
    reread: bool,
    slot_errors: SlotErrors,
}

pub async fn lead(replica: &Replica, office: Office, mut outlet: Outlet) -> Result<(), Problem> {
    let pipeline = &replica.config.pipeline;
    if pipeline.spec.delivery.guarantee == Guarantee::ExactlyOnce {
        let name = format!("outbox-operator.{}.{}", pipeline.slot.as_str(), office.row.id);
        outlet.transact(name, office.row.progress.bookmark)?;
    }
    outlet.trace(replica.tracer.clone());
    replica.metrics.figures().backlog.resume(office.lease.undelivered_since);
    let term = Term {
        replica,
        pipeline,
        checkpoints: RefCell::new(Checkpoints::new(office.row.progress.clone())),
        replication: Mutex::default(),
        office,
        writing: Mutex::new(()),
        news: Notify::new(),
        chores: Notify::new(),
        replays: Notify::new(),
        busy: Cell::new(true),
        recovered: Cell::new(0),
    };
    let quorum =
        Quorum::of(pipeline, term.office.lease.standby_wait.or(replica.standby_wait.get()));
    replica.standby_wait.set(quorum.standby_wait());
    let mut tools = Tools {
        outlet,
        quorum,
        patience: Duration::from_secs(5),
        letter: None,
        reread: false,
        slot_errors: SlotErrors::default(),
    };
    replica.board.post(board::starting());
    replica.board.post_role(Role::Leader);
    tokio::select! {
        outcome = term.work(&mut tools) => outcome?,
        Err(problem) = term.beat() => return Err(problem),
        Err(problem) = term.retry_letters() => return Err(problem),
        Err(problem) = term.run_replays() => return Err(problem),
        error = term.session().closed() => return Err(error.during(term.session().server()).into()),
    }
    term.post(Activity::stopped(Problem::new(Reason::Starting, "the leader is handing over")));
    term.store().await
}

impl Term<'_> {
    fn session(&self) -> &Session {
        &self.office.session
    }

    fn progress(&self) -> Progress {
        self.checkpoints.borrow().progress.clone()
    }

    /// Changes the progress, and returns once the row has it.
    async fn record(&self, change: impl FnOnce(&mut Checkpoints)) -> Result<(), Problem> {
        change(&mut self.checkpoints.borrow_mut());
        self.store().await
    }

    fn post(&self, activity: Activity) {
        if self.replica.board.post(activity) {
            self.news.notify_one();
        }
    }

    /// Tries again after every failure, until told to stop or the Secrets have changed.
    async fn work(&self, tools: &mut Tools) -> Result<(), Problem> {
        let (stop, mut backoff) = (&self.office.stop, Backoff::default());
        while !stop.is_cancelled() {
            let started = Instant::now();
            tools.reread = false;
            let Err(problem) = self.act(tools).await else { continue };
            if self.replica.config.secrets().is_ok_and(|now| now != self.office.secrets) {
                return Err(problem);
            }
            if problem.reason == Reason::NotProvisioned {
                self.replica.survey_wanted.notify_one();
            }
            if self.replica.board.activity().flowing && started.elapsed() > Duration::from_secs(10)
            {
                backoff = Backoff::default();
            }
            let longest = match problem.reason {
                _ if tools.reread => 300,
                Reason::BadEvent | Reason::DatabaseError => 5,
                _ => 1,
            };
            self.post(Activity::stopped(problem));
            stop.run_until_cancelled(sleep(backoff.next(Duration::from_secs(longest)))).await;
        }
        Ok(())
    }

    /// Looks at the database, and takes one course to its end. Only streaming has anything to finish
    /// when told to stop.
    async fn act(&self, tools: &mut Tools) -> Result<(), Problem> {
        match self.office.stop.run_until_cancelled(self.approach(tools)).await.transpose()? {
            Some(Some((wire, facts, history))) => self.stream(wire, &facts, &history, tools).await,
            _ => Ok(()),
        }
    }

    /// Takes any course but streaming, for which it gives the connection.
    async fn approach(&self, tools: &mut Tools) -> Result<Option<(Wire, Facts, History)>, Problem> {
        Server::read(self.session(), self.pipeline).await?.refuse_synchronous()?;
        let mut wire = self.replicate().await?;
        let history = walsender::history(&mut wire).await?;
        self.settle_new_slot().await?;
        loop {
            let facts = self.facts(history.timeline()).await?;
            let course = course::decide(self.pipeline, &self.office.row, &self.progress(), &facts)?;
            // Kafka is waited for with no WAL sender in use, and the facts are read anew after that.
            if course.sends() && !tools.outlet.is_prepared() {
                wire.close().await;
                return tools.outlet.prepare().await.map(|()| None);
            }
            let task = match course {
                Course::Halt(_) => self.task_for_gap().await?,
                _ => None,
            };
            let may_drop_slot = task.is_some() || matches!(course, Course::Recover(_));
            if facts.has_unreadable_slot(&self.progress())
                && (may_drop_slot || tools.slot_errors.is_retry_due(Instant::now()))
            {
                if self.retry_slot(wire, task.as_ref(), &mut tools.slot_errors).await? {
                    return Ok(None);
                }
                wire = self.replicate().await?;
            }
            match course {
                Course::Adopt(position) => self.adopt(position).await?,
                Course::OpenGap(cause) => self.open_gap(cause, None).await?,
                Course::Halt(why) => self.halt(why, task, &facts).await?,
                Course::Recover(rows) => self.recover(&mut wire, rows, &facts, tools).await?,
                Course::Stream => return Ok(Some((wire, facts, history))),
            }
        }
    }

    /// Opens the leader's one replication connection.
    async fn replicate(&self) -> Result<Wire, Problem> {
        let Office { target, session, lease, .. } = &self.office;
        // The last one may linger on the server, with the slot.
        Lease::evict(session, self.pipeline).await?;
        let mut wire = target.replicate(session).await?;
        lease.mark(&mut wire, self.pipeline).await?;
        Ok(wire)
    }

    async fn facts(&self, timeline: Timeline) -> Result<Facts, Problem> {
        let sample = Sample::since(self.session(), self.pipeline, &self.progress()).await?;
        let slot = Slot::read(self.session(), &self.pipeline.slot).await?;
        Ok(Facts { sample, slot, timeline })
    }

    /// A sample for a stream that runs, and must not end because someone has locked a partition.
    async fn sample(&self) -> Result<Sample, Error> {
        Sample::since_unless_locked(self.session(), self.pipeline, &self.progress()).await
    }
}
