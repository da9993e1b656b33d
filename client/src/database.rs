//! The consumer's connection, and all that it does with `processed_events`.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config, Socket, Transaction};

use crate::{Error, HandlerError, Record};

/// Without these, a backend that waits for a lock, or whose member is gone, would keep its claim, and each
/// retry would leave one more behind it.
const WATCH: &str = "
    SET LOCAL client_connection_check_interval = '2s';
    SET LOCAL idle_in_transaction_session_timeout = ";

/// Waits for any other member that is handling the same event, and gives no row if that commits.
const CLAIM: &str = "
    INSERT INTO processed_events (consumer_group, id, id_sha256) VALUES ($1, $2, sha256($2))
    ON CONFLICT DO NOTHING RETURNING pg_current_xact_id()::text";

/// Fails in an aborted transaction, whose COMMIT would roll back and report success. It also makes
/// the commit wait for the disk, or a crash could undo what the offset has passed.
const CONFIRM: &str = "
    SELECT set_config('synchronous_commit',
                      replace(current_setting('synchronous_commit'), 'off', 'on'), true)
    WHERE pg_current_xact_id()::text = $1";

const PRUNE: &str = "
    DELETE FROM processed_events WHERE consumer_group = $1 AND id_sha256 = ANY (ARRAY(
        SELECT id_sha256 FROM processed_events
        WHERE consumer_group = $1 AND processed_at < now() - make_interval(secs => $2)
        ORDER BY processed_at LIMIT $3 FOR UPDATE SKIP LOCKED))";
const PRUNE_BATCH: u32 = 1000;

/// Opens connections, and hides the type of their TLS.
pub(crate) type Connector = Box<dyn Fn() -> Connecting + Send + Sync>;
type Connecting = std::pin::Pin<Box<dyn Future<Output = Result<Database, HandlerError>> + Send>>;

pub(crate) fn connector<T>(config: Config, tls: T) -> Connector
where
    T: MakeTlsConnect<Socket, Stream: Send, TlsConnect: Send> + Clone + Send + Sync + 'static,
    <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
{
    Box::new(move || {
        let (config, tls) = (config.clone(), tls.clone());
        Box::pin(async move {
            let (client, connection) = config.connect(tls).await?;
            let mut task = JoinSet::new();
            task.spawn(connection);
            Ok(Database { client, _task: task })
        })
    })
}

/// A connection. Dropping it closes the socket, even in the middle of a statement.
pub(crate) struct Database {
    client: Client,
    _task: JoinSet<Result<(), tokio_postgres::Error>>,
}

impl Database {
    /// Succeeds once the effects of `record` are committed, now or by an earlier delivery.
    pub(crate) async fn apply(
        &mut self,
        (group, time_limit): (&str, Duration),
        record: &Record,
        handler: &mut impl AsyncFnMut(&mut Transaction<'_>, &Record) -> Result<(), HandlerError>,
    ) -> Result<(), HandlerError> {
        let mut transaction = self.client.transaction().await?;
        transaction.batch_execute(&format!("{WATCH}{}", time_limit.as_millis())).await?;
        let claim = transaction
            .query_typed_opt(CLAIM, &[(&group, Type::TEXT), (&record.id(), Type::BYTEA)])
            .await;
        let claim = match claim {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => {
                return Err(Error::MissingTable.into());
            }
            claim => claim?,
        };
        let Some(claim) = claim else {
            tracing::debug!("skipped a repeat");
            return Ok(transaction.rollback().await?);
        };
        let xid: String = claim.try_get(0)?;

        handler(&mut transaction, record).await?;

        match transaction.query_typed_opt(CONFIRM, &[(&xid, Type::TEXT)]).await {
            Ok(Some(_)) => Ok(transaction.commit().await?),
            Ok(None) => Err("the handler ended its transaction; leave that to the consumer".into()),
            Err(error) if error.code() == Some(&SqlState::IN_FAILED_SQL_TRANSACTION) => {
                Err("the handler ignored an SQL error; return it, or use a savepoint".into())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Deletes one batch of old entries, and tells whether there may be more.
    pub(crate) async fn prune(&self, group: &str, age: Duration) -> Result<bool, HandlerError> {
        let (seconds, limit) = (age.as_secs_f64(), i64::from(PRUNE_BATCH));
        let deleted = self
            .client
            .execute_typed(
                PRUNE,
                &[(&group, Type::TEXT), (&seconds, Type::FLOAT8), (&limit, Type::INT8)],
            )
            .await?;
        Ok(deleted == u64::from(PRUNE_BATCH))
    }
}
