//! Looks subjects up beside delivery: at once for an event that waits, and each known one from time to time.

use std::{convert::Infallible, future::poll_fn, pin::Pin, task::Poll};

use super::{Subjects, fetch};
use crate::ports::{Clock, SchemaRegistry};

/// A lookup that an event waits for does not queue behind these.
const MAX_REFRESHES: usize = 16;

type UnderWay<'l> = (String, Pin<Box<dyn Future<Output = ()> + 'l>>);

pub async fn watch(
    subjects: &Subjects,
    registry: &impl SchemaRegistry,
    clock: &impl Clock,
) -> Infallible {
    let mut under_way: Vec<UnderWay<'_>> = Vec::new();
    loop {
        let is_under_way = |name: &str| under_way.iter().any(|(subject, _)| subject == name);
        let wakes_at = match subjects.next_due(is_under_way, under_way.len() < MAX_REFRESHES) {
            Some((at, name)) if at <= Some(clock.now()) => {
                under_way.push((name.clone(), Box::pin(look_up(subjects, registry, clock, name))));
                continue;
            }
            later => later.and_then(|(at, _)| at),
        };
        let one_has_ended = poll_fn(|context| {
            let before = under_way.len();
            under_way.retain_mut(|(_, lookup)| lookup.as_mut().poll(context).is_pending());
            if under_way.len() < before { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::select! {
            biased;
            () = one_has_ended => {}
            () = subjects.is_wanted.notified() => {}
            () = clock.wake_at(wakes_at) => {}
        }
    }
}

async fn look_up(
    subjects: &Subjects,
    registry: &impl SchemaRegistry,
    clock: &impl Clock,
    name: String,
) {
    let lookup = subjects.begin_lookup();
    let found =
        fetch::version(registry, (&name, subjects.pinned), |it| subjects.compiled(it)).await;
    subjects.learn(&name, lookup, found, clock.now());
}
