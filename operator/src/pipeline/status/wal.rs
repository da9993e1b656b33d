//! The slot's figures as bounds that hold still under load.

use outbox_crds::status::WalStatus;
use outbox_postgres::figures::SlotFigures;

const LEAST: i64 = 16 << 20;

pub(super) fn bounds(slot: SlotFigures, before: Option<WalStatus>) -> WalStatus {
    WalStatus {
        lag_bytes_at_most: bound(slot.lag_bytes, before.map(|wal| wal.lag_bytes_at_most)),
        retained_bytes_at_most: bound(
            slot.retained_bytes,
            before.map(|wal| wal.retained_bytes_at_most),
        ),
    }
}

fn bound(bytes: i64, before: Option<i64>) -> i64 {
    let least = bytes.max(LEAST).unsigned_abs().next_power_of_two();
    let holds = |before: &i64| (before / 8..=*before).contains(&bytes);
    before.filter(holds).unwrap_or(i64::try_from(least).unwrap_or(i64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_always_holds_and_ignores_a_sawtooth() {
        let mut last = None;
        let bounds = [0, 15, 40, 9, 64, 12, 65, 15, 0].map(|mebibytes| {
            let next = bound(mebibytes << 20, last);
            last = Some(next);
            next >> 20
        });
        assert_eq!(bounds, [16, 16, 64, 64, 64, 64, 128, 16, 16]);
        assert_eq!(bound(i64::MAX, None), i64::MAX);
    }
}
