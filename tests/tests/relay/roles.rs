//! `postgres.owner` beside the relay's role, with exactly the grants of docs/security.md and the runbook.

use anyhow::Result;
use outbox_crds::{Pipeline, Reason, Reference, Secrets, manifest, status::ConditionType};
use outbox_postgres::{observation, teardown};
use outbox_tests::*;
use outbox_wire::{Access, ConnectOptions, Session};
use serde_json::json;

use crate::{secured::secret, stage::*};

/// Gives the stage's pipeline a team's two roles, its own state schema, and its own table.
async fn team(stage: &mut Stage, team: &str) -> Result<()> {
    let roles = format!(
        "CREATE ROLE {team}_owner LOGIN PASSWORD 'owner-s3cret';
         CREATE ROLE {team}_relay LOGIN REPLICATION PASSWORD 'relay-s3cret';
         GRANT CREATE ON DATABASE app TO {team}_owner"
    );
    stage.postgres.execute(&roles).await?;
    let address = stage.postgres.address();
    stage.set_uri(&format!("postgresql://{team}_relay:relay-s3cret@{address}/app"));
    stage.secret("owner", &[("password", "owner-s3cret")]);
    stage.outbox.table = format!("{team}.events");
    let owner = json!({"username": {"value": format!("{team}_owner")}, "password": secret("owner", "password")});
    stage.spec(json!({
        "postgres": {"owner": owner, "stateSchema": format!("{team}_state"), "slot": team, "publication": team},
        "outbox": {"table": stage.outbox.table},
    }));
    Ok(())
}

async fn rights(stage: &Stage, role: &str) -> Result<Vec<String>> {
    let query = format!(
        "SELECT ARRAY(SELECT c.oid::regclass || ' ' || string_agg(privilege_type, ',' ORDER BY privilege_type)
            FROM pg_class c, aclexplode(relacl) WHERE grantee = '{role}'::regrole GROUP BY c.oid ORDER BY 1)"
    );
    stage.postgres.value(&query).await
}

/// Connects as the operator does.
pub async fn as_operator(manifest: &Manifest) -> Result<(Session, Pipeline)> {
    let (target, pipeline) = operator_target(manifest)?;
    Ok((target.connect().await?, pipeline))
}

/// Makes one pass of the operator over the database.
pub async fn maintain(manifest: &Manifest) -> Result<()> {
    let (target, pipeline) = operator_target(manifest)?;
    observation::maintain(&target.connect().await?, &target, &pipeline).await?;
    Ok(())
}

pub fn operator_target(manifest: &Manifest) -> Result<(ConnectOptions, Pipeline)> {
    let pipeline = Pipeline::new(&manifest::parse(&manifest.yaml()?)?)?;
    let mut secrets = Secrets::default();
    for reference in Reference::postgres(&pipeline.spec)? {
        for (key, value) in &manifest.secrets[&reference.name] {
            secrets.insert(&reference, key, value.clone().into());
        }
    }
    Ok((
        ConnectOptions::new(&pipeline.spec.postgres, &secrets, Access::Restricted, "test")?,
        pipeline,
    ))
}

/// Deletes the pipeline as the operator does.
pub async fn delete(manifest: &Manifest) -> Result<teardown::Outcome> {
    let (session, pipeline) = as_operator(manifest).await?;
    Ok(teardown::release(&session, &pipeline).await?)
}

#[tokio::test]
async fn the_owner_makes_mends_and_drops_while_the_relay_only_reads() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        team(&mut stage, "shop").await?;
        stage.recover_gaps();
        stage.spec(json!({"outbox": {"retention": "1d", "partitions": {"ahead": "10d"}}}));
        let checked = Relay::check(&stage.manifest).await?;
        assert_names(&checked.stdout, "GRANT SELECT ON shop.events TO shop_relay;");

        let relay = stage.stream().await?;
        stage.flows(&relay).await?;
        let granted = [
            "shop.events SELECT",
"shop.events_journal SELECT",
            "shop_state.dead_letters DELETE,INSERT,SELECT,UPDATE",
            "shop_state.discarded INSERT,SELECT",
            "shop_state.findings DELETE,INSERT,SELECT,UPDATE",
            "shop_state.milestones INSERT,SELECT",
            "shop_state.pipelines SELECT,UPDATE",
            "shop_state.proofs DELETE,INSERT,SELECT,UPDATE",
            "shop_state.removals SELECT",
            "shop_state.tasks INSERT,SELECT,UPDATE",
            "shop_state.topics INSERT,SELECT,UPDATE",
            "shop_state.verifications DELETE,INSERT,SELECT,UPDATE",
        ];
        assert_eq!(rights(&stage, "shop_relay").await?, granted);
        stage.postgres.until("SELECT count(*) > 10 FROM pg_partition_tree('shop.events') WHERE isleaf").await?;
        let owns = "SELECT count(*) FROM pg_shdepend WHERE deptype = 'o' AND refobjid = 'shop_relay'::regrole";
        assert_eq!(stage.postgres.value::<i64>(owns).await?, 0);
        assert!(!relay.log().contains("PrivilegeMissing"));
        relay.terminate().await?;

        // A recovery reads the table as the relay's role, once the owner has mended its grant.
        stage.postgres.until("SELECT NOT active FROM pg_replication_slots").await?;
        stage.write(10).await?;
        stage.postgres.execute("SELECT pg_drop_replication_slot('shop')").await?;
        stage.postgres.execute("REVOKE ALL ON shop.events, shop_state.pipelines FROM shop_relay").await?;
        let relay = stage.start()?;
        stage.flows(&relay).await?.at_least_once()?;
        assert_eq!(rights(&stage, "shop_relay").await?, granted);

        // A frozen relay's connections have to be ended, which the owner may not do.
        relay.freeze()?;
        assert_eq!(delete(&stage.manifest).await?, teardown::Outcome::Removed);
        let left = "SELECT (SELECT count(*) FROM pg_replication_slots) + count(*) FROM pg_publication";
        assert_eq!(stage.postgres.value::<i64>(left).await?, 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_refused_owner_is_named_and_a_managed_relay_needs_none() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    team(&mut stage, "shop").await?;
    stage.secret("owner", &[("password", "wrong")]);
    let relay = stage.start()?;
    assert_names(&relay.stopped_by(Reason::AuthenticationFailed).await?, "postgres.owner");
    relay.set_secret("owner", "password", "owner-s3cret")?;
    stage.flows(&relay).await?;
    relay.terminate().await?;

    stage.manifest.secrets.remove("owner");
    let relay = Relay::start_with(&stage.manifest, |command| command.arg("--no-provision"))?;
    stage.flows(&relay).await?.exactly_once()
}

#[tokio::test]
async fn two_teams_share_a_database_and_no_privilege() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    team(&mut stage, "shop").await?;
    let (shop, shop_outbox) = (stage.stream().await?, stage.outbox.clone());

    stage.outbox = Outbox::unique("invoices");
    stage.kafka.create_topic(&stage.outbox.topic(), 1, &[]).await?;
    team(&mut stage, "billing").await?;
    stage.spec(json!({"postgres": {"stateSchema": "shop_state"}}));
    let intruder = stage.start()?;
    intruder.logged("Either set another postgres.stateSchema").await?;
    intruder.stopped_by(Reason::PrivilegeMissing).await?;
    drop(intruder);
    stage.spec(json!({"postgres": {"stateSchema": "billing_state"}}));
    stage.flows(&stage.start()?).await?.exactly_once()?;

    let crossing = "SELECT count(*) FROM pg_namespace, pg_roles
        WHERE nspname ~ '^(shop|billing)' AND rolname ~ '^(shop|billing)' AND left(nspname, 4) <> left(rolname, 4)
            AND has_schema_privilege(rolname, nspname, 'USAGE, CREATE')";
    assert_eq!(stage.postgres.value::<i64>(crossing).await?, 0);
    stage.outbox = shop_outbox;
    shop.reports(ConditionType::Streaming, Reason::Streaming).await?;
    stage.flows(&shop).await?.exactly_once()
}
