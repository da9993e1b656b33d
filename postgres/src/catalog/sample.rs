//! The makings of a checkpoint, read in one snapshot.

use outbox_crds::Pipeline;
use serde::{Deserialize, Serialize};

use super::{
    Publication, publication,
    table::{self, OID},
};
use crate::{Lsn, Result, Session, Snapshot, removals::Removals};

/// Changes whenever rows could have stayed out of the stream, even if the change is undone at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The publication's OID and `xmin`.
    publication: Option<(u32, u32)>,
    tables: Vec<TablePrint>,
    /// `outbox.messagePrefix`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    prefix: Option<String>,
    /// What retention had removed by then. It has a table of its own, so it is not stored with the rest.
    #[serde(skip)]
    pub(crate) removals: Removals,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct TablePrint {
    schema: String,
    name: String,
    oid: Option<u32>,
    /// The catalog rows that put it in the publication.
    entries: Vec<u32>,
    /// No part of the stream's identity, but a re-read must find each of them.
    partitions: Vec<u32>,
    unlogged: bool,
}

impl Fingerprint {
    /// The OID under which the table's rows are streamed.
    pub fn table(&self) -> Option<u32> {
        self.tables.first()?.oid
    }

    pub fn partitions(&self) -> &[u32] {
        self.tables.first().map_or(&[], |table| &table.partitions)
    }

    /// Whether the publication is the one of `earlier`. No slot can be read past the dropping of its own.
    pub fn has_publication_of(&self, earlier: &Self) -> bool {
        let oid = |print: &Self| print.publication.map(|(oid, _)| oid);
        oid(self) == oid(earlier)
    }

    fn has_lost_prefix_of(&self, earlier: &Self) -> bool {
        earlier.prefix.is_some() && self.prefix != earlier.prefix
    }

    fn is_unlogged(&self) -> bool {
        self.tables.iter().any(|table| table.unlogged)
    }

    /// What has happened since `earlier` that may have kept rows out of the stream.
    pub fn change_since(&self, earlier: &Self) -> Option<&'static str> {
        let entries = |print: &Self| print.tables.first().map(|table| table.entries.clone());
        if self.table() != earlier.table() {
            Some("the outbox table was dropped, renamed or replaced")
        } else if self.has_lost_prefix_of(earlier) {
            Some("outbox.messagePrefix was changed or removed")
        } else if self.publication != earlier.publication {
            Some("the publication was altered or dropped")
        } else if entries(self) != entries(earlier) {
            Some("the table was taken out of the publication, or its entry there was changed")
        } else if self.is_unlogged() != earlier.is_unlogged() {
            Some("the table or one of its partitions was unlogged")
        } else {
            None
        }
    }

    /// What has happened since `earlier` that may have taken rows out of the table.
    pub(crate) fn loss_since(&self, earlier: &Self) -> Option<&'static str> {
        if self.table() != earlier.table() {
            return Some("the table is not the one that the checkpoint was taken on");
        }
        if self.has_lost_prefix_of(earlier) {
            return Some("only the slot can hold messages of the earlier prefix");
        }
        let gone = |oid: &u32| {
            self.partitions().binary_search(oid).is_err() && !self.removals.partitions.contains(oid)
        };
        // A publication holds back the retention of other state schemas only while it has the table.
        if self.removals.elsewhere && self.change_since(earlier).is_some() {
            return Some(
                "the retention of a pipeline with another stateSchema may have removed rows since the checkpoint",
            );
        }
        earlier
            .partitions()
            .iter()
            .any(gone)
            .then_some("a partition was removed since the checkpoint")
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Sample {
    pub snapshot: Snapshot,
    /// Read after the snapshot, so every commit visible in that lies before it.
    pub lsn: Lsn,
    pub fingerprint: Fingerprint,
    /// A change to the fingerprint's catalog rows may be in force for decoding, and not yet visible.
    pub in_flux: bool,
    publication: Option<Publication>,
    partitioned: bool,
}

impl Sample {
    /// Differs from one call to the next if the table's columns or partitions have changed.
    pub async fn definition(&self, session: &Session) -> Result<Option<String>> {
        let table = self.fingerprint.table();
        let parents = Vec::from_iter(table.iter().chain(self.fingerprint.partitions()).copied());
        let versions = "(SELECT string_agg(version, ' ' ORDER BY version) FROM (
            SELECT inhrelid || ':' || xmin FROM pg_inherits WHERE inhparent = ANY ($1)
            UNION ALL SELECT attnum || ':' || xmin FROM pg_attribute WHERE attrelid = $2
        ) catalog (version))";
        session.value(versions, &[&parents, &table]).await
    }

    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        let ours = "pg_publication p WHERE pubname = $3";
        let entries = format!(
            "SELECT e.* FROM pg_publication p, LATERAL ({}) e WHERE pubname = $3",
            publication::entries(session.version())
        );
        let statement = format!(
            "SELECT pg_current_snapshot() AS snapshot, pg_current_wal_insert_lsn() AS lsn,
                json_build_object(
                    'publication', (SELECT ARRAY[oid::bigint, xmin::text::bigint] FROM {ours}),
                    'tables', json_build_array(json_build_object(
                        'schema', $1::name, 'name', $2::name, 'oid', {OID}::bigint, 'unlogged', {unlogged},
                        'entries', ARRAY(SELECT oid::bigint FROM ({entries}) entries ORDER BY 1),
                        'partitions', ARRAY(SELECT oid::bigint FROM ({partitions}) partitions ORDER BY 1)))
                ) AS fingerprint,
                EXISTS (SELECT FROM (SELECT oid, xmax FROM {ours} UNION ALL {entries}
                                     UNION ALL SELECT oid, xmax FROM pg_class WHERE oid = {OID}) catalog
                        WHERE age(xmax) BETWEEN 0 AND age(pg_snapshot_xmin(pg_current_snapshot())::xid)) AS in_flux,
                (SELECT to_json(publication) FROM ({publication}) publication) AS publication,
                EXISTS (SELECT FROM pg_class WHERE oid = {OID} AND relkind = 'p') AS partitioned",
            partitions = table::partitions(),
            unlogged = table::unlogged(),
            publication = publication::statement(session.version()),
        );
        let ([schema, table], name) = (pipeline.table_names(), pipeline.publication.as_str());
        let mut sample: Self = session.row(&statement, &[&schema, &table, &name]).await?;
        sample.fingerprint.prefix = pipeline.message_prefix().map(String::from);
        if pipeline.table.is_none() {
            // Messages pass whatever the publication says. It only has to exist.
            sample.fingerprint.tables.clear();
            sample.fingerprint.publication.iter_mut().for_each(|(_, version)| *version = 0);
        }
        // Read second, so that it knows of every partition that we had dropped by the first read.
        if let Some(table) = sample.fingerprint.table() {
            sample.fingerprint.removals = Removals::read(session, pipeline, table).await?;
        }
        Ok(sample)
    }

    /// Whether the publication exists, and each insert into the table, if one is named, reaches the stream.
    pub fn is_published(&self) -> bool {
        if self.fingerprint.tables.is_empty() {
            return self.publication.is_some();
        }
        self.fingerprint.table().is_some()
            && !self.fingerprint.is_unlogged()
            && self.publication.as_ref().is_some_and(|found| found.carries(self.partitioned))
    }
}

/// How far the WAL is on disk, which includes every commit of this session.
pub async fn flushed(session: &Session) -> Result<Lsn> {
    session.value("pg_current_wal_flush_lsn()", &[]).await
}

/// The time by the clock that stamps commits.
pub async fn unix_micros(session: &Session) -> Result<i64> {
    session.value("(extract(epoch FROM clock_timestamp()) * 1000000)::bigint", &[]).await
}
