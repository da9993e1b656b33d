//! What one reconcile leaves for the next, so that an idle pipeline costs the API server next to nothing.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use kube::api::ObjectMeta;
use outbox_crds::{
    Pipeline, Reason,
    status::{DatabaseStatus, StateStatus},
};
use outbox_model::Lsn;

use super::apply::Applied;
use crate::{Operator, sources::Sources};

/// A watch that has to list again does not report what was deleted meanwhile.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
const LATELY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ReconcileCache {
    uid: Option<String>,
    generation: Option<i64>,
    read_at: Option<Instant>,
    changed_at: Option<Instant>,
    /// The cluster may have changed, so this reconcile reads it again.
    pub outdated: bool,
    pub sources: Arc<Sources>,
    /// The last that sufficed to connect. A Secret is often deleted along with its pipeline.
    pub last_complete: Arc<Sources>,
    pub applied: Applied,
    /// These three are ahead of status until that is written.
    pub database: Option<DatabaseStatus>,
    pub former_database: Option<DatabaseStatus>,
    pub state: Option<StateStatus>,
    /// `spec.detached` was unset since the pipeline was last found detached, whatever status says.
    pub may_have_attached: bool,
    /// In a deletion: the position up to which the relay is to deliver.
    pub drain_to: Option<Lsn>,
    /// In a deletion: when the relay was told to stop.
    pub stopped_at: Option<Instant>,
    /// The finalizer is removed, whatever the watch still shows.
    pub finished: bool,
}

impl ReconcileCache {
    pub async fn refresh(&mut self, operator: &Operator, pipeline: &Pipeline) -> kube::Result<()> {
        // Service accounts are not watched, so a refusal is looked into at each reconcile.
        if self.outdated || self.sources.refusal().is_some() {
            self.sources = Arc::new(Sources::read(operator, pipeline).await?);
            self.read_at = Some(Instant::now());
            if self.sources.require_for_operator(&pipeline.spec).is_ok() {
                self.last_complete = self.sources.clone();
            } else if self.sources.refusal().is_some_and(|it| it.reason != Reason::IdentityMissing)
            {
                // A permission outlives its service account, and not its withdrawal.
                Arc::make_mut(&mut self.last_complete).identity = self.sources.identity.clone();
            }
        }
        Ok(())
    }

    pub fn note_change(&mut self) {
        self.changed_at = Some(Instant::now());
    }

    pub fn changed_lately(&self) -> bool {
        self.changed_at.is_some_and(|at| at.elapsed() < LATELY)
    }
}

#[derive(Default)]
struct Entry {
    cache: ReconcileCache,
    /// A watch has reported a change since the last reconcile began.
    touched: bool,
}

type Key = (Option<String>, Option<String>);

#[derive(Default)]
pub struct ReconcileCaches(Mutex<HashMap<Key, Entry>>);

impl ReconcileCaches {
    pub fn outdate(&self, pipeline: &ObjectMeta) {
        self.entries().entry(key(pipeline)).or_default().touched = true;
    }

    pub fn forget(&self, namespace: Option<&str>, name: &str) {
        self.entries().remove(&(namespace.map(String::from), Some(name.into())));
    }

    pub(super) fn take(&self, pipeline: &ObjectMeta) -> ReconcileCache {
        let Entry { mut cache, touched } =
            self.entries().remove(&key(pipeline)).unwrap_or_default();
        if cache.uid != pipeline.uid {
            cache = ReconcileCache { uid: pipeline.uid.clone(), ..ReconcileCache::default() };
        }
        cache.outdated |= touched
            || cache.generation != pipeline.generation
            || cache.read_at.is_none_or(|at| at.elapsed() > TRUSTED_FOR);
        cache.generation = pipeline.generation;
        cache
    }

    pub(super) fn put(&self, pipeline: &ObjectMeta, cache: ReconcileCache, succeeded: bool) {
        self.entries().entry(key(pipeline)).or_default().cache =
            ReconcileCache { outdated: !succeeded, ..cache };
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<Key, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn key(pipeline: &ObjectMeta) -> Key {
    (pipeline.namespace.clone(), pipeline.name.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_during_a_pass_outdates_the_next() {
        let (caches, pipeline) = (ReconcileCaches::default(), ObjectMeta::default());
        let reconcile = |during: &dyn Fn()| {
            let mut cache = caches.take(&pipeline);
            let outdated = cache.outdated;
            cache.read_at = Some(Instant::now());
            during();
            caches.put(&pipeline, cache, true);
            outdated
        };
        assert!(reconcile(&|| {}));
        assert!(!reconcile(&|| caches.outdate(&pipeline)));
        assert!(reconcile(&|| {}));
        assert!(!reconcile(&|| {}));
    }
}
