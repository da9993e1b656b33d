//! What Kafka has acknowledged, record by record, until the caller takes it to be counted.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    pub sequence: usize,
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
