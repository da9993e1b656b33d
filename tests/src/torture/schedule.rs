//! From a seed to rounds of faults. No I/O.

use std::time::Duration;

use fastrand::Rng;

/// Longer than a relay waits for Kafka.
const STALL: Duration = Duration::from_secs(6);
/// Longer than a relay waits for a silent leader or for a standby, and than the brokers wait for one another.
const SILENCE: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    KillRelay,
    StopRelay,
    FreezeRelay,
    CutPostgresLink,
    FreezePostgresLink,
    CutKafkaLink,
    FreezeKafkaLink,
    KillBroker,
    FreezeBroker,
    CrashPrimary,
    CrashStandby,
    Failover,
    LossyFailover,
    Switchover,
    DropSlot,
    Backfill,
    FreezeWriters,
    LoseCommitAnswer,
    SlowPostgresLink,
    SlowKafkaLink,
    Quota,
    ExceedWalCap,
    BadEvents,
}

use Fault::*;

impl Fault {
    /// Each once, and those that begin a recovery more often.
    pub const DECK: [Self; 25] = [
        KillRelay,
        StopRelay,
        FreezeRelay,
        CutPostgresLink,
        FreezePostgresLink,
        CutKafkaLink,
        FreezeKafkaLink,
        KillBroker,
        FreezeBroker,
        CrashPrimary,
        CrashStandby,
        Failover,
        LossyFailover,
        Switchover,
        DropSlot,
        DropSlot,
        DropSlot,
        Backfill,
        FreezeWriters,
        LoseCommitAnswer,
        SlowPostgresLink,
        SlowKafkaLink,
        Quota,
        ExceedWalCap,
        BadEvents,
    ];

    pub fn promotes(self) -> bool {
        matches!(self, Failover | LossyFailover | Switchover)
    }

    fn freezes(self) -> bool {
        matches!(self, FreezeRelay | FreezePostgresLink | FreezeKafkaLink | FreezeBroker)
    }
}

/// A request of a relay, at which it is held for the next fault to find it there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Moment {
    TakingLease,
    StartingStream,
    MakingSlot,
    Resending,
}

use Moment::*;

impl Moment {
    pub fn is_in_recovery(self) -> bool {
        matches!(self, MakingSlot | Resending)
    }
}

/// When a fault strikes, once the one before it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cue {
    After(Duration),
    At(Moment),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Strike {
    pub fault: Fault,
    pub cue: Cue,
    /// For a fault of a relay or its links. One that has a [`Moment`] strikes the relay found there.
    pub spares_leader: bool,
    pub broker: usize,
    /// How long the fault lasts, where that is ours to choose.
    pub hold: Duration,
}

impl Strike {
    fn draw(fault: Fault, rng: &mut Rng) -> Self {
        let hold = match rng.u8(..4) {
            0 if fault.freezes() || matches!(fault, CrashStandby | LossyFailover) => SILENCE,
            1 if fault.freezes() => STALL,
            _ if matches!(fault, SlowPostgresLink | SlowKafkaLink | Quota) => STALL,
            _ => Duration::from_millis(rng.u64(200..2000)),
        };
        let cue = Cue::After(Duration::from_millis(rng.u64(..500)));
        Self { fault, cue, spares_leader: rng.u8(..4) == 0, broker: rng.usize(..3), hold }
    }

    /// What follows when this strikes the leader.
    fn sequels(&self) -> &'static [Moment] {
        match self.fault {
            DropSlot | ExceedWalCap => &[MakingSlot, Resending, Resending],
            Failover | LossyFailover | Switchover => {
                &[TakingLease, StartingStream, MakingSlot, Resending]
            }
            KillRelay | StopRelay | CutPostgresLink | CrashPrimary => {
                &[TakingLease, StartingStream]
            }
            FreezeRelay | FreezePostgresLink if self.hold == SILENCE => {
                &[TakingLease, StartingStream]
            }
            _ => &[],
        }
    }
}

/// Which faults a run has.
#[derive(Clone, Copy, Debug)]
pub enum Faults {
    /// This many, as the seed deals them.
    Dealt(usize),
    /// Twelve fixed ones, none of which has to outlast a time limit or wait for a JVM to start.
    Brief,
}

impl Faults {
    /// Each has up to three faults, and only its second has a [`Moment`].
    pub(super) fn rounds(self, seed: u64) -> Vec<Vec<Strike>> {
        match self {
            Self::Dealt(count) => deal(seed, count),
            Self::Brief => brief(),
        }
    }
}

fn brief() -> Vec<Vec<Strike>> {
    let (soon, hold) = (Cue::After(Duration::from_millis(100)), Duration::from_secs(1));
    let strike = |(fault, cue)| Strike { fault, cue, spares_leader: false, broker: 0, hold };
    let rounds = [
        (DropSlot, (KillRelay, Cue::At(Resending)), FreezeWriters),
        (CutKafkaLink, (DropSlot, soon), Backfill),
        (LossyFailover, (FreezeRelay, Cue::At(TakingLease)), FreezeBroker),
        (StopRelay, (CrashPrimary, Cue::At(StartingStream)), LoseCommitAnswer),
    ];
    let round = |(first, second, third)| [(first, soon), second, (third, soon)].map(strike).into();
    rounds.map(round).into()
}

fn deal(seed: u64, count: usize) -> Vec<Vec<Strike>> {
    let (mut rng, mut deck, mut rounds) = (Rng::with_seed(seed), Vec::new(), Vec::new());
    let mut left = count;
    while left > 0 {
        let mut round = Vec::new();
        for _ in 0..rng.usize(1..=5).min(3).min(left) {
            if deck.is_empty() {
                deck.extend(Fault::DECK);
                rng.shuffle(&mut deck);
            }
            round.extend(deck.pop().map(|fault| Strike::draw(fault, &mut rng)));
        }
        round.sort_by_key(|strike| strike.sequels().is_empty());
        if let [first, second, ..] = &mut round[..]
            && let Some(&moment) = rng.choice(first.sequels())
        {
            (first.spares_leader, second.cue) = (false, Cue::At(moment));
        }
        left -= round.len();
        rounds.push(round);
    }
    rounds
}

pub(super) fn moment(round: &[Strike]) -> Option<Moment> {
    round.iter().find_map(|strike| match strike.cue {
        Cue::At(moment) => Some(moment),
        Cue::After(_) => None,
    })
}

/// Whether the round promotes the standby, and does not count on a recovery.
pub(super) fn wants_slot_copied(round: &[Strike]) -> bool {
    round.iter().any(|strike| strike.fault.promotes())
        && !moment(round).is_some_and(Moment::is_in_recovery)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_schedule_that_has_every_fault_and_moment() {
        let schedule = deal(1, 200);
        assert_eq!(schedule, deal(1, 200));
        assert_ne!(schedule, deal(2, 200));
        let strikes = schedule.concat();
        assert_eq!(strikes.len(), 200);
        for fault in Fault::DECK {
            assert!(strikes[..27].iter().any(|strike| strike.fault == fault), "{fault:?}");
        }
        assert!(strikes.iter().any(|it| (it.fault, it.hold) == (LossyFailover, SILENCE)));
        for moment in [TakingLease, StartingStream, MakingSlot, Resending] {
            assert!(strikes.iter().any(|strike| strike.cue == Cue::At(moment)), "{moment:?}");
        }
    }
}
