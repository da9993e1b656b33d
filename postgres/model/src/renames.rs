//! Finds what the columns of an earlier row are called now. The stream gives each row with the names of its own time.

use crate::{Column, StreamColumn, Table};

impl StreamColumn {
    /// `earlier` under the names that `table` gives them now, or `None` if none is known to be renamed.
    ///
    /// Columns keep their order, and a new one comes last. So between two that have kept their names, those with
    /// unknown names are the table's, one for one, unless one was dropped there.
    pub fn renamed(earlier: &[Self], table: &Table) -> Option<Vec<Self>> {
        let now = Vec::from_iter(table.streamed());
        let (mut renamed, mut from) = (earlier.to_vec(), 0);
        for run in renamed.split_inclusive_mut(|then| now.iter().any(|it| it.name == then.name)) {
            let kept = run.last().and_then(|then| now.iter().position(|it| it.name == then.name));
            let unknown = run.len() - usize::from(kept.is_some());
            let candidates = now.get(from..kept.unwrap_or(now.len()))?;
            let first = from.checked_sub(1).map_or(0, |before| now[before].number) + 1;
            for (then, column) in run[..unknown].iter_mut().zip(candidates) {
                let is_sure = (kept.is_some() && candidates.len() == unknown)
                    || has_none_dropped(table, first, column);
                if is_sure && earlier.iter().all(|other| other.name != column.name) {
                    then.name.clone_from(&column.name);
                }
            }
            from = kept.map_or(from, |kept| kept + 1);
        }
        (renamed != earlier).then_some(renamed)
    }
}

/// Whether the table still has every column from the number `first` up to `column`.
fn has_none_dropped(table: &Table, first: i16, column: &Column) -> bool {
    (first..column.number).all(|number| table.columns.iter().any(|it| it.number == number))
}

#[cfg(test)]
mod tests {
    use outbox_crds::TableName;

    use super::*;

    /// Each letter is a column, and `-` one that was dropped.
    fn renamed(earlier: &str, now: &str) -> Option<String> {
        let mut table = Table::named(1, TableName::parse("t").unwrap());
        for (name, number) in now.chars().zip(1..).filter(|(name, _)| *name != '-') {
            table.columns.push(Column { name: name.into(), number, ..Column::default() });
        }
        let column =
            |name: char| StreamColumn { name: name.into(), type_name: "text".into(), modifier: -1 };
        let found = StreamColumn::renamed(&Vec::from_iter(earlier.chars().map(column)), &table)?;
        Some(found.into_iter().map(|column| column.name).collect())
    }

    #[test]
    fn a_column_is_followed_by_its_place() {
        for (earlier, now, wanted) in [
            ("abc", "aXc", "aXc"),
            ("abc", "XYZ", "XYZ"),
            ("abc", "abXd", "abX"),
            ("abc", "a-Xc", "aXc"),
            ("abcd", "a-cX", "abcX"),
        ] {
            assert_eq!(renamed(earlier, now).as_deref(), Some(wanted), "{earlier} {now}");
        }
    }

    #[test]
    fn a_new_column_is_never_taken_for_a_dropped_one() {
        for (earlier, now) in [("abc", "abc"), ("ab", "a-X"), ("abcd", "a-Xd"), ("abc", "cba")] {
            assert_eq!(renamed(earlier, now), None, "{earlier} {now}");
        }
    }
}
