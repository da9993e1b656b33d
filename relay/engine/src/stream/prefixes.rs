//! Which logical messages are events.

use outbox_crds::{Pattern, Pipeline};
use outbox_model::Lsn;

pub(super) struct Prefixes {
    present: Vec<Pattern>,
    /// Those that have left the list, and the position up to which their messages are still events.
    former: Option<(Vec<Pattern>, Lsn)>,
    /// Differs between two streams that number the events of a transaction in different ways.
    pub hash: u32,
}

impl Prefixes {
    pub fn of(pipeline: &Pipeline) -> Self {
        let outbox = &pipeline.spec.outbox;
        // A list of tables gives no insert a lower number than one table does, so that change needs no other hash.
        let lists = outbox.message_prefixes.iter().flatten().map(|it| format!("\0{it}\0"));
        let text = String::from_iter(outbox.message_prefix.clone().into_iter().chain(lists));
        let hash = if text.is_empty() { 0 } else { murmur2::murmur2(text.as_bytes(), 1) };
        Self { present: pipeline.message_prefixes(), former: None, hash }
    }

    pub fn keep_until(&mut self, earlier: impl Iterator<Item = Pattern>, end: Lsn) {
        let former = Vec::from_iter(earlier.filter(|pattern| !self.present.contains(pattern)));
        self.former = (!former.is_empty()).then_some((former, end));
    }

    /// The former ones that hold for the transaction which commits at `commit`.
    pub fn former(&self, commit: Lsn) -> &[Pattern] {
        self.former.as_ref().filter(|(_, end)| commit < *end).map_or(&[], |(patterns, _)| patterns)
    }

    pub fn matches(&self, prefix: &[u8], commit: Lsn) -> bool {
        self.present.iter().chain(self.former(commit)).any(|pattern| pattern.matches(prefix))
    }
}
