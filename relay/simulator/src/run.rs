//! One seed's chance, clock and log.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fmt::{self, Write},
    future::poll_fn,
    task::Poll,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use outbox_engine::ports::Clock;

pub struct Run {
    pub seed: u64,
    rng: RefCell<fastrand::Rng>,
    /// An `Instant` can only be had from the real clock. The engine sees no more than differences.
    epoch: Instant,
    clock: Cell<(Duration, Instant)>,
    coverage: RefCell<BTreeSet<&'static str>>,
    story: Option<RefCell<String>>,
}

impl Run {
    pub fn new(seed: u64, logs: bool) -> Self {
        let epoch = Instant::now();
        Self {
            seed,
            rng: fastrand::Rng::with_seed(seed).into(),
            epoch,
            clock: Cell::new((Duration::ZERO, epoch)),
            coverage: RefCell::default(),
            story: logs.then(RefCell::default),
        }
    }

    pub fn below(&self, end: usize) -> usize {
        (self.rng.borrow_mut().u64(..) % end as u64) as usize
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn now(&self) -> Instant {
        self.clock.get().1
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.get().0
    }

    /// Some moment within the next `millis`.
    pub fn within(&self, millis: usize) -> Instant {
        self.now() + Duration::from_millis(self.below(millis) as u64)
    }

    pub fn tick(&self, longest_millis: usize) {
        let elapsed = self.elapsed() + Duration::from_millis(1 + self.below(longest_millis) as u64);
        self.clock.set((elapsed, self.epoch + elapsed));
    }

    /// Lets one tick pass, in which anything may happen.
    pub async fn pause(&self) {
        let mut has_paused = false;
        poll_fn(|_| match std::mem::replace(&mut has_paused, true) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
    }

    /// Every relay is polled at every tick, so nothing needs waking.
    pub async fn until(&self, mut is_met: impl FnMut() -> bool) {
        poll_fn(|_| if is_met() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    pub fn log(&self, line: fmt::Arguments<'_>) {
        if let Some(story) = &self.story {
            writeln!(story.borrow_mut(), "{:8.3} {line}", self.elapsed().as_secs_f64()).unwrap();
        }
    }

    /// Logs something that is counted over all seeds.
    pub fn cover(&self, situation: &'static str) {
        self.log(format_args!("* {situation}"));
        self.coverage.borrow_mut().insert(situation);
    }

    pub fn coverage(&self) -> BTreeSet<&'static str> {
        self.coverage.take()
    }

    pub fn story(&self) -> String {
        self.story.as_ref().map(RefCell::take).unwrap_or_default()
    }
}

impl Clock for Run {
    fn now(&self) -> Instant {
        self.now()
    }

    fn wall_time(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + self.elapsed()
    }

    fn random(&self) -> u32 {
        self.rng.borrow_mut().u32(..)
    }

    async fn sleep_until(&self, time: Instant) {
        self.until(|| self.now() >= time).await;
    }

    async fn yield_now(&self) {
        if self.one_in(4) {
            self.pause().await;
        }
    }
}
