//! Fuzzes the parser that `PARSER` names, starting from its examples, which it writes into `CORPUS`.

#![no_main]

use std::{env, fs, sync::LazyLock};

use outbox_parsers::{PARSERS, Parser};

static PARSER: LazyLock<&Parser> = LazyLock::new(|| {
    Parser::named(&env::var("PARSER").unwrap_or_default())
        .unwrap_or_else(|| panic!("set PARSER to one of {:?}", PARSERS.map(|parser| parser.name)))
});

fn write_examples() {
    let Ok(corpus) = env::var("CORPUS") else { return };
    for (index, example) in (PARSER.examples)().iter().enumerate() {
        fs::write(format!("{corpus}/example-{index}"), example).expect("CORPUS is a directory");
    }
}

libfuzzer_sys::fuzz_target!(init: write_examples(), |input: &[u8]| {
    PARSER.check(input);
});
