//! `outbox-relay check`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use outbox_crds::{Problem, Reason, Secrets};
use outbox_postgres::{
    Proof, Session, Target,
    catalog::{Sample, Server, Slot},
    state::{Doubt, Gap, Row, Rows},
    survey::{self, Survey},
};

use crate::{
    config::Config,
    core::course::{self, Course, Facts},
    kafka::Outlet,
    walsender,
};

#[derive(Default)]
struct Findings {
    problems: Vec<Problem>,
    notes: Vec<String>,
    sql: Vec<String>,
}

pub async fn run(config: Result<Config, Problem>, task_command: &str) -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    match config.and_then(|config| Ok((config.secrets()?, config))) {
        Err(problem) => findings.problems.push(problem),
        Ok((secrets, config)) => {
            let kafka = async { Outlet::new(&config.pipeline, &secrets)?.prepare().await };
            let (database, kafka) =
                tokio::join!(findings.database(&config, &secrets, task_command), kafka);
            findings.problems.extend([database, kafka].into_iter().filter_map(Result::err));
        }
    }
    findings.print(&mut io::stdout().lock())?;
    Ok(if findings.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Findings {
    async fn database(
        &mut self,
        config: &Config,
        secrets: &Secrets,
        task_command: &str,
    ) -> Result<(), Problem> {
        let (pipeline, target) = (&config.pipeline, config.target(secrets)?);
        let session = target.connect().await?;
        let Survey { problems, pending, row, recovery_order, verdicts, .. } =
            survey::inspect(&session, &target, pipeline).await?;
        (self.problems, self.sql) = (problems, pending);
        self.notes.extend(recovery_order.map(|order| format!("Order of a recovery: {order}")));
        self.notes.extend(
            verdicts
                .iter()
                .map(|found| format!("{:?}, {}: {}", found.kind, found.reason, found.message)),
        );
        self.problems.extend(Server::read(&session, pipeline).await?.refuse_synchronous().err());
        self.slot(config, (&target, &session), row, task_command).await
    }

    /// Whether the role may replicate, and what the relay would make of the slot.
    async fn slot(
        &mut self,
        config: &Config,
        (target, session): (&Target, &Session),
        row: Option<Row>,
        task_command: &str,
    ) -> Result<(), Problem> {
        let pipeline = &config.pipeline;
        let mut wire = target.replicate(session).await?;
        let timeline = walsender::history(&mut wire).await?.timeline();
        wire.close().await;
        let slot = Slot::read(session, &pipeline.slot).await?;
        if slot.is_none() {
            self.sql.push(format!("-- Creates the replication slot {}.", pipeline.slot));
        }
        // Read after the slot, which a running relay moves only up to what the row already has.
        let Some(row) = row.and(Row::read(session, pipeline).await?) else { return Ok(()) };
        let facts = Facts {
            sample: Sample::since(session, pipeline, &row.progress).await?,
            slot,
            timeline,
        };
        let mut progress = row.progress.clone();
        // Any other obstacle to a course is among the survey's problems, or is the running relay.
        let mut course = course::decide(pipeline, &row, &progress, &facts);
        if let Ok(Course::OpenGap(cause)) = course {
            progress.gap = Some(Gap { id: "ID".into(), cause, finding: None });
            course = course::decide(pipeline, &row, &progress, &facts);
        }
        if course == Ok(Course::Recover(Rows::SinceCheckpoint)) {
            let finding =
                match Proof::since_checkpoint(pipeline, &progress, &facts.sample.fingerprint) {
                    _ if !facts.sample.joined_with_rows().is_empty() => Some(Doubt::RowsJoined),
                    Some(proof) => proof.run_briefly(session).await?,
                    None => None,
                };
            progress.gap.iter_mut().for_each(|gap| gap.finding = finding);
            course = course::decide(pipeline, &row, &progress, &facts);
        }
        match (course, progress.gap) {
            (Ok(Course::Halt(why)), Some(gap)) if row.progress.gap.is_none() => {
                Err(course::halted(pipeline, &gap, why, task_command)
                    .with_remedy(Reason::GapHalted.remedy()))
            }
            (Ok(Course::Halt(why)), Some(gap)) => {
                Err(course::halted(pipeline, &gap, why, task_command))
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
