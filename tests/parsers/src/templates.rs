//! Templates, and the other short texts of a resource or a row. Each reads back as it is written.

use std::fmt::{Debug, Display};

use outbox_crds::{Duration, TableName};
use outbox_model::{Lsn, Snapshot};
use outbox_records::Template;

use crate::{Parser, texts};

pub const PARSER: Parser =
    Parser { name: "templates", examples, read, memory: |input| 1024 + 128 * input.len() };

fn examples() -> Vec<Vec<u8>> {
    texts(&["events.$(type)", "a$b.$(é)$$(x)$", "$(a)$(b)", "90m", "s.t", "1F/A0", "10:20:10,14"])
}

fn read(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let literal = Template::parse(&text.replace('$', "$$")).unwrap();
    assert_eq!(literal.columns().next(), None);
    reads_back(&text, str::parse::<Duration>);
    reads_back(&text, str::parse::<Lsn>);
    reads_back(&text, str::parse::<Snapshot>);
    let _ = TableName::parse(&text);
    reads_back(&text, Template::parse)
}

fn reads_back<T: Debug + Display + PartialEq>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> bool {
    parse(text).map(|value| assert_eq!(parse(&value.to_string()), Ok(value))).is_ok()
}
