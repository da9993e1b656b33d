//! Notices that `postgres.uri` has come to lead to another database, which leaves the slot behind in the last.

use outbox_crds::{Pipeline, Problem, Reason, status::DatabaseStatus};
use outbox_postgres::{catalog, state};

use super::Reconcile;
use crate::{database::Database, sources::Sources};

impl Reconcile<'_> {
    /// Tells of a move before anything is made in the new database. A move stops nothing, since an
    /// upgrade or a restore looks the same.
    pub(super) async fn connect(
        &mut self,
        pipeline: &Pipeline,
        sources: &Sources,
    ) -> Result<Database, Problem> {
        let database = self.operator.databases.connect(pipeline, sources, self.visit()).await?;
        let now = catalog::identify(&database.session, database.target.servers()).await?;
        let stored = self.stored_status().and_then(|status| status.database.clone());
        let before = self.cache.database.clone().or(stored);
        // A detached pipeline has left no slot anywhere.
        let had_slot = self.has_finalizer() && self.state().is_none_or(|state| !state.detached);
        if let Some(before) = before.filter(|before| *before != now && had_slot) {
            let has_row =
                state::read(&database.session, pipeline).await.is_ok_and(|row| row.is_some());
            if has_moved(&before, &now, has_row) {
                self.tell(abandoned(pipeline, &before)).await;
                self.cache.former_database = Some(before);
            }
        }
        self.cache.database = Some(now);
        Ok(database)
    }
}

/// Other hosts alone are no move if the pipeline's row is there too, as after a failover.
fn has_moved(before: &DatabaseStatus, now: &DatabaseStatus, has_row: bool) -> bool {
    let systems = before.system_identifier.as_ref().zip(now.system_identifier.as_ref());
    systems.is_some_and(|(before, now)| before != now)
        || before.name != now.name
        || (before.servers != now.servers && !has_row)
}

fn abandoned(
    pipeline: &Pipeline,
    DatabaseStatus { name, servers, .. }: &DatabaseStatus,
) -> Problem {
    let cause = format!(
        "postgres.uri now leads to another database. If {name:?} at {servers} is still there, \
         its slot {} keeps WAL and any events that were not delivered",
        pipeline.slot.as_str()
    );
    Problem::new(Reason::SlotAbandoned, cause).with_remedy(format!(
        "Lead the URI back to deliver its events. To drop it, run there: {}",
        super::deletion::drop_slot(pipeline.slot.as_str())
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failover_is_no_move_and_another_database_is() {
        let at = |servers: &str, name: &str, system: Option<&str>| DatabaseStatus {
            servers: servers.into(),
            name: name.into(),
            system_identifier: system.map(Into::into),
        };
        let before = at("a:5432", "app", Some("1"));
        for (now, has_row, moved) in [
            (at("b:5432", "app", Some("1")), true, false),
            (at("b:5432", "app", None), true, false),
            (at("a:5432", "app", None), false, false),
            (at("b:5432", "app", None), false, true),
            (at("a:5432", "app", Some("2")), true, true),
            (at("a:5432", "other", Some("1")), true, true),
        ] {
            assert_eq!(has_moved(&before, &now, has_row), moved, "{now:?}");
        }
    }
}
