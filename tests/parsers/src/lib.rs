//! What must hold of each parser that we wrote, whatever its input. `tests/seeded.rs` makes inputs from
//! seeds, and `../fuzz` from coverage.

mod connectors;
mod frames;
mod mappings;
mod pgoutput;
mod rows;
mod templates;
mod uris;

pub const PARSERS: [&Parser; 7] = [
    &frames::PARSER,
    &pgoutput::PARSER,
    &rows::PARSER,
    &uris::PARSER,
    &templates::PARSER,
    &mappings::PARSER,
    &connectors::PARSER,
];

pub struct Parser {
    pub name: &'static str,
    /// Inputs that it accepts.
    pub examples: fn() -> Vec<Vec<u8>>,
    /// Panics where a property does not hold, and gives whether the input was accepted.
    read: fn(&[u8]) -> bool,
    /// How many bytes it may hold at once, given the input.
    memory: fn(&[u8]) -> usize,
}

impl Parser {
    pub fn named(name: &str) -> Option<&'static Self> {
        PARSERS.into_iter().find(|parser| parser.name == name)
    }

    /// Panics if the parser does, breaks a property or takes too much memory. Gives whether it accepts `input`.
    pub fn check(&self, input: &[u8]) -> bool {
        let mut is_accepted = false;
        let held = allocation_counter::measure(|| is_accepted = (self.read)(input)).bytes_max;
        let (size, limit) = (input.len(), (self.memory)(input) as u64);
        assert!(held <= limit, "{size} bytes of input took {held}, and the limit is {limit}");
        is_accepted
    }
}

/// Keeps the work of a check itself out of the parser's account.
fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let mut outcome = None;
    allocation_counter::opt_out(|| outcome = Some(work()));
    outcome.expect("it has run")
}

fn texts(examples: &[&str]) -> Vec<Vec<u8>> {
    examples.iter().map(|text| text.as_bytes().into()).collect()
}
