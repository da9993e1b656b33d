//! The connector's choices of how to represent a column.

use super::{Properties, refuse};
use crate::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DecimalMode {
    Precise,
    Double,
    String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeMode {
    Adaptive,
    AdaptiveTimeMicroseconds,
    Connect,
    IsoString,
    Microseconds,
    Nanoseconds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryMode {
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Modes {
    pub decimal: DecimalMode,
    pub time: TimeMode,
    pub binary: BinaryMode,
    pub interval_as_text: bool,
    pub hstore_as_map: bool,
    pub money_digits: u8,
}

impl Modes {
    pub(super) fn parse(properties: &mut Properties<'_>) -> Result<Self, Problem> {
        let money = "money.fraction.digits";
        Ok(Self {
            decimal: properties.choice(
                "decimal.handling.mode",
                &[
                    ("precise", DecimalMode::Precise),
                    ("double", DecimalMode::Double),
                    ("string", DecimalMode::String),
                ],
            )?,
            time: properties.choice(
                "time.precision.mode",
                &[
                    ("adaptive", TimeMode::Adaptive),
                    ("adaptive_time_microseconds", TimeMode::AdaptiveTimeMicroseconds),
                    ("connect", TimeMode::Connect),
                    ("isostring", TimeMode::IsoString),
                    ("microseconds", TimeMode::Microseconds),
                    ("nanoseconds", TimeMode::Nanoseconds),
                ],
            )?,
            binary: properties.choice(
                "binary.handling.mode",
                &[
                    ("bytes", BinaryMode::Bytes),
                    ("base64", BinaryMode::Base64),
                    ("base64-url-safe", BinaryMode::Base64UrlSafe),
                    ("hex", BinaryMode::Hex),
                ],
            )?,
            interval_as_text: properties
                .choice("interval.handling.mode", &[("numeric", false), ("string", true)])?,
            hstore_as_map: properties
                .choice("hstore.handling.mode", &[("json", false), ("map", true)])?,
            money_digits: (properties.text(money).map_or(Ok(2), str::parse))
                .map_err(|_| refuse(money, "it is not a number of digits", "Correct it."))?,
        })
    }
}
