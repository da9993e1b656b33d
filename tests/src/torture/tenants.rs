//! Tables that come and go. One writer makes a tenant, fills it for a while, and drops it once Kafka has its events.
//!
//! Each step is chosen by what the database holds, so a failover that undoes one does no harm.

use tokio_postgres::{Client, Error};

pub(super) const PATTERN: &str = "tenant_*.outbox";
/// The next tenant is made after this many transactions.
const TRANSACTIONS: i32 = 25;

pub(super) const CREATE_REGISTER: &str = "SET ROLE app;
    CREATE TABLE tenants (number int, transactions int DEFAULT 0, last xid8, is_dropped bool DEFAULT false)";

/// Whether the pipeline's row has the table of the tenant `number` as streamed.
pub(super) const IS_STREAMED: &str = "(SELECT fingerprint -> 'tables' @> jsonb_build_array(jsonb_build_object('schema', 'tenant_' || number))
    AND recovery IS NULL FROM outbox_operator.pipelines)";

/// In an open transaction. Gives the number of the tenant that it is to write to, and makes that if it is new.
pub(super) async fn choose(client: &Client) -> Result<i32, Error> {
    let newest = format!(
        "SELECT coalesce(max(number) FILTER (WHERE transactions < {TRANSACTIONS}), max(number) + 1, 1),
            count(*) FILTER (WHERE transactions < {TRANSACTIONS}) = 0 FROM tenants"
    );
    let row = client.query_one(&newest, &[]).await?;
    let (number, is_new): (i32, bool) = (row.try_get(0)?, row.try_get(1)?);
    if is_new {
        let make = format!(
            "CREATE SCHEMA tenant_{number};
             CREATE TABLE tenant_{number}.outbox (LIKE outbox_events INCLUDING ALL);
             INSERT INTO tenants VALUES ({number})"
        );
        client.batch_execute(&make).await?;
    }
    let count = format!(
        "UPDATE tenants SET transactions = transactions + 1, last = pg_current_xact_id() WHERE number = {number}"
    );
    client.batch_execute(&count).await.map(|()| number)
}

/// Drops a tenant that gets no more events, if the checkpoint is past them all.
pub(super) async fn retire(client: &Client) -> Result<(), Error> {
    let delivered = format!(
        "SELECT min(number) FROM tenants WHERE transactions >= {TRANSACTIONS} AND NOT is_dropped AND {IS_STREAMED}
            AND pg_visible_in_snapshot(last, (SELECT snapshot FROM outbox_operator.pipelines))"
    );
    let Some(number): Option<i32> = client.query_one(&delivered, &[]).await?.try_get(0)? else {
        return Ok(());
    };
    let drop = format!(
        "DROP SCHEMA tenant_{number} CASCADE; UPDATE tenants SET is_dropped = true WHERE number = {number}"
    );
    client.batch_execute(&drop).await
}
