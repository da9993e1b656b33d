//! What holds for every record, whichever mapping makes it.

/// Carries the event's id. Nothing overrides it.
pub const ID_HEADER: &str = "id";

/// Marks a record that a recovery or a task may have repeated.
pub const RESEND_HEADER: &str = "outbox-resend";

/// Kafka's limit on the name of a topic.
const MAX_TOPIC_BYTES: usize = 249;

/// The error completes a sentence about the event.
pub fn valid_topic(name: &[u8]) -> Result<&str, String> {
    let legal = name.len() <= MAX_TOPIC_BYTES
        && !matches!(name, b"" | b"." | b"..")
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    str::from_utf8(name).ok().filter(|_| legal).ok_or_else(|| {
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_TOPIC_BYTES)]);
        format!("would go to {name:?}, and a topic has 1 to {MAX_TOPIC_BYTES} of a-z, A-Z, 0-9, ., _ and -")
    })
}
