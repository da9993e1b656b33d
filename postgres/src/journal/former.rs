//! The journal of a table that was renamed or moved. Its function knows it by name, so the table gets a new one.

use outbox_crds::TableName;
use outbox_wire::{Result, Session};
use serde::Deserialize;

use super::HAS_COLUMNS;
use crate::catalog::OID;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct FormerJournal {
    function: u32,
    /// Quoted, like `table`. `None` if the new function will take its place, as after `ALTER SCHEMA RENAME`.
    signature: Option<String>,
    /// `None` if it has the new journal's name.
    table: Option<String>,
}

impl FormerJournal {
    /// `None` unless the trigger of `outbox` writes to a journal of another name.
    pub async fn find(session: &Session, outbox: &TableName) -> Result<Option<Self>> {
        let statement = format!(
            "SELECT f.oid::bigint AS function,
                CASE WHEN NOT is_in_place THEN f.oid::regprocedure::text END AS signature,
                (SELECT min(j.oid)::regclass::text FROM pg_trigger t JOIN pg_class j ON j.oid = t.tgrelid
                    WHERE (t.tgname, t.tgfoid) = ('outbox_commit', f.oid) AND {HAS_COLUMNS}
                        AND (j.relname, j.relnamespace) <> ($3::name, own.relnamespace)) AS table
             FROM pg_class own JOIN pg_trigger ON (tgrelid, tgname) = (own.oid, 'outbox_journal')
             JOIN pg_proc f ON f.oid = tgfoid,
                LATERAL (SELECT (proname, pronamespace) = ($3::name, relnamespace) AS is_in_place) place
             WHERE own.oid = {OID} AND tgparentid = 0 AND strpos(prosrc, 'outbox_operator.') > 0 AND NOT (is_in_place
                AND strpos(translate(prosrc, '\"', ''), translate($1::name || '.' || $3::name, '\"', '')) > 0)"
        );
        let ([schema, table], journal) = (outbox.parts(), super::name(outbox).name);
        session.optional(&statement, &[&schema, &table, &journal.as_str()]).await
    }

    /// PL/pgSQL for when the trigger has been replaced. It keeps a journal that another table has come to use.
    pub(super) fn removal(&self) -> String {
        let table = self.table.iter().map(|table| format!("DROP TABLE {table}; "));
        let function = self.signature.iter().map(|function| format!("DROP FUNCTION {function}; "));
        format!(
            "\nIF NOT EXISTS (SELECT FROM pg_trigger WHERE tgfoid = {} AND tgname <> 'outbox_commit') THEN {}END IF;",
            self.function,
            String::from_iter(table.chain(function))
        )
    }
}
