//! Our own words about an event, in a database whose encoding may lack some of their characters.

use outbox_wire::{Result, Session, SqlState};

/// `text`, or else the same with `?` for all that is not ASCII. No transaction may be open.
pub(super) async fn storable(session: &Session, text: &str) -> Result<String> {
    if text.is_ascii() {
        return Ok(text.into());
    }
    match session.execute("SELECT $1::text", &[&text]).await {
        Err(error) if error.is(SqlState::UNTRANSLATABLE_CHARACTER) => {
            Ok(text.replace(|character: char| !character.is_ascii(), "?"))
        }
        stored => stored.map(|_| text.into()),
    }
}

/// SQL for the start of the expression `text`. In `SQL_ASCII`, `left` alone could end within a character.
pub(super) fn start_of(text: &str) -> String {
    format!(
        r"CASE WHEN length({text}) > 1024 THEN regexp_replace(left({text}, 1024), '[^\x01-\x7f]+$', '') ELSE {text} END"
    )
}
