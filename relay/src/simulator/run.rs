//! One seed's chance, clock and log.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fmt::{self, Write},
    future::poll_fn,
    task::Poll,
    time::{Duration, Instant},
};

pub struct Run {
    rng: RefCell<fastrand::Rng>,
    /// An `Instant` can only be had from the real clock. The core sees no more than differences.
    epoch: Instant,
    clock: Cell<(Duration, Instant)>,
    sights: RefCell<BTreeSet<&'static str>>,
    story: Option<RefCell<String>>,
}

impl Run {
    pub fn new(seed: u64, logs: bool) -> Self {
        let epoch = Instant::now();
        Self {
            rng: fastrand::Rng::with_seed(seed).into(),
            epoch,
            clock: Cell::new((Duration::ZERO, epoch)),
            sights: RefCell::default(),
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

    pub async fn sleep(&self, millis: u64) {
        let end = self.now() + Duration::from_millis(millis);
        poll_fn(|_| if self.now() < end { Poll::Pending } else { Poll::Ready(()) }).await;
    }

    pub fn log(&self, line: fmt::Arguments<'_>) {
        if let Some(story) = &self.story {
            writeln!(story.borrow_mut(), "{:8.3} {line}", self.elapsed().as_secs_f64()).unwrap();
        }
    }

    /// Logs something that is counted over all seeds.
    pub fn see(&self, sight: &'static str) {
        self.log(format_args!("* {sight}"));
        self.sights.borrow_mut().insert(sight);
    }

    pub fn sights(self) -> BTreeSet<&'static str> {
        self.sights.into_inner()
    }

    pub fn story(self) -> String {
        self.story.unwrap_or_default().into_inner()
    }
}
