//! Counts what Kafka has acknowledged.

use crate::kafka::Receipt;

/// The upper bounds of the latency histogram, in seconds.
const BOUNDS: [f64; 15] =
    [0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

#[derive(Clone, Copy, Debug, Default)]
pub struct Deliveries {
    pub events: u64,
    pub bytes: u64,
    /// The sum of all latencies.
    pub seconds: f64,
    counts: [u64; BOUNDS.len() + 1],
}

impl Deliveries {
    pub fn add(&mut self, receipt: &Receipt, latency: Option<f64>) {
        self.events += 1;
        self.bytes += receipt.bytes as u64;
        if let Some(seconds) = latency {
            self.seconds += seconds;
            self.counts[BOUNDS.partition_point(|bound| *bound < seconds)] += 1;
        }
    }

    /// Each upper bound, with the number of latencies that lie between the one before and it.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        BOUNDS.into_iter().chain([f64::INFINITY]).zip(self.counts)
    }
}
