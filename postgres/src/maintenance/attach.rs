//! Makes partitions: `CREATE`, then `ATTACH`.
//!
//! An insert that is on its way to the default partition fails if its range is attached meanwhile. So where
//! there is a default partition, inserts are first held at the parent, and choose their partition afterwards.

use jiff::SignedDuration;
use outbox_crds::{Problem, Reason, TableName};
use outbox_wire::{Error, Result, SqlState};

use super::{Maintenance, Observed};
use crate::{
    calendar::{Range, literal},
    catalog::MADE_EMPTY,
    privileges::{self, Kept},
    script,
};

/// A range that begins sooner than this counts as in use, since the application has a clock of its own.
const IMMINENT: SignedDuration = SignedDuration::from_mins(10);

fn name(table: &TableName, range: Range) -> TableName {
    TableName { schema: table.schema.clone(), name: table.name.with_suffix(&range.suffix()) }
}

/// The transaction, less its `BEGIN`. `postdated` says that the application is known to write ahead of time.
pub(super) fn sql(table: &TableName, observed: &Observed, range: Range, postdated: bool) -> String {
    let (name, partitioning) = (name(table, range), &observed.partitioning);
    let tablespace = partitioning.tablespace.as_ref().map(|space| format!(" TABLESPACE {space}"));
    let hold = format!("LOCK TABLE ONLY {table} IN SHARE MODE;");
    let hold = match observed.default() {
        None => String::new(),
        Some(_) if postdated || range.from.duration_since(observed.now) < IMMINENT => {
            format!("    {hold}\n")
        }
        // Nothing suggests that anyone writes to this range, so a long transaction need not keep it waiting.
        Some(_) => format!("    BEGIN {hold} EXCEPTION WHEN lock_not_available THEN END;\n"),
    };
    let statements = [
        Some("SET LOCAL lock_timeout = '40ms';".into()),
        Some(format!(
            "CREATE TABLE {name} (LIKE {table} INCLUDING ALL EXCLUDING IDENTITY EXCLUDING STATISTICS){};",
            tablespace.unwrap_or_default()
        )),
        Some(format!("COMMENT ON TABLE {name} IS '{MADE_EMPTY}';")),
        Some(privileges::close_tables(std::slice::from_ref(&name), Kept::AsOn(table))),
        partitioning.full_identity.then(|| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")),
        partitioning
            .other_owner
            .as_ref()
            .map(|owner| format!("ALTER TABLE {name} OWNER TO {owner};")),
        Some(script::finish(&format!(
            "{hold}    ALTER TABLE {table} ATTACH PARTITION {name} {};",
            range.bounds()
        ))),
    ];
    statements.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

impl Maintenance<'_> {
    pub(super) async fn attach(&mut self, missing: &[Range]) {
        self.notes.attach_trouble = None;
        for range in super::for_a_while(missing) {
            let name = name(&self.observed.policy.table, *range);
            match self.attach_one(*range).await {
                Ok(true) => self.did(format!("create the partition {name}")),
                Ok(false) => {}
                Err(error) => {
                    let trouble = self.explain(&error, &name);
                    self.notes.attach_trouble.get_or_insert(trouble);
                    // The next would meet the same lock, and make inserts wait again.
                    if error.problem.reason == Reason::DatabaseBusy {
                        break;
                    }
                }
            }
        }
    }

    /// Leaves a range to the default partition's rows in it. To move them would publish them twice, or have a recovery do so.
    async fn attach_one(&self, range: Range) -> Result<bool> {
        let Self { session, observed, .. } = self;
        let work = async {
            let (column, from, to) =
                (&observed.policy.time_column, literal(range.from), literal(range.to));
            if self.has_stray(format!("{column} >= {from} AND {column} < {to}")).await? {
                return Ok(false);
            }
            let soon = format!("now() + interval '{} s'", IMMINENT.as_secs());
            let postdated = self.has_stray(format!("{column} > {soon}")).await?;
            session
                .batch(&sql(&observed.policy.table, observed, range, postdated))
                .await
                .map(|()| true)
        };
        session.transaction(work).await
    }

    async fn has_stray(&self, condition: String) -> Result<bool> {
        let Some(default) = self.observed.default().filter(|_| self.observed.has_default_rows)
        else {
            return Ok(false);
        };
        self.session.batch("SET LOCAL statement_timeout = '1s'").await?;
        let any = format!("EXISTS (SELECT FROM {} WHERE {condition})", default.relation.name);
        self.session.value(&any, &[]).await
    }

    fn explain(&self, error: &Error, name: &TableName) -> Problem {
        let failed = |why: &str| {
            Problem::new(
                Reason::PartitionsBehind,
                format!("could not create the partition {name}: {why}"),
            )
        };
        match self.observed.default() {
            Some(default)
                if error.is(SqlState::QUERY_CANCELED) && self.observed.has_default_rows =>
            {
                let (table, old) = (&self.observed.policy.table, &default.relation);
                let new = table.name.with_suffix(&format!("_default_{}", old.oid));
                let new = TableName { schema: table.schema.clone(), name: new };
                let identity = self
                    .observed
                    .partitioning
                    .full_identity
                    .then(|| format!(" ALTER TABLE {new} REPLICA IDENTITY FULL;"));
                // Deleting would never catch up, since rows go on arriving while there is no partition for them.
                failed("the default partition cannot be scanned in the time that inserts may wait")
                    .with_remedy(format!(
                        "Swap it for an empty one, and keep the old one until its rows are delivered. \
                         As the table's owner, run: BEGIN; SET LOCAL lock_timeout = '80ms'; \
                         ALTER TABLE {table} DETACH PARTITION {}; CREATE TABLE {new} PARTITION OF {table} DEFAULT;{} COMMIT;",
                        old.name,
                        identity.unwrap_or_default()
                    ))
            }
            _ => failed(script::why(error)),
        }
    }
}
