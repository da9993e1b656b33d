//! The tables that hold the outbox's rows, and how to read one without locking the rest.

use outbox_model::Snapshot;
use outbox_wire::{Result, Session};
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, de::DeserializeOwned};

use super::{Ask, NO_TEMPORARY_FILES, statements::ByPlace};
use crate::xid::widened;

#[derive(Deserialize)]
pub(crate) struct Leaf {
    pub(super) oid: u32,
    pub(super) file: u32,
    /// `file` is not the one in use now, so in this snapshot the leaf may look empty.
    pub(super) is_rewritten: bool,
    pub(crate) blocks: u32,
    /// It has a B-tree index that begins with the column that was asked about.
    pub(super) is_indexed: bool,
    /// Quoted. `None` if the role may read it only through the outbox.
    name: Option<String>,
    /// What follows `FROM`, up to a condition that more may be joined to by `AND`.
    #[serde(skip)]
    source: Option<String>,
}

impl Leaf {
    /// In order of OID. With `until`, only those that were a part of `table` in that snapshot.
    pub(crate) async fn all(
        connection: &mut impl Ask,
        table: &str,
        indexed: &str,
        until: Option<&Snapshot>,
    ) -> Result<Vec<Self>> {
        let had_joined = until.map_or("true".into(), |until| {
            format!("pg_visible_in_snapshot(({})::text::xid8, '{until}')", widened("link.xmin"))
        });
        // A leaf that was dropped meanwhile has no size.
        let leaves = format!(
            "WITH RECURSIVE tree (oid) AS (SELECT {table}::regclass::oid
                UNION SELECT inhrelid FROM tree JOIN pg_inherits link ON inhparent = tree.oid
                WHERE NOT inhdetachpending AND {had_joined})
             SELECT coalesce(json_agg(leaves ORDER BY oid), '[]') FROM (SELECT c.oid::bigint, relfilenode::bigint AS file,
                relfilenode IS DISTINCT FROM pg_relation_filenode(c.oid) AS is_rewritten,
                coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int AS blocks,
                EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                    WHERE indrelid = c.oid AND attname = {indexed} AND indisvalid AND indpred IS NULL
                        AND indoption[0] IN (0, 3) AND pg_index_column_has_property(indexrelid, 1, 'orderable')) AS is_indexed,
                CASE WHEN c.oid = {table}::regclass OR has_table_privilege(c.oid, 'SELECT')
                        AND has_schema_privilege(relnamespace, 'USAGE') AND NOT row_security_active(c.oid)
                    THEN c.oid::regclass::text END AS name
             FROM pg_class c JOIN tree USING (oid) WHERE relkind = 'r') leaves",
            table = escape_literal(table),
            indexed = escape_literal(indexed),
        );
        connection.ask(NO_TEMPORARY_FILES, &leaves).await
    }

    /// What follows `FROM` to read it as `outbox`, with a `WHERE` that more may be joined to by `AND`.
    pub(crate) async fn source(&mut self, connection: &mut impl Ask, table: &str) -> Result<&str> {
        let source = match (self.source.take(), &self.name) {
            (Some(known), _) => known,
            (None, Some(name)) => format!("ONLY {name} outbox WHERE true"),
            // Given a partition's bounds, the planner rules out the others before it locks them.
            (None, None) => {
                let oid = self.oid;
                let bounds = format!("coalesce(pg_get_partition_constraintdef({oid}), 'true')");
                let bounds: String = connection.ask("", &bounds).await?;
                format!("{table} outbox WHERE outbox.tableoid = {oid} AND ({bounds})")
            }
        };
        Ok(self.source.insert(source))
    }

    pub(super) async fn select(
        &mut self,
        connection: &mut impl Ask,
        table: &str,
        values: &str,
        condition: &str,
    ) -> Result<ByPlace> {
        let source = self.source(connection, table).await?;
        let query = format!("SELECT {values} FROM {source} AND {condition}");
        // Another table may have taken its name.
        let relation = match &self.name {
            Some(name) => format!("{}::regclass", escape_literal(name)),
            None => self.oid.to_string(),
        };
        Ok(ByPlace { query, relation, file: self.file })
    }
}

/// Asks one leaf at a time.
pub async fn has_rows(session: &Session, table: impl ToString) -> Result<bool> {
    /// For statements that do well enough under any settings.
    struct Plain<'s>(&'s Session);

    impl Ask for Plain<'_> {
        async fn ask<T: DeserializeOwned>(&mut self, _: &str, expression: &str) -> Result<T> {
            self.0.value(expression, &[]).await
        }
    }

    let (plain, table) = (&mut Plain(session), table.to_string());
    for mut leaf in Leaf::all(plain, &table, "", None).await? {
        if leaf.blocks > 0 {
            let any = format!("EXISTS (SELECT FROM {})", leaf.source(plain, &table).await?);
            if plain.ask("", &any).await? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
