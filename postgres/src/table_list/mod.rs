//! Provisions and maintains the tables of `outbox.tables`.
//!
//! Each gets the same [`Pass`] as a pipeline's one table. With many, that is too much to do each time. So a table gets
//! one when it has changed, and otherwise in turn, and what was found is stored for the time between.

mod inspections;
mod publication;
mod summary;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use outbox_crds::{MAX_TABLES, Pipeline, Reason, TableName, TablePattern};
use outbox_wire::{Result, Session};

use self::inspections::Inspection;
use crate::{
    pass::{Findings, Pass},
    provision::Inventory,
};

/// After this long, the other tables are left to the next time.
const TURN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct TableList {
    /// Of each table that has had a pass.
    findings: BTreeMap<TableName, Findings>,
    /// What was done to the publication for several tables at once.
    done: Vec<String>,
}

/// The tables to look after, each with its version. That of a name which no table has is empty.
fn versions(pipeline: &Pipeline, seen: &Inventory) -> BTreeMap<TableName, String> {
    let names =
        pipeline.tables.iter().filter_map(TablePattern::exact).map(|name| (name, String::new()));
    let listed = seen.listed.iter().take(MAX_TABLES);
    names
        .chain(listed.map(|table| (table.name.clone(), format!("{} {}", table.oid, table.version))))
        .collect()
}

/// One table's trouble is no other's, unless the session has gone.
fn findings_of(pass: Result<Pass>) -> Result<Findings> {
    match pass {
        Ok(pass) => Ok(pass.findings),
        Err(error) if error.problem.reason == Reason::DatabaseUnreachable => Err(error),
        Err(error) => Ok(Findings { problems: vec![error.problem], ..Findings::default() }),
    }
}

/// `None` unless the pipeline has a list.
pub(crate) async fn inspect(
    session: &Session,
    pipeline: &Pipeline,
    seen: &Inventory,
    time: Duration,
) -> Result<Option<TableList>> {
    if !pipeline.has_table_list() {
        return Ok(None);
    }
    let (mut list, began) = (TableList::default(), Instant::now());
    for name in versions(pipeline, seen).into_keys().take_while(|_| began.elapsed() < time) {
        let pass = Pass::inspect(session, &pipeline.for_table(&name)).await;
        list.findings.insert(name, findings_of(pass)?);
    }
    Ok(Some(list))
}

/// `None` unless the pipeline has a list.
pub(crate) async fn maintain(
    session: &Session,
    pipeline: &Pipeline,
    seen: &Inventory,
) -> Result<Option<TableList>> {
    if !pipeline.has_table_list() || !seen.is_claimed(pipeline) || seen.publication.is_none() {
        return inspect(session, pipeline, seen, Duration::ZERO).await;
    }
    let versions = versions(pipeline, seen);
    inspections::follow_renames(session, pipeline, &seen.listed).await?;
    let mut known = inspections::read(session, pipeline, &versions).await?;
    let due = inspections::due(pipeline, &versions, &known, seen.server.now);
    let mut list = TableList::default();
    // The tables can join before each has had its pass.
    let has_news =
        versions.iter().any(|(name, now)| known.get(name).is_none_or(|it| it.version != *now));
    if has_news {
        list.done.extend(publication::add(session, pipeline, seen).await?);
    }
    list.done.extend(publication::remove_strangers(session, pipeline, seen).await?);
    let began = Instant::now();
    for (name, version) in due.into_iter().take_while(|_| began.elapsed() < TURN) {
        let findings = findings_of(Pass::maintain(session, &pipeline.for_table(name)).await)?;
        let inspection = Inspection::new(pipeline, version, seen.server.now, findings);
        inspection.store(session, pipeline, name).await?;
        known.insert(name.clone(), inspection);
    }
    list.findings =
        known.into_iter().map(|(name, inspection)| (name, inspection.findings)).collect();
    Ok(Some(list))
}
