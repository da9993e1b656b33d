//! Who may still need rows of the table. Retention removes only what none of them would read again.

use outbox_crds::{Pipeline, Problem, Reason, TableName, TablePattern};
use outbox_model::TablePrint;
use outbox_wire::{Result, Session};
use serde::Deserialize;

use super::partitioning::Relation;
use crate::{
    catalog::{OID, partitions},
    provision,
    state::{FORMAT_VERSION, RowKey, STORED_TABLES},
};

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Readers {
    /// The live pipelines of our state schema that are on the table, a partition of it, or a table above it.
    pub pipelines: Vec<Reader>,
    /// The publications that have the table and belong to no live pipeline of our state schema.
    pub foreign_publications: Vec<String>,
    /// The rows that dead letters refer to.
    pub referred: Vec<RowKey>,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Reader {
    pub name: String,
    /// It has delivered every transaction below this. `None` while it may yet read any row.
    pub horizon: Option<u64>,
    /// Of its table that is this one, or lies above or below it.
    pub print: Option<TablePrint>,
    /// Its `outbox.tables`, if only that could make it a reader.
    pub table_list: Option<Vec<String>>,
}

impl Readers {
    pub async fn read(session: &Session, pipeline: &Pipeline, outbox: &TableName) -> Result<Self> {
        let Pipeline { state_schema, slot, .. } = pipeline;
        let [schema, table] = outbox.parts();
        let by_schema = match session.version() {
            ..15 => "",
            _ => {
                "OR oid IN (SELECT pnpubid FROM pg_publication_namespace
                    JOIN pg_class c ON relnamespace = pnnspid JOIN family ON family.oid = c.oid)"
            }
        };
        let statement = format!(
            "WITH family (oid) AS (SELECT {OID} UNION ({partitions})
                    UNION SELECT relid::oid FROM pg_partition_ancestors({OID})),
                publications AS (SELECT pubname::text FROM pg_publication WHERE puballtables
                    OR oid IN (SELECT prpubid FROM pg_publication_rel JOIN family ON family.oid = prrelid) {by_schema}),
                live AS (SELECT slot, publication, owner_namespace || '/' || owner_name AS name, snapshot, fingerprint,
                        writer = xmin AND format_version <= {FORMAT_VERSION} AND started
                            AND gap IS NULL AND recovery IS NULL AS settled
                    FROM {state_schema}.pipelines WHERE NOT released),
                related AS (SELECT slot, print, waits, oid, by_name FROM live, {STORED_TABLES},
                        LATERAL (SELECT (print ->> 'oid')::oid AS oid,
                            print ->> 'schema' = $1::name AND print ->> 'name' = $2::name AS by_name) known
                    WHERE by_name OR oid IN (TABLE family)),
                pipelines AS (SELECT name, print, CASE WHEN settled AND NOT waits AND (oid = {OID} OR NOT by_name)
                        THEN pg_snapshot_xmin(snapshot)::text::bigint END AS horizon,
                        CASE WHEN print IS NULL AND slot <> $3 AND settled THEN fingerprint -> 'table_list' END AS table_list
                    FROM live LEFT JOIN related USING (slot) WHERE print IS NOT NULL OR slot = $3
                        OR (publication IN (TABLE publications) AND (NOT settled OR fingerprint ? 'table_list')))
             SELECT ARRAY(SELECT to_json(pipelines) FROM pipelines ORDER BY name) AS pipelines,
                ARRAY(TABLE publications EXCEPT SELECT publication FROM live ORDER BY 1) AS foreign_publications,
                ARRAY(SELECT reference FROM {state_schema}.dead_letters
                    JOIN pg_namespace n ON nspname = table_schema
                    JOIN pg_class c ON relnamespace = n.oid AND relname = table_name
                    WHERE reference IS NOT NULL AND c.oid IN (TABLE family)) AS referred",
            partitions = partitions(OID),
        );
        let mut readers: Self = session.row(&statement, &[&schema, &table, &slot.as_str()]).await?;
        let matches = |list: &Vec<String>| {
            TablePattern::parse_all(list).iter().any(|it| it.matches(schema, table))
        };
        readers.pipelines.retain(|reader| reader.table_list.as_ref().is_none_or(matches));
        Ok(readers)
    }

    /// Reads them inside a transaction, and keeps any pipeline from joining them until that ends.
    pub async fn pin(session: &Session, pipeline: &Pipeline, outbox: &TableName) -> Result<Self> {
        session.batch(&format!("SELECT pg_advisory_xact_lock_shared({})", provision::LOCK)).await?;
        Self::read(session, pipeline, outbox).await
    }

    /// The transaction below which every row may go, or why none may.
    pub fn horizon(&self) -> std::result::Result<u64, Problem> {
        if !self.foreign_publications.is_empty() {
            let cause = format!(
                "retention waits, because the table is also in the publications {:?}, whose readers it cannot see",
                self.foreign_publications
            );
            return Err(Problem::new(Reason::RetentionHeld, cause).with_remedy(
                "Give all pipelines on the table one postgres.stateSchema, and take the table out of other publications.",
            ));
        }
        let lowest = self.pipelines.iter().map(|reader| reader.horizon).min().flatten();
        lowest.ok_or_else(|| self.wait("to have a checkpoint and no gap", None))
    }

    /// A table that is attached brings rows of any age, which no checkpoint tells from delivered ones. So a
    /// leaf keeps its rows until every pipeline that streams it has examined it as it is `now`.
    pub fn require_examined(
        &self,
        now: &TablePrint,
        leaf: &Relation,
    ) -> std::result::Result<(), Problem> {
        let has_examined = |stored: &TablePrint| match now.oid {
            Some(table) if stored.oid == Some(table) && stored.leaves.is_some() => {
                stored.leaf(leaf.oid) == now.leaf(leaf.oid)
            }
            Some(table) if stored.oid == Some(table) || stored.has_partition(table) => {
                leaf.oid == table || stored.has_partition(leaf.oid)
            }
            _ => true,
        };
        let behind = self.pipelines.iter().find(|it| !it.print.as_ref().is_some_and(has_examined));
        behind.map_or(Ok(()), |Reader { name, .. }| {
            let cause = format!(
                "retention waits for {name} to deliver the rows of {}, which is new to it",
                leaf.name
            );
            Err(Problem::new(Reason::RetentionHeld, cause))
        })
    }

    /// Whether the journal has recorded every write since each checkpoint.
    pub fn all_have_journal_of(&self, now: &TablePrint) -> bool {
        let has_journal =
            |reader: &Reader| reader.print.as_ref().is_some_and(|it| now.has_journal_of(it));
        self.pipelines.iter().all(has_journal)
    }

    /// Holds for a row called `outbox` if a dead letter refers to it.
    pub fn is_referred(&self) -> String {
        let any = self.referred.iter().map(|key| format!(" OR {}", key.condition()));
        format!("(false{})", String::from_iter(any))
    }

    /// Names those that have yet to deliver `transaction`.
    pub fn awaiting(&self, transaction: u64) -> Problem {
        self.wait("to deliver expired rows", Some(transaction))
    }

    fn wait(&self, what: &str, transaction: Option<u64>) -> Problem {
        let behind = self.pipelines.iter().filter(|reader| reader.horizon <= transaction);
        let names: Vec<&str> = behind.map(|reader| reader.name.as_str()).collect();
        let cause = format!("retention waits for {} {what}", names.join(" and "));
        Problem::new(Reason::RetentionHeld, cause)
    }
}
