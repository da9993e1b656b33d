//! How far the relay is behind, as bounds that hold still under load.

use jiff::Timestamp;
use outbox_crds::status::{PipelineStatus, WalStatus};
use outbox_model::PipelineState;
use outbox_postgres::stats::SlotStats;

const LEAST: i64 = 16 << 20;

pub(super) fn wal(slot: SlotStats, before: Option<WalStatus>) -> WalStatus {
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

/// The report of a relay that is gone counts too, since nothing was delivered after it.
pub(super) fn undelivered_since(
    row: &PipelineState,
    before: Option<Timestamp>,
) -> Option<Timestamp> {
    // Until the first slot, rows of any age may be waiting.
    let report = row.report.as_ref().filter(|_| row.progress.delivered.is_some())?;
    let since = Timestamp::from_second(report.undelivered_since?.div_euclid(1000)).ok()?;
    let flows = row.fresh_report().is_some_and(|report| report.activity.flowing);
    time_bound(since, row.read_at()?, flows, before)
}

fn time_bound(
    since: Timestamp,
    now: Timestamp,
    flows: bool,
    before: Option<Timestamp>,
) -> Option<Timestamp> {
    let lag = now.duration_since(since);
    let holds = |before: &Timestamp| *before <= since && since.duration_since(*before) <= lag;
    (!flows || lag >= PipelineStatus::NOTABLE_LAG).then(|| before.filter(holds).unwrap_or(since))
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

    #[test]
    fn a_time_shows_once_it_matters_and_moves_when_it_doubles_the_lag() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut last = None;
        for (since, now, flows, expected) in [
            (90, 100, true, None),
            (100, 140, true, Some(100)),
            (140, 180, true, Some(100)),
            (150, 190, true, Some(150)),
            (195, 200, true, None),
            (200, 205, false, Some(200)),
            (170, 210, false, Some(170)),
        ] {
            last = time_bound(at(since), at(now), flows, last);
            assert_eq!(last, expected.map(at), "at {now}");
        }
    }
}
