//! What we make is not left open to other roles by `ALTER DEFAULT PRIVILEGES`.

use anyhow::Result;
use outbox_crds::{Reason, status::ConditionType};
use outbox_tests::*;
use serde_json::json;

use crate::stage::*;

const DEFAULTS: &str = "CREATE ROLE anon; CREATE ROLE backup;
    ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT ALL ON TABLES TO anon, backup WITH GRANT OPTION;
    ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT SELECT ON TABLES TO PUBLIC;
    ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT ALL ON SEQUENCES TO anon, backup;
    ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT ALL ON FUNCTIONS TO anon";

impl Stage {
    /// Each privilege that another role has on something of `app`, as "role privilege".
    async fn given_away(&self) -> Result<Vec<String>> {
        let given = "SELECT ARRAY(SELECT DISTINCT grantee::regrole || ' ' || privilege_type
            FROM (SELECT relowner, relacl FROM pg_class UNION ALL SELECT proowner, proacl FROM pg_proc) objects,
                aclexplode(relacl)
            WHERE relowner = 'app'::regrole AND grantee <> relowner)";
        self.postgres.value(given).await
    }
}

#[tokio::test]
async fn no_other_role_gets_anything_and_one_grant_lets_the_application_write() -> Result<()> {
    on_each_postgres(async |version| {
        let mut stage = Stage::new(version, Table::Created).await?;
        stage.postgres.execute(DEFAULTS).await?;
        stage.spec(json!({"outbox": {"partitions": {"ahead": "10d"}}}));
        let relay = stage.stream().await?;
        relay.reports(ConditionType::PartitionsReady, Reason::PartitionsAhead).await?;
        assert_eq!(stage.given_away().await?, [""; 0]);

        let client = stage.postgres.superuser().await?;
        client.batch_execute("GRANT INSERT ON outbox_events TO anon; SET ROLE anon").await?;
        stage.outbox.insert_many(&client, 3, 1, 0).await?;
        stage.flows(&relay).await?.exactly_once()
    })
    .await
}

#[tokio::test]
async fn a_role_that_reads_a_table_can_read_its_new_partitions_and_journal() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    stage.stream_and_stop().await?;
    stage.postgres.execute(DEFAULTS).await?;
    let earlier = "DROP FUNCTION outbox_events_journal CASCADE; DROP TABLE outbox_events_journal;
        GRANT SELECT ON ALL TABLES IN SCHEMA public TO backup; GRANT SELECT ON ALL SEQUENCES IN SCHEMA public TO backup";
    stage.migrate(earlier).await?;
    stage.spec(json!({"outbox": {"partitions": {"ahead": "10d"}}}));
    let relay = stage.stream().await?;
    relay.reports(ConditionType::PartitionsReady, Reason::PartitionsAhead).await?;

    assert_eq!(stage.given_away().await?, ["backup SELECT"]);
    let can_dump = "SELECT count(*) > 13 AND bool_and(has_table_privilege('backup', oid, 'SELECT'))
        FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p', 'S')";
    assert!(stage.postgres.value::<bool>(can_dump).await?);
    stage.flows(&relay).await?.exactly_once()
}
