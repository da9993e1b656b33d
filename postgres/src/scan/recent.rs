//! A few of the rows that were stored last, which takes no index and no time column.

use outbox_model::Table;
use outbox_wire::{Frame, RawConnection, Result};

use super::{Leaf, Statements, query::column, statements::in_blocks};

/// How many of a leaf's last blocks are read.
const BLOCKS: u32 = 64;
/// No more rows are kept once they take this much.
const MAX_BYTES: usize = 32 << 20;

/// Up to `most` `DataRow` messages with the columns that the stream carries, from the end of the newest leaves.
pub async fn recent_rows(
    connection: &mut RawConnection,
    table: &Table,
    most: usize,
) -> Result<Vec<Frame>> {
    let columns =
        table.streamed().map(|it| column(&it.name)).collect::<std::result::Result<Vec<_>, _>>();
    let (columns, name) = (columns?.join(", "), table.name.to_string());
    let (mut statements, mut rows, mut bytes) = (Statements::new(connection, false), Vec::new(), 0);
    for mut leaf in Leaf::all(&mut statements, &name, "", None).await?.into_iter().rev() {
        if leaf.blocks == 0 || rows.len() >= most {
            continue;
        }
        let blocks = in_blocks("outbox", &(leaf.blocks.saturating_sub(BLOCKS)..leaf.blocks));
        let last = format!("{blocks} ORDER BY outbox.ctid DESC LIMIT {}", most - rows.len());
        let query = leaf.select(&mut statements, &name, &columns, &last).await?;
        let keep = |_, row: Frame| {
            bytes += row.body().len();
            rows.extend((bytes <= MAX_BYTES).then_some(row));
            Ok(())
        };
        statements.by_place(&[query], keep).await?;
    }
    Ok(rows)
}
