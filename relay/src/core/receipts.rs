//! What Kafka has acknowledged, record by record, until the caller takes it to be counted.

/// The upper bounds of the latency histogram, in seconds.
const BOUNDS: [f64; 15] =
    [0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    pub ticket: usize,
    /// Of key, value and headers.
    pub bytes: usize,
    /// In Unix milliseconds. A row that is read from the table has no commit time.
    pub committed: Option<i64>,
}

#[derive(Default)]
pub struct Receipts {
    list: Vec<Receipt>,
    /// Those after this many are in a Kafka transaction that has not committed.
    settled: usize,
    /// The earliest commit time among the latter.
    oldest: Option<i64>,
}

impl Receipts {
    pub fn add(&mut self, receipt: Receipt) {
        self.list.push(receipt);
        self.oldest = self.oldest.into_iter().chain(receipt.committed).min();
    }

    pub fn settle(&mut self) {
        (self.settled, self.oldest) = (self.list.len(), None);
    }

    /// Forgets those that are not settled.
    pub fn void(&mut self) {
        self.list.truncate(self.settled);
        self.oldest = None;
    }

    pub fn oldest_unsettled(&self) -> Option<i64> {
        self.oldest
    }

    pub fn take_settled(&mut self) -> impl ExactSizeIterator<Item = Receipt> {
        self.list.drain(..std::mem::take(&mut self.settled))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub events: u64,
    pub bytes: u64,
    /// The sum of all latencies.
    pub seconds: f64,
    counts: [u64; BOUNDS.len() + 1],
}

impl Tally {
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
