//! Sends the rows that a recovery reads from the table.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, status::Activity};
use outbox_postgres::{
    Error, Lsn, Reread, Scope, Wire,
    catalog::{Sample, Table},
    state::Frontier,
};
use tokio::time::{MissedTickBehavior, interval};

use super::{Term, Tools};
use crate::core::{
    Column, Event, Offer, Origin, Position, Shape, pgoutput::Encoding, words::events,
};

pub(super) struct Source<'a> {
    pub table: &'a Table,
    pub reread: &'a Reread,
    pub scope: Scope<'a>,
    pub frontier: Frontier,
}

impl Term<'_> {
    pub(super) async fn send_rows(
        &self,
        wire: &mut Wire,
        source: &Source<'_>,
        tools: &mut Tools,
    ) -> Result<(), Problem> {
        let (progress, outlet) = (self.progress(), &mut tools.outlet);
        let columns = Column::all(source.table);
        let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
        let mut shape = Shape::new(
            &self.pipeline.spec.record,
            (&columns, Encoding::DataRow),
            Some(source.table),
        )?;
        let origin = Origin::Table { resend: progress.started.then_some("recovery") };
        let what = progress.gap.map_or("its existing rows".into(), |gap| {
            format!("what was missed because {}", gap.cause)
        });
        let count_before = outlet.dispatcher.count;
        let tell = |count: u64| {
            self.recovered.set(count - count_before);
            let cause =
                format!("reading the table for {what}; {} sent", events(self.recovered.get()));
            self.post(Activity::stopped(Problem::new(Reason::Recovering, cause)));
        };
        tell(count_before);
        outlet.dispatcher.begin();

        wire.start(&source.reread.statement(&names, &source.scope)).await?;
        let mut ticks = interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut position, mut held) = (Position { commit: Lsn(0), index: 1 }, None);
        loop {
            let (now, mut has_more) = (Instant::now(), false);
            while let Some(frame) =
                held.take().map_or_else(|| wire.buffered(), |frame| Ok(Some(frame)))?
            {
                match frame.tag() {
                    b'D' => {
                        let (bytes, oversize) = (frame.body(), frame.oversize());
                        let event = Event { bytes, oversize, origin, position };
                        match shape.offer(event, outlet.parts(), now)? {
                            Offer::Taken => {}
                            Offer::Bad(letter) => {
                                self.park(*letter, None).await?;
                                (position.index, has_more) = (position.index + 1, true);
                                break;
                            }
                            Offer::Later | Offer::OnTrial => {
                                held = Some(frame);
                                break;
                            }
                        }
                        position.index += 1;
                        self.replica.frontier.set(Some(source.frontier));
                    }
                    b'E' => {
                        return Err(frame.complaint().during("could not read the table").into());
                    }
                    b'Z' => {
                        outlet.drain().await?;
                        self.recovered.set(outlet.dispatcher.count - count_before);
                        return Ok(());
                    }
                    _ => {}
                }
            }
            tokio::task::yield_now().await;
            tokio::select! {
                () = async {}, if has_more => {}
                filled = wire.fill(), if held.is_none() && !has_more => drop(filled?),
                heard = outlet.listen() => heard?,
                _ = ticks.tick() => tell(outlet.dispatcher.count),
            }
        }
    }
}

/// A table that is rewritten after a snapshot was taken looks empty in it.
pub(super) async fn require_unmoved(wire: &mut Wire, sample: &Sample) -> Result<(), Problem> {
    let fingerprint = &sample.fingerprint;
    let oids: Vec<String> =
        fingerprint.table().iter().chain(fingerprint.partitions()).map(u32::to_string).collect();
    let [moved] = wire
        .row(&format!(
            "SELECT EXISTS (SELECT FROM pg_class WHERE oid = ANY ('{{{}}}') AND relfilenode <> pg_relation_filenode(oid))",
            oids.join(",")
        ))
        .await?;
    match moved.as_str() {
        "f" => Ok(()),
        _ => {
            Err(Error::new(Reason::DatabaseBusy, "the table was rewritten just before it was read")
                .into())
        }
    }
}
