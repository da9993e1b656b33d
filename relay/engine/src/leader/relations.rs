//! Tells the decoder what each relation of one stream is to the pipeline.

use std::{collections::HashMap, time::Duration};

use outbox_crds::{MAX_TABLES, Reason, TableName};
use outbox_model::{
    CheckpointCandidate, Fingerprint, Joined, Kinship, Lsn, Snapshot, Table, TablePrint,
};
use outbox_wire::Error;

use super::{Leader, tables};
use crate::{
    ports::{Catalog, Clock, Environment},
    stream::{Decoder, Introduction, Relation},
};

/// How long a transaction that the stream has given may take to become visible.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(2);
const VISIBILITY_POLL: Duration = Duration::from_millis(10);
/// A look at one table costs about as much as this many do in a look at all.
const TABLES_PER_LOOK: usize = 20;

pub(super) struct Relations {
    /// The table that each known relation is, or lies below.
    owners: HashMap<u32, u32>,
    /// An unknown relation may be ours. Under a partitioned table, rows come by its own name.
    expects_others: bool,
    /// The catalog was compared with the checkpoint in this snapshot, which does for the transactions that it sees.
    compared: Option<Snapshot>,
    /// The streamed tables at about that time, in order of OID.
    tables: Vec<Table>,
    /// How many looks at one table there have been since.
    single_looks: usize,
}

/// Whether it matched `outbox.tables` when its event was written, and has another name now.
async fn was_renamed_away<E: Environment>(
    leader: &Leader<'_, E>,
    introduction: &Introduction,
) -> Result<bool, Error> {
    let Leader { pipeline, store, .. } = leader;
    let matched = |name: &&TableName| {
        let [schema, table] = name.parts();
        pipeline.has_table_list() && pipeline.matches(schema, table) && !table.ends_with("_journal")
    };
    let Some(name) = introduction.name.as_ref().filter(matched) else { return Ok(false) };
    Ok(store.read_tables(&[introduction.oid]).await?.iter().all(|now| now.name != *name))
}

impl Relations {
    /// `candidate` is examined, and shows no gap.
    pub async fn new<E: Environment>(
        leader: &Leader<'_, E>,
        candidate: &CheckpointCandidate,
    ) -> Result<Self, Error> {
        let stored = leader.progress.get();
        let prints = stored.tables().iter().chain(candidate.fingerprint.tables.iter());
        let prints = prints.chain(stored.waiting().iter().map(|table| &table.print));
        let mut relations = Self {
            owners: prints.flat_map(|table| table.family().map(|oid| (oid, table.id()))).collect(),
            expects_others: leader.pipeline.has_table_list()
                || candidate.sightings.iter().any(|it| !it.partitioned),
            compared: None,
            tables: Vec::new(),
            single_looks: 0,
        };
        relations.remember(leader, candidate).await?;
        tables::require_distinct_ids(leader.pipeline, &relations.tables)?;
        Ok(relations)
    }

    async fn remember<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        candidate: &CheckpointCandidate,
    ) -> Result<(), Error> {
        self.tables = leader.store.read_tables(&leader.progress.get().oids()).await?;
        self.compared = candidate.is_settled().then(|| candidate.snapshot.clone());
        self.single_looks = 0;
        Ok(())
    }

    /// The streamed tables, as they were lately.
    pub fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// After [`DecodeOutcome::Described`](crate::stream::DecodeOutcome::Described).
    pub async fn settle<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        decoder: &mut Decoder,
    ) -> Result<(), Error> {
        let Some(introduction) = decoder.take_introduction() else { return Ok(()) };
        let xid = decoder.source().map_or(0, |source| source.xid);
        let relation = match self.owner(leader, &introduction, xid).await? {
            None => Relation::Ignored {
                is_steady: !leader.session.state.made_publication_of(leader.pipeline),
            },
            Some(table) if leader.progress.read(|it| it.waiting_table(table).is_some()) => {
                Relation::Waiting { table, passed: 0, limit: 0 }
            }
            Some(table) => self.streamed(leader, &introduction, table, xid).await?,
        };
        decoder.settle(introduction.oid, relation);
        Ok(())
    }

    async fn owner<E: Environment>(
        &self,
        leader: &Leader<'_, E>,
        introduction: &Introduction,
        xid: u32,
    ) -> Result<Option<u32>, Error> {
        let Leader { pipeline, clock, store, progress, .. } = leader;
        let Introduction { oid, name, .. } = introduction;
        let stored = |test: &dyn Fn(&Fingerprint) -> bool| {
            progress.read(|it| it.fingerprint.as_ref().is_some_and(test))
        };
        let is_known =
            |table: u32| pipeline.table.is_some() || stored(&|stored| stored.knows(table));
        if let Some(table) = self.owners.get(oid).copied().filter(|table| is_known(*table)) {
            return Ok(Some(table));
        }
        // The backlog of a table that has since been replaced still comes under its name.
        if stored(&|stored| stored.knows(*oid)) || (name.is_some() && *name == pipeline.table) {
            return Ok(Some(*oid));
        }
        if !self.expects_others {
            return Ok(None);
        }
        let deadline = clock.now() + VISIBILITY_TIMEOUT;
        loop {
            match store.kinship(*oid, xid).await? {
                Kinship::Of(table) if is_known(table) => return Ok(Some(table)),
                Kinship::Of(table) => {
                    tables::look(leader).await?;
                    if is_known(table) {
                        return Ok(Some(table));
                    } else if stored(&|stored| {
                        stored.tables.len() + stored.waiting.len() >= MAX_TABLES
                    }) {
                        break;
                    }
                }
                Kinship::Dropped => return Ok(self.owner_of_dropped(leader, introduction)),
                Kinship::Unrelated => {
                    return Ok(was_renamed_away(leader, introduction).await?.then_some(*oid));
                }
                Kinship::Undecided if clock.now() < deadline => {}
                Kinship::Undecided => {
                    let cause = format!(
                        "the transaction {xid} has committed and is not visible yet, as when it waits for a synchronous standby"
                    );
                    return Err(Error::new(Reason::WaitingForStandby, cause));
                }
            }
            clock.sleep(VISIBILITY_POLL).await;
        }
        Ok(None)
    }

    /// Only the stream has the events of a relation that came and went unseen.
    fn owner_of_dropped<E: Environment>(
        &self,
        leader: &Leader<'_, E>,
        introduction: &Introduction,
    ) -> Option<u32> {
        let (pipeline, name) = (leader.pipeline, introduction.name.as_ref()?);
        if pipeline.matches(name.schema.as_str(), name.name.as_str()) {
            return Some(introduction.oid);
        }
        // A publication of our own has held nothing but our tables and their children.
        let is_parent = |table: &&Table| {
            (pipeline.table.is_some() || table.name.schema == name.schema)
                && introduction.has_columns_of(table)
        };
        let parent = self.tables.iter().find(is_parent);
        parent.filter(|_| leader.session.state.made_publication_of(pipeline)).map(|table| table.oid)
    }

    async fn streamed<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        introduction: &Introduction,
        oid: u32,
        xid: u32,
    ) -> Result<Relation, Error> {
        let Leader { pipeline, progress, waiting_room, .. } = leader;
        let described = self.compare_and_describe(leader, oid, xid).await?;
        let stored = progress.read(|it| it.fingerprint.as_ref()?.table(oid).cloned());
        // An event has the name that its table had when it was written, unless that was no outbox's.
        let matches =
            |name: &&TableName| pipeline.matches(name.schema.as_str(), name.name.as_str());
        let own_name =
            introduction.name.as_ref().filter(|_| introduction.oid == oid).filter(matches);
        let known_name = stored.as_ref().map(|TablePrint { name, .. }| name);
        let name =
            pipeline.table.as_ref().or(own_name).or(known_name).or(introduction.name.as_ref());
        let name = name.cloned().ok_or_else(|| Error::protocol("a relation has no name"))?;
        let table = match described {
            Some(table) => Table { name, ..table },
            None => Table::named(oid, name),
        };
        let mut relation = Relation::streamed(&pipeline.spec.record, introduction, &table);
        if let Relation::Streamed { joined, sent, .. } = &mut relation {
            // A table that was dropped while it joined has left no trace of the rows that it had sent by then.
            let unknown = Joined { at: Lsn(0), rows_until: Some(Lsn(u64::MAX)) };
            let unknown = Some(unknown).filter(|_| pipeline.has_table_list());
            (*joined, *sent) =
                (stored.map_or(unknown, |print| print.joined), waiting_room.sent(oid));
        }
        Ok(relation)
    }

    /// Compares the table with the checkpoint, unless that was done after the transaction `xid`.
    async fn compare_and_describe<E: Environment>(
        &mut self,
        leader: &Leader<'_, E>,
        oid: u32,
        xid: u32,
    ) -> Result<Option<Table>, Error> {
        if !self.compared.as_ref().is_some_and(|snapshot| snapshot.sees_short(xid)) {
            self.single_looks += 1;
            let only =
                Some(oid).filter(|_| self.single_looks * TABLES_PER_LOOK < self.tables.len());
            let candidate = leader.read_candidate_unless_locked(only).await?;
            leader.progress.update(|checkpoints| checkpoints.compare(&candidate));
            if only.is_some() {
                return Ok(leader.store.read_tables(&[oid]).await?.pop());
            }
            self.remember(leader, &candidate).await?;
        }
        Ok(match leader.pipeline.table {
            Some(_) => self.tables.first().cloned(),
            None => tables::find(&self.tables, oid).cloned(),
        })
    }
}
