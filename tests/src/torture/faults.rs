//! Plays one round: each fault strikes at its cue, lasts beside the others, and heals itself.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use jiff::Timestamp;
use nix::sys::signal::Signal;
use outbox_crds::RESEND_HEADER;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::link::{Link, holds};
use super::rig::{Rig, SLOT, STANDBY};
use super::schedule::{self, Cue, Fault, Moment, Strike};
use super::unguarded::Promotion;
use super::writers;
use crate::{DEADLINE, Proxy, Trap, eventually};

/// How the names of the expired partitions begin.
pub(super) const BACKFILL: &str = "backfill_";
/// A moment may never come: a failover that finds a copy of the slot needs no recovery.
const WATCH: Duration = Duration::from_secs(6);
/// How long a relay is held at a moment.
const PAUSE: Duration = Duration::from_millis(300);
/// In bytes a second. Either is less than the relay has to move.
const SLOW_LINK: u32 = 8000;
const QUOTA: u32 = 2000;
const WAL_CAP_MEGABYTES: u32 = 4;

/// A fault as it really struck.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blow {
    pub fault: Fault,
    /// Another had not healed yet.
    pub overlapped: bool,
    /// Where a relay was being held.
    pub moment: Option<Moment>,
    /// The standby that it promoted had a usable copy of the slot.
    pub found_copy: bool,
}

struct Round<'a> {
    rig: &'a Rig,
    leader: usize,
    /// How many faults have had their cue.
    cued: watch::Sender<usize>,
    unhealed: Cell<usize>,
    held_at: Cell<Option<Moment>>,
    blows: RefCell<Vec<Blow>>,
}

/// Returns once all is healed.
pub(super) async fn inflict(rig: &Rig, strikes: &[Strike], leader: usize) -> Result<Vec<Blow>> {
    let round = Round {
        rig,
        leader,
        cued: watch::Sender::new(0),
        unhealed: Cell::new(0),
        held_at: Cell::new(None),
        blows: RefCell::default(),
    };
    if let Some(moment) = schedule::moment(strikes) {
        let trap = Trap { springs_on: request(moment), lets_it_pass: true };
        for link in round.links(moment) {
            link.each(|proxy| proxy.freeze_at(trap));
        }
    }
    try_join_all((0..strikes.len()).map(|turn| round.play(strikes, turn))).await?;
    Ok(round.blows.take())
}

fn request(moment: Moment) -> fn(&[u8]) -> bool {
    match moment {
        Moment::TakingLease => |bytes| holds(bytes, "epoch = epoch + 1"),
        Moment::StartingStream => |bytes| holds(bytes, "START_REPLICATION"),
        Moment::MakingSlot => |bytes| holds(bytes, "CREATE_REPLICATION_SLOT"),
        Moment::Resending => |bytes| holds(bytes, RESEND_HEADER),
    }
}

impl Round<'_> {
    fn links(&self, moment: Moment) -> &[Link; 2] {
        if moment == Moment::Resending { &self.rig.kafka_links } else { &self.rig.postgres_links }
    }

    async fn play(&self, strikes: &[Strike], turn: usize) -> Result<()> {
        let strike = &strikes[turn];
        self.cued.subscribe().wait_for(|cued| *cued == turn).await?;
        let caught = match strike.cue {
            Cue::At(moment) => self.catch(moment, strikes[0].hold + WATCH).await,
            Cue::After(delay) => {
                sleep(delay).await;
                None
            }
        };
        self.cued.send_replace(turn + 1);
        let relay = caught.unwrap_or(self.leader ^ usize::from(strike.spares_leader));
        let (outcome, ()) = tokio::join!(self.strike(strike, relay), self.release(strike.cue));
        self.unhealed.update(|unhealed| unhealed - 1);
        outcome.with_context(|| format!("in {strike:?}"))
    }

    /// Gives the relay that has come to `moment`, and is now held there.
    async fn catch(&self, moment: Moment, patience: Duration) -> Option<usize> {
        let [first, second] = self.links(moment);
        let caught = tokio::select! {
            () = first.sprung() => Some(0),
            () = second.sprung() => Some(1),
            () = sleep(patience) => None,
        };
        first.each(Proxy::disarm);
        second.each(Proxy::disarm);
        self.held_at.set(caught.map(|_| moment));
        caught
    }

    async fn release(&self, cue: Cue) {
        let Cue::At(moment) = cue else { return };
        sleep(PAUSE).await;
        self.held_at.set(None);
        for link in self.links(moment).iter().filter(|link| link.turn.try_lock().is_ok()) {
            link.each(Proxy::heal);
        }
    }

    /// Records a fault that has its victim to itself, and strikes now. Gives its place among the blows.
    fn begin(&self, strike: &Strike, victim: &str) -> usize {
        let (Strike { fault, hold, .. }, moment) = (*strike, self.held_at.get());
        let during = moment.map(|moment| format!(", while {moment:?}")).unwrap_or_default();
        self.rig.note(format!("{fault:?}: {victim}, {hold:?}{during}"));
        let overlapped = self.unhealed.replace(self.unhealed.get() + 1) > 0;
        let mut blows = self.blows.borrow_mut();
        blows.push(Blow { fault, overlapped, moment, found_copy: false });
        blows.len() - 1
    }

    async fn strike(&self, strike: &Strike, relay: usize) -> Result<()> {
        use Fault::*;
        let Rig { postgres_links, kafka_links, writers_link, .. } = self.rig;
        let (link, victim) = match strike.fault {
            KillRelay | StopRelay | FreezeRelay => return self.strike_relay(strike, relay).await,
            KillBroker | FreezeBroker => return self.strike_broker(strike).await,
            CrashPrimary | CrashStandby | DropSlot => return self.strike_server(strike).await,
            Failover | LossyFailover | Switchover => return self.promote(strike).await,
            Backfill => return self.backfill(strike).await,
            Quota => return self.impose_quota(strike).await,
            ExceedWalCap => return self.exceed_wal_cap(strike).await,
            BadEvents => return self.write_bad_events(strike).await,
            CutPostgresLink | FreezePostgresLink | SlowPostgresLink => {
                (&postgres_links[relay], format!("relay {relay}"))
            }
            CutKafkaLink | FreezeKafkaLink | SlowKafkaLink => {
                (&kafka_links[relay], format!("relay {relay}"))
            }
            FreezeWriters | LoseCommitAnswer => (writers_link, "the writers".into()),
        };
        let _turn = link.turn.lock().await;
        self.begin(strike, &victim);
        if strike.fault == LoseCommitAnswer {
            self.lose_commit_answer().await?;
        } else {
            link.each(|proxy| match strike.fault {
                CutPostgresLink | CutKafkaLink => proxy.block(),
                SlowPostgresLink | SlowKafkaLink => proxy.throttle(SLOW_LINK),
                _ => proxy.freeze(),
            });
            sleep(strike.hold).await;
        }
        link.each(Proxy::heal);
        Ok(())
    }

    async fn lose_commit_answer(&self) -> Result<()> {
        let link = &self.rig.writers_link;
        let trap = Trap { springs_on: |bytes| holds(bytes, "COMMIT"), lets_it_pass: true };
        link.each(|proxy| proxy.freeze_at(trap));
        timeout(2 * DEADLINE, link.sprung()).await.context("no writer commits")?;
        link.each(Proxy::disarm);
        let cut = async {
            sleep(PAUSE).await;
            link.each(Proxy::cut);
        };
        self.rig.writers.outage(cut).await;
        Ok(())
    }

    async fn strike_relay(&self, strike: &Strike, index: usize) -> Result<()> {
        let mut relay = self.rig.relays[index].lock().await;
        self.begin(strike, &format!("relay {index}"));
        match strike.fault {
            Fault::KillRelay => relay.kill().await?,
            Fault::StopRelay => relay.terminate().await?,
            _ => relay.freeze()?,
        }
        sleep(strike.hold).await;
        match strike.fault {
            Fault::FreezeRelay => relay.thaw(),
            _ => self.rig.restart(index, &mut relay).await,
        }
    }

    async fn strike_broker(&self, strike: &Strike) -> Result<()> {
        let mut kafka = self.rig.kafka.lock().await;
        self.begin(strike, &format!("broker {}", strike.broker));
        if strike.fault == Fault::KillBroker {
            return kafka.crash(strike.broker).await;
        }
        kafka.signal(strike.broker, Signal::SIGSTOP)?;
        sleep(strike.hold).await;
        kafka.signal(strike.broker, Signal::SIGCONT)
    }

    async fn impose_quota(&self, strike: &Strike) -> Result<()> {
        let (kafka, client_id) = (self.rig.kafka.lock().await, format!("outbox-relay.{SLOT}"));
        self.begin(strike, &client_id);
        kafka.set_quota(&client_id, Some(QUOTA)).await?;
        sleep(strike.hold).await;
        kafka.set_quota(&client_id, None).await
    }

    /// An open transaction makes the slot keep more than the cap. The standby's own slot stays within it.
    async fn exceed_wal_cap(&self, strike: &Strike) -> Result<()> {
        let [primary, standby] = &*self.rig.servers.lock().await;
        self.begin(strike, &format!("the primary is {}", primary.address()));
        let blocker = primary.superuser().await?;
        blocker.batch_execute("BEGIN; CREATE TEMPORARY TABLE blocker ()").await?;
        primary.write_wal("postgres", 2 * WAL_CAP_MEGABYTES).await?;
        standby.caught_up_with(primary).await?;
        primary.set("max_slot_wal_keep_size", &format!("{WAL_CAP_MEGABYTES}MB")).await?;
        primary.execute("CHECKPOINT").await?;
        primary.set("max_slot_wal_keep_size", "-1").await
    }

    /// Some are too large for the topic, and some have no valid one.
    async fn write_bad_events(&self, strike: &Strike) -> Result<()> {
        let [primary, _] = &*self.rig.servers.lock().await;
        self.begin(strike, &format!("the primary is {}", primary.address()));
        let insert = format!(
            "WITH written AS (INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
                SELECT CASE n % 2 WHEN 0 THEN '{}' ELSE 'no topic' END, 'bad', 'Created',
                    to_jsonb(repeat('x', CASE n % 2 WHEN 0 THEN 1100000 ELSE 1 END))
                FROM generate_series(1, 4) n RETURNING id)
             INSERT INTO bad_events TABLE written",
            writers::ledger().aggregate_type
        );
        primary.execute(&insert).await
    }

    async fn strike_server(&self, strike: &Strike) -> Result<()> {
        let [primary, standby] = &mut *self.rig.servers.lock().await;
        self.begin(strike, &format!("the primary is {}", primary.address()));
        let left = Timestamp::now();
        let crashed = match strike.fault {
            Fault::DropSlot => return primary.drop_slot(SLOT).await,
            Fault::CrashPrimary => {
                self.rig.writers.outage(primary.crash()).await?;
                &mut *primary
            }
            _ => {
                standby.crash().await?;
                standby
            }
        };
        sleep(strike.hold).await;
        crashed.start_again().await?;
        primary.streams_to(STANDBY).await?;
        self.standby_is_back(left);
        Ok(())
    }

    fn standby_is_back(&self, left: Timestamp) {
        self.rig.standby.borrow_mut().absences.push(left..Timestamp::now());
    }

    async fn promote(&self, strike: &Strike) -> Result<()> {
        let (writers, sync) = (&self.rig.writers, self.rig.sync);
        let [primary, standby] = &mut *self.rig.servers.lock().await;
        let blow = self.begin(strike, &format!("the primary is {}", primary.address()));
        let left = Timestamp::now();
        match strike.fault {
            Fault::Switchover => {
                standby.reserve_wal(STANDBY).await?;
                writers.outage(primary.stop()).await?;
            }
            Fault::LossyFailover => {
                standby.crash().await?;
                sleep(strike.hold).await;
                writers.outage(primary.crash()).await?;
                standby.start_again().await?;
            }
            _ => writers.outage(primary.crash()).await?,
        }
        let has_copy = format!(
            "SELECT EXISTS (SELECT FROM pg_replication_slots slot
                WHERE slot_name = '{SLOT}' AND NOT temporary AND to_jsonb(slot) -> 'synced' = 'true')"
        );
        let found_copy = standby.value(&has_copy).await?;
        self.blows.borrow_mut()[blow].found_copy = found_copy;
        let checkpoint = "SELECT pg_snapshot_xmin(snapshot)::text FROM outbox_operator.pipelines";
        let (at, oldest): (_, Option<String>) =
            (Timestamp::now(), standby.value(checkpoint).await?);
        let oldest = oldest.context("the standby has no checkpoint")?;
        standby.promote().await?;
        let ids = format!(
            "SELECT ARRAY(SELECT id::text FROM ledger WHERE age(xmin) <= age('{oldest}'::xid8::xid))"
        );
        let past_checkpoint = standby.value::<Vec<String>>(&ids).await?.into_iter().collect();
        self.rig.standby.borrow_mut().promotions.push(Promotion { at, past_checkpoint });
        std::mem::swap(primary, standby);
        match strike.fault {
            Fault::Switchover => standby.follow(primary, STANDBY, sync).await?,
            _ => standby.follow_as_copy(primary, STANDBY, sync).await?,
        }
        self.standby_is_back(left);
        Ok(())
    }

    /// Attaches a partition for an hour that has expired, and has the writers fill it. The relays drop it.
    async fn backfill(&self, strike: &Strike) -> Result<()> {
        let number = self.rig.backfills.replace(self.rig.backfills.get() + 1);
        // Counted from a fixed time, so that no hour comes twice.
        let (table, from) = (format!("{BACKFILL}{number}"), (400_000 + number) * 3600);
        let attach = format!(
            "SET ROLE app; SET lock_timeout = '50ms';
             CREATE TABLE {table} (LIKE outbox_events INCLUDING ALL EXCLUDING IDENTITY);
             ALTER TABLE outbox_events ATTACH PARTITION {table}
                FOR VALUES FROM (to_timestamp({from})) TO (to_timestamp({from} + 3600))"
        );
        {
            let [primary, _] = &*self.rig.servers.lock().await;
            self.begin(strike, &table);
            eventually("the partition is attached", DEADLINE, || primary.execute(&attach)).await?;
        }
        self.rig.writers.backfill(from, strike.hold).await;
        Ok(())
    }
}
