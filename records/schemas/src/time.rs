//! Dates and times in the notation of RFC 3339, as nanoseconds.
//!
//! The usual parsers are too kind for this: they drop the time from a date, an offset from a local time, and a leap second.

use jiff::civil::{Date, date};

pub const SECOND: i128 = 1_000_000_000;
pub const DAY: i128 = 86_400 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notation {
    Date,
    Time,
    Timestamp,
    LocalTimestamp,
}

impl Notation {
    /// Since midnight for a time, and else since 1970.
    pub fn nanoseconds(self, text: &str) -> Option<i128> {
        let rest = &mut { text };
        let value = match self {
            Self::Date => day(rest)?,
            Self::Time => time(rest)?,
            Self::Timestamp => day_and_time(rest)? - offset(rest)?,
            Self::LocalTimestamp => day_and_time(rest)?,
        };
        rest.is_empty().then_some(value)
    }

    pub fn example(self) -> &'static str {
        match self {
            Self::Date => "date such as 2026-03-04",
            Self::Time => "time such as 05:06:07.890",
            Self::Timestamp => "time with an offset, such as 2026-03-04T05:06:07Z",
            Self::LocalTimestamp => "time with no offset, such as 2026-03-04T05:06:07",
        }
    }
}

/// Takes `count` digits that make no more than `most`.
fn digits(rest: &mut &str, count: usize, most: u32) -> Option<i128> {
    let (digits, after) = rest.split_at_checked(count)?;
    *rest = after;
    let value = digits.chars().try_fold(0, |sum, digit| Some(sum * 10 + digit.to_digit(10)?))?;
    (value <= most).then_some(value.into())
}

fn take(rest: &mut &str, any_of: &[char]) -> Option<()> {
    rest.strip_prefix(any_of).map(|after| *rest = after)
}

fn day(rest: &mut &str) -> Option<i128> {
    let year = digits(rest, 4, 9999)?;
    let month = take(rest, &['-']).and_then(|()| digits(rest, 2, 12))?;
    let day = take(rest, &['-']).and_then(|()| digits(rest, 2, 31))?;
    let day = Date::new(year as i16, month as i8, day as i8).ok()?;
    Some(day.duration_since(date(1970, 1, 1)).as_nanos())
}

/// The seconds may be left out, as Java does when they are 0.
fn time(rest: &mut &str) -> Option<i128> {
    let hours = digits(rest, 2, 23)?;
    let minutes = take(rest, &[':']).and_then(|()| digits(rest, 2, 59))?;
    let mut value = (hours * 60 + minutes) * 60 * SECOND;
    if take(rest, &[':']).is_some() {
        value += digits(rest, 2, 59)? * SECOND;
        if take(rest, &['.']).is_some() {
            let count = rest.bytes().take_while(u8::is_ascii_digit).count().clamp(1, 9);
            value += digits(rest, count, u32::MAX)? * 10_i128.pow(9 - count as u32);
            *rest = rest.trim_start_matches('0');
        }
    }
    Some(value)
}

fn day_and_time(rest: &mut &str) -> Option<i128> {
    let day = day(rest)?;
    take(rest, &['T', 't', ' '])?;
    Some(day + time(rest)?)
}

/// `Z`, `+01:00`, `+0100`, or `+01` as PostgreSQL writes it.
fn offset(rest: &mut &str) -> Option<i128> {
    if take(rest, &['Z', 'z']).is_some() {
        return Some(0);
    }
    let sign = if rest.starts_with('-') { -1 } else { 1 };
    let mut minutes = 60 * take(rest, &['+', '-']).and_then(|()| digits(rest, 2, 23))?;
    if take(rest, &[':']).is_some() || !rest.is_empty() {
        minutes += digits(rest, 2, 59)?;
    }
    Some(sign * minutes * 60 * SECOND)
}
