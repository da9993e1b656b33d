//! Lists the mark of every row of a table, a few stretches at a time and in no order.

use std::{collections::VecDeque, time::Duration};

use outbox_crds::{Pipeline, Problem};
use outbox_model::{Mark, MarkColumns, OrderValue, ScanColumns, Selection, Table};
use outbox_wire::{Error, Result};

use super::met_lock;
use crate::ports::{Clock, Environment, TableReader};

const LOCK_PAUSE: Duration = Duration::from_secs(1);
/// After this many pauses in a row, the lock is reported.
const MAX_LOCK_PAUSES: u32 = 5;

pub(crate) fn mark_columns(
    pipeline: &Pipeline,
    table: &Table,
) -> std::result::Result<MarkColumns, Problem> {
    let id = outbox_records::id_columns(&pipeline.spec.record, table)?;
    Ok(MarkColumns::new(&id, &ScanColumns::new(pipeline, table)?))
}

/// `between` is called after each step with how long that took, and gives how long to rest.
pub(crate) async fn list_marks<E: Environment>(
    (reader, clock): (&mut impl TableReader, &E::Clock),
    (table, columns): (&Table, &MarkColumns),
    mut each: impl FnMut(Mark),
    mut between: impl FnMut(Duration) -> Duration,
) -> Result<()> {
    reader.open_scan(table, Selection::Marks(columns)).await?;
    let (mut unlisted, mut pauses) = (VecDeque::new(), 0);
    loop {
        let began = clock.now();
        let step = async {
            if unlisted.is_empty() {
                return Ok(reader.locate().await?.map(|found| unlisted.extend(found)));
            }
            let listing =
                reader.list(unlisted.make_contiguous(), E::SCAN_SIZES.listing_rows).await?;
            unlisted.drain(..listing.stretches);
            for row in listing.rows {
                let OrderValue::Text(mark) = row.rank.value else {
                    return Err(Error::protocol("a row has no mark"));
                };
                each(mark.parse().map_err(Error::protocol)?);
            }
            Ok(Some(()))
        };
        let rest = match step.await {
            Ok(None) => return Ok(()),
            Ok(Some(())) => {
                pauses = 0;
                between(clock.now() - began)
            }
            Err(error) if met_lock(&error) && pauses < MAX_LOCK_PAUSES => {
                pauses += 1;
                LOCK_PAUSE
            }
            Err(error) => return Err(error.during(format_args!("could not read {}", table.name))),
        };
        clock.yield_now().await;
        clock.wake_at(Some(clock.now() + rest)).await;
    }
}
