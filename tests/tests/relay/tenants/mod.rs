//! One pipeline for many tables.

mod faults;
mod joining;
mod lists;

use anyhow::Result;
use outbox_crds::{Reason, status::TableProblem};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

/// Its pipeline has the pattern `tenant_*.outbox`, which matches nothing yet, and default settings.
async fn stage(version: u32) -> Result<Stage> {
    let mut stage = Stage::new(version, Table::Created).await?;
    stage.spec(json!({
        "outbox": {"table": null, "create": false, "tables": ["tenant_*.outbox"]},
        "delivery": {"onGap": null},
    }));
    Ok(stage)
}

/// Starts a relay, which finds no table.
async fn waiting(stage: &Stage) -> Result<Relay> {
    let relay = stage.start()?;
    relay.stopped_by(Reason::TableMissing).await?;
    Ok(relay)
}

/// Has a topic of its own, and a schema with no table yet.
async fn planned(stage: &Stage, name: &str) -> Result<Outbox> {
    let tenant = Outbox { table: format!("tenant_{name}.outbox"), ..Outbox::unique(name) };
    stage.kafka.create_topic(&tenant.topic(), 2, &[]).await?;
    stage.migrate(&format!("CREATE SCHEMA tenant_{name}")).await?;
    Ok(tenant)
}

async fn tenant(stage: &Stage, name: &str) -> Result<Outbox> {
    let tenant = planned(stage, name).await?;
    tenant.create_plain_table(&stage.postgres.client().await?).await?;
    Ok(tenant)
}

async fn write(stage: &Stage, tenant: &Outbox) -> Result<()> {
    tenant.insert_many(&stage.postgres.superuser().await?, 10, 3, 0).await
}

async fn delivered(stage: &Stage, tenant: &Outbox) -> Result<Report> {
    tenant.delivered(&stage.postgres.superuser().await?, &stage.kafka).await
}

/// New events of each arrive, after all earlier ones, and none has come twice.
async fn flow(stage: &Stage, tenants: &[&Outbox]) -> Result<()> {
    for tenant in tenants {
        write(stage, tenant).await?;
    }
    for tenant in tenants {
        delivered(stage, tenant).await?.exactly_once()?;
    }
    Ok(())
}

/// Waits until so many tables are streamed, and no other is left or has a gap.
async fn streams(relay: &Relay, count: i64) -> Result<()> {
    let what = format!("it streams {count} tables");
    let found = relay.until(&what, |status| {
        let tables = status.tables.as_ref().filter(|_| status.gap.is_none())?;
        ((tables.streamed, tables.waiting) == (count, 0)).then_some(())
    });
    found.await
}

async fn named(relay: &Relay, table: &str, is_it: impl Fn(Reason) -> bool) -> Result<TableProblem> {
    let what = format!("it names {table}");
    let found = relay.until(&what, |status| {
        let mut problems = status.tables.iter().flat_map(|tables| &tables.problems);
        problems.find(|problem| problem.table == table && is_it(problem.reason)).cloned()
    });
    found.await
}

/// Waits until the status names `table` for something that takes a person.
async fn problem(relay: &Relay, table: &str) -> Result<(Reason, String)> {
    let problem = named(relay, table, |reason| reason != Reason::TableJoining).await?;
    Ok((problem.reason, problem.message))
}

/// Waits until a gap of its own has halted `tenant`, and gives the id.
async fn halted(relay: &Relay, tenant: &Outbox) -> Result<String> {
    Ok(named(relay, &tenant.table, |reason| reason == Reason::GapHalted).await?.gap.unwrap())
}
