//! An event that the stream could not get past, with all before it delivered.
//!
//! It is tried again from memory. To stream up to it again would have the server decode all that precedes it in the
//! slot, however much that is.

use std::time::{Duration, Instant};

use outbox_crds::Problem;
use outbox_model::{Lsn, ObservedState, SourceOffset, Table, Timeline};
use outbox_wire::Frame;

use super::{Leader, dead_letters, wal_frames};
use crate::{
    kafka::KafkaSink,
    ports::{Catalog, Clock, Environment, ReplicationConnection},
    standbys::Quorum,
    stream::{DecodeOutcome, Decoder},
};

/// The slot is used this often, so that `idle_replication_slot_timeout` does not take it.
const KEEP_SLOT: Duration = Duration::from_secs(60);
const CONFIRM_TIMEOUT: Duration = Duration::from_millis(500);
const CONFIRM_POLL: Duration = Duration::from_millis(5);

pub(super) struct BlockedEvent {
    decoder: Decoder,
    frame: Frame,
    timeline: Timeline,
    /// If Kafka turns out to have another, the event may be in it.
    source_offset: Option<SourceOffset>,
    /// As the stream knew them, until the first try.
    tables: Vec<Table>,
    /// Of the table, at the first try.
    definition: Option<String>,
    used_slot_at: Instant,
}

impl BlockedEvent {
    pub fn new(
        decoder: Decoder,
        frame: Frame,
        tables: Vec<Table>,
        timeline: Timeline,
        source_offset: Option<SourceOffset>,
        now: Instant,
    ) -> Self {
        Self {
            decoder,
            frame,
            timeline,
            source_offset,
            tables,
            definition: None,
            used_slot_at: now,
        }
    }

    /// Succeeds when it is worth streaming again: the event is on its way or parked, or something has changed.
    pub async fn retry<'a, E: Environment>(
        &mut self,
        leader: &Leader<'a, E>,
        sink: &mut KafkaSink<'a, E>,
        quorum: &mut Quorum,
    ) -> Result<(), Problem> {
        let observed = leader.observe(self.timeline).await?;
        let definition = leader.store.table_definition(&observed.candidate).await?;
        if observed.gap(&leader.progress.get()).is_some()
            || *self.definition.get_or_insert_with(|| definition.clone()) != definition
        {
            return Ok(());
        }
        let known = std::mem::take(&mut self.tables);
        if !known.is_empty() {
            let now = leader.store.read_tables(&leader.progress.get().oids()).await?;
            if columns(&now).ne(columns(&known)) {
                return Ok(());
            }
        }
        // A stream knows what to make of a slot that fails.
        if self.confirm(leader, &observed).await.is_err() {
            return Ok(());
        }
        sink.prepare().await?;
        if sink.dispatcher().source_offset() != self.source_offset {
            return Ok(());
        }
        loop {
            let event = (self.frame.body(), self.frame.oversize());
            let outcome = self.decoder.feed(event, quorum, sink.parts(), leader.clock.now());
            leader.relay.sent_lsn.update(|known| self.decoder.sent_lsn(known));
            match outcome? {
                DecodeOutcome::AwaitsKafka => sink.poll().await?,
                DecodeOutcome::Bad(letter) => {
                    self.decoder.take_back();
                    return dead_letters::park(leader, *letter, self.decoder.source()).await;
                }
                _ => return Ok(()),
            }
        }
    }

    /// Streams just long enough to confirm all that precedes the event, if the slot lacks that or has long been idle.
    async fn confirm<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        observed: &ObservedState,
    ) -> Result<(), Problem> {
        let Leader { clock, store, progress, .. } = leader;
        let confirmed = observed.slot.as_ref().and_then(|slot| slot.confirmed);
        let position = progress.update(|checkpoints| checkpoints.confirmable(Lsn(0)));
        let position = position.filter(|position| Some(*position) > confirmed);
        let is_in_use = observed.slot.as_ref().is_some_and(|slot| slot.active_pid.is_some());
        if is_in_use || (position.is_none() && clock.now() - self.used_slot_at < KEEP_SLOT) {
            return Ok(());
        }
        let mut connection = leader.replicate().await?;
        connection.start_streaming(progress.get().delivered.unwrap_or_default()).await?;
        wal_frames::send_status(&mut connection, Lsn(0), position, false).await?;
        self.used_slot_at = clock.now();
        while store.read_slot().await?.is_some_and(|slot| slot.confirmed < position)
            && clock.now() - self.used_slot_at < CONFIRM_TIMEOUT
        {
            clock.sleep(CONFIRM_POLL).await;
        }
        connection.close().await;
        Ok(())
    }
}

/// The name and type of each.
fn columns(tables: &[Table]) -> impl Iterator<Item = (&str, &str)> {
    tables.iter().flat_map(|table| &table.columns).map(|it| (&*it.name, &*it.type_name))
}
