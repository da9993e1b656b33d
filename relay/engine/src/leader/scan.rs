//! Sends the rows that a recovery reads from the table.

use std::time::Duration;

use outbox_crds::{Problem, Reason};
use outbox_model::{Lsn, ScanScope, SentLsn, StreamColumn, Table};
use outbox_records::Origin;
use outbox_wire::pgoutput::Encoding;

use super::{Leader, dead_letters};
use crate::{
    kafka::{KafkaSink, Position, SendOutcome},
    ports::{Clock, ConnectionOf, Environment, ReplicationConnection},
    status::events,
    stream::{Event, RelationMapper},
};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Scan<'s> {
    pub table: &'s Table,
    pub scope: ScanScope<'s>,
    /// Every row's commit is at or before this.
    pub sent_lsn: SentLsn,
}

impl Scan<'_> {
    /// Returns once Kafka has acknowledged every row that is not parked.
    pub async fn send<'a, E: Environment>(
        &self,
        leader: &Leader<'a, E>,
        connection: &mut ConnectionOf<E>,
        sink: &mut KafkaSink<'a, E>,
    ) -> Result<(), Problem> {
        let (clock, progress) = (leader.clock, leader.progress.get());
        let columns = StreamColumn::all(self.table);
        let mut mapper = RelationMapper::new(
            &leader.pipeline.spec.record,
            &columns,
            Encoding::DataRow,
            Some(self.table),
        )?;
        let origin = Origin::Table { resend: progress.started.then_some("recovery") };
        let what = progress.gap.map_or("its existing rows".into(), |gap| {
            format!("what was missed because {}", gap.cause)
        });
        let count_before = sink.dispatcher().count;
        let report = |count: u64| {
            leader.tasks.set_recovered_events(count - count_before);
            let cause =
                format!("reading the table for {what}; {} sent", events(count - count_before));
            leader.set_stopped(Problem::new(Reason::Recovering, cause));
        };
        report(count_before);
        sink.parts().0.begin();

        connection.start_scan(self.table, &self.scope).await?;
        let (mut position, mut held) = (Position { commit: Lsn(0), index: 1 }, None);
        let mut reports_at = clock.now() + REPORT_INTERVAL;
        loop {
            let (now, mut has_more) = (clock.now(), false);
            while let Some(frame) =
                held.take().map_or_else(|| connection.buffered(), |frame| Ok(Some(frame)))?
            {
                match frame.tag() {
                    b'D' => {
                        let event = Event {
                            bytes: frame.body(),
                            oversize: frame.oversize(),
                            origin,
                            position,
                        };
                        let outcome = mapper.offer(event, sink.parts(), now)?;
                        if matches!(outcome, SendOutcome::Taken | SendOutcome::Isolated) {
                            leader.relay.sent_lsn.set(Some(self.sent_lsn));
                        }
                        match outcome {
                            SendOutcome::Taken => {}
                            SendOutcome::Bad(letter) => {
                                dead_letters::park(leader, *letter, None).await?;
                                (position.index, has_more) = (position.index + 1, true);
                                break;
                            }
                            SendOutcome::Later | SendOutcome::Isolated => {
                                held = Some(frame);
                                break;
                            }
                        }
                        position.index += 1;
                    }
                    b'E' => {
                        return Err(frame.into_error().during("could not read the table").into());
                    }
                    b'Z' => {
                        sink.drain().await?;
                        leader.tasks.set_recovered_events(sink.dispatcher().count - count_before);
                        return Ok(());
                    }
                    _ => {}
                }
            }
            clock.yield_now().await;
            tokio::select! {
                biased;
                () = clock.wake_at(Some(reports_at)) => {
                    reports_at = clock.now() + REPORT_INTERVAL;
                    report(sink.dispatcher().count);
                }
                polled = sink.poll() => polled?,
                () = async {}, if has_more => {}
                filled = connection.fill(), if held.is_none() => drop(filled?),
            }
        }
    }
}
