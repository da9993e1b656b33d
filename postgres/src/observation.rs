//! What is found in a pipeline's database, and done there. The operator and a relay without Kubernetes do the same.

use std::time::Duration;

use outbox_crds::{
    Pipeline, Problem,
    spec::{OnGap, RecordSpec},
    status::{Condition, DeadLetter, TablesStatus},
};
use outbox_model::PipelineState;
use outbox_wire::{ConnectOptions, Result, Session};

use crate::{
    health::{failover, wal},
    pass::Pass,
    state::{dead_letters, verify},
    stats::{SlotStats, Stats},
    table_list::{self, TableList},
};

#[derive(Debug)]
pub struct Observation {
    /// What keeps the pipeline from streaming, the most basic first.
    pub problems: Vec<Problem>,
    /// The SQL that [`maintain`] would execute.
    pub pending: Vec<String>,
    /// What [`maintain`] did, each as in "create the table t".
    pub done: Vec<String>,
    /// The pipeline's row, if it has claimed it.
    pub row: Option<PipelineState>,
    /// `spec.detached` is set, and nothing is left to deliver or give up.
    pub has_let_go: bool,
    /// Its newest dead letters.
    pub letters: Vec<DeadLetter>,
    /// `spec.record` with the defaults in force on the table.
    pub record: Option<RecordSpec>,
    pub recovery_order: Option<String>,
    /// `delivery.onGap` with its default for this table.
    pub on_gap: OnGap,
    /// `WalHealthy` and `FailoverSafe`, once the pipeline has its row, and `PartitionsReady` if it has
    /// partitions or retention to look after.
    pub conditions: Vec<Condition>,
    /// Only with `outbox.tables`, which also has `TablesReady`.
    pub tables: Option<TablesStatus>,
    pub stats: Stats,
}

/// Looks, and changes nothing. It looks into as many tables of a list as `time` allows.
pub async fn inspect(
    session: &Session,
    target: &ConnectOptions,
    pipeline: &Pipeline,
    time: Duration,
) -> Result<Observation> {
    let owner = session.as_owner().await?;
    let owner = owner.as_ref().unwrap_or(session);
    let pass = Pass::inspect(owner, pipeline).await?;
    let list = table_list::inspect(owner, pipeline, &pass.seen, time).await?;
    conclude(session, target, pipeline, pass, list).await
}

/// Makes or mends whatever is missing and may be made, removes what has expired, then looks again.
pub async fn maintain(
    session: &Session,
    target: &ConnectOptions,
    pipeline: &Pipeline,
) -> Result<Observation> {
    let owner = session.as_owner().await?;
    let owner = owner.as_ref().unwrap_or(session);
    let pass = Pass::maintain(owner, pipeline).await?;
    let list = table_list::maintain(owner, pipeline, &pass.seen).await?;
    conclude(session, target, pipeline, pass, list).await
}

async fn conclude(
    session: &Session,
    target: &ConnectOptions,
    pipeline: &Pipeline,
    pass: Pass,
    list: Option<TableList>,
) -> Result<Observation> {
    let Pass { mut seen, mut findings } = pass;
    let has_let_go = seen.has_let_go(pipeline);
    seen.row.take_if(|row| !row.belongs_to(&pipeline.owner));
    let mut conditions = Vec::new();
    if seen.row.is_some() {
        conditions.push(wal::read(session, &seen.server, seen.slot.as_ref()).await?);
        // Aurora gives no WAL position otherwise.
        if seen.server.require_logical().is_ok() {
            conditions.push(failover::read(session, target, pipeline, &seen).await?);
        }
    }
    let letters = match &seen.row {
        Some(row) if row.dead_letters > 0 => dead_letters::recent(session, pipeline).await?,
        _ => Vec::new(),
    };
    let (tables, tables_ready) = list.map(|list| list.conclude(&seen, &mut findings)).unzip();
    conditions.extend(findings.partitions_ready.into_iter().chain(tables_ready));
    let mut verified = None;
    if seen.row.is_some() {
        // The inventory is the owner's, who may have other rights.
        let presence = match pipeline.spec.postgres.owner {
            Some(_) => verify::Presence::read(session, pipeline).await?,
            None => seen.verify_tables.clone(),
        };
        let (found, stats) =
            verify::status::read(session, pipeline, &presence, seen.server.now).await?;
        conditions.extend(found);
        verified = stats;
    }
    let stats = seen.row.as_ref().map(|row| Stats {
        slot: seen.slot.as_ref().map(SlotStats::from),
        dead_letters: Some(row.dead_letters),
        partitions: findings.partitions,
        tables: tables.as_ref().map(|tables| (tables.streamed, tables.waiting)),
        verify: verified,
    });
    Ok(Observation {
        problems: findings.problems,
        pending: findings.pending,
        done: findings.done,
        on_gap: pipeline.on_gap(seen.has_journal(pipeline)),
        row: seen.row,
        has_let_go,
        letters,
        record: findings.record,
        recovery_order: findings.recovery_order,
        conditions,
        tables,
        stats: stats.unwrap_or_default(),
    })
}
