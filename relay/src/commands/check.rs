//! `outbox-relay check`.

use std::{
    io::{self, Write},
    process::ExitCode,
    rc::Rc,
    time::Duration,
};

use outbox_crds::{
    Problem, Reason, Secrets,
    status::{Condition, TableProblem, TablesStatus},
};
use outbox_engine::{NextAction, kafka, next_action, ports::SchemaRegistry, schemas::Trial};
use outbox_model::{Gap, HaltCause, ObservedState, PipelineState, Rows, Slot};
use outbox_postgres::{
    catalog::{self, Server},
    journal,
    observation::{self, Observation},
    scan, slot, state,
};
use outbox_wire::{ConnectOptions, Session, replication};

use crate::{config::Config, environment::Production, registry::Registry};

/// How many recent rows are tried against their schemas: of one table, and at least of each in a long list.
const TRIED_ROWS: usize = 1000;
const FEWEST_TRIED_ROWS: usize = 10;

#[derive(Default)]
struct Checklist {
    problems: Vec<Problem>,
    notes: Vec<String>,
    sql: Vec<String>,
}

pub async fn run(config: Result<Config, Problem>, task_command: &str) -> anyhow::Result<ExitCode> {
    let mut checklist = Checklist::default();
    match config.and_then(|config| Ok((config.secrets()?, config))) {
        Err(problem) => checklist.problems.push(problem),
        Ok((secrets, config)) => {
            let environment = Production {
                config: config.into(),
                tracer: None,
                maintenance_requested: Rc::default(),
            };
            let kafka = kafka::probe(&environment, &secrets);
            let (database, kafka) = tokio::join!(
                checklist.database(&environment.config, &secrets, task_command),
                kafka
            );
            checklist.problems.extend([database, kafka].into_iter().filter_map(Result::err));
            if environment.config.pipeline.spec.record.schema.is_some()
                && let Err(problem) = checklist.schemas(&environment.config, &secrets).await
            {
                checklist.add(problem);
            }
        }
    }
    checklist.print(&mut io::stdout().lock())?;
    Ok(if checklist.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Checklist {
    async fn database(
        &mut self,
        config: &Config,
        secrets: &Secrets,
        task_command: &str,
    ) -> Result<(), Problem> {
        let (pipeline, target) = (&config.pipeline, config.connect_options(secrets)?);
        let session = target.connect().await?;
        let Observation {
            problems,
            pending,
            row,
            recovery_order,
            conditions,
            tables,
            has_let_go,
            ..
        } = observation::inspect(&session, &target, pipeline, Duration::MAX).await?;
        if has_let_go {
            return Err(Problem::detached());
        }
        (self.problems, self.sql) = (problems, pending);
        self.tables(tables, &conditions);
        self.notes.extend(recovery_order.map(|order| format!("Order of a recovery: {order}")));
        self.notes.extend(
            conditions
                .iter()
                .map(|found| format!("{:?}, {}: {}", found.kind, found.reason, found.message)),
        );
        let server = Server::read(&session, pipeline).await?;
        self.problems
            .extend(catalog::refuse_synchronous(&session).await.err().map(|it| it.problem));
        if slot::read(&session, &pipeline.slot).await?.is_none() {
            self.notes.extend(server.last_slot_taken(None).map(|warning| warning.to_string()));
        }
        self.slot(config, (&target, &session), row, task_command).await
    }

    /// The database and a running relay may have given the same problem.
    fn add(&mut self, problem: Problem) {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    /// Whether the registry answers, and recent rows fit their schemas.
    async fn schemas(&mut self, config: &Config, secrets: &Secrets) -> Result<(), Problem> {
        let (pipeline, target) = (&config.pipeline, config.connect_options(secrets)?);
        let registry = Registry::new(&pipeline.spec.kafka, secrets)?;
        registry.ping().await?;
        let session = target.connect().await?;
        let listed =
            Vec::from_iter(catalog::list_tables(&session, pipeline).await?.iter().map(|it| it.oid));
        let mut tables = catalog::read_tables(&session, pipeline, &listed).await?;
        // The others are among the problems already.
        tables.retain(|table| {
            table.require_usable().is_ok()
                && outbox_records::resolve(&pipeline.spec.record, table).is_ok()
        });
        let most = (TRIED_ROWS / tables.len().max(1)).max(FEWEST_TRIED_ROWS);
        let (mut connection, mut trial) =
            (target.raw_connection(&session).await?, Trial::new(pipeline, &registry));
        for table in &tables {
            trial.try_rows(table, &scan::recent_rows(&mut connection, table, most).await?).await?;
        }
        connection.close().await;
        let findings = Vec::from_iter(trial.findings());
        if findings.is_empty() {
            self.notes.push(
                "The schema registry answers. There is no row to try against a schema.".into(),
            );
        }
        for finding in findings {
            match finding {
                Ok(note) => self.notes.push(note),
                Err(problem) => self.add(problem),
            }
        }
        Ok(())
    }

    /// A table of a list that does not fit is a problem, although the others can stream.
    fn tables(&mut self, tables: Option<TablesStatus>, conditions: &[Condition]) {
        let unfit = tables
            .into_iter()
            .flat_map(|it| it.problems)
            .filter(|it| it.reason != Reason::TableJoining);
        let problem = |it: TableProblem| {
            Problem::new(it.reason, format!("{} cannot be streamed", it.table))
                .with_remedy(it.message)
        };
        self.problems.extend(unfit.map(problem));
        let is_refused =
            conditions.iter().any(|condition| condition.reason == Reason::TooManyTables);
        if is_refused && self.problems.iter().all(|problem| problem.reason != Reason::TooManyTables)
        {
            self.problems
                .push(Problem::new(Reason::TooManyTables, Reason::TooManyTables.meaning()));
        }
    }

    /// Whether the role may replicate, and what the relay would make of the slot.
    async fn slot(
        &mut self,
        config: &Config,
        (target, session): (&ConnectOptions, &Session),
        row: Option<PipelineState>,
        task_command: &str,
    ) -> Result<(), Problem> {
        let pipeline = &config.pipeline;
        let mut connection = target.replicate(session).await?;
        let timeline = replication::history(&mut connection).await?.timeline();
        connection.close().await;
        let slot = slot::read(session, &pipeline.slot).await?;
        if slot.is_none() {
            self.sql.push(format!("-- Creates the replication slot {}.", pipeline.slot));
        }
        // Read after the slot, which a running relay moves only up to what the row already has.
        let Some(row) = row.and(state::read(session, pipeline).await?) else { return Ok(()) };
        self.problems.extend(hindrance(config, &row, slot.as_ref()));
        let observed = ObservedState {
            candidate: catalog::read_examined_candidate(session, pipeline, &row.progress).await?,
            slot,
            timeline,
        };
        let mut progress = row.progress.clone();
        // Any other blocker to an action is among the observation's problems, or is the running relay.
        let mut action = next_action::decide(pipeline, &row, &progress, &observed);
        if let Ok(NextAction::OpenGap(cause)) = action {
            progress.gap = Some(Gap { id: "ID".into(), cause, finding: None });
            action = next_action::decide(pipeline, &row, &progress, &observed);
        }
        if action == Ok(NextAction::Recover(Rows::SinceCheckpoint)) && progress.scan().is_none() {
            let (candidate, now) = (&observed.candidate, &observed.candidate.fingerprint);
            let finding = match now
                .tables
                .iter()
                .any(|table| !candidate.joined_with_rows(table).is_empty())
            {
                true => Some(HaltCause::RowsJoined),
                false => journal::first_finding(session, pipeline, &progress, now).await?,
            };
            progress.gap.iter_mut().for_each(|gap| gap.finding = finding);
            action = next_action::decide(pipeline, &row, &progress, &observed);
        }
        match (action, progress.gap) {
            (Ok(NextAction::Halt(why)), Some(gap)) if row.progress.gap.is_none() => {
                Err(next_action::halted(pipeline, &gap, why, task_command)
                    .with_remedy(Reason::GapHalted.remedy()))
            }
            (Ok(NextAction::Halt(why)), Some(gap)) => {
                Err(next_action::halted(pipeline, &gap, why, task_command))
            }
            _ if row.was_detached => {
                self.notes.push(
                    "The pipeline was detached, so its rows would be compared with their proof."
                        .into(),
                );
                Ok(())
            }
            (_, gap) => {
                self.notes.extend(
                    gap.map(|gap| format!("The table would be read again, because {}.", gap.cause)),
                );
                Ok(())
            }
        }
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for problem in &self.problems {
            writeln!(
                out,
                "Problem, {}: {}\n  {}\n",
                problem.reason,
                problem.cause,
                problem.remedy()
            )?;
        }
        for note in &self.notes {
            writeln!(out, "{note}\n")?;
        }
        if !self.sql.is_empty() {
            writeln!(out, "run would execute:\n\n{}\n", self.sql.join("\n"))?;
        }
        writeln!(out, "run {} stream.", if self.problems.is_empty() { "can" } else { "cannot" })
    }
}

/// What only a running relay can find, or shows that none is the slot's reader.
fn hindrance(config: &Config, row: &PipelineState, slot: Option<&Slot>) -> Option<Problem> {
    let Some(report) = row.fresh_report() else {
        let pid = slot?.active_pid.filter(|_| !row.held)?;
        let cause = format!("pid {pid} is using the slot {}", config.pipeline.slot);
        return Some(Problem::new(Reason::SlotInUse, cause));
    };
    let problem = &report.activity.detail;
    let is_about_events = matches!(
        problem.reason,
        Reason::BadEvent
            | Reason::DeadLettersFull
            | Reason::TopicRefusesEvents
            | Reason::TopicUnavailable
            | Reason::TopicMissing
            | Reason::SubjectMissing
            | Reason::SchemaUnusable
            | Reason::KafkaDenied
            | Reason::TransactionFailed
            | Reason::SlotInUse
            | Reason::StreamStalled
    );
    (is_about_events && report.revision == config.revision).then(|| problem.clone())
}
