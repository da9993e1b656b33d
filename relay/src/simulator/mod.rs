//! Runs the real core against models of its surroundings, under faults that a seed picks.
//!
//! ```text
//! application ──▶ postgres ◀──▶ relay (around the core), twice ◀──▶ kafka
//!                    ▲ faults strike all three, and the audit watches ▲
//! ```
//!
//! Nothing depends on anything but the seed: there is one thread, one clock and one source of chance.

mod application;
mod audit;
mod faults;
mod kafka;
mod postgres;
mod relay;
mod run;
mod setup;
mod world;

use std::{
    collections::BTreeMap,
    env,
    panic::{AssertUnwindSafe, catch_unwind},
};

use self::{faults::Fault, run::Run};

const SEEDS: u64 = 2000;
const LONG_SEEDS: u64 = 50_000;
const MAX_FAILURES: u32 = 10;

/// Beside each [`Fault`], what the seeds must have led to for their passing to mean anything.
const SIGHTS: [&str; 25] = [
    "AtLeastOnce",
    "ExactlyOnce",
    "a report overtakes another",
    "a report is lost",
    "a first batch is refused",
    "a later batch is refused",
    "a commit gets no answer",
    "a fenced producer goes on",
    "the slot goes backwards",
    "a failover keeps the slot",
    "a failover loses the slot",
    "a slot's copy is ahead of the row",
    "another event's commit reuses a position",
    "a change to the publication is in flux",
    "a row is left out of the stream",
    "a silent leader is evicted",
    "an event waits for the quorum",
    "a phantom is reported",
    "the bookmark is of another history",
    "a slot is adopted",
    "a gap is recovered from",
    "a task recovers",
    "a task accepts a gap",
    "an event is parked",
    "an event is repeated",
];

fn variable(name: &str) -> Option<u64> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, which is no number")))
}

/// Gives whether the promises held. If not, a panic has said which was broken.
fn holds(run: &Run) -> bool {
    catch_unwind(AssertUnwindSafe(|| world::play(run))).is_ok()
}

/// A line for each thing that happens, and whether the promises held.
fn replay(seed: u64) -> (String, bool) {
    let run = Run::new(seed, true);
    let has_held = holds(&run);
    (run.story(), has_held)
}

#[test]
fn the_promises_hold_under_faults_and_delivery_resumes_after_them() {
    if let Some(seed) = variable("SEED") {
        let (story, has_held) = replay(seed);
        print!("{story}");
        return assert!(has_held, "seed {seed} fails there, for the reason at the top");
    }
    let usual = if env::var_os("OUTBOX_TEST_LONG").is_some() { LONG_SEEDS } else { SEEDS };
    let seeds = variable("SEEDS").unwrap_or(usual);
    let (mut tally, mut failures) = (BTreeMap::new(), 0);
    for seed in 0..seeds {
        let run = Run::new(seed, false);
        if !holds(&run) {
            eprintln!("seed {seed} fails. To replay it: make simulate SEED={seed}");
            failures += 1;
            assert!(failures < MAX_FAILURES, "{failures} of the first {} seeds fail", seed + 1);
        }
        run.sights().into_iter().for_each(|sight| *tally.entry(sight).or_insert(0) += 1);
    }
    assert!(failures == 0, "{failures} of the first {seeds} seeds fail");
    println!("Of {seeds} seeds, these many had: {tally:#?}");
    let expected = SIGHTS.into_iter().chain(Fault::ALL.map(|(_, name)| name));
    let rare = Vec::from_iter(expected.filter(|sight| tally.get(sight) < Some(&(seeds / 400))));
    assert!(rare.is_empty(), "too few seeds had {rare:?}");
}

#[test]
fn a_seed_always_tells_the_same_story() {
    for seed in 0..20 {
        assert!(replay(seed) == replay(seed), "seed {seed}");
    }
}
