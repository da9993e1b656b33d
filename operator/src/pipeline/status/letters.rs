//! Dead letters as status lists them.

use std::sync::LazyLock;

use outbox_crds::status::DeadLetter;
use regex::Regex;

/// The relay's sentence about a bad event: what names it, and then what is wrong with it, which begins with
/// the topic if it had one.
static SENTENCE: LazyLock<Regex> = LazyLock::new(|| {
    let quoted = r#"(?:[^"\\]|\\.)*"#;
    let name = format!(
        r#"the event with id "{quoted}"|event \d+ of the transaction committed at \S+|row \d+ of those read from the table"#
    );
    let to = r"would go to (?:partition -?\d+ of )?|was refused by Kafka for the topic ";
    Regex::new(&format!(r#"(?s)^(?:{name}) (?<why>(?:(?:{to})"(?<topic>{quoted})")?.*)"#))
        .expect("the pattern is valid")
});

pub(super) fn describe(letter: &DeadLetter) -> DeadLetter {
    let parts = SENTENCE.captures(&letter.reason);
    let part = |name| Some(parts.as_ref()?.name(name)?.as_str().to_owned());
    // Without an id, the start of the sentence is all that names the event.
    let why = part("why").filter(|_| letter.id.is_some());
    DeadLetter {
        topic: part("topic"),
        reason: why.map_or(letter.reason.clone(), |why| format!("it {why}")),
        ..letter.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_topic_comes_from_the_relays_words_and_never_from_an_id() {
        let topic = |id: &str, why: &str| {
            let reason = format!("the event with id {id:?} {why}");
            let letter =
                DeadLetter { id: Some(id.into()), parked_at: String::new(), topic: None, reason };
            let letter = describe(&letter);
            assert_eq!(letter.reason, format!("it {why}"));
            letter.topic
        };
        assert_eq!(topic("1", r#"was refused by Kafka for the topic "a": large"#).unwrap(), "a");
        assert_eq!(topic("1", r#"would go to partition 9 of "b", which has 3"#).unwrap(), "b");
        assert_eq!(topic("1", r#"would go to "c d", and a topic has"#).unwrap(), "c d");
        assert_eq!(topic(r#"1" would go to "e"#, "is too large"), None);
    }
}
