//! Runs the relay's engine against models of its surroundings, under faults that a seed picks.
//!
//! ```text
//! application ──▶ postgres ◀── ports ── two of outbox-engine ── ports ──▶ kafka
//!                    ▲ faults strike all three, and the audit watches ▲
//! ```
//!
//! Nothing depends on anything but the seed: each has one thread, one clock and one source of chance.

#![cfg(test)]

mod application;
mod audit;
mod faults;
mod host;
mod kafka;
mod person;
mod ports;
mod postgres;
mod run;
mod setup;
mod tenants;
mod world;

use std::{
    collections::BTreeMap,
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::Mutex,
    thread,
};

use self::{faults::Fault, run::Run};

const SEEDS: u64 = 2000;
const MAX_FAILURES: usize = 20;
const LONG_SEEDS: u64 = 50_000;

/// Beside each [`Fault`], what the seeds must have led to for their passing to mean anything.
const SITUATIONS: &[&str] = &[
    "AtLeastOnce",
    "ExactlyOnce",
    "a report overtakes another",
    "a report is lost",
    "a first batch is refused",
    "a later batch is refused",
    "a commit gets no answer",
    "a request never returns",
    "a lookup's answer lacks the topic",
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
    "the wait for a standby is given up",
    "a phantom is reported",
    "the source offset is of another history",
    "a slot is adopted",
    "a gap is recovered from",
    "a task recovers",
    "a task accepts a gap",
    "an event is parked",
    "an event is repeated",
    "a bad event halts the pipeline",
    "a dead letter is sent",
    "a replay succeeds",
    "a write of the last epoch is refused",
    "a relay has stopped cleanly",
    "a relay uses new Secrets",
    "a proof fails",
    "the pipeline is detached",
    "the pipeline is attached",
    "a table is dropped",
    "a table is unfit",
    "a table joins",
    "a stream marks a repeat",
    "a table's rows are sent as it joins",
    "a table is set aside",
    "a task closes the gap of one table",
    "a sender takes a new table for unpublished",
    "a slot misses a new partition",
    "a slot is found unreadable",
    "the first slot is lost with its messages",
    "Kafka lists no topics",
    "a batch is made smaller",
    "a topic's limits are read",
    "a topic is found unavailable",
    "a recovery goes on from its cursor",
    "a recovery finds a row gone",
    "a scan finds the table rewritten",
    "the slot is confirmed before the stream has passed the write",
];

fn variable(name: &str) -> Option<u64> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, which is no number")))
}

/// The error says which promise was broken.
fn play(run: &Rc<Run>) -> Result<(), String> {
    catch_unwind(AssertUnwindSafe(|| world::play(run))).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref().copied()).unwrap_or_default().into()
    })
}

/// Gives a line for each thing that happens.
fn replay(seed: u64) -> (String, Result<(), String>) {
    let run = Rc::new(Run::new(seed, true));
    let outcome = play(&run);
    (run.story(), outcome)
}

/// Plays the first `seeds` on all processors until enough fail, and gives how many had each situation.
fn play_all(seeds: u64) -> BTreeMap<&'static str, u64> {
    let (unplayed, counts) = (Mutex::new(0..seeds), Mutex::new(BTreeMap::new()));
    let failures = Mutex::new(BTreeMap::new());
    let next = || {
        let goes_on = failures.lock().unwrap().len() < MAX_FAILURES;
        if goes_on { unplayed.lock().unwrap().next() } else { None }
    };
    let work = || {
        while let Some(seed) = next() {
            let run = Rc::new(Run::new(seed, false));
            if let Err(broken) = play(&run) {
                failures.lock().unwrap().insert(seed, broken);
            }
            let mut counts = counts.lock().unwrap();
            run.coverage()
                .into_iter()
                .for_each(|situation| *counts.entry(situation).or_insert(0) += 1);
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failures = failures.into_inner().unwrap();
    if let Some(first) = failures.keys().next() {
        let lines = failures.iter().map(|(seed, broken)| format!("seed {seed} fails: {broken}\n"));
        panic!("{}To replay the first: make simulate SEED={first}", String::from_iter(lines));
    }
    counts.into_inner().unwrap()
}

#[test]
fn the_promises_hold_under_faults_and_delivery_resumes_after_them() {
    if let Some(seed) = variable("SEED") {
        let (story, outcome) = replay(seed);
        print!("{story}");
        return outcome.unwrap_or_else(|broken| panic!("seed {seed} fails: {broken}"));
    }
    let usual = if env::var_os("OUTBOX_TEST_LONG").is_some() { LONG_SEEDS } else { SEEDS };
    let seeds = variable("SEEDS").unwrap_or(usual);
    let counts = play_all(seeds);
    println!("Of {seeds} seeds, these many had: {counts:#?}");
    let expected = SITUATIONS.iter().copied().chain(Fault::ALL.map(|(_, name)| name));
    let rare =
        Vec::from_iter(expected.filter(|situation| counts.get(situation) < Some(&(seeds / 400))));
    assert!(rare.is_empty(), "too few seeds had {rare:?}");
}

#[test]
fn a_seed_always_tells_the_same_story() {
    for seed in 0..20 {
        assert!(replay(seed) == replay(seed), "seed {seed}");
    }
}
