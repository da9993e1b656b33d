//! A short `make torture`. Its name sorts early, so that this longest test runs beside the others.

use anyhow::Result;
use outbox_crds::spec::Guarantee;
use outbox_tests::{NEWEST_POSTGRES, torture::Torture};

/// Twenty faults are one of each kind.
#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_fault_in_overlapping_rounds_breaks_no_promise() -> Result<()> {
    let (guarantee, postgres) = (Guarantee::ExactlyOnce, NEWEST_POSTGRES);
    let tally = Torture { seed: 1, faults: 20, guarantee, postgres }.run().await?;
    assert!(tally.recoveries > 0, "{tally:?}");
    Ok(())
}
