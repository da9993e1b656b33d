//! Runs statements so that the locks of each are gone before the next, also inside a snapshot that is held.

use std::{ops::Range, time::Duration};

use outbox_crds::Reason;
use outbox_wire::{
    Charset, Error, Frame, RawConnection, Result, Session, SqlState,
    pgoutput::{self, Encoding},
};
use serde::de::DeserializeOwned;

use crate::xid::NEXT_XID;

/// Runs one statement, and keeps none of its locks or settings.
pub(crate) trait Ask {
    /// The value of `expression`, under the `SET LOCAL` commands in `settings`.
    async fn ask<T: DeserializeOwned>(&mut self, settings: &str, expression: &str) -> Result<T>;
}

/// A transaction must be open.
impl Ask for &Session {
    async fn ask<T: DeserializeOwned>(&mut self, settings: &str, expression: &str) -> Result<T> {
        self.batch(&format!("{BEGIN_STEP} {settings}")).await?;
        let value = self.value(expression, &[]).await?;
        self.batch(UNDO_STEP).await.map(|()| value)
    }
}

const BEGIN_STEP: &str = "SAVEPOINT step;";
const UNDO_STEP: &str = "ROLLBACK TO step; RELEASE step;";
/// An index would be read anew for each stretch.
const BY_PLACE: &str = "SET LOCAL enable_tidscan = on; SET LOCAL enable_seqscan = off;
    SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off;";

/// A query by `ctid`. That means something only as long as the relation keeps its file.
pub(super) struct ByPlace {
    pub query: String,
    /// The relation, as a `regclass`.
    pub relation: String,
    pub file: u32,
}

pub struct Statements<'c> {
    pub(crate) connection: &'c mut RawConnection,
    /// A transaction is open, and its snapshot is to be kept.
    pub(crate) holds_snapshot: bool,
    /// A statement that sends nothing for this long is taken for dead.
    pub(crate) silence: Duration,
}

impl<'c> Statements<'c> {
    pub fn new(connection: &'c mut RawConnection, holds_snapshot: bool) -> Self {
        Self { connection, holds_snapshot, silence: Duration::from_secs(30) }
    }

    async fn run(
        &mut self,
        steps: impl Iterator<Item = String>,
        each: impl FnMut(usize, Frame) -> Result<()>,
    ) -> Result<()> {
        let (begin, undo) =
            if self.holds_snapshot { (BEGIN_STEP, UNDO_STEP) } else { ("BEGIN;", "ROLLBACK;") };
        let all = String::from_iter(steps.map(|step| format!("{begin} {step}; {undo}")));
        let outcome = self.connection.query(&all, self.silence, each).await;
        let is_alive = |error: &Error| error.problem.reason != Reason::DatabaseUnreachable;
        if outcome.as_ref().is_err_and(is_alive) {
            // If this fails, so does the next statement.
            let _ = self.connection.run(undo).await;
        }
        outcome
    }

    /// Gives each row to `each`, with the index of its query. Returns a transaction id above that of every row.
    pub(super) async fn by_place(
        &mut self,
        queries: &[ByPlace],
        mut each: impl FnMut(usize, Frame) -> Result<()>,
    ) -> Result<u64> {
        let charset = self.connection.charset().await?;
        // The server has converted all of the statements before it runs the first.
        let encoding = match charset {
            Charset::Converted => String::new(),
            _ => format!("SET LOCAL client_encoding = '{}';", charset.client_encoding()),
        };
        let steps = queries.iter().map(|ByPlace { query, relation, file }| {
            format!(
                "{BY_PLACE} {encoding} {query}; SELECT pg_relation_filenode({relation}) = {file}, {NEXT_XID}"
            )
        });
        let (mut is_unmoved, mut next_xid, mut cells) = (true, 0, Cells::default());
        let sort = |result: usize, frame: Frame| {
            if result.is_multiple_of(2) {
                return each(result / 2, charset.decode_frame(frame));
            }
            let [has_file, next] = cells.last(&frame)?;
            (is_unmoved, next_xid) = (is_unmoved && has_file == Some("t"), number(next)?);
            Ok(())
        };
        self.run(steps, sort).await?;
        if is_unmoved { Ok(next_xid) } else { Err(rewritten()) }
    }
}

impl Ask for Statements<'_> {
    async fn ask<T: DeserializeOwned>(&mut self, settings: &str, expression: &str) -> Result<T> {
        let mut json = String::new();
        let step = format!("{settings} SELECT to_json(({expression}))");
        let keep = |_, frame: Frame| {
            let [text] = Cells::default().last(&frame)?;
            json = text.unwrap_or("null").into();
            Ok(())
        };
        self.run([step].into_iter(), keep).await?;
        serde_json::from_str(&json).map_err(Error::misshapen)
    }
}

/// Has the code that the server gives for a leaf which is gone, since the remedy is the same.
pub(super) fn rewritten() -> Error {
    Error::new(Reason::DatabaseBusy, "the table was rewritten while it was read")
        .with_code(SqlState::UNDEFINED_TABLE)
}

/// Splits rows, with no allocation for each.
#[derive(Default)]
pub(super) struct Cells(Vec<Option<Range<usize>>>);

impl Cells {
    /// The last `N` values of `row`, each as far as it is UTF-8.
    pub fn last<'f, const N: usize>(&mut self, row: &'f Frame) -> Result<[Option<&'f str>; N]> {
        let is_whole = pgoutput::split(Encoding::DataRow, row.body(), &mut self.0);
        let cells = self.0.last_chunk::<N>().filter(|_| is_whole);
        let cells = cells.ok_or_else(|| Error::protocol("a malformed row"))?;
        let text = |bytes: &'f [u8]| {
            str::from_utf8(bytes)
                .unwrap_or_else(|_| bytes.utf8_chunks().next().map_or("", |it| it.valid()))
        };
        Ok(cells.clone().map(|cell| row.body().get(cell?).map(text)))
    }
}

pub(super) fn number<T: std::str::FromStr>(text: Option<&str>) -> Result<T> {
    text.and_then(|text| text.parse().ok()).ok_or_else(|| Error::protocol("a value is no number"))
}

/// Holds for a row called `row` in these blocks.
pub(super) fn in_blocks(row: &str, blocks: &Range<u32>) -> String {
    format!("{row}.ctid >= '({},0)' AND {row}.ctid < '({},0)'", blocks.start, blocks.end)
}
