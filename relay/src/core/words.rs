//! Counts as messages give them.

pub fn events(count: u64) -> String {
    if count == 1 { "1 event".into() } else { format!("{count} events") }
}
