//! Asks for rows by their places. The server reads a range of them at less cost than a list.

use outbox_model::Place;

/// A shorter run is not worth a statement of its own.
const MIN_RANGE_ROWS: usize = 256;
/// Nothing tells whether a block has more rows after the last one wanted. After this many, the rest cost little.
const MIN_BLOCK_ROWS: u16 = 8;

/// Conditions on `outbox` that together take `places`, which are sorted and of one leaf, and few other rows.
pub(super) fn conditions(places: &[Place]) -> Vec<String> {
    let (mut conditions, mut scattered) = (Vec::new(), Vec::new());
    for run in places.chunk_by(adjoins) {
        match run {
            [first, .., last] if run.len() >= MIN_RANGE_ROWS => conditions.push(format!(
                "outbox.ctid >= '{}' AND outbox.ctid <= '{}'",
                tid(first),
                tid(last)
            )),
            _ => scattered.extend(run.iter().map(|place| format!("\"{}\"", tid(place)))),
        }
    }
    if !scattered.is_empty() {
        conditions.push(format!("outbox.ctid = ANY ('{}')", super::array(scattered)));
    }
    conditions
}

fn adjoins(one: &Place, next: &Place) -> bool {
    match next.block - one.block {
        0 => next.item - one.item == 1,
        1 => next.item == 1 && one.item >= MIN_BLOCK_ROWS,
        _ => false,
    }
}

fn tid(Place { block, item, .. }: &Place) -> String {
    format!("({block},{item})")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(blocks: std::ops::Range<u32>, items: u16) -> impl Iterator<Item = Place> {
        blocks.flat_map(move |block| (1..=items).map(move |item| Place { leaf: 1, block, item }))
    }

    #[test]
    fn a_long_run_is_a_range_and_the_rest_are_listed() {
        let wanted =
            Vec::from_iter(places(0..1, 1).chain(places(5..15, 30)).chain(places(16..17, 2)));
        assert_eq!(
            conditions(&wanted),
            [
                "outbox.ctid >= '(5,1)' AND outbox.ctid <= '(14,30)'",
                r#"outbox.ctid = ANY ('{"(0,1)","(16,1)","(16,2)"}')"#
            ]
        );
    }

    #[test]
    fn the_first_row_of_each_block_is_no_run() {
        let conditions = conditions(&Vec::from_iter(places(0..1000, 1)));
        assert!(matches!(&conditions[..], [list] if list.contains("ANY")));
    }
}
