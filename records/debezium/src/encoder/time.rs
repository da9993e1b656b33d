//! Dates, times and intervals, from PostgreSQL's text to Debezium's numbers and strings.

use jiff::{
    SignedDuration,
    civil::{Date, DateTime},
};

use super::value::Value;
use crate::mapping::{Kind, Modes, TimeMode};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
/// What the JDBC driver gives for the infinities.
const INFINITY: i64 = 9_223_372_036_825_200_000;
const MINUS_INFINITY: i64 = -9_223_372_036_832_400_000;

/// How a date, or a time or timestamp with no zone, is represented.
#[derive(Clone, Copy)]
pub enum Unit {
    Days,
    Millis,
    Micros,
    Nanos,
    Iso,
    /// As a `java.util.Date`.
    Connect,
}

impl Unit {
    pub fn of(kind: &Kind, mode: TimeMode) -> Self {
        match (mode, kind) {
            (TimeMode::Connect, _) => Self::Connect,
            (TimeMode::IsoString, _) => Self::Iso,
            (_, Kind::Date) => Self::Days,
            (TimeMode::Nanoseconds, _) => Self::Nanos,
            (TimeMode::Adaptive, Kind::Time(..=3))
            | (TimeMode::Adaptive | TimeMode::AdaptiveTimeMicroseconds, Kind::Timestamp(..=3)) => {
                Self::Millis
            }
            _ => Self::Micros,
        }
    }
}

pub fn read(text: &str, kind: &Kind, modes: &Modes) -> Option<Value<'static>> {
    let string = |text: String| Some(Value::Text(text.into()));
    let micros = match (kind, text) {
        (Kind::Interval, _) => return interval(text, modes.interval_as_text),
        (Kind::ZonedTimestamp(_), "infinity" | "-infinity") => return string(text.into()),
        (Kind::ZonedTimestamp(digits), _) => {
            return string(iso_timestamp(epoch_micros(text)?, *digits)?);
        }
        (Kind::ZonedTime, "24:00:00+00") => return string("24:00:00Z".into()),
        (Kind::ZonedTime, _) => return string(iso_time(zoned_clock(text)?, 0)),
        (Kind::Timestamp(_), "infinity") => INFINITY,
        (Kind::Timestamp(_), "-infinity") => MINUS_INFINITY,
        (Kind::Time(_), _) => clock(text)?,
        _ => epoch_micros(text)?,
    };
    let (days, millis) = (micros.div_euclid(DAY), micros.div_euclid(1000));
    Some(match (Unit::of(kind, modes.time), kind) {
        (Unit::Days, _) => Value::Integer(days),
        (Unit::Millis, _) => Value::Integer(millis),
        (Unit::Micros, _) => Value::Integer(micros),
        (Unit::Nanos, _) => Value::Integer(micros.checked_mul(1000)?),
        (Unit::Iso, Kind::Date) => return string(iso_date(micros)? + "Z"),
        (Unit::Iso, Kind::Time(_)) => return string(iso_time(micros, 0)),
        (Unit::Iso, _) => return string(iso_timestamp(micros, 0)?),
        (Unit::Connect, Kind::Date) => Value::Date { millis, number: days },
        (Unit::Connect, _) => Value::Date { millis, number: millis },
    })
}

/// Of a date or a timestamp, which is in UTC unless it has an offset.
pub fn epoch_micros(text: &str) -> Option<i64> {
    let common = text.strip_suffix(" BC");
    let rest = common.unwrap_or(text);
    let (date, time) = rest.split_once(' ').unwrap_or((rest, "00:00:00"));
    let mut parts = date.splitn(3, '-');
    let year: i16 = parts.next()?.parse().ok()?;
    let year = if common.is_some() { 1 - year } else { year };
    let date = Date::new(year, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?).ok()?;
    Some(date.duration_since(EPOCH.date()).as_secs() * SECOND + zoned_clock(time)?)
}

/// `HH[:MM[:SS[.ffffff]]]` in microseconds.
fn clock(text: &str) -> Option<i64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut micros = i64::from(format!("{fraction:0<6}").get(..6)?.parse::<u32>().ok()?);
    for (part, unit) in whole.splitn(3, ':').zip([3600, 60, 1]) {
        micros =
            i64::from(part.parse::<u32>().ok()?).checked_mul(unit * SECOND)?.checked_add(micros)?;
    }
    Some(micros)
}

/// The same in UTC, where an offset follows.
fn zoned_clock(text: &str) -> Option<i64> {
    let Some((local, offset)) = text.split_once(['+', '-']) else {
        return clock(text).filter(|micros| *micros <= DAY);
    };
    let [local, offset] = [local, offset].map(|it| clock(it).filter(|micros| *micros <= DAY));
    Some(if text.contains('+') { local? - offset? } else { local? + offset? })
}

fn iso_date(micros: i64) -> Option<String> {
    let date = EPOCH.checked_add(SignedDuration::from_micros(micros)).ok()?;
    let sign = if date.year() < 0 { "-" } else { "" };
    Some(format!("{sign}{:04}-{:02}-{:02}", date.year().abs(), date.month(), date.day()))
}

/// With so many digits of the fraction, or for 0 with as many as it needs.
fn iso_time(micros: i64, digits: u8) -> String {
    let micros = micros.rem_euclid(DAY);
    let (seconds, fraction) = (micros / SECOND, format!(".{:06}", micros % SECOND));
    let fraction = match digits {
        0 => fraction.trim_end_matches('0').trim_end_matches('.'),
        digits => fraction.get(..=digits.into()).unwrap_or(&fraction),
    };
    format!("{:02}:{:02}:{:02}{fraction}Z", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn iso_timestamp(micros: i64, digits: u8) -> Option<String> {
    Some(format!("{}T{}", iso_date(micros)?, iso_time(micros, digits)))
}

/// A `java.util.Date` in a header. Connect goes by the value, not by the type.
pub fn connect_text(millis: i64) -> Option<String> {
    let micros = millis.checked_mul(1000)?;
    match micros {
        ..DAY => Some(iso_time(micros, 3)),
        _ if micros % DAY == 0 => iso_date(micros),
        _ => iso_timestamp(micros, 3),
    }
}

/// From `1 year 2 mons -3 days +04:05:06.7`.
fn interval(text: &str, as_text: bool) -> Option<Value<'static>> {
    let (mut years, mut months, mut days, mut micros) = (0_i32, 0_i32, 0_i32, 0);
    let mut words = text.split(' ');
    while let Some(word) = words.next() {
        if word.contains(':') {
            let length = clock(word.trim_start_matches(['+', '-']))?;
            micros = if word.starts_with('-') { -length } else { length };
            continue;
        }
        *match words.next()?.trim_end_matches('s') {
            "year" => &mut years,
            "mon" => &mut months,
            "day" => &mut days,
            _ => return None,
        } = word.parse().ok()?;
    }
    let (hours, minutes) = (micros / (3600 * SECOND), micros / (60 * SECOND) % 60);
    let seconds = (micros % (60 * SECOND)) as f64 / 1e6;
    if as_text {
        let text = format!("P{years}Y{months}M{days}DT{hours}H{minutes}M{seconds}S");
        return Some(Value::Text(text.into()));
    }
    // In doubles and in this order, so that it rounds as Debezium's does.
    let days = (f64::from(years) * 12.0 + f64::from(months)) * (365.25 / 12.0) + f64::from(days);
    let minutes = (days * 24.0 + hours as f64) * 60.0 + minutes as f64;
    Some(Value::Integer(((minutes * 60.0 + seconds) * 1e6) as i64))
}
