//! Feeds the decoder from the WAL sender.

use std::time::Duration;

use outbox_crds::{Problem, Reason};
use outbox_postgres::state::GapCause;

use super::term::{Term, Tools};
use crate::{
    core::{
        Decoder, Fed, Flow, History,
        course::{self, Facts},
    },
    simulator::postgres::{Connection, Sender},
};

struct Stream<'t, 'w, 'a> {
    term: &'t Term<'w, 'a>,
    tools: &'t mut Tools<'w, 'a>,
    wire: Connection<'w, 'a>,
    sender: Sender,
    decoder: Decoder,
    flow: Flow,
}

impl<'w, 'a> Term<'w, 'a> {
    pub async fn stream(
        &self,
        wire: Connection<'w, 'a>,
        facts: &Facts,
        history: &History,
        tools: &mut Tools<'w, 'a>,
    ) -> Result<(), Problem> {
        let from = self.checkpoints.borrow_mut().resume(&tools.outlet.dispatcher);
        let progress = self.progress();
        let started = wire.call(|postgres| {
            tools.outlet.client.era = Some(self.world.audit.borrow().era);
            postgres.require_idle_slot().map(|()| Sender::start(postgres, wire.pid, from))
        });
        let Some(sender) = started.await?? else {
            return self.open_gap(GapCause::SlotUnreadable(String::new())).await;
        };
        if let Some(cause) = course::gap(&progress, &self.facts(facts.timeline).await?) {
            return self.open_gap(cause).await;
        }
        self.checkpoints.borrow_mut().progress.timeline = Some(facts.timeline);

        let (mut decoder, dispatcher) = (
            Decoder::of(&self.world.pipeline, &facts.sample.fingerprint),
            &mut tools.outlet.dispatcher,
        );
        decoder.begin(from, tools.letter, history, dispatcher);
        self.log(format_args!("streams from {from}, with {:?}", dispatcher.bookmark()));
        let flow = Flow::new(self.flushed().await?, dispatcher, self.world.run.now());
        let mut stream = Stream { term: self, tools, wire, sender, decoder, flow };
        let outcome = stream.run().await;
        stream.account();
        drop(stream);
        self.relay.unread_since.set(None);
        if outcome.as_ref().err().is_none_or(|problem| problem.reason != Reason::KafkaUnreachable) {
            let _ = tools.outlet.drain().await;
            self.checkpoints.borrow_mut().account(&tools.outlet.dispatcher);
        }
        outcome
    }
}

impl Stream<'_, '_, '_> {
    async fn run(&mut self) -> Result<(), Problem> {
        let (term, run) = (self.term, self.term.world.run);
        let mut ticks_at = run.now();
        loop {
            let fed = self.pump()?;
            self.account();
            match &fed {
                Fed::Described => {
                    let sample = term.session.call(|postgres| postgres.sample()).await?;
                    term.checkpoints.borrow_mut().compare(&sample);
                    self.decoder.describe(None);
                }
                Fed::Bad(letter) => {
                    term.park(letter).await?;
                    self.tools.letter = Some(self.decoder.parked(term.flushed().await?));
                }
                Fed::Diverged => {
                    run.see("the bookmark is of another history");
                    return Ok(());
                }
                _ => {}
            }
            if term.checkpoints.borrow().change.is_some() {
                return Ok(());
            }
            if let Some(position) = term.checkpoints.borrow_mut().confirmable(self.decoder.received)
            {
                term.log(format_args!("confirms {position}"));
                self.wire.send(|postgres| postgres.confirm(position))?;
            }
            run.pause().await;
            let reads = self.sender.arrived.is_empty();
            self.wire.send(
                |postgres| if reads { self.sender.send(postgres) } else { Default::default() },
            )?;
            self.tools.outlet.listen()?;
            let is_tick = run.now() >= ticks_at;
            if self.tools.quorum.next_look(run.now()).is_some_and(|due| due <= run.now()) {
                term.observe_standbys(&mut self.tools.quorum).await?;
            }
            if is_tick {
                ticks_at = run.now() + Duration::from_secs(1);
                let awaited = match self.flow.is_still(&self.decoder, run.now()) {
                    true => term.session.call(|postgres| postgres.awaited_standbys()).await?,
                    false => Vec::new(),
                };
                if let Some(activity) = self.flow.activity(&awaited, &self.tools.quorum, run.now())
                {
                    term.post(activity.flowing);
                }
            }
        }
    }

    /// Feeds some of what has arrived, and gives what became of the last of that.
    fn pump(&mut self) -> Result<Fed, Problem> {
        let (run, unread_since) = (self.term.world.run, &self.term.relay.unread_since);
        let Tools { outlet, quorum, .. } = &mut *self.tools;
        self.term.own_up(quorum);
        while let Some(data) = self.sender.arrived.front() {
            let fed = self.decoder.feed((data, None), quorum, outlet.parts(), run.now())?;
            unread_since
                .update(|since| since.or(Some(run.now())).filter(|_| fed == Fed::AwaitsKafka));
            match fed {
                Fed::AwaitsKafka | Fed::AwaitsQuorum => self.flow.held(run.now()),
                _ => drop(self.sender.arrived.pop_front()),
            }
            if fed == Fed::AwaitsQuorum {
                run.see("an event waits for the quorum");
            }
            if !matches!(fed, Fed::Taken | Fed::Ping) || run.one_in(12) {
                return Ok(fed);
            }
        }
        Ok(Fed::Taken)
    }

    fn account(&mut self) {
        let (term, Tools { outlet, quorum, .. }) = (self.term, &*self.tools);
        term.checkpoints.borrow_mut().account(&outlet.dispatcher);
        term.relay.frontier.update(|known| self.decoder.frontier(known));
        if let Some(activity) = self.flow.begins(&outlet.dispatcher, quorum, term.world.run.now()) {
            term.post(activity.flowing);
        }
    }
}
