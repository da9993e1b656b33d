//! The port that reads the table. Rows are stored in the order of their inserts, and ranked by their commits.

use outbox_engine::ports::TableReader;
use outbox_model::{
    Layout, ListedRow, Listing, OrderValue, Place, Rank, RecoveryScope, Selection, Stretch, Table,
    verify::RowStamp,
};
use outbox_wire::{Error, Frame, Result, SqlState};

use super::{proofs::mark, replication::Replication};
use crate::{
    application::{Detour, Event},
    kafka::Source,
    postgres::{Postgres, is_visible, leaf_of},
};

const LEAF: u32 = 1;
const STRETCH_BLOCKS: usize = 5;

pub struct OpenScan {
    table: u32,
    rows: Rows,
    file: u32,
    is_located: bool,
}

enum Rows {
    Recovery(RecoveryScope),
    /// With the task's id.
    Replay(i64),
    Marks,
}

/// Each rewrite swaps the rows of every two blocks.
fn place(event: &Event, file: u32) -> Place {
    Place { leaf: LEAF, block: event.id as u32 ^ (file % 2), item: 1 }
}

impl Replication {
    /// Runs `read` on the rows of the open scan, as its statement would see them.
    async fn select<T>(&self, read: impl FnOnce(Vec<(Place, Event)>, &Postgres) -> T) -> Result<T> {
        let (world, scan) = (&self.around.world, self.scan.as_ref().expect("a scan is open"));
        let statement = |postgres: &mut Postgres| {
            if world.run.now() < postgres.locked_until {
                return Err(Error::server(SqlState::LOCK_NOT_AVAILABLE, "lock timeout"));
            } else if postgres.tenant(scan.table).is_revoked {
                return Err(Error::server(SqlState::INSUFFICIENT_PRIVILEGE, "permission denied"));
            } else if !postgres.tenant(scan.table).exists {
                return Err(Error::server(SqlState::UNDEFINED_TABLE, "it was dropped"));
            } else if postgres.file() != scan.file {
                world.run.cover("a scan finds the table rewritten");
                return Err(Error::server(SqlState::UNDEFINED_TABLE, "it was rewritten"));
            }
            let visible = || {
                postgres
                    .events
                    .iter()
                    .filter(|row| !row.is_message() && postgres.sees(row))
                    .copied()
                    .collect()
            };
            let mut rows: Vec<Event> = self.snapshot.clone().unwrap_or_else(visible);
            rows.retain(|row| !row.is_deleted && row.table() == scan.table);
            match &scan.rows {
                Rows::Replay(task) => {
                    let asked = world.replays.borrow().get(task).cloned().unwrap_or_default();
                    rows.retain(|row| asked.contains(&row.id));
                }
                Rows::Marks => {}
                Rows::Recovery(RecoveryScope { since, until, joined, only, .. }) => {
                    rows.retain(|row| only.as_ref().is_none_or(|only| only.contains(mark(row))));
                    let covers =
                        since.as_ref().map(|since| is_visible(since, world.setup.has_tx_column));
                    rows.retain(|row| until.sees(row.xid));
                    rows.retain(|row| match (&covers, row.detour) {
                        (None, _) => true,
                        // It may have been written at any time before it was attached.
                        (Some(_), Some(Detour::Attached)) => joined.contains(&leaf_of(row)),
                        (Some(covers), _) => !covers(row.xid),
                    });
                }
            }
            Ok(read(rows.into_iter().map(|row| (place(&row, scan.file), row)).collect(), postgres))
        };
        self.connection.call(statement).await?
    }
}

impl TableReader for Replication {
    async fn open_scan(&mut self, table: &Table, selection: Selection<'_>) -> Result<Layout> {
        let file = self
            .connection
            .call(|postgres| postgres.tenant(table.oid).exists.then(|| postgres.file()));
        let file = file
            .await?
            .ok_or_else(|| Error::server(SqlState::UNDEFINED_TABLE, "it was dropped"))?;
        let rows = match selection {
            Selection::Replay(_, to) => Rows::Replay(to.as_microsecond()),
            Selection::Whole => unreachable!("nothing is verified"),
            Selection::Marks(_) => Rows::Marks,
            Selection::Recovery(scope, _) => {
                self.around.host.source.set(Source::Scan(self.around.world.audit.borrow().era));
                if self.snapshot.is_none() {
                    self.around.world.run.cover("a recovery goes on from its cursor");
                }
                Rows::Recovery(scope.clone())
            }
        };
        self.scan = Some(OpenScan { table: table.oid, rows, file, is_located: false });
        Ok(Layout { order: "commit".into(), files: [(LEAF, file)].into() })
    }

    async fn locate(&mut self) -> Result<Option<Vec<Stretch>>> {
        let blocks = self.select(|_, postgres| postgres.events.len() as u32 + 1).await?;
        let stretch = |start| Stretch { leaf: LEAF, blocks: start..start + STRETCH_BLOCKS as u32 };
        let scan = self.scan.as_mut().expect("a scan is open");
        let is_first = !std::mem::replace(&mut scan.is_located, true);
        Ok(is_first.then(|| (0..blocks).step_by(STRETCH_BLOCKS).map(stretch).collect()))
    }

    async fn list(&mut self, stretches: &[Stretch], enough: usize) -> Result<Listing> {
        let has_journal = self.around.world.setup.has_journal;
        let gives_marks = matches!(self.scan, Some(OpenScan { rows: Rows::Marks, .. }));
        self.select(|rows, _| {
            let mut listing = Listing::default();
            for Stretch { blocks, .. } in stretches {
                let here = rows.iter().filter(|(place, _)| blocks.contains(&place.block));
                listing.rows.extend(here.map(|(place, row)| {
                    let commit = row.commit().filter(|_| has_journal).unwrap_or_default().0;
                    // Rows of several keys tie, and those of one key never do.
                    let value = match gives_marks {
                        true => OrderValue::Text(mark(row).to_string().into()),
                        false => OrderValue::Integer(row.turn as i64),
                    };
                    ListedRow {
                        rank: Rank { commit, committed_at: 0, value },
                        place: *place,
                        writer: row.xid as u32,
                    }
                }));
                listing.stretches += 1;
                if listing.rows.len() >= enough {
                    break;
                }
            }
            listing
        })
        .await
    }

    async fn read(&mut self, _: &Stretch, _: impl FnMut(RowStamp, Frame)) -> Result<()> {
        unreachable!("nothing is verified")
    }

    async fn fetch(
        &mut self,
        places: &[Place],
        mut each: impl FnMut(Place, u32, Frame),
    ) -> Result<()> {
        for (place, row) in self.select(|rows, _| rows).await? {
            if places.contains(&place) {
                each(place, row.xid as u32, row.data_row());
            }
        }
        Ok(())
    }
}
