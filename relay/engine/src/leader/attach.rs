//! Compares a table with the proof that [`detach`](super::detach) has left.
//!
//! Attaching is a recovery whose rows are those that the proof does not cover. It makes the slot before it judges, so
//! nothing more is missed while it waits for a person.

use std::{cell::Cell, time::Duration};

use outbox_crds::{Problem, spec::OnGap};
use outbox_model::{Comparison, DeliveredRows, HaltCause, MarkRanges, Proof, Table, TablePrint};

use super::{Leader, scan::set_recovering, table_scans};
use crate::{
    ports::{Clock, ConnectionOf, Environment, ProofStore},
    scan,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// The rows to send, and why only a task may send them. `connection` holds the new slot's snapshot.
pub(super) async fn compare<E: Environment>(
    leader: &Leader<'_, E>,
    connection: &mut ConnectionOf<E>,
    (table, now): (&Table, &TablePrint),
) -> Result<(MarkRanges, Option<HaltCause>), Problem> {
    let Leader { pipeline, clock, store, .. } = *leader;
    let stored = store.read_proof(&table.name).await?.filter(|proof| proof.columns.are_in(table));
    let has_proof = stored.is_some();
    let proof = match stored {
        Some(proof) => proof,
        None => DeliveredRows::new(scan::mark_columns(pipeline, table)?),
    };
    let (columns, position) =
        (proof.columns.clone(), proof.journal_position.filter(|_| now.has_journal()));
    // An application that deletes each event as it writes it leaves the table empty, and no more of a trace than a message.
    let leaves_no_trace = has_proof && proof.is_empty() && position.is_none();
    let (mut comparison, rows, mut reports_at) =
        (Comparison::new(proof), Cell::new(0_u64), clock.now());
    let count = |mark| {
        comparison.add(mark);
        rows.update(|rows| rows + 1);
    };
    let report = |_| {
        if clock.now() >= reports_at {
            reports_at = clock.now() + REPORT_INTERVAL;
            set_recovering(leader, || {
                format!(
                    "comparing {} with the proof of what was delivered; {} rows so far",
                    pipeline.outbox(),
                    rows.get()
                )
            });
        }
        Duration::ZERO
    };
    scan::list_marks::<E>((connection, clock), (table, &columns), count, report).await?;

    // The journal shows a row that came and went, and one that hides among delivered rows.
    let mut finding = None;
    if let Some(position) = position {
        let proof = Proof::SinceDetaching { position, rows: comparison.unproven(true).ranges };
        finding = table_scans::prove(leader, connection, table, &proof).await?;
    }
    let unproven = comparison.unproven(position.is_some() && finding.is_none());
    let halts = pipeline.on_gap_of_table(position.is_some()) == OnGap::Halt;
    let doubt = match unproven.rows {
        0 => (leaves_no_trace && halts).then_some(HaltCause::MessagesUnconfirmed),
        _ if !has_proof || !unproven.are_all_new => Some(HaltCause::RowsUnproven),
        _ => halts.then_some(HaltCause::RowsWrittenMeanwhile),
    };
    Ok((unproven.ranges, finding.or(doubt)))
}
