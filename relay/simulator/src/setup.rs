//! What stays the same throughout one seed.

use std::sync::LazyLock;

use outbox_crds::{
    Pipeline, Reference, Secrets, TablePattern, manifest,
    spec::{Guarantee, OnBadEvent, OnGap, Wait},
};

use super::run::Run;

pub const PREFIX: &str = "outbox";
pub const PATTERN: &str = "s*.t";

static PIPELINE: LazyLock<Pipeline> = LazyLock::new(|| {
    let text =
        "{apiVersion: outbox-operator.io/v1, kind: OutboxPipeline, metadata: {name: p}, spec: {
        postgres: {uri: {secretKeyRef: {name: s, key: uri}}}, kafka: {bootstrapServers: {value: k}},
        outbox: {table: s.t, existingRows: Publish}}}";
    Pipeline::new(&manifest::parse(text).unwrap()).unwrap()
});

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// Everything favours a source offset whose position a failover gives to another commit. Chance alone seldom does.
    pub forks: bool,
    pub exactly_once: bool,
    pub quorum: usize,
    pub wait: Wait,
    /// `synchronous_standby_names`, of the standbys `a` and `b`.
    pub synchronous: &'static str,
    pub halts_at_gaps: bool,
    pub halts_at_bad_events: bool,
    /// Without one, the user vouches for the table, and nobody deletes from it.
    pub has_journal: bool,
    pub has_messages: bool,
    /// The pipeline has a pattern, and tables come and go.
    pub has_tenants: bool,
    pub adopts: bool,
    /// Without it, a recovery starts at the checkpoint's oldest open transaction.
    pub has_tx_column: bool,
    pub copies_slot: bool,
    /// `synchronized_standby_slots` names both standbys.
    pub holds_stream: bool,
    /// As PostgreSQL 14 does.
    pub sends_empty_transactions: bool,
    /// The relay may read a topic's configuration.
    pub describes_topics: bool,
    pub partitions: usize,
    pub longest_tick_millis: usize,
    /// One in so many events is bad.
    pub bad_events: usize,
    /// Each of these acts on one in so many ticks.
    pub application_pace: usize,
    pub standby_pace: usize,
    pub kafka_pace: usize,
    /// A person detaches and attaches it, while the application writes.
    pub detaches: bool,
}

impl Setup {
    pub fn new(run: &Run) -> Self {
        let forks = run.one_in(10);
        let exactly_once = forks || run.one_in(2);
        run.cover(if exactly_once { "ExactlyOnce" } else { "AtLeastOnce" });
        let setup = Self {
            forks,
            exactly_once,
            quorum: run.pick(&[0, 0, 0, 0, 1, 2]),
            wait: run.pick(&[Wait::Auto, Wait::Never]),
            synchronous: run.pick(&["", "", "", "b, a", "ANY 1 (a, b)", "FIRST 2 (a, b)"]),
            halts_at_gaps: run.one_in(5),
            halts_at_bad_events: run.one_in(10),
            has_journal: run.one_in(2),
            has_messages: run.one_in(6),
            has_tenants: !forks && run.one_in(4),
            adopts: run.one_in(8),
            has_tx_column: run.one_in(2),
            copies_slot: !run.one_in(4),
            holds_stream: run.one_in(3),
            sends_empty_transactions: run.one_in(4),
            describes_topics: run.one_in(2),
            partitions: 1 + run.below(3),
            longest_tick_millis: run.pick(&[100, 250, 500]),
            bad_events: run.pick(&[4, 12, usize::MAX]),
            application_pace: run.pick(&[2, 4, 8]),
            standby_pace: run.pick(&[2, 6, 20]),
            kafka_pace: run.pick(&[1, 1, 2, 3]),
            detaches: !forks && run.seed % 6 == 4,
        };
        if !forks {
            return setup;
        }
        Self {
            quorum: 0,
            wait: Wait::Never,
            copies_slot: true,
            holds_stream: false,
            longest_tick_millis: 250,
            bad_events: usize::MAX,
            application_pace: 1,
            standby_pace: 6,
            kafka_pace: 1,
            ..setup
        }
    }

    /// Whether the relay holds events for the standbys.
    pub fn waits(&self) -> bool {
        self.quorum > 0 || self.wait == Wait::Auto
    }

    pub fn pipeline(&self, halts_at_bad_events: bool) -> Pipeline {
        let mut pipeline = PIPELINE.clone();
        let spec = &mut pipeline.spec;
        spec.delivery.guarantee =
            if self.exactly_once { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce };
        spec.delivery.on_gap = match self.halts_at_gaps {
            true => Some(OnGap::Halt),
            false => (!self.has_journal).then_some(OnGap::Recover),
        };
        spec.delivery.on_bad_event =
            if halts_at_bad_events { OnBadEvent::Halt } else { OnBadEvent::DeadLetter };
        spec.outbox.message_prefix = self.has_messages.then(|| PREFIX.into());
        spec.postgres.standbys.quorum = self.quorum as i32;
        spec.postgres.standbys.wait = self.wait;
        spec.outbox.order_column = Some("id".into());
        spec.postgres.adopt = self.adopts;
        if self.has_tenants {
            (spec.outbox.table, spec.outbox.tables) = (None, Some(vec![PATTERN.into()]));
            (pipeline.table, pipeline.tables) = (None, vec![TablePattern::parse(PATTERN).unwrap()]);
        }
        pipeline
    }
}

/// The relays' credentials after so many rotations.
pub fn secrets(generation: usize) -> Secrets {
    let mut secrets = Secrets::default();
    for reference in Reference::postgres(&PIPELINE.spec).unwrap() {
        secrets.insert(&reference, "uri", generation.to_string().into_bytes());
    }
    secrets
}
