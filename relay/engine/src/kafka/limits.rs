//! Judges before sending whether a topic would refuse a record, since each refusal costs a new producer.
//!
//! Nothing is known of a topic until it refuses something. Then its configuration is asked for. Where that is
//! denied, each refusal stands for the worse cases of its kind for a while.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use outbox_records::Record;

use super::Position;

/// A configuration that makes an event bad must be fresher than this.
const FRESH: Duration = Duration::from_secs(1);
/// How long a refusal stands for others.
const PRECEDENT: Duration = Duration::from_secs(10);
/// How far apart two clocks may be, in milliseconds.
pub const CLOCK_TOLERANCE: i64 = 60_000;
const MAX_TOPICS: usize = 4096;

/// What Kafka holds against a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objection {
    Size,
    Timestamp,
    Other,
}

/// What a topic's configuration says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicLimits {
    /// Of a batch.
    pub max_bytes: Option<usize>,
    /// How many milliseconds a record's timestamp may be ahead of the broker's clock, from negative to positive.
    pub timestamps: Option<RangeInclusive<i64>>,
    pub is_compacted: bool,
}

/// What a topic judges a record by.
#[derive(Clone, Copy)]
pub struct Traits {
    /// `None` if it is compressed, since only the result counts.
    bytes: Option<usize>,
    timestamp: Option<i64>,
    has_key: bool,
}

impl Traits {
    pub fn of(record: &Record<'_>, is_compressed: bool) -> Self {
        let bytes = (!is_compressed).then(|| record.batch_bytes());
        Self { bytes, timestamp: record.timestamp, has_key: record.key.is_some() }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    /// It is to go in isolation.
    Doubtful,
    /// The topic must be looked up again first.
    Stale,
    /// The text completes a sentence about the event.
    Refused(Objection, String),
}

/// A value that was refused, and when.
type Precedent<T> = Option<(T, Instant)>;

#[derive(Default)]
struct Topic {
    described: Option<(TopicLimits, Instant)>,
    /// It was looked up since it first refused a record, whether or not that gave its configuration.
    was_looked_up: bool,
    too_large: Precedent<usize>,
    too_late: Precedent<i64>,
    too_early: Precedent<i64>,
    minds_timestamps: bool,
    /// How far ahead of our clock the timestamps were that it has taken.
    taken_offsets: Option<RangeInclusive<i64>>,
    /// It has taken nothing since Kafka last refused a record.
    is_wary: bool,
    /// How many events in a row were bad, and the last of them.
    run: (u32, Option<Position>),
}

#[derive(Default)]
pub struct Limits {
    topics: HashMap<String, Topic>,
    /// One instant, and our clock's Unix milliseconds at it.
    clock: Option<(Instant, i64)>,
    smallest_batch: Option<usize>,
}

impl Limits {
    pub fn set_clock(&mut self, now: Instant, unix_millis: i64) {
        self.clock = Some((now, unix_millis));
    }

    /// How far `timestamp` is ahead of our clock.
    fn offset(&self, timestamp: i64, now: Instant) -> i64 {
        let (then, millis) = self.clock.unwrap_or((now, 0));
        timestamp.saturating_sub(millis.saturating_add((now - then).as_millis() as i64))
    }

    /// Whether any topic has refused anything.
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    pub fn has_refused(&self, topic: &str) -> bool {
        self.topics.contains_key(topic)
    }

    /// Whether a lookup might yet tell its limits.
    pub fn awaits_lookup(&self, name: &str) -> bool {
        self.topics.get(name).is_some_and(|topic| !topic.was_looked_up)
    }

    /// Words for its limit on a record's size.
    pub fn size_limit(&self, name: &str) -> String {
        match self.topics.get(name).and_then(|topic| topic.described.as_ref()?.0.max_bytes) {
            Some(most) => format!("the topic's max.message.bytes is {most}"),
            None => {
                "the topic's max.message.bytes can be read only with the ACL DescribeConfigs".into()
            }
        }
    }

    /// The lowest limit on a batch that any topic is known to have.
    pub fn smallest_batch(&self) -> Option<usize> {
        self.smallest_batch
    }

    pub fn describe(&mut self, name: &str, limits: Option<TopicLimits>, now: Instant) {
        let Some(topic) = self.topics.get_mut(name) else { return };
        if topic.described.as_ref().is_some_and(|(known, _)| Some(known) != limits.as_ref()) {
            *topic = Topic {
                minds_timestamps: topic.minds_timestamps,
                run: topic.run,
                ..Topic::default()
            };
        }
        topic.described = limits.map(|limits| (limits, now));
        topic.was_looked_up = true;
        let max_bytes = |topic: &Topic| topic.described.as_ref()?.0.max_bytes;
        self.smallest_batch = self.topics.values().filter_map(max_bytes).min();
    }

    /// `culprit` is known if the record went in isolation.
    pub fn refused(
        &mut self,
        name: &str,
        objection: Objection,
        culprit: Option<Traits>,
        now: Instant,
    ) {
        if self.topics.len() >= MAX_TOPICS {
            self.topics.clear();
        }
        let timestamp = culprit.and_then(|it| it.timestamp);
        let is_ahead = timestamp.is_some_and(|timestamp| self.offset(timestamp, now) > 0);
        let topic = self.topics.entry(name.into()).or_default();
        topic.minds_timestamps |= objection == Objection::Timestamp;
        let Some(culprit) = culprit else { return };
        topic.is_wary = true;
        match objection {
            Objection::Size => topic.too_large = culprit.bytes.map(|bytes| (bytes, now)),
            Objection::Timestamp if is_ahead => topic.too_late = timestamp.map(|it| (it, now)),
            Objection::Timestamp => topic.too_early = timestamp.map(|it| (it, now)),
            // Nothing tells which other records it would hold for.
            Objection::Other => {}
        }
    }

    /// `traits` are known if the record went in isolation.
    pub fn taken(&mut self, name: &str, traits: Option<Traits>, now: Instant) {
        let offset =
            traits.and_then(|it| it.timestamp).map(|timestamp| self.offset(timestamp, now));
        let Some(topic) = self.topics.get_mut(name) else { return };
        (topic.is_wary, topic.run) = (false, (0, None));
        if let Some(offset) = offset {
            let (low, high) =
                topic.taken_offsets.clone().map_or((offset, offset), |it| it.into_inner());
            topic.taken_offsets = Some(low.min(offset)..=high.max(offset));
        }
    }

    /// Counts the bad event at `position`, and gives how many the topic has had since it last took a record.
    pub fn count_bad(&mut self, name: &str, position: Position) -> u32 {
        let Some(Topic { run: (count, last), .. }) = self.topics.get_mut(name) else { return 0 };
        *count = count.saturating_add(u32::from(last.replace(position) != Some(position)));
        *count
    }

    /// Whether [`judge`](Self::judge) knows enough of the topic to find the records that `objection` holds for.
    pub fn can_judge(&self, name: &str, objection: Objection, is_compressed: bool) -> bool {
        let limits = self.topics.get(name).and_then(|topic| topic.described.as_ref());
        limits.is_some_and(|(limits, _)| match objection {
            Objection::Size => limits.max_bytes.is_some() && !is_compressed,
            Objection::Timestamp => limits.timestamps.is_some(),
            Objection::Other => false,
        })
    }

    pub fn judge(&self, name: &str, traits: Traits, now: Instant) -> Verdict {
        let Some(topic) = self.topics.get(name) else { return Verdict::Fine };
        let offset = traits.timestamp.map(|timestamp| self.offset(timestamp, now));
        if let Some((objection, why)) = topic.breaks_configuration(name, traits, offset) {
            let is_fresh = topic.described.as_ref().is_some_and(|(_, at)| now - *at < FRESH);
            return if is_fresh { Verdict::Refused(objection, why) } else { Verdict::Stale };
        }
        if let Some((objection, what)) = topic.follows_precedent(traits, now) {
            return Verdict::Refused(
                objection,
                format!("{what}, and the topic {name:?} has just refused such a record"),
            );
        }
        let is_familiar =
            |offset| topic.taken_offsets.as_ref().is_some_and(|taken| is_near(taken, offset));
        match topic.is_wary || (topic.minds_timestamps && !offset.is_none_or(is_familiar)) {
            true => Verdict::Doubtful,
            false => Verdict::Fine,
        }
    }
}

fn is_near(range: &RangeInclusive<i64>, offset: i64) -> bool {
    (range.start().saturating_sub(CLOCK_TOLERANCE)..=range.end().saturating_add(CLOCK_TOLERANCE))
        .contains(&offset)
}

impl Topic {
    fn breaks_configuration(
        &self,
        name: &str,
        traits: Traits,
        offset: Option<i64>,
    ) -> Option<(Objection, String)> {
        let (limits, _) = self.described.as_ref()?;
        if let Some((bytes, most)) =
            traits.bytes.zip(limits.max_bytes).filter(|(bytes, most)| bytes > most)
        {
            let why =
                format!("has {bytes} bytes, and max.message.bytes of the topic {name:?} is {most}");
            return Some((Objection::Size, why));
        }
        if limits.is_compacted && !traits.has_key {
            return Some((
                Objection::Other,
                format!("has no key, and the topic {name:?} is compacted"),
            ));
        }
        let (bounds, offset, taken) =
            (limits.timestamps.as_ref()?, offset?, self.taken_offsets.as_ref()?);
        // Otherwise it is our own clock that is off.
        let agrees_with_broker = is_near(bounds, *taken.start()) && is_near(bounds, *taken.end());
        (agrees_with_broker && !is_near(bounds, offset)).then(|| {
            let (side, setting, most) = match offset > 0 {
                true => ("ahead", "after", bounds.end()),
                false => ("behind", "before", bounds.start()),
            };
            let why = format!(
                "has a timestamp that is further {side} than the {} ms of message.timestamp.{setting}.max.ms of the topic {name:?}",
                most.unsigned_abs()
            );
            (Objection::Timestamp, why)
        })
    }

    fn follows_precedent(&self, traits: Traits, now: Instant) -> Option<(Objection, String)> {
        fn standing<T>(precedent: Precedent<T>, now: Instant) -> Option<T> {
            precedent.filter(|(_, at)| now - *at < PRECEDENT).map(|(value, _)| value)
        }
        let Traits { bytes, timestamp, .. } = traits;
        if let Some((bytes, _)) =
            bytes.zip(standing(self.too_large, now)).filter(|(own, refused)| own >= refused)
        {
            return Some((Objection::Size, format!("has {bytes} bytes")));
        }
        let is_late = timestamp
            .zip(standing(self.too_late, now))
            .is_some_and(|(own, refused)| own >= refused);
        let is_early = timestamp
            .zip(standing(self.too_early, now))
            .is_some_and(|(own, refused)| own <= refused);
        (is_late || is_early)
            .then(|| (Objection::Timestamp, "has a timestamp out of bounds".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: i64 = 3_600_000;

    fn record(bytes: usize, timestamp: Option<i64>) -> Traits {
        Traits { bytes: Some(bytes), timestamp, has_key: true }
    }

    fn is_refused(limits: &Limits, traits: Traits, now: Instant) -> bool {
        matches!(limits.judge("t", traits, now), Verdict::Refused(..))
    }

    #[test]
    fn a_configuration_makes_an_event_bad_only_while_it_is_fresh() {
        let (mut limits, now) = (Limits::default(), Instant::now());
        limits.refused("t", Objection::Size, None, now);
        limits.describe("t", Some(TopicLimits { max_bytes: Some(100), ..Default::default() }), now);
        assert_eq!(
            [100, 101].map(|bytes| is_refused(&limits, record(bytes, None), now)),
            [false, true]
        );
        assert_eq!(limits.judge("t", record(101, None), now + FRESH), Verdict::Stale);
        assert!(!is_refused(&limits, Traits { bytes: None, ..record(0, None) }, now));
    }

    #[test]
    fn with_no_configuration_a_refusal_stands_for_worse_cases_for_a_while() {
        let (mut limits, now) = (Limits::default(), Instant::now());
        limits.refused("t", Objection::Size, Some(record(200, None)), now);
        assert_eq!(
            [199, 200].map(|bytes| is_refused(&limits, record(bytes, None), now)),
            [false, true]
        );
        assert_eq!(limits.judge("t", record(200, None), now + PRECEDENT), Verdict::Doubtful);
    }

    #[test]
    fn a_refusal_for_no_known_cause_stands_for_no_other_record() {
        let (mut limits, now) = (Limits::default(), Instant::now());
        let keyless = Traits { has_key: false, ..record(200, None) };
        limits.refused("t", Objection::Other, Some(keyless), now);
        assert_eq!(limits.judge("t", keyless, now), Verdict::Doubtful);
    }

    #[test]
    fn no_timestamp_is_judged_by_a_clock_that_the_broker_has_not_borne_out() {
        for (taken, judges) in [(None, false), (Some(2 * HOUR), false), (Some(0), true)] {
            let (mut limits, now) = (Limits::default(), Instant::now());
            limits.refused("t", Objection::Timestamp, None, now);
            let timestamps = Some(i64::MIN..=HOUR);
            limits.describe("t", Some(TopicLimits { timestamps, ..Default::default() }), now);
            limits.taken("t", Some(record(1, taken)), now);
            assert_eq!(is_refused(&limits, record(1, Some(2 * HOUR)), now), judges, "{taken:?}");
        }
    }
}
