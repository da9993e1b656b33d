//! Takes back what `ALTER DEFAULT PRIVILEGES` gives to other roles on the objects that we make.
//!
//! On Supabase that can be every privilege, for a role that anyone on the internet may use.

use outbox_crds::TableName;
use postgres_protocol::escape::escape_literal;

use crate::script;

const GRANTEE: &str = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END";

/// What other roles keep on a new table.
#[derive(Clone, Copy)]
pub(crate) enum Kept<'a> {
    Nothing,
    /// What they may do to every row of this table, so that a role which dumps it can dump a new partition.
    AsOn(&'a TableName),
    /// Only `SELECT`, if they may read every row of this table.
    ReadingAsOn(&'a TableName),
}

/// The statement for `tables`, which this transaction has made, and their sequences.
pub(crate) fn close_tables(tables: &[TableName], kept: Kept<'_>) -> String {
    let held_on = |table: &TableName| {
        format!(
            "EXISTS (SELECT FROM pg_class WHERE oid = {}::regclass AND NOT relrowsecurity
            AND CASE grantee WHEN 0 THEN has_table_privilege('public', oid, privilege)
                ELSE has_table_privilege(grantee, oid, privilege) END)",
            literal(table)
        )
    };
    let unless = match kept {
        Kept::Nothing => String::new(),
        Kept::AsOn(table) => format!("\n        AND NOT {}", held_on(table)),
        Kept::ReadingAsOn(table) => {
            format!("\n        AND NOT (privilege_type = 'SELECT' AND {})", held_on(table))
        }
    };
    // A table has no USAGE to ask about.
    revoke(&format!(
        "SELECT format('REVOKE %s ON %s FROM %s', privilege_type, c.oid::regclass, {GRANTEE})
    FROM unnest(ARRAY[{}]::regclass[]) made, pg_class c, aclexplode(relacl), nullif(privilege_type, 'USAGE') privilege
    WHERE c.oid = ANY (made::oid || ARRAY(SELECT objid FROM pg_depend
            WHERE (classid, refclassid, refobjid, deptype) = ('pg_class'::regclass, 'pg_class'::regclass, made, 'i')))
        AND grantee <> relowner{unless}",
        Vec::from_iter(tables.iter().map(literal)).join(", ")
    ))
}

/// The statement for a function with no arguments, which this transaction has made.
pub(crate) fn close_function(name: &TableName) -> String {
    revoke(&format!(
        "SELECT format('REVOKE ALL ON FUNCTION %s FROM %s', oid::regprocedure, {GRANTEE})
    FROM pg_proc, aclexplode(proacl) WHERE oid = {}::regprocedure AND grantee <> proowner",
        escape_literal(&format!("{name}()")).trim_start()
    ))
}

fn literal(table: &TableName) -> String {
    escape_literal(&table.to_string()).trim_start().into()
}

fn revoke(statements: &str) -> String {
    script::block(&format!(
        "DECLARE statement text; BEGIN FOR statement IN\n    {statements}\nLOOP EXECUTE statement; END LOOP; END"
    ))
}
