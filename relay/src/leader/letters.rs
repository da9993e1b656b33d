//! Parks bad events, and sends them again when a task asks.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use outbox_crds::{
    Problem, Reason,
    spec::OnBadEvent,
    task::{Action, Phase},
};
use outbox_postgres::{
    Lsn,
    catalog::Table,
    state::{Body, Bookmark, Letter, Parked, Parking, Task},
};
use tokio::time::sleep;

use super::Term;
use crate::{
    backoff::Backoff,
    core::{Event, MessageMapper, Offer, Origin, Position, Shape},
    kafka::Outlet,
};

impl Term<'_> {
    /// Fails unless the event is in the table of dead letters, so that the source may go past it.
    /// `source` is the transaction of a streamed event.
    pub(super) async fn park(
        &self,
        letter: Letter,
        source: Option<Bookmark>,
    ) -> Result<(), Problem> {
        let problem = Problem::new(Reason::BadEvent, &letter.reason);
        let is_oversize = matches!(letter.body, Body::Oversize(..));
        // A message past the size limit, which no setting would park.
        let is_rowless = matches!(&letter.body, Body::Oversize(values, _) if values.is_empty());
        if self.pipeline.spec.delivery.on_bad_event == OnBadEvent::Halt && !is_rowless {
            let remedy = "Set delivery.onBadEvent: DeadLetter to park it and go on.";
            return Err(if is_oversize { problem.with_remedy(remedy) } else { problem });
        }
        if let Some(source) = source.filter(|_| is_oversize)
            && Letter::is_hidden(self.session(), source.xid).await?
        {
            let cause =
                format!("{}; its row shows once a synchronous standby has it", problem.cause);
            return Err(Problem::new(Reason::WaitingForStandby, cause));
        }
        let parked = letter.park(self.session(), self.pipeline).await;
        let parked = parked
            .map_err(|error| error.during(format!("{}, and cannot be parked", problem.cause)))?;
        if parked == Parking::NoRow {
            let remedy = source.map_or("Shrink or delete the row.".into(), |source| {
                format!(
                    "To give up the rest of its transaction, which opens a gap, run SELECT pg_replication_slot_advance('{}', '{}').",
                    self.pipeline.slot.as_str(),
                    Lsn(source.commit.0 + 1)
                )
            });
            return Err(
                problem.with_remedy(format!("It has no single row to be parked by. {remedy}"))
            );
        }
        self.replica.metrics.figures().dead_letters += u64::from(parked == Parking::Parked);
        let news = Problem::new(Reason::DeadLettered, problem.cause);
        tracing::warn!(reason = %news.reason, "{}", news.message());
        self.replica.survey_wanted.notify_one();
        Ok(())
    }

    /// Runs beside the stream, with a producer of its own.
    pub(super) async fn retry_letters(&self) -> Result<Infallible, Problem> {
        let (session, pipeline) = (self.session(), self.pipeline);
        let mut backoff = Backoff::default();
        loop {
            self.chores.notified().await;
            for task in Task::open(session, pipeline).await? {
                let Action::RetryDeadLetters(letters) = &task.action else { continue };
                let (phase, message) = match self.retry(&task, &letters.ids).await {
                    Ok(ended) => ended,
                    Err(problem) => (Phase::Running, problem.message()),
                };
                Task::tell(session, pipeline, task.id, phase, &message).await?;
                self.replica.survey_wanted.notify_one();
                match phase {
                    Phase::Running => sleep(backoff.next(Duration::from_secs(30))).await,
                    _ => backoff = Backoff::default(),
                }
            }
        }
    }

    async fn retry(&self, task: &Task, ids: &[String]) -> Result<(Phase, String), Problem> {
        let (session, pipeline) = (self.session(), self.pipeline);
        if task.phase == Phase::Pending {
            if let Some(id) = Parked::unknown(session, pipeline, ids).await? {
                return Ok((Phase::Failed, format!("No dead letter has the id {id:?}.")));
            }
            Task::tell(session, pipeline, task.id, Phase::Running, "").await?;
        }
        let mut outlet =
            Outlet::new(pipeline, &self.office.secrets)?.observed_by(&self.replica.metrics);
        let table = Table::read(session, pipeline).await?;
        let (mut seq, mut left, mut last_reason) = (0, 0, String::new());
        while let Some(parked) = Parked::next(session, pipeline, (task.id, ids), seq).await? {
            seq = parked.seq;
            let outbox = pipeline.table.as_ref().zip(table.as_ref());
            let refusal = match parked.open(session, outbox).await? {
                Ok(body) => self.resend(&mut outlet, body, table.as_ref()).await?,
                Err(why) => Some(why),
            };
            match refusal {
                None => Parked::sent(session, pipeline, seq, task.id).await?,
                Some(why) => {
                    Parked::refused(session, pipeline, seq, &why).await?;
                    (left, last_reason) = (left + 1, why);
                }
            }
        }
        Ok(match left {
            0 => (Phase::Succeeded, "The dead letters are delivered.".into()),
            _ => (
                Phase::Failed,
                format!("{left} of the dead letters stay parked. The last: {last_reason}."),
            ),
        })
    }

    /// Gives why the event is still bad, if it is.
    async fn resend(
        &self,
        outlet: &mut Outlet,
        body: Body,
        table: Option<&Table>,
    ) -> Result<Option<String>, Problem> {
        let record = &self.pipeline.spec.record;
        let (mut shape, bytes) = match body {
            Body::Message(content) => (None, content),
            Body::Row(values) => match Shape::of_values(record, &values, table) {
                Ok((shape, bytes)) => (Some(shape), bytes),
                Err(problem) => return Ok(Some(problem.cause)),
            },
            Body::Oversize(..) => return Ok(Some("it is past the size limit".into())),
        };
        let mut messages = MessageMapper::new(record);
        let (origin, position) =
            (Origin::Table { resend: Some("retry") }, Position { commit: Lsn(0), index: 1 });
        let event = Event { bytes: &bytes, oversize: None, origin, position };
        outlet.prepare().await?;
        outlet.dispatcher.suspect(position);
        loop {
            let offer = match &mut shape {
                Some(shape) => shape.offer(event, outlet.parts(), Instant::now())?,
                None => event.offer_message(&mut messages, outlet.parts(), Instant::now())?,
            };
            match offer {
                Offer::Taken => return Ok(None),
                Offer::Bad(letter) => return Ok(Some(letter.reason)),
                Offer::Later | Offer::OnTrial => outlet.listen().await?,
            }
        }
    }
}
