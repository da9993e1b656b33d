//! The idempotent consumer.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use rdkafka::ClientConfig;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::{Socket, Transaction};
use tracing::Instrument;

use crate::database::{Connector, Database, connector};
use crate::partitions::Partitions;
use crate::{Error, HandlerError, Record, trace};

const DEFAULT_RETENTION: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// The pause after a full batch, and the longest after any other.
const PRUNE_SOON: Duration = Duration::from_millis(100);
const PRUNE_LATER: Duration = Duration::from_secs(10 * 60);

/// Applies each event to PostgreSQL once, and those of a partition in order.
///
/// One transaction records the event's `id` header and the consumer group in
/// [`processed_events`](crate::PROCESSED_EVENTS_SQL) and runs the handler. The offset is committed
/// only after that transaction. An event that is already recorded is skipped.
///
/// ```no_run
/// use outbox_client::{Consumer, HandlerError, Record};
/// use tokio_postgres::{NoTls, Transaction};
///
/// async fn ship(transaction: &mut Transaction<'_>, record: &Record) -> Result<(), HandlerError> {
///     let order = str::from_utf8(record.key().ok_or("no key")?)?;
///     transaction.execute("INSERT INTO shipments (order_id) VALUES ($1)", &[&order]).await?;
///     Ok(())
/// }
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let mut kafka = rdkafka::ClientConfig::new();
/// kafka.set("bootstrap.servers", "kafka:9092").set("group.id", "shipping");
/// let consumer = Consumer::new(kafka, "postgresql://app@postgres/app".parse()?, NoTls);
///
/// let shutdown = async { tokio::signal::ctrl_c().await.expect("no signal handler") };
/// tokio::spawn(consumer.run(&["events.order"], ship, shutdown)).await??;
/// # Ok(())
/// # }
/// ```
pub struct Consumer {
    kafka: ClientConfig,
    connect: Connector,
    retention: Duration,
}

impl Consumer {
    /// `kafka` needs `bootstrap.servers` and `group.id`. Here `auto.offset.reset` defaults to
    /// `earliest`, and `isolation.level`, `enable.auto.commit`, `enable.auto.offset.store` and
    /// `enable.partition.eof` are overridden.
    ///
    /// The consumer keeps one connection to `postgres`, and opens another after any failure.
    pub fn new<T>(kafka: ClientConfig, postgres: tokio_postgres::Config, tls: T) -> Self
    where
        T: MakeTlsConnect<Socket, Stream: Send, TlsConnect: Send> + Clone + Send + Sync + 'static,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
    {
        Self { kafka, connect: connector(postgres, tls), retention: DEFAULT_RETENTION }
    }

    /// How long the group remembers an event; 30 days by default. A later repeat is handled again.
    #[must_use]
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }

    /// Consumes `topics` until `shutdown` completes. It then finishes the attempt in progress,
    /// commits its offsets and leaves the group.
    ///
    /// An attempt that fails, in `handler` or in the database, is logged, rolled back and repeated
    /// without limit, while the rest of that partition waits. So is one that takes four fifths of
    /// `max.poll.interval.ms`. To pass over a record, return `Ok`.
    ///
    /// Only what `handler` does through the transaction happens once.
    pub async fn run(
        self,
        topics: &[&str],
        handler: impl AsyncFnMut(&mut Transaction<'_>, &Record) -> Result<(), HandlerError>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let worker = Worker {
            group: self.kafka.get("group.id").ok_or(Error::MissingGroup)?.into(),
            time_limit: poll_interval(&self.kafka)? * 4 / 5,
            retention: self.retention,
            connect: self.connect,
            idle: None,
        };
        let partitions = Partitions::subscribe(self.kafka, topics)?;
        let outcome = worker.run(&partitions, handler, shutdown).await;
        partitions.close().await;
        outcome
    }
}

impl fmt::Debug for Consumer {
    /// Leaves out the configuration, which holds passwords.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Consumer")
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}

fn poll_interval(kafka: &ClientConfig) -> Result<Duration, Error> {
    let millis = kafka.create_native_config()?.get("max.poll.interval.ms")?;
    // The library prints a number that it has checked.
    Ok(Duration::from_millis(millis.trim_end_matches('\0').parse().unwrap_or(300_000)))
}

struct Worker {
    group: String,
    /// Any longer, and another member would get the partition, only to wait for our transaction.
    time_limit: Duration,
    retention: Duration,
    connect: Connector,
    /// A connection comes back here only from work that succeeded.
    idle: Option<Database>,
}

impl Worker {
    async fn run(
        mut self,
        partitions: &Partitions,
        mut handler: impl AsyncFnMut(&mut Transaction<'_>, &Record) -> Result<(), HandlerError>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut shutdown = pin!(shutdown);
        let prune_interval = self.retention.clamp(PRUNE_SOON, PRUNE_LATER);
        // Not at once: after a long stop, the first records are repeats of the oldest entries.
        let mut prune_at = Instant::now() + prune_interval;
        loop {
            let turn = tokio::select! {
                biased;
                () = &mut shutdown => return Ok(()),
                () = sleep_until(prune_at) => None,
                turn = partitions.next() => Some(turn?),
            };
            let Some(turn) = turn else {
                let more = self.prune().await.unwrap_or_else(|error| {
                    tracing::warn!(error = &*error, "could not prune processed_events");
                    false
                });
                prune_at = Instant::now() + if more { PRUNE_SOON } else { prune_interval };
                continue;
            };
            let record = &turn.record;
            match self.apply(record, &mut handler).instrument(trace::span(record)).await {
                Ok(()) => partitions.done(turn)?,
                Err(error) if matches!(error.downcast_ref(), Some(Error::MissingTable)) => {
                    return Err(Error::MissingTable);
                }
                Err(error) => {
                    tracing::warn!(
                        topic = record.topic(),
                        partition = record.partition(),
                        offset = record.offset(),
                        error = &*error,
                        "a record failed, and will be tried again"
                    );
                    partitions.failed(turn)?;
                }
            }
        }
    }

    async fn apply(
        &mut self,
        record: &Record,
        handler: &mut impl AsyncFnMut(&mut Transaction<'_>, &Record) -> Result<(), HandlerError>,
    ) -> Result<(), HandlerError> {
        within(self.time_limit, async {
            let mut database = self.database().await?;
            database.apply((&self.group, self.time_limit), record, handler).await?;
            self.idle = Some(database);
            Ok(())
        })
        .await
    }

    async fn prune(&mut self) -> Result<bool, HandlerError> {
        within(self.time_limit, async {
            let database = self.database().await?;
            let more = database.prune(&self.group, self.retention).await?;
            self.idle = Some(database);
            Ok(more)
        })
        .await
    }

    async fn database(&mut self) -> Result<Database, HandlerError> {
        match self.idle.take() {
            Some(database) => Ok(database),
            None => (self.connect)().await,
        }
    }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, HandlerError>>,
) -> Result<T, HandlerError> {
    let too_slow = |_| format!("it took over {limit:?}; if it must, raise max.poll.interval.ms");
    timeout(limit, work).await.map_err(too_slow)?
}
