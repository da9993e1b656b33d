//! What the relay says of itself. Each change of `Ready` is logged as it is set.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outbox_crds::{
    Problem, Reason,
    status::{Activity, Condition, ConditionType, Fork, RelayStatus, Role, TablesStatus},
};
use outbox_model::{PipelineState, Progress};

#[derive(Clone)]
pub struct SharedStatus(Arc<Mutex<Inner>>);

struct Inner {
    status: RelayStatus,
    /// What keeps the pipeline from being provisioned.
    blocker: Option<Problem>,
    /// How far the leader has come with `spec.detached`.
    detaching: Option<Problem>,
    health: Vec<Condition>,
    /// How the renewal of tokens goes, if the pipeline has an identity.
    identity: Option<Problem>,
    logged: Option<Problem>,
}

impl SharedStatus {
    pub(crate) fn new(revision: &str) -> Self {
        let status = RelayStatus {
            role: Role::Starting,
            revision: revision.into(),
            activity: starting(),
            conditions: Vec::new(),
            recovery_order: None,
            tables: None,
            gap: None,
            dead_letters: None,
            last_fork: None,
        };
        Self(Arc::new(Mutex::new(Inner {
            status,
            blocker: None,
            detaching: None,
            health: Vec::new(),
            identity: None,
            logged: None,
        })))
    }

    pub fn get(&self) -> RelayStatus {
        let inner = self.lock();
        let mut conditions = inner.status.activity.conditions(inner.blocker());
        conditions.extend(inner.health.iter().cloned());
        conditions.extend(
            inner.identity.iter().map(|it| Condition::of(ConditionType::IdentityReady, it)),
        );
        RelayStatus { conditions, ..inner.status.clone() }
    }

    pub fn role(&self) -> Role {
        self.lock().status.role
    }

    pub fn is_flowing(&self) -> bool {
        self.lock().status.activity.flowing
    }

    /// Why events are not flowing, or how they are.
    pub fn reason(&self) -> Reason {
        self.lock().status.activity.detail.reason
    }

    pub(crate) fn activity(&self) -> Activity {
        self.lock().status.activity.clone()
    }

    /// Gives whether that is a change.
    pub(crate) fn set_activity(&self, activity: Activity) -> bool {
        let mut inner = self.lock();
        let has_changed = inner.status.activity != activity;
        inner.status.activity = activity;
        inner.log();
        has_changed
    }

    pub(crate) fn set_role(&self, role: Role) {
        if std::mem::replace(&mut self.lock().status.role, role) != role {
            tracing::info!(%role, "the role changed");
        }
    }

    pub(crate) fn set_gap(&self, progress: &Progress) {
        self.lock().status.gap = progress.first_gap();
    }

    pub(crate) fn set_fork(&self, fork: Option<&Fork>) {
        self.lock().status.last_fork = fork.cloned();
    }

    pub fn set_blocker(&self, blocker: Option<Problem>) {
        let mut inner = self.lock();
        inner.blocker = blocker;
        inner.log();
    }

    pub(crate) fn set_detaching(&self, how_far: Option<Problem>) {
        let mut inner = self.lock();
        let is_news = how_far.is_some();
        inner.detaching = how_far;
        if is_news {
            inner.log();
        }
    }

    pub(crate) fn detaching(&self) -> Option<Problem> {
        self.lock().detaching.clone()
    }

    pub fn set_identity(&self, finding: Problem) {
        let earlier = self.lock().identity.replace(finding.clone());
        if !finding.reason.is_good() && earlier.as_ref() != Some(&finding) {
            tracing::warn!(reason = %finding.reason, "{}", finding.message());
        }
    }

    pub(crate) fn token_failure(&self) -> Option<Problem> {
        self.lock().identity.clone().filter(|finding| !finding.reason.is_good())
    }

    /// Takes what a pass of maintenance has observed.
    pub fn set_health(
        &self,
        health: Vec<Condition>,
        recovery_order: Option<String>,
        tables: Option<TablesStatus>,
        state: Option<&PipelineState>,
    ) {
        let mut inner = self.lock();
        let is_news = |new: &&Condition| !new.reason.is_good() && !inner.health.contains(new);
        for Condition { kind, reason, message, .. } in health.iter().filter(is_news) {
            tracing::warn!(condition = ?kind, %reason, "{message}");
        }
        (inner.health, inner.status.recovery_order) = (health, recovery_order);
        inner.status.tables = tables;
        inner.status.dead_letters =
            state.map(|state| state.dead_letters).filter(|count| *count > 0);
        if let Some(fork) = state.and_then(|state| state.fork.clone()) {
            inner.status.last_fork = Some(fork);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Inner {
    /// What stops the events also holds up detaching, and says more.
    fn blocker(&self) -> Option<&Problem> {
        self.blocker.as_ref().or(self.detaching.as_ref().filter(|_| self.status.activity.flowing))
    }

    fn log(&mut self) {
        let news = self.blocker().unwrap_or(&self.status.activity.detail);
        if self.logged.as_ref() == Some(news) {
            return;
        }
        match news.reason {
            reason @ (Reason::Streaming
            | Reason::Starting
            | Reason::NotProvisioned
            | Reason::CatchingUp
            | Reason::Detaching
            | Reason::Detached
            | Reason::Recovering) => {
                tracing::info!(%reason, "{}", news.message());
            }
            reason => tracing::warn!(%reason, "{}", news.message()),
        }
        self.logged = Some(news.clone());
    }
}

pub(crate) fn starting() -> Activity {
    Activity::stopped(Problem::new(Reason::Starting, Reason::Starting.meaning()))
}

/// A count as a message gives it.
pub fn events(count: u64) -> String {
    if count == 1 { "1 event".into() } else { format!("{count} events") }
}
