//! From what is there to what must be done, and what stands in the way. No I/O.

use outbox_crds::{Identifier, Layout, Pipeline, Problem, Reason, TableName, spec::RecordSpec};

use super::{
    Observation,
    grants::{self, Scope},
    ownership,
    step::Step,
    table,
};
use crate::{
    Reread,
    catalog::{Publication, Table},
    state::{self, Presence, Row},
};

#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// Safe to take whatever the problems are.
    pub steps: Vec<Step>,
    pub problems: Vec<Problem>,
    pub layout: Option<RecordSpec>,
    pub recovery_order: Option<String>,
}

struct Planner<'a> {
    pipeline: &'a Pipeline,
    seen: &'a Observation,
    plan: Plan,
}

type Outcome<T = ()> = Result<T, Problem>;

impl Plan {
    pub fn new(pipeline: &Pipeline, seen: &Observation) -> Self {
        let mut planner = Planner { pipeline, seen, plan: Self::default() };
        let server = planner.server();
        planner.note(server);
        let claim = planner.row();
        let claimed = planner.note(claim).is_some();
        let outcomes = match &pipeline.table {
            None => vec![planner.members(), planner.empty_publication()],
            Some(name) => match planner.table(name) {
                Ok(table) => vec![
                    planner.columns(&table),
                    planner.publication(name, &table),
                    planner.first_slot(),
                ],
                Err(problem) => vec![Err(problem)],
            },
        };
        for outcome in outcomes {
            planner.note(outcome);
        }
        if !claimed {
            planner.plan.steps.clear();
        }
        planner.plan
    }
}

impl Planner<'_> {
    fn note<T>(&mut self, outcome: Outcome<T>) -> Option<T> {
        let problems = &mut self.plan.problems;
        outcome
            .map_err(|problem| {
                if !problems.contains(&problem) {
                    problems.push(problem);
                }
            })
            .ok()
    }

    fn server(&self) -> Outcome {
        let server = &self.seen.server;
        if server.wal_level != "logical" {
            let cause = format!("wal_level is {}", server.wal_level);
            return Err(Problem::new(Reason::WalLevelNotLogical, cause));
        }
        if self.seen.slot.is_none() && server.free_slots <= 0 {
            let cause = "every slot that max_replication_slots allows is taken";
            return Err(Problem::new(Reason::ServerLimitReached, cause));
        }
        Ok(())
    }

    fn row(&mut self) -> Outcome {
        let schema = &self.pipeline.state_schema;
        if self.seen.state == Presence::Forbidden {
            let role = &self.seen.server.role;
            return Err(self.denied(
                format!("use the state tables in {schema}"),
                format!(
                    "Choose another postgres.stateSchema, or run GRANT USAGE ON SCHEMA {schema} TO {role}; \
                     GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}."
                ),
            ));
        }
        let unclaimed = ownership::settle(self.pipeline, self.seen)?;
        if self.seen.state == Presence::Missing {
            let sql = self.schema(schema, self.seen.server.state_schema)? + &state::ddl(schema);
            let grants = grants::sql(&self.seen.lacks, Scope::State, true)?;
            self.plan.steps.push(Step::CreateState(sql + &grants));
        } else {
            self.grant(Scope::State)?;
        }
        if unclaimed {
            // The row remembers whether the table was empty, which takes a look at it.
            if let (Some(name), Some(table)) = (&self.pipeline.table, &self.seen.table) {
                self.usable(name, table)?;
            }
            self.plan.steps.push(Step::Claim { found_empty: !self.seen.table_has_rows });
        }
        Ok(())
    }

    fn table(&mut self, name: &TableName) -> Outcome<Table> {
        if let Some(table) = &self.seen.table {
            self.usable(name, table)?;
            return self.grant(Scope::Outbox).map(|()| table.clone());
        }
        if !self.pipeline.spec.outbox.create {
            return Err(Table::missing(name));
        }
        let schema = self.schema(&name.schema, self.seen.server.table_schema)?;
        let ddl = table::ddl(self.pipeline, name, self.seen.server.now);
        let grants = grants::sql(&self.seen.lacks, Scope::Outbox, true)?;
        self.plan.steps.push(Step::CreateTable(schema + &ddl + &grants));
        Ok(table::foreseen())
    }

    fn grant(&mut self, scope: Scope) -> Outcome {
        let sql = grants::sql(&self.seen.lacks, scope, false)?;
        self.plan.steps.extend((!sql.is_empty()).then(|| Step::Grant(sql.trim_start().into())));
        Ok(())
    }

    fn usable(&self, name: &TableName, table: &Table) -> Outcome {
        let role = &self.seen.server.role;
        if !table.logged {
            let cause = format!("{name} is no table, or it or one of its partitions is unlogged");
            return Err(Problem::new(Reason::TableUnsupported, cause));
        }
        if !table.readable {
            return Err(self.denied(
                format!("read every row of {name}, as a recovery must"),
                format!(
                    "Run GRANT USAGE ON SCHEMA {} TO {role}; GRANT SELECT ON {name} TO {role}. \
                     Under row-level security it also needs BYPASSRLS.",
                    name.schema
                ),
            ));
        }
        Ok(())
    }

    fn columns(&mut self, table: &Table) -> Outcome {
        self.plan.layout = Some(table.layout(self.pipeline)?);
        let reread = Reread::new(self.pipeline, table, self.seen.server.tracks_commit_time)?;
        self.plan.recovery_order = Some(reread.describe_order());
        Ok(())
    }

    /// Any message may have any member, so all defaults are in force.
    fn members(&mut self) -> Outcome {
        let record = &self.pipeline.spec.record;
        self.plan.layout = Some(match record.mapping()? {
            Some(_) => record.clone(),
            None => Layout::resolve(record, |_| true)?.to_spec(),
        });
        Ok(())
    }

    /// pgoutput wants a publication even for messages, which belong to none.
    fn empty_publication(&mut self) -> Outcome {
        if self.seen.publication.is_none() {
            self.may_create("a publication")?;
            let sql = format!(
                "CREATE PUBLICATION {} WITH (publish = 'insert');",
                self.pipeline.publication
            );
            self.plan.steps.push(Step::CreatePublication(sql));
        }
        Ok(())
    }

    fn publication(&mut self, outbox: &TableName, table: &Table) -> Outcome {
        let name = &self.pipeline.publication;
        let Some(found) = &self.seen.publication else {
            // With inserts alone, the application's deletes need no replica identity.
            let sql = format!(
                "CREATE PUBLICATION {name} FOR TABLE {outbox} \
                 WITH (publish = 'insert', publish_via_partition_root = true);"
            );
            if !table.owned {
                return Err(
                    self.left_to_owner(&format!("publish {outbox}, which it does not own"), &sql)
                );
            }
            self.may_create("a publication")?;
            self.plan.steps.push(Step::CreatePublication(sql));
            return Ok(());
        };
        let sql = self.repairs(found, outbox, table)?;
        if !sql.is_empty() {
            let relists = !found.has_table || found.filtered;
            if !found.owned || (relists && !table.owned) {
                return Err(self.left_to_owner(&format!("repair the publication {name}"), &sql));
            }
            self.plan.steps.push(Step::RepairPublication(sql));
        }
        Ok(())
    }

    /// Only ever widens, so that whoever else reads the publication misses nothing.
    fn repairs(&self, found: &Publication, outbox: &TableName, table: &Table) -> Outcome<String> {
        let name = &self.pipeline.publication;
        let ours = self.seen.row.as_ref().is_some_and(|row| row.made(self.pipeline));
        if found.filtered && !ours {
            let cause =
                format!("the publication {name} has a row filter or column list for {outbox}");
            return Err(Problem::new(Reason::PublicationFiltered, cause));
        }
        let operations = [&["insert".to_owned()], &found.operations[..]].concat().join(", ");
        let repairs = [
            (found.filtered, format!("DROP TABLE {outbox}")),
            (found.filtered || !found.has_table, format!("ADD TABLE {outbox}")),
            (!found.has_inserts(), format!("SET (publish = '{operations}')")),
            (
                table.partitioned && !found.via_root,
                "SET (publish_via_partition_root = true)".into(),
            ),
        ];
        let needed = repairs.into_iter().filter(|(needed, _)| *needed);
        let sql = needed.map(|(_, change)| format!("ALTER PUBLICATION {name} {change};"));
        let sql = Vec::from_iter(sql).join("\n");
        let has_changes = found.operations.iter().any(|kind| kind == "update" || kind == "delete");
        let harm = if !found.has_table && has_changes && !table.identified {
            format!("updates and deletes would fail in {outbox}, which has no replica identity")
        } else if table.partitioned && !found.via_root && !ours {
            "its other readers would get partitions under the name of their root".into()
        } else {
            return Ok(sql);
        };
        let cause = format!("the publication {name} is not repaired, because {harm}");
        Err(Problem::new(Reason::PublicationUnfit, cause)
            .with_remedy(format!("If that does no harm, run: {sql}")))
    }

    fn first_slot(&self) -> Outcome {
        let new = Row { found_empty: !self.seen.table_has_rows, ..Row::default() };
        let row = self.seen.row.as_ref().unwrap_or(&new);
        if self.seen.slot.is_none() && !row.owns_slot() {
            row.existing_rows(self.pipeline)?;
        }
        Ok(())
    }

    /// What must precede a `CREATE TABLE` in `schema`.
    fn schema(&self, schema: &Identifier, may_create_in: Option<bool>) -> Outcome<String> {
        match may_create_in {
            Some(true) => Ok(String::new()),
            Some(false) => Err(self.denied(
                format!("create tables in the schema {schema}"),
                format!("Run GRANT USAGE, CREATE ON SCHEMA {schema} TO {}.", self.seen.server.role),
            )),
            None => {
                self.may_create(&format!("the schema {schema}"))?;
                Ok(format!("CREATE SCHEMA IF NOT EXISTS {schema};\n"))
            }
        }
    }

    fn may_create(&self, what: &str) -> Outcome {
        let server = &self.seen.server;
        let grant = format!("Run GRANT CREATE ON DATABASE {} TO {}.", server.database, server.role);
        if server.may_create { Ok(()) } else { Err(self.denied(format!("create {what}"), grant)) }
    }

    fn left_to_owner(&self, what: &str, sql: &str) -> Problem {
        self.denied(
            what.into(),
            format!("Make it a member of the owning role, or have the owner run: {sql}"),
        )
    }

    fn denied(&self, what: String, remedy: String) -> Problem {
        let cause = format!("the role {} may not {what}", self.seen.server.role);
        Problem::new(Reason::PrivilegeMissing, cause).with_remedy(remedy)
    }
}
