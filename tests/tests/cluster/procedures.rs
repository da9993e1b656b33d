//! The numbered steps in the docs, with the commands as they stand there.

use std::{collections::VecDeque, fs};

use anyhow::{Context, Result, ensure};
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::json;

use crate::shop::{PIPELINE, Shop, assert_names};

/// The steps that are still to be taken, each as its text.
struct Procedure(VecDeque<String>);

impl Procedure {
    fn read(page: &str, heading: &str) -> Result<Self> {
        let text = fs::read_to_string(tools::repository().join("docs").join(page))?;
        let (_, section) = text.split_once(&format!("# {heading}\n")).context("no such heading")?;
        let mut steps = VecDeque::<String>::new();
        for line in section.lines().take_while(|line| !line.starts_with('#')) {
            if line.starts_with(&format!("{}. ", steps.len() + 1)) {
                steps.push_back(String::new());
            }
            steps.back_mut().into_iter().for_each(|step| step.extend([line.trim(), "\n"]));
        }
        Ok(Self(steps))
    }

    fn fill_in(&mut self, placeholder: &str, value: &str) {
        self.0.iter_mut().for_each(|step| *step = step.replace(placeholder, value));
    }

    /// Runs the commands of the next step, which must speak of `subject`.
    async fn step(&mut self, shop: &Shop, subject: &str) -> Result<()> {
        let step = self.0.pop_front().context("no step is left")?;
        assert_names(&step, subject);
        for block in step.split("```").skip(1).step_by(2) {
            match block.split_once('\n') {
                Some(("sql", sql)) => shop.postgres.client().await?.batch_execute(sql).await?,
                Some(("sh", lines)) => {
                    for line in lines.lines() {
                        let line = line.replace("NAME", "orders");
                        shop.obey(&format!("{line} -n {}", shop.namespace.name()), "").await?;
                    }
                }
                _ => anyhow::bail!("{block:?} cannot be run"),
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<()> {
        ensure!(self.0.is_empty(), "these steps were not taken: {:?}", self.0);
        Ok(())
    }
}

#[tokio::test]
async fn a_major_upgrade_and_then_a_lost_slot_leave_nothing_but_events() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.postgres = Postgres::start(14, &[]).await?;
    shop.set_uri(&shop.postgres.uri());
    shop.stream(json!({})).await?;
    shop.flows().await?.exactly_once()?;

    let mut procedure = Procedure::read("detaching.md", "Steps")?;
    procedure.step(&shop, "Stop the application").await?;
    procedure.step(&shop, "detach").await?;
    let in_use = "SELECT EXISTS (TABLE pg_replication_slots)
        OR EXISTS (SELECT FROM pg_stat_activity WHERE application_name LIKE 'outbox%')";
    assert!(!shop.postgres.value::<bool>(in_use).await?);
    shop.write(3).await?;
    shop.shows(3, &["Cause Detached", "kubectl outbox attach orders"]).await?;
    procedure.step(&shop, "pg_upgrade").await?;
    shop.postgres.upgrade(NEWEST_POSTGRES).await?;
    shop.write(4).await?;
    procedure.step(&shop, "Secret").await?;
    procedure.step(&shop, "attach").await?;
    procedure.step(&shop, "Start the application").await?;
    procedure.finish()?;
    shop.flows().await?.exactly_once()?;
    shop.namespace.events(Reason::Detached).await?;
    shop.namespace.events(Reason::Attached).await?;
    assert_eq!(shop.namespace.get(PIPELINE).await?["status"]["formerDatabase"], json!(null));

    shop.postgres.drop_slot(&shop.status("slot").await?).await?;
    shop.flows().await?.at_least_once()?;
    shop.namespace.events(Reason::GapRecovered).await?;
    shop.audit().await
}

#[tokio::test]
async fn a_database_that_was_emptied_without_detaching_is_left_for_its_restore() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({})).await?;
    shop.flows().await?.exactly_once()?;
    shop.apply(json!({"suspend": true})).await?;
    shop.pods(0).await?;
    shop.write(3).await?;
    let dump = shop.postgres.dump().await?;
    eventually("the database is dropped", DEADLINE, || shop.postgres.empty_database()).await?;

    // The operator looks at once.
    shop.apply(json!({"relay": {"podLabels": {"after": "the-drop"}}})).await?;
    shop.shows(3, &["Cause StateVanished", "start-over="]).await?;
    let mut procedure = Procedure::read("detaching.md", "If you did not detach")?;
    procedure.step(&shop, "Restore").await?;
    shop.postgres.load_dump(&dump).await?;
    shop.apply(json!({"suspend": false})).await?;
    shop.namespace.reports("orders", ConditionType::Stalled, Reason::GapHalted).await?;
    procedure.step(&shop, "recover").await?;
    procedure.finish()?;
    shop.flows().await?.at_least_once()?;
    shop.namespace.events(Reason::StateVanished).await.map(drop)
}

#[tokio::test]
async fn a_bad_event_is_mended_another_is_discarded_and_renames_are_followed() -> Result<()> {
    let mut shop = Shop::new().await?;
    shop.stream(json!({})).await?;
    let odd = Outbox { aggregate_type: "no topic".into(), ..shop.outbox.clone() };

    let id = odd.insert(&shop.postgres.client().await?, "first").await?;
    shop.shows(3, &["Cause BadEvent", &format!("kubectl outbox park orders --id {id}")]).await?;
    let mut procedure = Procedure::read("bad-events.md", "One bad event")?;
    procedure.fill_in("EVENT", &id);
    procedure.fill_in("'orders'", &format!("'{}'", shop.outbox.aggregate_type));
    for subject in ["park", "UPDATE", "retry"] {
        procedure.step(&shop, subject).await?;
    }
    procedure.finish()?;

    let id = odd.insert(&shop.postgres.client().await?, "second").await?;
    shop.obey(&shop.shows(3, &[&format!("park orders --id {id}")]).await?, "outbox park").await?;
    let offer = format!("kubectl outbox discard orders --id {id}");
    shop.obey(&shop.shows(0, &[&offer]).await?, "outbox discard").await?;
    assert_eq!(
        shop.postgres.value::<String>("SELECT event_id FROM outbox_operator.discarded").await?,
        id
    );
    shop.flows().await?.exactly_once()?;

    let mut procedure = Procedure::read("renaming.md", "A table")?;
    procedure.step(&shop, "RENAME").await?;
    shop.outbox.table = "order_events".into();
    shop.write(5).await?;
    procedure.step(&shop, "patch").await?;
    procedure.finish()?;
    shop.flows().await?.exactly_once()?;

    let mut procedure = Procedure::read("renaming.md", "A column")?;
    procedure.step(&shop, "RENAME").await?;
    procedure.step(&shop, "patch").await?;
    procedure.finish()?;
    let insert = format!(
        "INSERT INTO order_events (aggregate_type, aggregate_id, event_type, body) VALUES ('{}', 'key', 'Created', '{{}}')",
        shop.outbox.aggregate_type
    );
    let before = shop.kafka.count(&shop.outbox.topic()).await?;
    shop.postgres.execute(&insert).await?;
    shop.kafka.wait_for(&shop.outbox.topic(), before + 1).await?;
    assert_eq!(shop.namespace.get(PIPELINE).await?["status"]["lastGap"], json!(null));
    shop.audit().await
}
