//! By whatever road a row comes into the outbox or leaves it, with default settings its event arrives, or the
//! pipeline stops and names the table and a remedy that works.

mod matrix;

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use outbox_crds::Reason;
use outbox_tests::{DEADLINE, NEWEST_POSTGRES, Relay, eventually, on_each_postgres, scale};
use serde_json::json;

use crate::stage::*;

/// Cases at a time. Each mostly waits for heartbeats.
const CONCURRENCY: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outbox {
    /// By `outbox.create`.
    Made,
    /// These two are the application's own, and have no journal.
    Flat,
    Partitioned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RelayState {
    Streaming,
    Stopped,
    SlotLost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    /// Every event arrives unaided, unchanged and in order.
    Flows,
    /// At a gap, until a `recover` task.
    Halts,
    /// Until the SQL in its message is run.
    Stops(Reason),
}

/// For each table that a road applies to, the outcome in each state of the relay.
type Outcomes = &'static [(Outbox, [Outcome; 3])];

struct Road {
    name: &'static str,
    steps: &'static [&'static str],
    outcomes: Outcomes,
    versions: RangeInclusive<u32>,
}

/// Writes out the events in a road's steps, and remembers them.
struct Script {
    aggregate_type: String,
    /// The id of each, and whether it must arrive even if the slot is lost.
    events: Vec<(String, bool)>,
}

impl Script {
    fn owed(&self) -> Vec<&String> {
        self.events.iter().filter(|(_, is_owed)| *is_owed).map(|(id, _)| id).collect()
    }

    fn expand(&mut self, step: &str) -> String {
        let words = ["EVENT(", "DOOMED(", "LATER(", "COPY(", "MERGE("];
        let found = words.into_iter().filter_map(|word| Some((step.find(word)?, word))).min();
        let Some((start, word)) = found else { return step.into() };
        let (table, rest) = step[start + word.len()..].split_once(')').unwrap();
        let seq = self.events.len();
        let id = format!("00000000-0000-0000-0000-{seq:012}");
        let (time, kind) = match word {
            "LATER(" => ("2002-06-01", "Created"),
            "DOOMED(" => ("2001-06-01", "Doomed"),
            _ => ("2001-06-01", "Created"),
        };
        let columns = "(id, seq, created_at, aggregate_type, aggregate_id, event_type, payload)";
        let values = [&id, &seq.to_string(), time, &self.aggregate_type, "key", kind, "{}"];
        let insert =
            format!("{columns} OVERRIDING SYSTEM VALUE VALUES ('{}')", values.join("', '"));
        let sql = match word {
            "COPY(" => {
                format!("COPY {table} {columns} FROM PROGRAM 'echo {}' CSV", values.join(","))
            }
            "MERGE(" => format!(
                "MERGE INTO {table} USING (SELECT) one ON false WHEN NOT MATCHED THEN INSERT {insert}"
            ),
            _ => format!("INSERT INTO {table} {insert}"),
        };
        self.events.push((id, word != "DOOMED("));
        format!("{}{sql}{}", &step[..start], self.expand(rest))
    }
}

async fn begin(version: u32, outbox: Outbox) -> Result<(Stage, Relay)> {
    let table = if outbox == Outbox::Flat { Table::Own } else { Table::Created };
    let mut stage =
        Stage::with_settings(version, table, &[("max_prepared_transactions", "1")]).await?;
    stage.spec(json!({"delivery": null, "outbox": {"create": outbox == Outbox::Made}}));
    // For the steps that only a superuser may take. It then owns what they make, as an application would.
    stage.postgres.execute("ALTER ROLE app SUPERUSER").await?;
    if outbox == Outbox::Partitioned {
        stage
            .migrate(
                "CREATE TABLE outbox_events (id uuid, seq bigint, created_at timestamptz, aggregate_type text,
                    aggregate_id text, event_type text, payload jsonb, PRIMARY KEY (created_at, id)) PARTITION BY RANGE (created_at);
                 CREATE TABLE rest PARTITION OF outbox_events DEFAULT",
            )
            .await?;
    }
    let relay = stage.stream().await?;
    if outbox != Outbox::Flat {
        let leaf = "CREATE TABLE leaf PARTITION OF outbox_events FOR VALUES FROM ('2001-01-01') TO ('2002-01-01')";
        stage.migrate(leaf).await?;
    }
    Ok((stage, relay))
}

/// The id and type of each record, with no repeats.
async fn arrivals(stage: &Stage, awaited: &[&String]) -> Result<Vec<(String, String)>> {
    eventually("the events arrive", DEADLINE, || async {
        let mut firsts: Vec<(String, String)> = Vec::new();
        for record in stage.records().await? {
            let [id, kind] =
                ["id", "eventType"].map(|name| record.header(name).unwrap_or_default().to_owned());
            if firsts.iter().all(|(earlier, _)| *earlier != id) {
                firsts.push((id, kind));
            }
        }
        let missing = Vec::from_iter(
            awaited.iter().filter(|id| firsts.iter().all(|(found, _)| found != **id)),
        );
        ensure!(missing.is_empty(), "{missing:?} are missing");
        Ok(firsts)
    })
    .await
}

async fn travel(
    version: u32,
    road: &Road,
    outbox: Outbox,
    state: RelayState,
    outcome: Outcome,
) -> Result<()> {
    let (stage, relay) = begin(version, outbox).await?;
    let mut script =
        Script { aggregate_type: stage.outbox.aggregate_type.clone(), events: Vec::new() };
    stage.migrate(&script.expand("EVENT(outbox_events)")).await?;
    stage.kafka.wait_for(&stage.outbox.topic(), 1).await?;
    let mut running = None;
    match state {
        RelayState::Streaming => running = Some(relay),
        _ => stage.stop(relay).await?,
    }

    let client = stage.postgres.client().await?;
    for step in road.steps {
        let sql = script.expand(step);
        match sql.strip_prefix("MEANWHILE ") {
            Some(sql) => stage.migrate(sql).await?,
            None => client.batch_execute(&sql).await.with_context(|| format!("running {sql}"))?,
        }
    }
    if state == RelayState::SlotLost {
        stage.postgres.drop_slot(SLOT).await?;
    }

    let relay = running.map_or_else(|| stage.start(), Ok)?;
    match outcome {
        Outcome::Flows => {}
        Outcome::Halts => {
            let gap = relay.halted().await?;
            let message = relay.stopped_by(Reason::GapHalted).await?;
            ensure!(
                message.contains("outbox_events")
                    && message.contains(&format!("recover --gap {gap}")),
                "{message}"
            );
            stage.task("recover", &gap).await?;
        }
        Outcome::Stops(reason) => {
            let remedy = || async {
                let message = relay.stopped_by(reason).await?;
                ensure!(message.contains("outbox_events"), "{message}");
                stage.migrate(message.split_once("run: ").context("it gives no SQL")?.1).await
            };
            // Its first message may be from the middle of the road.
            eventually("the remedy is followed", DEADLINE, remedy).await?;
        }
    }

    let is_lost = state == RelayState::SlotLost && outcome == Outcome::Halts;
    script.events.iter_mut().for_each(|(_, is_owed)| *is_owed |= !is_lost);
    arrivals(&stage, &script.owed()).await?;
    stage.migrate(&script.expand("EVENT(outbox_events)")).await?;
    let owed = script.owed();
    let arrived = arrivals(&stage, &owed).await?;
    if outcome != Outcome::Halts {
        ensure!(arrived.iter().map(|(id, _)| id).eq(owed), "out of order: {arrived:?}");
        ensure!(arrived.iter().all(|(_, kind)| kind != "Changed"), "changed: {arrived:?}");
    }
    // No checkpoint passes a gap, so none is still to be found.
    stage.checkpointed().await?;
    relay.ready().await
}

#[tokio::test]
async fn every_road_into_and_out_of_the_table_ends_in_the_event_or_a_remedy() -> Result<()> {
    let only = std::env::var("ROAD").unwrap_or_default();
    on_each_postgres(async |version| {
        let mut cases = Vec::new();
        let is_wanted =
            |road: &&Road| road.versions.contains(&version) && road.name.contains(&only);
        for road in matrix::ROADS.iter().filter(is_wanted) {
            for (outbox, outcomes) in road.outcomes {
                let states = [RelayState::Streaming, RelayState::Stopped, RelayState::SlotLost];
                // Versions differ in what they stream. These are many of CI's minutes, so make test-long has the rest.
                let is_run = |(state, _): &(RelayState, _)| match state {
                    RelayState::Streaming => true,
                    RelayState::SlotLost => scale(version == NEWEST_POSTGRES, true),
                    RelayState::Stopped => scale(false, true),
                };
                cases.extend(states.into_iter().zip(outcomes).filter(is_run).map(
                    |(state, outcome)| async move {
                        let travelled = travel(version, road, *outbox, state, *outcome).await;
                        let case =
                            format!("{}: {outbox:?}, {state:?}, expecting {outcome:?}", road.name);
                        travelled.err().map(|error| format!("FAILED {case}: {error:#}"))
                    },
                ));
            }
        }
        ensure!(!cases.is_empty(), "no road has {only:?} in its name");
        let outcomes: Vec<_> =
            futures::stream::iter(cases).buffer_unordered(CONCURRENCY).collect().await;
        let failures = Vec::from_iter(outcomes.into_iter().flatten());
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
    .await
}
