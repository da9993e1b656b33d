//! A length of time as the resource writes it. Kubernetes' own type has no days.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A whole number and `s`, `m`, `h` or `d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Duration {
    count: u32,
    unit: char,
    unit_seconds: u32,
}

impl Duration {
    pub fn get(self) -> std::time::Duration {
        std::time::Duration::from_secs(u64::from(self.count) * u64::from(self.unit_seconds))
    }
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [('s', 1), ('m', 60), ('h', 3600), ('d', 86400)]
            .into_iter()
            .find_map(|(unit, unit_seconds)| {
                let digits = text.strip_suffix(unit)?;
                let plain = digits.len() <= 6 && digits.bytes().all(|b| b.is_ascii_digit());
                let count = digits.parse().ok().filter(|_| plain)?;
                Some(Self { count, unit, unit_seconds })
            })
            .ok_or_else(|| {
                format!(
                    "{text:?} is no duration: write up to six digits and s, m, h or d, as in 3d"
                )
            })
    }
}

impl TryFrom<String> for Duration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Duration> for String {
    fn from(duration: Duration) -> Self {
        duration.to_string()
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.count, self.unit)
    }
}

impl JsonSchema for Duration {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^[0-9]{1,6}[smhd]$"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_number_and_a_unit_is_a_duration() {
        assert_eq!("3d".parse::<Duration>().unwrap().get().as_secs(), 259_200);
        assert_eq!("90m".parse::<Duration>().unwrap().to_string(), "90m");
        for text in ["", "d", "3", "-5s", "+5s", "1.5h", "1h30m", "1234567s", "3 d", "3é"] {
            assert!(text.parse::<Duration>().unwrap_err().contains("is no duration"), "{text}");
        }
    }
}
