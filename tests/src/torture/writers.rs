//! The application. Each event also goes into a ledger, in the same statement, where no retention reaches it.
//!
//! So the last primary's ledger says what committed, whatever a writer was told. A transaction takes its
//! turn while it holds the locks of its keys, so the turns of one key are in commit order.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Error, error::SqlState};

use super::tenants;
use crate::checker::Event;
use crate::workload::is_outage;
use crate::{DEADLINE, Outbox, connect};

const WRITERS: u64 = 4;
const KEYS: u32 = 24;
/// An insert that waits this long for a lock fails. The promised 100 ms cannot be judged on a busy machine.
const LOCK_TIMEOUT: &str = "2s";
/// No partition has this time, so its rows go to the default one, and have expired at once.
const LONG_AGO: i64 = 946_684_800;

pub(super) const CREATE_LEDGER: &str = "SET ROLE app;
    CREATE TABLE ledger (id uuid, aggregate_type text, aggregate_id text, payload jsonb,
        tx xid8 DEFAULT pg_current_xact_id());
    CREATE TABLE bad_events (id uuid);
    CREATE TABLE turns (turn bigint, tx xid8 DEFAULT pg_current_xact_id())";

pub(super) fn ledger() -> Outbox {
    Outbox { table: "ledger".into(), aggregate_type: "torture".into() }
}

/// Gives `events` ranks that follow commit order, in place of those that follow insert order.
pub(super) async fn in_commit_order(client: &Client, events: &[Event]) -> Result<Vec<Event>> {
    let query = "SELECT id::text, row_number() OVER (ORDER BY turn, (payload -> 'rank')::bigint)
        FROM ledger JOIN turns USING (tx)";
    let rows = client.query(query, &[]).await?;
    let ranks = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    let ranks: HashMap<&str, i64> = ranks.collect::<Result<_>>()?;
    let ranked = |event: &Event| {
        let rank = ranks.get(event.id.as_str()).context("an event's transaction took no turn")?;
        Ok(Event { rank: Some(*rank), ..event.clone() })
    };
    events.iter().map(ranked).collect()
}

/// What a writer knows of its write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Committed,
    /// By the writer, whole or to a savepoint, or by a failure before the commit.
    RolledBack,
    /// The commit got no answer.
    InDoubt,
}

#[derive(Debug, Default)]
pub(super) struct Diary {
    /// The ranks of each write's events.
    pub writes: Vec<(Range<i64>, Fate)>,
    /// When `COMMIT` was sent for each write that was not rolled back.
    pub commits: Vec<(Range<i64>, Timestamp)>,
    /// Transactions whose server or connection a fault took away.
    pub interrupted: usize,
    /// The errors of all others that failed.
    pub failures: Vec<String>,
}

pub(super) struct Writers {
    shared: Arc<Shared>,
    tasks: tokio::sync::Mutex<JoinSet<()>>,
}

#[derive(Default)]
struct Shared {
    uri: String,
    next_rank: AtomicI64,
    next_turn: AtomicI64,
    /// A time in the last expired partition that was attached, in seconds.
    backdate: AtomicI64,
    backfilling: AtomicBool,
    outages_begun: AtomicU64,
    outages_ended: AtomicU64,
    stopping: AtomicBool,
    diary: Mutex<Diary>,
}

impl Writers {
    pub fn start(uri: &str, seed: u64) -> Self {
        let uri = format!("{uri}?target_session_attrs=read-write&application_name=writer");
        let shared = Arc::new(Shared { uri, backdate: LONG_AGO.into(), ..Shared::default() });
        let write =
            |index| shared.clone().write(Rng::with_seed(seed.wrapping_add(index)), index == 0);
        let tasks = tokio::sync::Mutex::new((0..=WRITERS).map(write).collect());
        Self { shared, tasks }
    }

    /// Every event written from now on has at least this rank.
    pub fn next_rank(&self) -> i64 {
        self.shared.next_rank.load(SeqCst)
    }

    /// Dates half of the writes at `time` for a while, and a few from then on.
    pub async fn backfill(&self, time: i64, duration: Duration) {
        self.shared.backdate.store(time, SeqCst);
        self.shared.backfilling.store(true, SeqCst);
        sleep(duration).await;
        self.shared.backfilling.store(false, SeqCst);
    }

    /// Runs a fault that ends every writer's connection. No connection may end at any other time.
    pub async fn outage<T>(&self, fault: impl Future<Output = T>) -> T {
        self.shared.outages_begun.fetch_add(1, SeqCst);
        let outcome = fault.await;
        self.shared.outages_ended.fetch_add(1, SeqCst);
        outcome
    }

    /// Lets open transactions end.
    pub async fn stop(&self) -> Result<Diary> {
        self.shared.stopping.store(true, SeqCst);
        let tasks = std::mem::take(&mut *self.tasks.lock().await);
        timeout(DEADLINE, tasks.join_all()).await.context("a writer is stuck")?;
        Ok(std::mem::take(&mut *self.shared.diary()))
    }
}

impl Shared {
    fn diary(&self) -> MutexGuard<'_, Diary> {
        self.diary.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn write(self: Arc<Self>, mut rng: Rng, hosts_tenants: bool) {
        while !self.stopping.load(SeqCst) {
            let outages = self.outages_ended.load(SeqCst);
            let error = match connect(&self.uri).await {
                Ok(client) => {
                    self.write_on(&client, &mut rng, hosts_tenants).await.err().map(Into::into)
                }
                // Faults explain every other refusal, and only leaked connections explain this one.
                Err(error) => Some(error).filter(is_full),
            };
            if let Some(error) = error {
                if is_outage(&error) && self.outages_begun.load(SeqCst) > outages {
                    self.diary().interrupted += 1;
                } else {
                    self.diary().failures.push(format!("{} {error:#}", Timestamp::now()));
                }
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn write_on(
        &self,
        client: &Client,
        rng: &mut Rng,
        hosts_tenants: bool,
    ) -> Result<(), Error> {
        while !self.stopping.load(SeqCst) {
            let mut writes = Vec::new();
            let outcome = match hosts_tenants {
                true => self.write_for_tenant(client, rng, &mut writes).await,
                false => self.transact(client, rng, &mut writes).await,
            };
            self.diary().writes.extend(writes);
            outcome?;
            sleep(Duration::from_millis(rng.u64(..500))).await;
        }
        Ok(())
    }

    /// Keeps `writes` true at every point at which it can fail.
    async fn transact(
        &self,
        client: &Client,
        rng: &mut Rng,
        writes: &mut Vec<(Range<i64>, Fate)>,
    ) -> Result<(), Error> {
        // Read first: a transaction that began before a partition was attached may not see it.
        let odds = if self.backfilling.load(SeqCst) { 2 } else { 300 };
        let backdate = self.backdate.load(SeqCst);
        let mut keys: Vec<_> = (0..rng.u8(1..=3)).map(|_| rng.u32(..KEYS)).collect();
        // Locks taken in one order cannot deadlock.
        keys.sort_unstable();
        let locks = keys.iter().map(|key| format!("SELECT pg_advisory_xact_lock(0, {key});"));
        let locks = String::from_iter(locks);
        // Those that lock last can commit after a transaction that inserted later.
        let (early_locks, late_locks) = if rng.bool() { (&*locks, "") } else { ("", &*locks) };
        let begin = format!("BEGIN; {early_locks} SET LOCAL lock_timeout = '{LOCK_TIMEOUT}'");
        client.batch_execute(&begin).await?;

        let mut kept = Vec::new();
        for key in keys {
            let count = if rng.u16(..500) == 0 { 300 } else { 1 };
            let first = self.next_rank.fetch_add(count, SeqCst);
            let time = match (rng.u16(..odds), rng.u8(..20)) {
                (0, _) => format!("to_timestamp({backdate})"),
                (_, 0) => format!("to_timestamp({LONG_AGO})"),
                _ => "clock_timestamp()".into(),
            };
            let insert =
                insert("outbox_events", &format!("key-{key}"), first..first + count, &time);
            let (statements, is_kept) = match rng.u8(..10) {
                0 => (format!("SAVEPOINT event; {insert}; ROLLBACK TO event"), false),
                1 | 2 => (format!("SAVEPOINT event; {insert}; RELEASE event"), true),
                _ => (insert, true),
            };
            kept.extend(is_kept.then_some(writes.len()));
            writes.push((first..first + count, Fate::RolledBack));
            client.batch_execute(&statements).await?;
        }
        // A few stay open across a checkpoint, and commit after many that began later.
        let longest = if rng.u8(..50) == 0 { 2000 } else { 40 };
        sleep(Duration::from_millis(rng.u64(..longest))).await;
        client.batch_execute(&format!("SET LOCAL lock_timeout = 0; {late_locks}")).await?;
        self.end(client, rng, writes, kept).await
    }

    async fn write_for_tenant(
        &self,
        client: &Client,
        rng: &mut Rng,
        writes: &mut Vec<(Range<i64>, Fate)>,
    ) -> Result<(), Error> {
        tenants::retire(client).await?;
        client.batch_execute("BEGIN").await?;
        let (number, first) = (tenants::choose(client).await?, self.next_rank.fetch_add(2, SeqCst));
        writes.push((first..first + 2, Fate::RolledBack));
        let (table, key) = (format!("tenant_{number}.outbox"), format!("tenant-{number}"));
        client.batch_execute(&insert(&table, &key, first..first + 2, "clock_timestamp()")).await?;
        // Some are open while their table is added to the publication.
        sleep(Duration::from_millis(rng.u64(..400))).await;
        self.end(client, rng, writes, vec![0]).await
    }

    /// Takes the transaction's turn, and mostly commits. `kept` are the `writes` that it has not rolled back.
    async fn end(
        &self,
        client: &Client,
        rng: &mut Rng,
        writes: &mut [(Range<i64>, Fate)],
        kept: Vec<usize>,
    ) -> Result<(), Error> {
        let turn = self.next_turn.fetch_add(1, SeqCst);
        client.batch_execute(&format!("INSERT INTO turns VALUES ({turn})")).await?;
        if rng.u8(..10) == 0 {
            return client.batch_execute("ROLLBACK").await;
        }
        let now = Timestamp::now();
        self.diary().commits.extend(kept.iter().map(|index| (writes[*index].0.clone(), now)));
        let outcome = client.batch_execute("COMMIT").await;
        for index in kept {
            writes[index].1 = if outcome.is_ok() { Fate::Committed } else { Fate::InDoubt };
        }
        outcome
    }
}

fn is_full(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(Error::code) == Some(&SqlState::TOO_MANY_CONNECTIONS)
}

fn insert(table: &str, key: &str, Range { start, end }: Range<i64>, time: &str) -> String {
    format!(
        "WITH event AS (
            INSERT INTO {table} (created_at, aggregate_type, aggregate_id, event_type, payload)
            SELECT {time}, '{}', '{key}', 'Created', jsonb_build_object('rank', n)
            FROM generate_series({start}, {end} - 1) n
            RETURNING id, aggregate_type, aggregate_id, payload)
         INSERT INTO ledger (id, aggregate_type, aggregate_id, payload) TABLE event",
        ledger().aggregate_type
    )
}
