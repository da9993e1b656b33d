//! What the relay says of itself. Each change of `Ready` is logged as it is posted.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outbox_crds::{
    Problem, Reason,
    status::{Activity, Fork, RelayStatus, Role, Verdict},
};
use outbox_postgres::{state::Gap, survey::Survey};

#[derive(Clone)]
pub struct Board(Arc<Mutex<Posts>>);

struct Posts {
    status: RelayStatus,
    /// What keeps the pipeline from being provisioned.
    obstacle: Option<Problem>,
    health: Vec<Verdict>,
    logged: Option<Problem>,
}

impl Board {
    pub fn new(revision: &str) -> Self {
        let status = RelayStatus {
            role: Role::Starting,
            revision: revision.into(),
            activity: starting(),
            conditions: Vec::new(),
            recovery_order: None,
            gap: None,
            dead_letters: None,
            last_fork: None,
        };
        Self(Arc::new(Mutex::new(Posts {
            status,
            obstacle: None,
            health: Vec::new(),
            logged: None,
        })))
    }

    pub fn status(&self) -> RelayStatus {
        let posts = self.posts();
        let mut conditions = posts.status.activity.verdicts(posts.obstacle.as_ref());
        conditions.extend(posts.health.iter().cloned());
        RelayStatus { conditions, ..posts.status.clone() }
    }

    pub fn activity(&self) -> Activity {
        self.posts().status.activity.clone()
    }

    /// Gives whether that is news.
    pub fn post(&self, activity: Activity) -> bool {
        let mut posts = self.posts();
        let news = posts.status.activity != activity;
        posts.status.activity = activity;
        posts.log();
        news
    }

    pub fn post_role(&self, role: Role) {
        if std::mem::replace(&mut self.posts().status.role, role) != role {
            tracing::info!(?role, "the role changed");
        }
    }

    pub fn post_gap(&self, gap: Option<&Gap>) {
        self.posts().status.gap = gap.map(Gap::status);
    }

    pub fn post_fork(&self, fork: Option<&Fork>) {
        self.posts().status.last_fork = fork.cloned();
    }

    pub fn post_obstacle(&self, obstacle: Option<Problem>) {
        let mut posts = self.posts();
        posts.obstacle = obstacle;
        posts.log();
    }

    pub fn post_survey(&self, survey: Survey) {
        self.post_obstacle(survey.problems.into_iter().next());
        self.posts().status.dead_letters =
            survey.row.as_ref().map(|row| row.dead_letters).filter(|count| *count > 0);
        if let Some(row) = survey.row.filter(|row| row.fork.is_some()) {
            self.post_fork(row.fork.as_ref());
        }
        let mut posts = self.posts();
        let is_news = |new: &&Verdict| !new.reason.is_good() && !posts.health.contains(new);
        for Verdict { kind, reason, message, .. } in survey.verdicts.iter().filter(is_news) {
            tracing::warn!(condition = ?kind, %reason, "{message}");
        }
        posts.health = survey.verdicts;
        posts.status.recovery_order = survey.recovery_order;
    }

    fn posts(&self) -> MutexGuard<'_, Posts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Posts {
    fn log(&mut self) {
        let news = self.obstacle.as_ref().unwrap_or(&self.status.activity.detail);
        if self.logged.as_ref() == Some(news) {
            return;
        }
        match news.reason {
            reason @ (Reason::Streaming
            | Reason::Starting
            | Reason::NotProvisioned
            | Reason::Recovering) => {
                tracing::info!(%reason, "{}", news.message());
            }
            reason => tracing::warn!(%reason, "{}", news.message()),
        }
        self.logged = Some(news.clone());
    }
}

pub fn starting() -> Activity {
    Activity::stopped(Problem::new(Reason::Starting, Reason::Starting.meaning()))
}
