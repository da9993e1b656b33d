//! From what is known of each table to a status whose size does not grow with their number. No I/O.

use std::collections::BTreeMap;

use outbox_crds::{
    MAX_TABLES, Problem, Reason, TableName,
    status::{Condition, ConditionType, TableProblem, TablesStatus},
};
use outbox_model::Progress;

use super::TableList;
use crate::{
    pass::Findings,
    provision::{Inventory, too_many_tables},
};

impl TableList {
    /// Gives the status of the tables and `TablesReady`, and adds the rest to the `whole` pipeline's findings.
    pub fn conclude(self, seen: &Inventory, whole: &mut Findings) -> (TablesStatus, Condition) {
        let summary = summarize(seen, &self.findings);
        let all = || self.findings.values();
        whole.done.extend(self.done.iter().chain(all().flat_map(|it| &it.done)).cloned());
        whole.pending.extend(all().flat_map(|it| &it.pending).cloned());
        whole.record = commonest(all().filter_map(|it| it.record.as_ref())).cloned();
        whole.recovery_order =
            commonest(all().filter_map(|it| it.recovery_order.as_ref())).cloned();
        whole.partitions = all().filter_map(|it| it.partitions).min_by_key(|it| it.horizon);
        whole.partitions_ready = partitions_ready(&self.findings);
        summary
    }
}

fn commonest<'v, T: PartialEq>(values: impl Iterator<Item = &'v T>) -> Option<&'v T> {
    let mut counts: Vec<(&T, usize)> = Vec::new();
    for value in values {
        match counts.iter_mut().find(|(known, _)| *known == value) {
            Some((_, count)) => *count += 1,
            None => counts.push((value, 1)),
        }
    }
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(value, _)| value)
}

/// That of the first table with trouble, or else of the one whose partitions end first.
fn partitions_ready(tables: &BTreeMap<TableName, Findings>) -> Option<Condition> {
    let all = || {
        tables
            .iter()
            .filter_map(|(name, it)| Some((name, it.partitions_ready.as_ref()?, it.partitions)))
    };
    let (name, condition, _) =
        all().min_by_key(|(_, it, stats)| (it.reason.is_good(), stats.map(|it| it.horizon)))?;
    let message = match all().filter(|(_, it, _)| !it.reason.is_good()).count() {
        0 => condition.message.clone(),
        count => format!("{}: {}", among(name, count), condition.message),
    };
    Some(Condition { message, ..condition.clone() })
}

fn among(first: &TableName, count: usize) -> String {
    match count {
        0 | 1 => first.path(),
        _ => format!("{}, one of {count} such tables", first.path()),
    }
}

fn summarize(
    seen: &Inventory,
    tables: &BTreeMap<TableName, Findings>,
) -> (TablesStatus, Condition) {
    let none = Progress::default();
    let progress = seen.row.as_ref().map_or(&none, |row| &row.progress);
    let report = seen.row.as_ref().and_then(|row| row.fresh_report());
    let mut problems = BTreeMap::from_iter(
        report.into_iter().flat_map(|it| &it.tables).map(|(name, it)| (name, it)),
    );
    // What keeps a table from being provisioned is the cause of what the relay finds.
    problems.extend(tables.iter().filter_map(|(name, it)| Some((name, it.problems.first()?))));
    let mut problems = Vec::from_iter(problems);
    problems.sort_by_key(|(_, problem)| {
        (!problem.reason.stalls(), problem.reason == Reason::TableJoining)
    });

    let streamed = progress.tables().len();
    let is_unknown =
        |oid: u32| progress.fingerprint.as_ref().is_none_or(|stored| !stored.knows(oid));
    let waiting =
        progress.waiting().len() + seen.listed.iter().filter(|it| is_unknown(it.oid)).count();
    let finding = match problems.first() {
        _ if seen.listed.len() > MAX_TABLES => too_many_tables(),
        Some((name, problem)) => {
            let cause = format!("{}: {}", name.path(), problem.cause);
            Problem::new(problem.reason, cause).with_remedy(problem.remedy())
        }
        None if waiting > 0 => {
            Problem::new(Reason::TableJoining, "some tables are not streamed yet")
        }
        None if streamed == 0 => Problem::no_table_matches(),
        None => Problem::new(Reason::TablesStreamed, Reason::TablesStreamed.meaning()),
    };
    let named = problems.iter().take(TablesStatus::MAX_PROBLEMS).map(|(name, problem)| {
        let mut gaps = progress.waiting().iter().filter(|it| it.print.name == **name);
        let gap = gaps.find_map(|table| Some(table.gap.as_ref()?.id.clone()));
        TableProblem { table: name.path(), reason: problem.reason, message: problem.message(), gap }
    });
    let status = TablesStatus {
        streamed: streamed as i64,
        waiting: waiting as i64,
        problems: named.collect(),
    };
    (status, Condition::of(ConditionType::TablesReady, &finding))
}
