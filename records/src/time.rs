//! Reads the value of `record.timestampColumn`.

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use outbox_model::is_in_seconds;

/// Takes milliseconds since 1970, or a time as PostgreSQL or RFC 3339 writes it, in UTC unless it has an offset.
/// `None` stands for the infinities and the years before 1, which name no time at which an event happened.
pub fn parse(text: &[u8]) -> Result<Option<Timestamp>, &'static str> {
    let unreadable = "has no time up to the year 9999 in record.timestampColumn";
    let text = str::from_utf8(text).map_err(|_| unreadable)?;
    if matches!(text, "infinity" | "-infinity") || text.ends_with(" BC") {
        return Ok(None);
    }
    let time = match text.parse::<i64>() {
        Ok(millis) if millis < YEAR_ONE_MILLIS => return Ok(None),
        Ok(millis) if is_in_seconds(millis) => {
            return Err("has seconds in record.timestampColumn, which takes milliseconds");
        }
        Ok(millis) => Timestamp::from_millisecond(millis),
        Err(_) => text.parse().or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?)),
    };
    // The last day of 9999, which many a platform uses for "never", is past what the library holds.
    if time.is_err() && text.starts_with("9999-12-3") {
        return Ok(None);
    }
    Ok(Some(time.map_err(|_| unreadable)?).filter(|time| time.as_millisecond() >= YEAR_ONE_MILLIS))
}

const YEAR_ONE_MILLIS: i64 = -62_135_596_800_000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_one_instant_reads_alike() {
        for text in [
            "2026-03-04 05:06:07.089+00",
            "2026-03-04 05:06:07.089",
            "2026-03-04T10:36:07.089+05:30",
            "2026-03-04T05:06:07.089Z",
            "1772600767089",
        ] {
            let time = parse(text.as_bytes()).unwrap().unwrap();
            assert_eq!(time.to_string(), "2026-03-04T05:06:07.089Z", "{text}");
        }
    }

    #[test]
    fn what_names_no_time_is_left_out_or_refused() {
        for text in [
            "infinity",
            "-infinity",
            "0044-03-15 00:00:00+00 BC",
            "-9223372036854775808",
            "9999-12-31 23:59:59.999999",
        ] {
            assert_eq!(parse(text.as_bytes()), Ok(None), "{text}");
        }
        for text in ["", "soon", "1772600767", "1772600767089000", "10000-01-01 00:00:00", "1.5"] {
            assert!(parse(text.as_bytes()).is_err(), "{text}");
        }
    }
}
