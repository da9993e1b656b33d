//! Time and chance.

use std::time::{Duration, Instant};

use jiff::Timestamp;

pub trait Clock {
    fn now(&self) -> Instant;

    fn wall_time(&self) -> Timestamp;

    fn random(&self) -> u32;

    async fn sleep_until(&self, time: Instant);

    /// Lets the relay's other work run. A loop whose input is always ready would starve the heartbeat.
    async fn yield_now(&self);

    async fn sleep(&self, pause: Duration) {
        self.sleep_until(self.now() + pause).await;
    }

    /// With no time it never returns. With a past one it returns at once, where a timer would round up.
    async fn wake_at(&self, time: Option<Instant>) {
        match time {
            Some(time) if time <= self.now() => {}
            Some(time) => self.sleep_until(time).await,
            None => std::future::pending().await,
        }
    }
}
