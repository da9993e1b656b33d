//! What the last pass found in each table, and whose turn it is. No guarantee rests on it.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use outbox_crds::{Pipeline, TableName, manifest};
use outbox_model::ListedTable;
use outbox_wire::{Result, Session};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

use crate::pass::Findings;

/// A round takes this long for each table, so that the cost to the database does not grow with their number.
const SECONDS_PER_TABLE: usize = 3;
/// The same among those that something is wrong with. Not every remedy changes a table's version.
const SECONDS_PER_TROUBLED_TABLE: usize = 1;
/// The shortest partitions last for an hour.
const LONGEST_ROUND: SignedDuration = SignedDuration::from_mins(30);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Inspection {
    pub version: String,
    /// Of the parts of the spec that the findings rest on.
    revision: String,
    at: Timestamp,
    pub findings: Findings,
}

fn revision(pipeline: &Pipeline) -> String {
    let mut outbox = pipeline.spec.outbox.clone();
    outbox.tables = None;
    manifest::revision(
        &serde_json::json!([outbox, pipeline.spec.record, pipeline.publication]).to_string(),
    )
}

/// They share a table with the notes of upkeep. A slot's name has no space.
fn prefix(pipeline: &Pipeline, kind: &str) -> String {
    format!("{} {kind} ", pipeline.slot.as_str())
}

impl Inspection {
    pub fn new(pipeline: &Pipeline, version: &str, at: Timestamp, findings: Findings) -> Self {
        Self { version: version.into(), revision: revision(pipeline), at, findings }
    }

    pub async fn store(
        &self,
        session: &Session,
        pipeline: &Pipeline,
        table: &TableName,
    ) -> Result<()> {
        let statement = format!(
            "INSERT INTO {}.upkeep (slot, notes) VALUES ($1, $2) ON CONFLICT (slot) DO UPDATE SET notes = $2",
            pipeline.state_schema
        );
        let key = format!("{}{table}", prefix(pipeline, "inspection"));
        session.execute(&statement, &[&key, &Json(self)]).await.map(drop)
    }
}

/// Has the dead letters of each table that was renamed since its last pass follow it. Retention spares a row, and a
/// retry finds it, by that name.
pub(super) async fn follow_renames(
    session: &Session,
    pipeline: &Pipeline,
    listed: &[ListedTable],
) -> Result<()> {
    let statement = format!(
        "WITH renamed AS (DELETE FROM {0}.upkeep USING unnest($3::oid[], $4::text[], $5::text[], $6::text[]) now (oid, quoted, schema, name)
                WHERE slot ^@ $2 AND split_part(notes ->> 'version', ' ', 1) = oid::text AND slot <> $2 || quoted
                RETURNING parse_ident(substr(slot, length($2) + 1)) AS earlier, schema, name)
         UPDATE {0}.dead_letters SET table_schema = schema, table_name = name FROM renamed
         WHERE slot = $1 AND ARRAY[table_schema, table_name] = earlier",
        pipeline.state_schema
    );
    let oids = Vec::from_iter(listed.iter().map(|table| table.oid));
    let quoted = Vec::from_iter(listed.iter().map(|table| table.name.to_string()));
    let [schemas, names] =
        [0, 1].map(|part| Vec::from_iter(listed.iter().map(|table| table.name.parts()[part])));
    let (slot, ours) = (pipeline.slot.as_str(), prefix(pipeline, "inspection"));
    session.execute(&statement, &[&slot, &ours, &oids, &quoted, &schemas, &names]).await.map(drop)
}

/// Those of `tables`. What is stored of any other is deleted.
pub(super) async fn read(
    session: &Session,
    pipeline: &Pipeline,
    tables: &BTreeMap<TableName, String>,
) -> Result<BTreeMap<TableName, Inspection>> {
    #[derive(Deserialize)]
    struct Stored {
        name: String,
        notes: serde_json::Value,
    }
    let (schema, ours) = (&pipeline.state_schema, prefix(pipeline, "inspection"));
    let select = format!(
        "SELECT substr(slot, length($1) + 1) AS name, notes FROM {schema}.upkeep WHERE slot ^@ $1"
    );
    let (mut known, mut stale) = (BTreeMap::new(), Vec::new());
    for Stored { name, notes } in session.rows(&select, &[&ours]).await? {
        match TableName::parse(&name).ok().filter(|table| tables.contains_key(table)) {
            Some(table) => known.extend(serde_json::from_value(notes).ok().map(|it| (table, it))),
            None => {
                stale.extend(["inspection", "notes"].map(|kind| prefix(pipeline, kind) + &name))
            }
        }
    }
    if !stale.is_empty() {
        session
            .execute(&format!("DELETE FROM {schema}.upkeep WHERE slot = ANY ($1)"), &[&stale])
            .await?;
    }
    Ok(known)
}

/// The tables that are to have a pass, with their versions: first those that are new or have changed, the newest
/// first, and then those that have waited longest.
pub(super) fn due<'t>(
    pipeline: &Pipeline,
    tables: &'t BTreeMap<TableName, String>,
    known: &BTreeMap<TableName, Inspection>,
    now: Timestamp,
) -> Vec<(&'t TableName, &'t String)> {
    let is_troubled = |it: &Inspection| {
        let Findings { problems, partitions_ready, .. } = &it.findings;
        !problems.is_empty() || partitions_ready.as_ref().is_some_and(|it| !it.reason.is_good())
    };
    let round = |seconds: usize| SignedDuration::from_secs(seconds as i64).min(LONGEST_ROUND);
    let usual = round(tables.len() * SECONDS_PER_TABLE);
    let sooner =
        round(known.values().filter(|it| is_troubled(it)).count() * SECONDS_PER_TROUBLED_TABLE);
    let (revision, mut due) = (revision(pipeline), Vec::new());
    for (name, version) in tables {
        let last = known.get(name).filter(|it| it.version == *version && it.revision == revision);
        let is_due = last.is_none_or(|it| {
            let round = if is_troubled(it) { sooner } else { usual };
            it.findings.has_more_to_do || now.duration_since(it.at).abs() >= round
        });
        if is_due {
            let oid: Option<u32> = version.split(' ').next().and_then(|oid| oid.parse().ok());
            due.push(((last.map(|it| it.at), oid.map(std::cmp::Reverse)), (name, version)));
        }
    }
    due.sort();
    due.into_iter().map(|(_, table)| table).collect()
}
