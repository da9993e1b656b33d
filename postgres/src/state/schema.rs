//! The state tables. A later version must open these as they are, or migrate them.

use outbox_crds::{Identifier, Pipeline, TableName};
use outbox_wire::{Error, Result, Session, SqlState};
use serde::Deserialize;

use crate::privileges::{self, Kept};

pub(crate) const FORMAT_VERSION: i32 = 2;

/// Brings the pipeline's row to the present format. No relay of an earlier version can lead after that, so only
/// the holder of the lease at `epoch` may, once the last holder's connections have ended.
///
/// Format 2 has the same columns as format 1. Its fingerprint has more members, a gap's cause is a value, and
/// a replay has a cursor in place of its mark. Provisioning adds the tables of `verify`, which format 1 ignores.
pub(super) async fn migrate(session: &Session, pipeline: &Pipeline, epoch: i64) -> Result<()> {
    let statement = format!(
        r"WITH migrated AS (UPDATE {0}.pipelines SET format_version = {FORMAT_VERSION}, writer = pg_current_xact_id()::xid,
            gap = CASE WHEN gap ->> 'cause' ^@ 'the slot cannot be read' THEN gap || jsonb_build_object('cause',
                jsonb_build_object('slotUnreadable', coalesce(substring(gap ->> 'cause' FROM '\((.*)\)$'), ''))) ELSE gap END
          WHERE slot = $1 AND epoch = $2 AND writer = xmin AND format_version < {FORMAT_VERSION} RETURNING slot)
          UPDATE {0}.tasks SET tally = tally - 'mark' || jsonb_build_object('cursor', (
            SELECT jsonb_build_object('order', mark ->> 'order', 'file', mark -> 'file', 'rows', 0, 'ties', 0,
                'rank', jsonb_build_object('commit', 0, 'committed_at', 0, 'value',
                    CASE WHEN mark ->> 'order' ~ ' int[248]$' THEN to_jsonb(value::bigint) ELSE to_jsonb(value) END),
                'place', jsonb_build_object('leaf', mark -> 'relation', 'block', place[0], 'item', place[1]))
            FROM (SELECT tally -> 'mark', ((tally #>> '{{mark,rank}}')::text[])[1], (tally #>> '{{mark,place}}')::point)
                AS stored (mark, value, place)))
          WHERE slot IN (TABLE migrated) AND tally #>> '{{mark,order}}' ~ ' (int[248]|timestamp|timestamptz|date|uuid)$'",
        pipeline.state_schema
    );
    session.execute(&statement, &[&pipeline.slot.as_str(), &epoch]).await.map(drop)
}

pub(crate) fn ddl(schema: &Identifier) -> String {
    let names = ["pipelines", "tasks", "dead_letters", "removals", "upkeep"];
    let tables =
        Vec::from_iter(names.iter().flat_map(|name| TableName::new(schema.as_str(), name)));
    let close = privileges::close_tables(&tables, Kept::Nothing);
    format!(
        "CREATE TABLE {schema}.pipelines (
    slot text PRIMARY KEY,
    format_version int NOT NULL,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    owner_namespace text NOT NULL,
    owner_name text NOT NULL,
    owner_uid text NOT NULL,
    released boolean NOT NULL DEFAULT false,
    publication text NOT NULL,
    made_publication text,
    found_empty boolean NOT NULL,
    epoch bigint NOT NULL DEFAULT 0,
    holder text,
    heartbeat_at timestamptz NOT NULL,
    report jsonb,
    started boolean NOT NULL DEFAULT false,
    delivered pg_lsn,
    snapshot pg_snapshot,
    fingerprint jsonb,
    gap jsonb,
    recovery jsonb,
    timeline jsonb,
    fork jsonb,
    bookmark jsonb,
    writer xid NOT NULL
) WITH (fillfactor = 50);
CREATE TABLE {schema}.tasks (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot text NOT NULL,
    name text NOT NULL,
    action jsonb NOT NULL,
    phase text NOT NULL DEFAULT 'Pending',
    events bigint NOT NULL DEFAULT 0,
    message text NOT NULL DEFAULT '',
    tally jsonb,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX ON {schema}.tasks (slot, name, jsonb_hash_extended(action, 0));
CREATE TABLE {schema}.dead_letters (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    slot text NOT NULL,
    table_schema text,
    table_name text,
    id text,
    reason text NOT NULL,
    parked_at timestamptz NOT NULL DEFAULT now(),
    columns jsonb,
    message bytea,
    reference jsonb,
    digest bytea NOT NULL,
    UNIQUE (slot, digest)
);
CREATE INDEX ON {schema}.dead_letters (seq) WHERE reference IS NOT NULL;
CREATE TABLE {schema}.removals (
    outbox bigint PRIMARY KEY,
    highest_removed bigint,
    partitions bigint[] NOT NULL,
    writer xid NOT NULL
);
CREATE TABLE {schema}.upkeep (
    slot text PRIMARY KEY,
    notes jsonb NOT NULL
);
{close}
{}",
        super::verify::ddl(schema)
    )
}

/// Gives the `error` of a statement on one of the tables that format 1 lacks its remedy, if that table is not there.
pub(super) fn explain_absence(mut error: Error, pipeline: &Pipeline) -> Error {
    if error.is(SqlState::UNDEFINED_TABLE) {
        error.problem = error.problem.with_remedy(format!(
            "The table is made within seconds, if the role that provisions has CREATE on the schema {0}. Where a publication \
             of all tables would take it in, run postgres/src/state/verify/tables.sql on each subscriber and then here.",
            pipeline.state_schema
        ));
    }
    error
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum Presence {
    #[default]
    Missing,
    /// The role may not read and write the tables.
    Forbidden,
    Usable,
}

impl Presence {
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        let expression = "SELECT CASE WHEN count(*) = 0 THEN 'Missing'
                WHEN bool_and(has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, privilege))
                THEN 'Usable' ELSE 'Forbidden' END
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace,
                unnest(ARRAY['SELECT', 'INSERT', 'UPDATE']) privilege
            WHERE nspname = $1 AND relname = 'pipelines'";
        session.value(expression, &[&pipeline.state_schema.as_str()]).await
    }
}
