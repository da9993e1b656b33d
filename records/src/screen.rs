//! Values that would reach Kafka as something other than what the application meant.

use outbox_crds::{Problem, Reason};
use outbox_model::{Row, StreamColumn, Table};

/// Fails if the payload is in a large object, which logical decoding does not carry. `lo` is a domain over `oid`.
pub(crate) fn refuse_large_object(table: &Table, payload: &str) -> Result<(), Problem> {
    if table.type_of(payload) != Some("oid") {
        return Ok(());
    }
    let cause = format!(
        "the payload's column {payload:?} is of type oid, so it holds the number of a large object and not its content"
    );
    Err(Problem::new(Reason::ColumnUnsupported, cause).with_remedy(
        "Have the application write text or bytea (in JPA, with no @Lob), and convert the column with lo_get. \
         If the number is the payload, make the column a bigint.",
    ))
}

/// Checks rows of one shape, in the columns that a record is made of.
pub(crate) struct Screen {
    used: Vec<(usize, String)>,
    /// The payload's column, if it was of type `oid` when the rows were written.
    large_object: Option<(usize, String)>,
}

impl Screen {
    pub fn new(
        columns: &[StreamColumn],
        table: Option<&Table>,
        used: &[&str],
        payload: &str,
    ) -> Result<Self, Problem> {
        table.map_or(Ok(()), |table| refuse_large_object(table, payload))?;
        let place = |(index, column): (usize, &StreamColumn)| (index, column.name.clone());
        let all = || columns.iter().enumerate();
        Ok(Self {
            used: all().filter(|(_, it)| used.contains(&&*it.name)).map(place).collect(),
            large_object: all()
                .find(|(_, it)| it.name == payload && it.type_name == "oid")
                .map(place),
        })
    }

    /// An error completes a sentence about the event.
    pub fn check(&self, row: Row<'_>) -> Result<(), String> {
        if let Some((index, name)) = &self.large_object
            && row.text(*index).is_some()
        {
            return Err(format!(
                "has the number of a large object in {name:?}, and not its content"
            ));
        }
        let is_garbled = |index| row.text(index).is_some_and(|text| str::from_utf8(text).is_err());
        match self.used.iter().find(|(index, _)| is_garbled(*index)) {
            Some((_, name)) => Err(format!("has a byte in {name:?} that cannot be read as UTF-8")),
            None => Ok(()),
        }
    }
}
