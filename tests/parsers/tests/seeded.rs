//! Gives each parser its examples, damaged in ways that a seed picks.

use std::{env, panic::catch_unwind};

use fastrand::Rng;
use outbox_parsers::Parser;

/// Lengths and counts at their edges, and what has a meaning in some syntax.
const WORDS: [&[u8]; 17] = [
    b"\0",
    b"\xFF\xFF",
    b"\xFF\xFF\xFF\xFF",
    b"\x7F\xFF\xFF\xFF",
    b"\0\x7F\xFF\xF0",
    b"\0\0\0\0",
    b"-32768",
    b"4294967295",
    b"9223372036854775807",
    "é".as_bytes(),
    "\u{1F600}".as_bytes(),
    b"\\ud800",
    b"$(",
    b"${",
    b"%00",
    b"null",
    b"infinity",
];
const MARKS: &[u8] = b"\"'\\$%&()*+,-./:=?@[]{|} \n";

fn damage(examples: &[Vec<u8>], seed: u64) -> Vec<u8> {
    let rng = &mut Rng::with_seed(seed);
    let mut input = rng.choice(examples).unwrap().clone();
    for _ in 0..rng.choice([1, 1, 2, 5]).unwrap() {
        let other = rng.choice(examples).unwrap();
        let piece = &other[rng.usize(..other.len())..];
        let new = match rng.u8(..6) {
            0 => Vec::new(),
            1 => vec![rng.u8(..)],
            2 => vec![*rng.choice(MARKS).unwrap(); rng.choice([1, 1, 1, 200]).unwrap()],
            3 => piece[..rng.usize(..=piece.len().min(40))].to_vec(),
            _ => rng.choice(WORDS).unwrap().to_vec(),
        };
        let start = rng.usize(..=input.len());
        let replaced = rng.choice([0, 0, 1, 4, new.len(), new.len(), input.len()]).unwrap();
        input.splice(start..input.len().min(start + replaced), new);
    }
    input
}

fn survives(name: &str, seeds: u64) {
    let parser = Parser::named(name).unwrap();
    let examples = (parser.examples)();
    let check = |input: &[u8], origin: String| {
        let outcome = catch_unwind(|| parser.check(input));
        outcome.unwrap_or_else(|_| panic!("{origin} gives b\"{}\"", input.escape_ascii()))
    };
    let refused = examples.iter().filter(|example| !check(example, "an example".into()));
    let refused = Vec::from_iter(refused.map(|example| example.escape_ascii().to_string()));
    assert!(refused.is_empty(), "these examples are refused: {refused:#?}");
    let seeds = seeds * if env::var_os("OUTBOX_TEST_LONG").is_some() { 50 } else { 1 };
    let is_accepted = |seed: &u64| check(&damage(&examples, *seed), format!("seed {seed}"));
    let accepted = (0..seeds).filter(is_accepted).count() as u64;
    let is_mixed = (seeds / 20..seeds - seeds / 20).contains(&accepted);
    assert!(is_mixed, "{accepted} of {seeds} inputs were accepted, which proves little");
}

#[test]
fn a_size_that_is_only_announced_takes_no_memory() {
    let aliases = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1));
    for (name, input) in [
        ("frames", b"\x01d\0\x7F\xFF\xF0".to_vec()),
        ("frames", b"\x01D\xFF\xFF\xFF\xFF".to_vec()),
        ("frames", b"\x01D\0\0\0\x06\xFF\xFFZ".to_vec()),
        ("pgoutput", [&b"w"[..], &[0; 24], b"R\0\0\0\x07s\0t\0d\xFF\xFF"].concat()),
        ("mappings", r"\p{L}{200}".into()),
        ("mappings", "((.{99}){99}){99}".into()),
        ("mappings", r"\b".repeat(2000).into()),
        ("mappings", "(a(?1)?(?1)?(?1)?)".into()),
        ("connectors", format!("a0: &a0 x\n{}", String::from_iter(aliases)).into()),
    ] {
        assert!(!Parser::named(name).unwrap().check(&input), "{}", input.escape_ascii());
    }
}

#[test]
fn frames() {
    survives("frames", 500);
}

#[test]
fn pgoutput() {
    survives("pgoutput", 5000);
}

#[test]
fn rows() {
    survives("rows", 10_000);
}

#[test]
fn uris() {
    survives("uris", 2000);
}

#[test]
fn templates() {
    survives("templates", 10_000);
}

#[test]
fn mappings() {
    survives("mappings", 300);
}

#[test]
fn connectors() {
    survives("connectors", 150);
}
