//! From a command line to the name and spec of a task. No I/O.

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args, Subcommand, ValueEnum};
use jiff::Timestamp;
use outbox_crds::Duration;
use serde_json::{Value, json};

use crate::{output::Format, pipeline};

#[derive(Subcommand)]
pub enum Request {
    /// Closes a gap by sending every row of the table that may not have been delivered.
    Recover {
        #[command(flatten)]
        options: Options,
        /// The gap's id. Default: that of the open gap.
        #[arg(long, value_name = "ID")]
        gap: Option<String>,
    },
    /// Closes a gap by giving up the events that the slot no longer holds.
    AcceptGap {
        #[command(flatten)]
        options: Options,
        /// The gap's id. Default: that of the open gap.
        #[arg(long, value_name = "ID")]
        gap: Option<String>,
        /// Gives the events up without asking.
        #[arg(long)]
        yes: bool,
    },
    /// Sends dead letters again, from their rows as those are now. One that Kafka takes is removed.
    Retry {
        #[command(flatten)]
        options: Options,
        /// The id of an event. May be repeated. Default: every dead letter.
        #[arg(long = "id", value_name = "ID")]
        ids: Vec<String>,
    },
    /// Removes dead letters for good.
    Discard {
        #[command(flatten)]
        options: Options,
        /// The id of an event. May be repeated. An empty one stands for the events that have none.
        #[arg(long = "id", value_name = "ID", required = true)]
        ids: Vec<String>,
    },
    /// Parks the one bad event that a pipeline halts at, so that the others flow on.
    Park {
        #[command(flatten)]
        options: Options,
        /// What status calls the event. Default: the one that the pipeline halts at.
        #[arg(long)]
        id: Option<String>,
    },
    /// Sends the events of a time range again, with their ids, while live events keep flowing.
    Replay {
        #[command(flatten)]
        options: Options,
        /// The start: an RFC 3339 time, or a duration back from now, such as 2h.
        #[arg(long, value_name = "TIME", value_parser = Moment::parse)]
        from: Moment,
        /// The end, which is left out. Default: when the task is recorded.
        #[arg(long, value_name = "TIME", value_parser = Moment::parse)]
        to: Option<Moment>,
        /// Only the events with this record key.
        #[arg(long)]
        key: Option<String>,
        /// Only the events of this table, where the pipeline has several.
        #[arg(long, value_name = "SCHEMA.TABLE")]
        table: Option<String>,
        /// Sends them to this topic in place of their own.
        #[arg(long)]
        topic: Option<String>,
    },
    /// Compares the events of a time range with what Kafka holds, and exits with 3 if one is missing or altered.
    Verify {
        #[command(flatten)]
        options: Options,
        /// The start: an RFC 3339 time, or a duration back from now, such as 2h.
        #[arg(long, value_name = "TIME", value_parser = Moment::parse, required_unless_present = "id")]
        from: Option<Moment>,
        /// The end, which is left out. Default: when the task is recorded.
        #[arg(long, value_name = "TIME", value_parser = Moment::parse)]
        to: Option<Moment>,
        /// Only the events with this record key.
        #[arg(long)]
        key: Option<String>,
        /// Only the event with this id. It shows where its record is.
        #[arg(long)]
        id: Option<String>,
        /// Only the events of this table, where the pipeline has several.
        #[arg(long, value_name = "SCHEMA.TABLE")]
        table: Option<String>,
        /// Sends the missing events again.
        #[arg(long)]
        repair: bool,
    },
    /// Stops a replay or a verification. Deleting its task does not.
    Cancel {
        #[command(flatten)]
        options: Options,
        /// The name of its task.
        #[arg(long, value_name = "TASK", value_parser = pipeline::object_name)]
        task: String,
    },
}

#[derive(Args)]
pub struct Options {
    /// The pipeline.
    #[arg(value_name = "NAME", value_parser = pipeline::name)]
    pub pipeline: String,
    /// The task's name. A task runs once under each name. Default: a new one.
    #[arg(long, value_name = "TASK", value_parser = pipeline::object_name)]
    name: Option<String>,
    /// Shows the task's progress until it ends, and exits by its outcome.
    #[arg(
        long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true,
        default_value = "true", default_missing_value = "true"
    )]
    pub wait: bool,
    /// Stops waiting after this long, such as 10m. The task goes on.
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Duration>,
    /// Creates nothing. With -o yaml it prints the manifest, and with server the cluster checks it.
    #[arg(
        long, value_name = "MODE", num_args = 0..=1, require_equals = true,
        default_value = "none", default_missing_value = "client"
    )]
    pub dry_run: DryRun,
    /// Prints the task, as it is when the command ends.
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DryRun {
    None,
    Client,
    Server,
}

impl DryRun {
    pub fn suffix(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Client => " (dry run)",
            Self::Server => " (server dry run)",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Moment {
    At(Timestamp),
    Ago(Duration),
}

impl Moment {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let moment = text.parse().map(Self::At).or_else(|_| text.parse().map(Self::Ago));
        moment.map_err(|_| {
            "write a time with its offset, as in 2030-01-31T08:00:00Z, or a whole number and s, m, h or d"
        })
    }

    fn resolve(self, now: Timestamp) -> Result<Timestamp> {
        match self {
            Self::At(time) => Ok(time),
            Self::Ago(ago) => {
                now.checked_sub(ago.get()).ok().with_context(|| format!("{ago} is too long ago"))
            }
        }
    }
}

impl Request {
    /// The task with which an attached pipeline goes on, once a person has vouched for its logical messages.
    pub fn confirmation(
        pipeline: &str,
        gap: &str,
        has_table: bool,
        timeout: Option<Duration>,
    ) -> Self {
        let (pipeline, gap) = (pipeline.into(), Some(gap.into()));
        let options = Options {
            pipeline,
            name: None,
            wait: true,
            timeout,
            dry_run: DryRun::None,
            output: None,
        };
        if has_table {
            Self::Recover { options, gap }
        } else {
            Self::AcceptGap { options, gap, yes: true }
        }
    }

    pub fn options(&self) -> &Options {
        match self {
            Self::Recover { options, .. }
            | Self::AcceptGap { options, .. }
            | Self::Retry { options, .. }
            | Self::Discard { options, .. }
            | Self::Park { options, .. }
            | Self::Replay { options, .. }
            | Self::Verify { options, .. }
            | Self::Cancel { options, .. } => options,
        }
    }

    pub fn needs_status(&self) -> bool {
        matches!(
            self,
            Self::Recover { gap: None, .. }
                | Self::AcceptGap { gap: None, .. }
                | Self::Park { id: None, .. }
        )
    }

    /// A name of its own each time, since the database would take a known one for a task that has run.
    /// `generateName` would not do in Git.
    pub fn name(&self, now: Timestamp) -> String {
        let Options { pipeline, name, .. } = self.options();
        let verb = match self {
            Self::Recover { .. } => "recover",
            Self::AcceptGap { .. } => "accept-gap",
            Self::Retry { .. } => "retry",
            Self::Discard { .. } => "discard",
            Self::Park { .. } => "park",
            Self::Replay { .. } => "replay",
            Self::Verify { .. } => "verify",
            Self::Cancel { .. } => "cancel",
        };
        let start = pipeline[..pipeline.floor_char_boundary(200)].trim_end_matches('.');
        name.clone().unwrap_or(format!("{start}-{verb}-{}", now.strftime("%Y%m%d-%H%M%S-%3f")))
    }

    /// `shown` is the id in status of the gap or the event that the request is about.
    pub fn spec(&self, shown: Option<&str>, now: Timestamp) -> Result<Value> {
        let pipeline = &self.options().pipeline;
        let gap = |given: &Option<String>| {
            let id = given.as_deref().or(shown).with_context(|| {
                format!("{pipeline} shows no open gap, so there is nothing to close.")
            })?;
            anyhow::Ok(json!({"gap": id}))
        };
        let (action, mut fields) = match self {
            Self::Recover { gap: given, .. } => ("recover", gap(given)?),
            Self::AcceptGap { gap: given, .. } => ("acceptGap", gap(given)?),
            Self::Retry { ids, .. } => {
                ("retryDeadLetters", json!({"ids": (!ids.is_empty()).then_some(ids)}))
            }
            Self::Discard { ids, .. } => ("discardDeadLetters", json!({"ids": ids})),
            Self::Park { id, .. } => {
                let id = id.as_deref().or(shown).with_context(|| {
                    format!("{pipeline} does not halt at a bad event, so there is nothing to park.")
                })?;
                ("parkEvent", json!({"id": id}))
            }
            Self::Cancel { task, .. } => ("cancel", json!({"task": task})),
            Self::Replay { from, to, key, table, topic, .. } => {
                let (from, to) = (from.resolve(now)?, to.map(|to| to.resolve(now)).transpose()?);
                let end = to.unwrap_or(now);
                ensure!(from < end, "the range is empty: --from, {from}, is not before {end}.");
                (
                    "replay",
                    json!({"from": from, "to": to, "key": key, "table": table, "topic": topic}),
                )
            }
            Self::Verify { from, to, key, id, table, repair, .. } => {
                let resolve =
                    |moment: &Option<Moment>| moment.map(|it| it.resolve(now)).transpose();
                let (from, to) = (resolve(from)?, resolve(to)?);
                let end = to.unwrap_or(now);
                if let Some(from) = from {
                    ensure!(from < end, "the range is empty: --from, {from}, is not before {end}.");
                }
                let repair = repair.then_some(true);
                (
                    "verify",
                    json!({"from": from, "to": to, "key": key, "id": id, "table": table, "repair": repair}),
                )
            }
        };
        if let Some(fields) = fields.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        Ok(json!({"pipeline": pipeline, action: fields}))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use outbox_crds::task::TaskSpec;

    use super::*;
    use crate::{Cli, Command};

    fn now() -> Timestamp {
        "2030-01-31T08:00:00Z".parse().unwrap()
    }

    fn request(line: &str) -> Result<Request> {
        match Cli::try_parse_from(["outbox"].into_iter().chain(line.split(' ')))?.command {
            Command::Task(request) => Ok(request),
            _ => panic!("{line} is no task"),
        }
    }

    #[test]
    fn each_command_makes_a_spec_that_the_operator_reads() {
        let range =
            json!({"from": "2030-01-30T23:00:00Z", "to": "2030-01-31T06:00:00Z", "key": "7"});
        for (line, action, fields) in [
            ("recover a", "recover", json!({"gap": "open"})),
            ("accept-gap a --gap=given", "acceptGap", json!({"gap": "given"})),
            ("cancel a --task b", "cancel", json!({"task": "b"})),
            ("verify a --id 7 --repair", "verify", json!({"id": "7", "repair": true})),
            ("verify a --from 1h", "verify", json!({"from": "2030-01-31T07:00:00Z"})),
            ("retry a", "retryDeadLetters", json!({})),
            ("discard a --id 1", "discardDeadLetters", json!({"ids": ["1"]})),
            ("park a", "parkEvent", json!({"id": "open"})),
            ("retry --id 1 --id 2 --wait a", "retryDeadLetters", json!({"ids": ["1", "2"]})),
            (
                "replay --dry-run a --from 2030-01-31T00:00:00+01:00 --to 2h --key 7",
                "replay",
                range,
            ),
        ] {
            let spec = request(line).unwrap().spec(Some("open"), now()).unwrap();
            assert_eq!(spec, json!({"pipeline": "a", action: fields}));
            serde_json::from_value::<TaskSpec>(spec).unwrap().action().unwrap();
        }
    }

    #[test]
    fn what_could_do_nothing_is_refused() {
        for (line, why) in [
            ("recover a", "no open gap"),
            ("discard a", "--id"),
            ("park a", "nothing to park"),
            ("replay a --from 1h --to 2h", "range is empty"),
            ("replay a --from 2031-01-01T00:00:00Z", "range is empty"),
            ("replay a --from 2030-01-01T00:00:00", "with its offset"),
        ] {
            let error = request(line).and_then(|request| request.spec(None, now())).unwrap_err();
            assert!(error.to_string().contains(why), "{line}: {error}");
        }
    }

    #[test]
    fn the_longest_pipeline_gets_a_valid_name() {
        assert_eq!(request("retry a").unwrap().name(now()), "a-retry-20300131-080000-000");
        let longest = format!("accept-gap {}.{}", "a".repeat(199), "b".repeat(53));
        let name = request(&longest).unwrap().name(now());
        assert!(pipeline::object_name(&name).is_ok() && !name.contains(".-"), "{name}");
    }
}
