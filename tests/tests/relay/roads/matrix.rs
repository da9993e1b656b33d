//! The roads, from the SQL commands in PostgreSQL's manual that add, remove or change rows of a table.
//!
//! In a step, `EVENT(t)` inserts a new event into `t`, and `COPY(t)` copies one in. `DOOMED(t)` inserts one that the
//! road takes out again, so that only the slot has it. Events are dated into the partition `leaf`, or with
//! `LATER(t)` into the next year, for which there is none. A step that begins with `MEANWHILE` is
//! taken by another session. One event was delivered before the road begins.

use outbox_crds::Reason;

use super::{Outbox::*, Outcome, Outcome::*, Outcomes, Road};

const LIKE: &str = "CREATE TABLE later (LIKE outbox_events INCLUDING ALL EXCLUDING IDENTITY)";
const ATTACH: &str = "ALTER TABLE outbox_events ATTACH PARTITION later FOR VALUES FROM ('2002-01-01') TO ('2003-01-01')";
const DETACH: &str = "ALTER TABLE outbox_events DETACH PARTITION leaf";
const ATTACH_AGAIN: &str = "ALTER TABLE outbox_events ATTACH PARTITION leaf FOR VALUES FROM ('2001-01-01') TO ('2002-01-01')";
const UNLOGGED: &str = "ALTER TABLE leaf SET UNLOGGED";
const LOGGED: &str = "ALTER TABLE leaf SET LOGGED";
const INSERT: &str = "EVENT(outbox_events)";
const DOOMED: &str = "DOOMED(outbox_events)";

/// With the relay streaming, stopped, and stopped with the slot lost.
const FLOWS: [Outcome; 3] = [Flows; 3];
const HALTS: [Outcome; 3] = [Halts; 3];
const NEEDS_SLOT: [Outcome; 3] = [Flows, Flows, Halts];

/// What must never halt a table that we made. Any other halts by default once its slot is lost.
const HARMLESS: Outcomes = &[(Made, FLOWS), (Flat, NEEDS_SLOT)];
const HARMLESS_TO_PARTITIONS: Outcomes = &[(Made, FLOWS), (Partitioned, NEEDS_SLOT)];
const BRINGS_ROWS: Outcomes = &[(Made, HALTS), (Partitioned, HALTS)];
const SPOILS_ROWS: Outcomes = &[(Made, NEEDS_SLOT)];
const HIDES_ROWS: Outcomes = &[(Made, FLOWS), (Partitioned, HALTS)];

const fn road(name: &'static str, steps: &'static [&'static str], outcomes: Outcomes) -> Road {
    Road { name, steps, outcomes, versions: 14..=u32::MAX }
}

pub const ROADS: &[Road] = &[
    road(
        "insert and copy",
        &[
            INSERT,
            "COPY(outbox_events)",
            "EVENT(outbox_events) ON CONFLICT DO NOTHING",
            "BEGIN; SAVEPOINT s; EVENT(outbox_events); RELEASE s; COMMIT",
            "BEGIN; EVENT(outbox_events); PREPARE TRANSACTION 'p'",
            "COMMIT PREPARED 'p'",
            "CREATE VIEW through AS TABLE outbox_events; EVENT(through)",
        ],
        HARMLESS,
    ),
    road("insert and copy into a leaf", &["EVENT(leaf)", "COPY(leaf)"], HARMLESS_TO_PARTITIONS),
    Road { versions: 15..=u32::MAX, ..road("merge", &["MERGE(outbox_events)"], HARMLESS) },
    road("insert as a replica", &["SET session_replication_role = replica", INSERT], SPOILS_ROWS),
    road(
        "insert with the tx of an old transaction",
        &[INSERT, "ALTER TABLE outbox_events ALTER tx SET DEFAULT '3'", INSERT, "ALTER TABLE outbox_events ALTER tx SET DEFAULT pg_current_xact_id()"],
        SPOILS_ROWS,
    ),
    // Partitions.
    road("attach an empty table", &[LIKE, ATTACH, "LATER(outbox_events)"], HARMLESS_TO_PARTITIONS),
    road(
        "make, attach and fill in one transaction",
        &["BEGIN", LIKE, ATTACH, "LATER(outbox_events)", "COMMIT"],
        HARMLESS_TO_PARTITIONS,
    ),
    road(
        "create a partition",
        &["CREATE TABLE later PARTITION OF outbox_events FOR VALUES FROM ('2002-01-01') TO ('2003-01-01'); LATER(later)"],
        HARMLESS_TO_PARTITIONS,
    ),
    road("attach a table with rows", &[LIKE, "LATER(later)", ATTACH, "LATER(outbox_events)"], BRINGS_ROWS),
    road(
        "make, fill under a savepoint and attach in one transaction",
        &["BEGIN", LIKE, "SAVEPOINT s; LATER(later); RELEASE s", ATTACH, "COMMIT"],
        BRINGS_ROWS,
    ),
    road(
        "attach rows that are newer than the attaching transaction",
        &[LIKE, "BEGIN; CREATE TABLE unrelated ()", "MEANWHILE LATER(later)", ATTACH, "COMMIT"],
        BRINGS_ROWS,
    ),
    road(
        "attach a partitioned table with rows",
        &[
            "CREATE TABLE later (LIKE outbox_events INCLUDING DEFAULTS) PARTITION BY RANGE (created_at)",
            "CREATE TABLE below PARTITION OF later DEFAULT",
            "LATER(later)",
            ATTACH,
        ],
        BRINGS_ROWS,
    ),
    road(
        "make under a savepoint, fill and attach in one transaction",
        &["BEGIN; SAVEPOINT s", LIKE, "RELEASE s; LATER(later)", ATTACH, "COMMIT"],
        BRINGS_ROWS,
    ),
    road(
        "make two levels under a savepoint, fill and attach in one transaction",
        &[
            "BEGIN; SAVEPOINT s; CREATE TABLE later (LIKE outbox_events INCLUDING DEFAULTS) PARTITION BY RANGE (created_at)",
            "CREATE TABLE below PARTITION OF later DEFAULT; RELEASE s; LATER(later)",
            ATTACH,
            "COMMIT",
        ],
        &[(Made, HALTS)],
    ),
    road("detach, insert and attach again", &[DETACH, "EVENT(leaf)", ATTACH_AGAIN], BRINGS_ROWS),
    Road {
        versions: 14..=14,
        ..road("detach, empty and attach again", &[DETACH, "TRUNCATE leaf", ATTACH_AGAIN, INSERT], BRINGS_ROWS)
    },
    road("unlogged for a time", &[UNLOGGED, INSERT, LOGGED, INSERT], HIDES_ROWS),
    road("unlogged for a time, then vacuum full", &[UNLOGGED, INSERT, LOGGED, "VACUUM FULL leaf"], HIDES_ROWS),
    road(
        "create an unlogged partition",
        &["CREATE UNLOGGED TABLE later PARTITION OF outbox_events FOR VALUES FROM ('2002-01-01') TO ('2003-01-01');
           LATER(outbox_events); ALTER TABLE later SET LOGGED"],
        HIDES_ROWS,
    ),
    road(
        "unlogged until the remedy",
        &[UNLOGGED, INSERT],
        &[(Made, [Stops(Reason::TableUnsupported); 3])],
    ),
    // Inheritance.
    road(
        "a new child with rows",
        &["CREATE TABLE child () INHERITS (outbox_events); EVENT(child)"],
        &[(Flat, HALTS)],
    ),
    road(
        "inherit with rows",
        &[LIKE, "EVENT(later)", "ALTER TABLE later INHERIT outbox_events"],
        &[(Flat, HALTS)],
    ),
    road(
        "a child that is published at once",
        &["CREATE TABLE child (extra int) INHERITS (outbox_events); ALTER PUBLICATION orders ADD TABLE child; EVENT(child)"],
        &[(Flat, NEEDS_SLOT)],
    ),
    // Names.
    road(
        "rename and back",
        &["ALTER TABLE outbox_events RENAME TO renamed", "EVENT(renamed)", "ALTER TABLE renamed RENAME TO outbox_events"],
        HARMLESS,
    ),
    road("rename a partition", &["ALTER TABLE leaf RENAME TO renamed", "EVENT(renamed)"], &[(Made, FLOWS)]),
    road(
        "move to another schema and name",
        &[
            "CREATE SCHEMA archive; ALTER TABLE leaf SET SCHEMA archive; ALTER TABLE outbox_events SET SCHEMA archive",
            "ALTER TABLE archive.outbox_events RENAME TO \"Old events\"",
            "EVENT(archive.\"Old events\")",
            "ALTER TABLE archive.leaf SET SCHEMA public",
        ],
        &[(Made, [Stops(Reason::TableMoved); 3])],
    ),
    road("drop the table", &[DOOMED, "DROP TABLE outbox_events"], &[(Made, HALTS)]),
    // Removing and changing rows.
    road("insert and delete in one transaction", &["DOOMED(outbox_events); DELETE FROM outbox_events"], &[(Made, NEEDS_SLOT), (Flat, NEEDS_SLOT)]),
    road("delete one of a transaction's rows", &["EVENT(leaf); DOOMED(leaf)", "DELETE FROM leaf WHERE event_type = 'Doomed'"], SPOILS_ROWS),
    road("delete delivered rows", &["DELETE FROM outbox_events", INSERT], HARMLESS),
    road(
        "delete with the triggers disabled",
        &["BEGIN; ALTER TABLE leaf DISABLE TRIGGER ALL", DOOMED, "DELETE FROM leaf; ALTER TABLE leaf ENABLE ALWAYS TRIGGER outbox_journal; COMMIT"],
        SPOILS_ROWS,
    ),
    road("delete, and empty the journal", &[DOOMED, "TRUNCATE outbox_events, outbox_events_journal"], SPOILS_ROWS),
    road("update", &[INSERT, "UPDATE outbox_events SET event_type = 'Changed'"], SPOILS_ROWS),
    road("update delivered rows", &["UPDATE outbox_events SET event_type = 'Changed'", INSERT], &[(Made, FLOWS)]),
    road("move rows to another partition", &[INSERT, "UPDATE outbox_events SET created_at = '1999-01-01'"], SPOILS_ROWS),
    road("truncate", &["DOOMED(leaf); TRUNCATE leaf; EVENT(leaf)"], SPOILS_ROWS),
    road("truncate delivered rows", &["TRUNCATE outbox_events", INSERT], HARMLESS_TO_PARTITIONS),
    road("drop a partition", &[DOOMED, "DROP TABLE leaf"], &[(Made, NEEDS_SLOT), (Partitioned, NEEDS_SLOT)]),
    road("detach a partition", &[DOOMED, DETACH], SPOILS_ROWS),
    road("drop a delivered partition", &["DROP TABLE leaf", INSERT], SPOILS_ROWS),
    road(
        "drop a partition whose trigger was disabled",
        &["BEGIN; ALTER TABLE leaf DISABLE TRIGGER ALL", DOOMED, "DROP TABLE leaf; COMMIT"],
        SPOILS_ROWS,
    ),
    // Rewrites.
    road(
        "vacuum full, cluster and reindex",
        &[INSERT, "VACUUM (FULL, FREEZE) leaf, outbox_events", "CLUSTER leaf USING leaf_pkey", "REINDEX TABLE leaf"],
        HARMLESS_TO_PARTITIONS,
    ),
    road("vacuum full of the journal", &[INSERT, "VACUUM FULL outbox_events_journal"], &[(Made, FLOWS)]),
    road(
        "set tablespace",
        &["SET allow_in_place_tablespaces = on", "CREATE TABLESPACE other LOCATION ''", INSERT, "ALTER TABLE leaf SET TABLESPACE other"],
        HARMLESS_TO_PARTITIONS,
    ),
    Road {
        versions: 15..=u32::MAX,
        ..road(
            "set access method",
            &["CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler", INSERT, "ALTER TABLE leaf SET ACCESS METHOD other"],
            HIDES_ROWS,
        )
    },
    road(
        "add a column with a volatile default",
        &[INSERT, "ALTER TABLE outbox_events ADD extra float8 DEFAULT random()"],
        &[(Made, FLOWS), (Flat, NEEDS_SLOT), (Partitioned, HALTS)],
    ),
    road(
        "give a column new values",
        &[INSERT, "ALTER TABLE outbox_events ALTER event_type TYPE text USING 'Changed'"],
        &[(Made, NEEDS_SLOT), (Flat, NEEDS_SLOT)],
    ),
];
