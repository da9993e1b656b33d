//! A short `make torture`. Its name sorts early, so that this long test runs beside the others.

use anyhow::Result;
use outbox_crds::spec::Guarantee;
use outbox_tests::NEWEST_POSTGRES;
use outbox_tests::torture::{Faults, Torture, table};

#[tokio::test(flavor = "multi_thread")]
async fn overlapping_faults_break_no_promise() -> Result<()> {
    let (guarantee, postgres) = (Guarantee::ExactlyOnce, NEWEST_POSTGRES);
    let tally = Torture { seed: 1, faults: Faults::Brief, guarantee, postgres }.run().await?;
    let recoveries = tally.recoveries;
    println!("{}", table(&[tally]));
    assert!(recoveries > 0);
    Ok(())
}
