//! Keeps one credential fresh in the background, so that no login waits for a token service while one is valid.

use std::time::Duration;

use jiff::Timestamp;
use outbox_crds::{Problem, Reason};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::credential::Credential;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// After a failure. Logins may be waiting.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// After a success. It bounds how long a revoked role or a failing service goes unnoticed.
const LONGEST_USE: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
struct State {
    /// It may have expired.
    latest: Option<Credential>,
    /// Why the last request failed.
    failure: Option<Problem>,
}

impl State {
    /// `None` while a request is under way that decides it.
    fn usable(&self) -> Option<Result<Credential, Problem>> {
        let valid = self.latest.clone().filter(|it| it.expires_at() > Timestamp::now());
        valid.map(Ok).or(self.failure.clone().map(Err))
    }
}

pub struct Renewal {
    state: watch::Receiver<State>,
    _task: AbortOnDropHandle<()>,
}

impl Renewal {
    pub fn start<F>(fetch: impl Fn() -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Credential, Problem>> + Send,
    {
        let (publisher, state) = watch::channel(State::default());
        let task = tokio::spawn(async move {
            let mut retry = SHORTEST_PAUSE;
            loop {
                let pause = match fetch().await.and_then(with_time_left) {
                    Ok((credential, time_left)) => {
                        publisher.send_replace(State { latest: Some(credential), failure: None });
                        retry = SHORTEST_PAUSE;
                        (time_left / 2).clamp(SHORTEST_PAUSE, LONGEST_USE)
                    }
                    Err(problem) => {
                        publisher.send_modify(|state| state.failure = Some(problem));
                        let longer = (2 * retry).min(LONGEST_PAUSE);
                        std::mem::replace(&mut retry, longer)
                    }
                };
                tokio::time::sleep(pause).await;
            }
        });
        Self { state, _task: AbortOnDropHandle::new(task) }
    }

    /// A valid credential, or why there is none.
    pub async fn credential(&self) -> Result<Credential, Problem> {
        let mut state = self.state.clone();
        loop {
            if let Some(outcome) = state.borrow_and_update().usable() {
                return outcome;
            }
            state
                .changed()
                .await
                .map_err(|_| Problem::new(Reason::TokenUnavailable, "the program is stopping"))?;
        }
    }

    /// The same with no wait, so `None` until the first request has ended.
    pub fn now(&self) -> Option<Result<Credential, Problem>> {
        self.state.borrow().usable()
    }

    /// Ends after the next request.
    pub fn next_try(&self) -> impl Future<Output = ()> + use<> {
        let mut state = self.state.clone();
        state.mark_unchanged();
        async move {
            if state.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Why the last request failed, even if an earlier credential is still valid.
    pub fn failure(&self) -> Option<Problem> {
        self.state.borrow().failure.clone()
    }
}

fn with_time_left(credential: Credential) -> Result<(Credential, Duration), Problem> {
    let time_left = Timestamp::now().duration_until(credential.expires_at()).try_into();
    time_left.map(|time_left| (credential, time_left)).map_err(|_| {
        Problem::new(Reason::TokenUnavailable, "the newest token has already expired")
            .with_remedy("Check this machine's clock, and whatever renews the token.")
    })
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use jiff::SignedDuration;
    use outbox_crds::Secret;
    use tokio::time::Instant;

    use super::*;
    use crate::Token;

    #[tokio::test(start_paused = true)]
    async fn a_credential_is_renewed_at_half_its_life_and_serves_through_a_failure() {
        let outage = Problem::new(Reason::TokenUnavailable, "down");
        let lasting = |minutes| {
            let expires_at = Timestamp::now() + SignedDuration::from_mins(minutes);
            Ok(Credential::Token(Token { text: Secret::new("token"), expires_at }))
        };
        let answers =
            [Err(outage.clone()), lasting(10), Err(outage.clone()), lasting(-1), lasting(10)];
        let answers = Arc::new(Mutex::new(answers.into_iter()));
        let renewal =
            Renewal::start(move || std::future::ready(answers.lock().unwrap().next().unwrap()));
        assert_eq!(renewal.credential().await.unwrap_err(), outage);

        renewal.next_try().await;
        let (first, since) = (renewal.credential().await.unwrap().expires_at(), Instant::now());
        assert_eq!(renewal.failure(), None);
        renewal.next_try().await;
        assert!((295..=300).contains(&since.elapsed().as_secs()));
        assert_eq!(renewal.failure(), Some(outage));
        renewal.next_try().await;
        assert!(renewal.failure().unwrap().cause.contains("expired"));
        assert_eq!(renewal.credential().await.unwrap().expires_at(), first);
        renewal.next_try().await;
        assert_eq!(renewal.failure(), None);
    }
}
