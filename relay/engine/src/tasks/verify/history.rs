//! Records which rows are withheld on purpose, and when the mapping changes. `verify` would take either for a fault.

use outbox_crds::{Problem, TableName};
use outbox_model::{
    Snapshot, TablePrint, WaitingTable,
    verify::{Cause, Milestone},
};

use super::SKEW;
use crate::{
    leader::Leader,
    ports::{Catalog, Environment, VerifyStore},
};

/// Must come before the step that passes over those rows of `tables` which `until` sees and `since` may not.
pub async fn withhold<E: Environment>(
    leader: &Leader<'_, E>,
    cause: Cause,
    tables: &[TablePrint],
    (since, until): (Option<&Snapshot>, &Snapshot),
) -> Result<(), Problem> {
    let Leader { relay, pipeline, store, .. } = leader;
    // Once the tables are there, all earlier rows count as of unknown fate.
    if (tables.is_empty() && pipeline.table.is_none()) || store.verify_obstacle().await?.is_some() {
        return Ok(());
    }
    let named = |table: &TablePrint| -> (u32, TableName) { (table.id(), table.name.clone()) };
    let undelivered_since = relay.stats.lock().backlog.since();
    let milestone = Milestone {
        cause,
        tables: pipeline.has_table_list().then(|| tables.iter().map(named).collect()),
        since: since.map_or(0, |since| since.xmin),
        until: until.clone(),
        from: undelivered_since
            .filter(|_| since.is_some() && pipeline.table.is_some())
            .map(|time| time - SKEW),
        to: store.unix_micros().await? / 1000,
        is_from_dump: false,
    };
    Ok(store.add_milestone(&milestone).await?)
}

/// The same for the streamed tables, as a first slot or an accepted gap leaves them.
pub async fn withhold_streamed<E: Environment>(
    leader: &Leader<'_, E>,
    until: &Snapshot,
    has_same_rows: bool,
) -> Result<(), Problem> {
    let progress = leader.progress.get();
    let cause = if progress.gap.is_some() { Cause::AcceptedGap } else { Cause::Skipped };
    let since = progress.snapshot.as_ref().filter(|_| has_same_rows);
    withhold(leader, cause, progress.tables(), (since, until)).await
}

/// The same for a table that joins with none of its rows sent.
pub async fn withhold_waiting<E: Environment>(
    leader: &Leader<'_, E>,
    table: &WaitingTable,
    until: &Snapshot,
) -> Result<(), Problem> {
    let cause = if table.gap.is_some() { Cause::AcceptedGap } else { Cause::Skipped };
    let since = table.checkpoint().and_then(|checkpoint| checkpoint.snapshot);
    withhold(leader, cause, std::slice::from_ref(&table.print), (since, until)).await
}

/// Records `spec.record` unless it is the last that was, and gives all milestones.
pub(super) async fn note_mapping<E: Environment>(
    leader: &Leader<'_, E>,
) -> Result<Vec<Milestone>, Problem> {
    let Leader { pipeline, store, session, .. } = leader;
    let mut milestones = store.milestones().await?;
    let last = milestones.iter().rev().find_map(|milestone| match &milestone.cause {
        Cause::Mapping { record, .. } => Some(&**record),
        _ => None,
    });
    if last != Some(&pipeline.spec.record) {
        let is_first = last.is_none() && !session.state.progress.started;
        let milestone = Milestone {
            cause: Cause::Mapping { record: pipeline.spec.record.clone().into(), is_first },
            tables: None,
            since: 0,
            until: store.read_candidate(&[]).await?.snapshot,
            from: None,
            to: store.unix_micros().await? / 1000,
            is_from_dump: false,
        };
        store.add_milestone(&milestone).await?;
        milestones.push(milestone);
    }
    Ok(milestones)
}
