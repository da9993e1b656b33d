//! Java's regular expressions and replacements in `record.debezium`, which the operator reads for every
//! tenant. The input is an expression, a replacement and a route, a line each.

use std::collections::BTreeMap;

use outbox_debezium::Mapping;

use crate::{Parser, texts};

/// A short expression can repeat much, as far as the mapping's budget.
pub const PARSER: Parser =
    Parser { name: "mappings", examples, read, memory: |input| (8 << 20) + 1024 * input.len() };

fn examples() -> Vec<Vec<u8>> {
    texts(&[
        "(?<routedByValue>.*)\nevents.${routedByValue}\nOrder",
        "(?i)([a-z&&[^x]]+?)_(\\d{1,3})$\n$2.\\$$1\nOrder_12",
        "\\Qa.b\\E(?s:.)\\b(?<n>\\p{Lower}|\\x41|\\u00e9)\\1\n$(n)\na.b-éé",
        "(?=\\w)[]:~-]*\\S\\h?(?<!q)\\Z\n$0\nx",
    ])
}

fn read(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let mut lines = text.splitn(3, '\n');
    let [regex, replacement, route] = [(); 3].map(|()| lines.next().unwrap_or_default());
    let properties = [
        ("transforms", "o"),
        ("transforms.o.type", "EventRouter"),
        ("transforms.o.route.topic.regex", regex),
        ("transforms.o.route.topic.replacement", replacement),
        ("key.converter", "StringConverter"),
        ("value.converter", "StringConverter"),
    ];
    let properties = BTreeMap::from(properties.map(|(key, value)| (key.into(), value.into())));
    let Ok(mapping) = Mapping::parse(&properties) else { return false };
    mapping.router.rewrites.iter().all(|rewrite| rewrite.apply(route).is_ok())
}
