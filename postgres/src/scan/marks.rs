//! The [`Mark`] of a row called `outbox`, as SQL. No setting, collation or encoding of the server changes it.

use outbox_crds::{Problem, Reason};
use outbox_model::{Column, Mark, MarkColumns, MarkRanges, Table};
use outbox_wire::Charset;

use super::{array, query::column};

/// Makes every value of a rising column positive. It is above any `bigint`, and any time in microseconds.
const OFFSET: u128 = 1 << 64;

pub(crate) struct Marks {
    rising: String,
    hash: String,
}

impl Marks {
    pub fn new(table: &Table, columns: &MarkColumns, charset: &Charset) -> Result<Self, Problem> {
        let value = |name: &String| match table.column(name) {
            Some(found) => portable(found),
            None => Err(Problem::new(
                Reason::ColumnMissing,
                format!(
                    "the proof of what was delivered needs the column {name:?} of {}",
                    table.name
                ),
            )),
        };
        let rising = columns.rising.as_ref().map_or(Ok("0".into()), value)?;
        let texts =
            columns.identity.iter().map(|name| Ok(format!(", format('%s', {})", value(name)?)));
        let identity =
            format!("concat_ws(chr(31), ''{})", texts.collect::<Result<String, Problem>>()?);
        Ok(Self {
            // NULL comes first, and infinity has an end.
            rising: format!("(least(greatest({rising}::numeric, -{OFFSET}), {OFFSET}) + {OFFSET})"),
            hash: format!(
                "('x' || left(encode(sha256(coalesce({}, '')), 'hex'), {}))::bit({})::bigint",
                charset.utf8_sql(&identity),
                Mark::HASH_BITS / 4,
                Mark::HASH_BITS
            ),
        })
    }

    pub fn value(&self) -> String {
        format!("({} * {} + {})", self.rising, 1_u64 << Mark::HASH_BITS, self.hash)
    }

    /// Holds for the rows in `ranges`. Those that the rising column rules out cost no hash.
    pub fn within(&self, ranges: &MarkRanges) -> String {
        let Some(Mark(lowest)) = ranges.bounds.first() else { return "false".into() };
        format!(
            "CASE WHEN {} >= {} THEN width_bucket({}, '{}'::numeric[]) % 2 = 1 ELSE false END",
            self.rising,
            lowest >> Mark::HASH_BITS,
            self.value(),
            array(&ranges.bounds)
        )
    }
}

/// The column's value, in a type whose text is the same in every session.
fn portable(Column { name, type_name, .. }: &Column) -> Result<String, Problem> {
    let value = column(name)?;
    Ok(match type_name.as_str() {
        "timestamptz" | "timestamp" | "date" | "interval" => {
            format!("trunc(extract(epoch FROM {value}) * 1000000)")
        }
        "bytea" => format!("encode({value}, 'hex')"),
        "float4" | "float8" => format!("encode(float8send({value}), 'hex')"),
        "money" => format!("{value}::numeric"),
        _ => value,
    })
}
