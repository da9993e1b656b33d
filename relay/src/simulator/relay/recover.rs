//! Makes a new slot, and sends the rows from before it that Kafka may lack.

use outbox_crds::Problem;
use outbox_postgres::{
    Lsn,
    state::{Frontier, Recovery, Rows},
};

use super::term::{Term, Tools};
use crate::{
    core::{
        self, Column, Offer, Origin, Position, Quorum, Shape,
        course::{self, Facts},
        pgoutput::{Encoding, write},
    },
    simulator::{
        application::{COLUMNS, Event},
        postgres::{Connection, is_visible},
    },
};

impl<'w, 'a> Term<'w, 'a> {
    pub async fn recover(
        &self,
        wire: &Connection<'w, 'a>,
        rows: Rows,
        facts: &Facts,
        tools: &mut Tools<'w, 'a>,
    ) -> Result<(), Problem> {
        self.post(false);
        if rows != Rows::None {
            self.await_quorum(&mut tools.quorum, self.flushed().await?).await?;
        }
        let recovery = Recovery { rows, failures: 0, task: None, new_slot: None };
        self.record(|all| all.progress.recovery.get_or_insert(recovery).rows = rows).await?;
        self.world.audit.borrow_mut().era += 1;
        let kept = course::kept_slot(&self.world.pipeline, &self.progress(), facts);
        if kept.is_none() {
            self.session.call(|postgres| postgres.remove_slot()).await??;
        }
        // A new slot waits for the transactions that are writing.
        let newest = wire.call(|postgres| postgres.running.last().map(|open| open.xid)).await?;
        while wire
            .call(|postgres| {
                postgres.running.iter().any(|open| !open.has_committed && Some(open.xid) <= newest)
            })
            .await?
        {
            self.world.run.pause().await;
        }
        let (start, snapshot) = wire.call(|postgres| postgres.make_slot(kept.is_some())).await??;
        let precedes = |event: &Event, end| event.commit().is_some_and(|commit| commit < end);

        let progress = self.progress();
        if rows != Rows::None {
            self.await_quorum(&mut tools.quorum, start).await?;
            let since = progress.snapshot.as_ref().filter(|_| rows == Rows::SinceCheckpoint);
            let covers = since.map(|since| is_visible(since, self.world.setup.has_tx_column));
            let mut found = wire.call(|postgres| postgres.events.clone()).await?;
            found.retain(|event| {
                precedes(event, start)
                    && !event.is_message()
                    && !covers.as_ref().is_some_and(|sees| sees(event.xid))
            });
            found.sort_by_key(Event::commit);
            let frontier = Frontier { timeline: facts.timeline.id, commit: start.before() };
            if let Err(problem) = self.send_rows(wire, &found, frontier, tools).await {
                if let Some(recovery) = &mut self.checkpoints.borrow_mut().progress.recovery {
                    recovery.failures += u32::from(!tools.outlet.dispatcher.has_lead());
                }
                return Err(problem);
            }
        }
        wire.call(|_| ()).await?;

        let start = kept.unwrap_or(start);
        if rows == Rows::None {
            self.accept(start);
        } else if !progress.started
            || progress.recovery.is_some_and(|recovery| recovery.task.is_some())
        {
            self.waive(|event| event.is_message() && precedes(event, start));
        } else {
            self.world.run.see("a gap is recovered from");
        }
        tools.outlet.dispatcher.rewind();
        let snapshot = kept.is_none().then_some(snapshot);
        self.record(|all| all.reset(start, snapshot, &facts.sample, facts.timeline)).await
    }

    async fn await_quorum(&self, quorum: &mut Quorum, end: Lsn) -> Result<(), Problem> {
        while !quorum.admits(end.before(), self.world.run.now()) {
            self.world.run.pause().await;
            self.observe_standbys(quorum).await?;
        }
        self.own_up(quorum);
        while self.session.call(|postgres| postgres.released()).await? < end {
            self.world.run.pause().await;
        }
        Ok(())
    }

    async fn send_rows(
        &self,
        wire: &Connection<'w, 'a>,
        rows: &[Event],
        frontier: Frontier,
        Tools { outlet, .. }: &mut Tools<'w, 'a>,
    ) -> Result<(), Problem> {
        let run = self.world.run;
        let columns = COLUMNS.map(|name| Column {
            name: name.into(),
            type_name: "text".into(),
            modifier: -1,
        });
        let mut shape =
            Shape::new(&self.world.pipeline.spec.record, (&columns, Encoding::Tuple), None)?;
        outlet.dispatcher.begin();
        outlet.client.era = None;
        for (index, row) in (1..).zip(rows) {
            let bytes = write::tuple(&row.values().each_ref().map(|value| Some(&**value)));
            let (origin, position) =
                (Origin::Table { resend: Some("recovery") }, Position { commit: Lsn(0), index });
            let event = core::Event { bytes: &bytes, oversize: None, origin, position };
            loop {
                let offer = shape.offer(event, outlet.parts(), run.now());
                self.relay.frontier.set(Some(frontier));
                match offer? {
                    Offer::Taken => break,
                    Offer::Bad(letter) => break self.park(&letter).await?,
                    Offer::Later | Offer::OnTrial => run.pause().await,
                }
                wire.send(|_| ())?;
                outlet.listen()?;
            }
        }
        outlet.drain().await
    }
}
