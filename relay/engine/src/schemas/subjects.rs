//! What the registry last said of each subject. It lasts as long as the process, so an outage stops no known subject.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason};
use outbox_schemas::{Output, Schema};
use tokio::sync::Notify;

use super::fetch::Version;
use crate::ports::RegisteredSchema;

/// How often a known subject is looked up again.
const REFRESH: Duration = Duration::from_secs(30);
/// The one that has gone unused the longest makes room for another.
const MAX_SUBJECTS: usize = 4096;

/// Lookups are numbered as they begin, from 1.
pub type Lookup = u64;

/// Why a value is not encoded.
pub enum Miss {
    /// A lookup with this number or a higher one has been asked for.
    Unsure(Lookup),
    /// Completes a sentence about the event.
    Misfit(String),
    Failed(Problem),
}

struct Subject {
    version: Option<Version>,
    /// Of the last lookup.
    failure: Option<Problem>,
    answered: Lookup,
    /// An event waits until `answered` has reached this.
    wanted: Lookup,
    refreshes_at: Option<Instant>,
    used_at: Instant,
}

pub struct Subjects {
    /// `record.schema.version`, unless that is the latest.
    pub pinned: Option<u32>,
    by_name: RefCell<BTreeMap<String, Subject>>,
    last_lookup: Cell<Lookup>,
    pub is_wanted: Notify,
    is_answered: Notify,
}

impl Subjects {
    pub fn new(pinned: Option<u32>) -> Self {
        Self {
            pinned,
            by_name: RefCell::default(),
            last_lookup: Cell::new(0),
            is_wanted: Notify::new(),
            is_answered: Notify::new(),
        }
    }

    /// `since` is the first lookup that began after the event was read, if it has been [`Miss::Unsure`] before.
    pub fn encode(
        &self,
        (name, json): (&str, &[u8]),
        since: Option<Lookup>,
        out: &mut Output,
        now: Instant,
    ) -> Result<(), Miss> {
        let mut by_name = self.by_name.borrow_mut();
        let subject = match by_name.get_mut(name) {
            Some(subject) => subject,
            None => add(&mut by_name, name, now),
        };
        subject.used_at = now;
        let misfit = match subject.version.as_ref().map(|it| it.encode(name, json, out)) {
            Some(Ok(())) => return Ok(()),
            Some(Err(why)) if self.pinned.is_some() => return Err(Miss::Misfit(why)),
            tried => tried.and_then(Result::err),
        };
        let since = since.unwrap_or(self.last_lookup.get() + 1);
        match (&subject.failure, misfit) {
            (Some(problem), _) if subject.answered >= since => Err(Miss::Failed(problem.clone())),
            (None, Some(why)) if subject.answered >= since => Err(Miss::Misfit(why)),
            _ => {
                subject.wanted = subject.wanted.max(since);
                self.is_wanted.notify_one();
                Err(Miss::Unsure(since))
            }
        }
    }

    /// Returns once a lookup of `name` has ended that was no earlier than `since`.
    pub async fn answered(&self, name: &str, since: Lookup) {
        loop {
            let news = self.is_answered.notified();
            if self.by_name.borrow().get(name).is_none_or(|subject| subject.answered >= since) {
                return;
            }
            news.await;
        }
    }

    /// The subject to look up next, and when: at once if an event waits for it. A refresh comes only if `may_refresh`.
    pub fn next_due(
        &self,
        is_under_way: impl Fn(&str) -> bool,
        may_refresh: bool,
    ) -> Option<(Option<Instant>, String)> {
        let by_name = self.by_name.borrow();
        let due =
            by_name.iter().filter_map(|(name, subject)| match subject.wanted > subject.answered {
                true => Some((None, name)),
                false => Some((Some(subject.refreshes_at.filter(|_| may_refresh)?), name)),
            });
        due.filter(|(_, name)| !is_under_way(name)).min().map(|(at, name)| (at, name.clone()))
    }

    pub fn begin_lookup(&self) -> Lookup {
        self.last_lookup.update(|last| last + 1);
        self.last_lookup.get()
    }

    /// The text is compared too, since a registry that was filled anew gives old ids to other schemas.
    pub fn compiled(&self, found: &RegisteredSchema) -> Option<Rc<Schema>> {
        let by_name = self.by_name.borrow();
        let mut all = by_name.values().filter_map(|it| Some(it.version.as_ref()?.encoder.schema()));
        all.find(|schema| schema.id() == found.id && *schema.text() == found.text).cloned()
    }

    /// A failure leaves the known version in use, unless the registry says that it is gone: nobody could read its records.
    pub fn learn(&self, name: &str, lookup: Lookup, found: Result<Version, Problem>, now: Instant) {
        self.is_answered.notify_waiters();
        let mut by_name = self.by_name.borrow_mut();
        let Some(subject) = by_name.get_mut(name) else { return };
        let (known, failed) = (subject.version.as_ref(), subject.failure.take());
        match found {
            Ok(version) => {
                let id = version.encoder.schema().id();
                if known.is_none_or(|known| known.encoder.schema().id() != id) {
                    tracing::info!(
                        subject = name,
                        version = version.number,
                        id,
                        "encoding with this schema"
                    );
                }
                subject.version = Some(version);
            }
            Err(problem) => {
                subject.version.take_if(|_| problem.reason == Reason::SubjectMissing);
                if let Some(Version { number, .. }) = &subject.version
                    && failed.is_none_or(|before| before.reason != problem.reason)
                {
                    let (reason, message) = (problem.reason, problem.message());
                    tracing::warn!(%reason, subject = name, "version {number} stays in use: {message}");
                }
                subject.failure = Some(problem);
            }
        }
        subject.answered = lookup;
        subject.refreshes_at = subject.version.is_some().then(|| now + REFRESH);
    }
}

fn add<'s>(
    by_name: &'s mut BTreeMap<String, Subject>,
    name: &str,
    now: Instant,
) -> &'s mut Subject {
    if by_name.len() >= MAX_SUBJECTS
        && let Some((idlest, _)) = by_name.iter().min_by_key(|(_, subject)| subject.used_at)
    {
        by_name.remove(&idlest.clone());
    }
    by_name.entry(name.into()).or_insert(Subject {
        version: None,
        failure: None,
        answered: 0,
        wanted: 0,
        refreshes_at: None,
        used_at: now,
    })
}
