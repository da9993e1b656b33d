//! Numbers and strings as Java and its JSON library print them.

use std::{fmt::LowerExp, io::Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use num_bigint::BigInt;

/// `Double.toString` and `Float.toString`.
pub fn float(number: impl LowerExp) -> String {
    let mut text = format!("{number:e}");
    if !text.contains('.') {
        // Java always has a second digit, and picks the nearest.
        text = format!("{number:.1e}");
    }
    let parts = text.split_once('e').and_then(|(it, power)| Some((it, power.parse::<i32>().ok()?)));
    let Some((mantissa, power)) = parts else { return text.replace("inf", "Infinity") };
    if !(-3..7).contains(&power) {
        return format!("{mantissa}E{power}");
    }
    let sign = if mantissa.starts_with('-') { "-" } else { "" };
    let digits = mantissa.replace(['-', '.'], "");
    let digits = digits.trim_end_matches('0');
    match usize::try_from(power + 1) {
        Ok(whole @ 1..) => {
            let padded = format!("{digits:0<0$}", whole + 1);
            format!("{sign}{}.{}", &padded[..whole], &padded[whole..])
        }
        _ => format!("{sign}0.{}{digits}", "0".repeat(power.unsigned_abs() as usize - 1)),
    }
}

/// A `BigDecimal`.
#[derive(Clone, Debug)]
pub struct Decimal {
    negative: bool,
    /// Of the unscaled value, with no leading zero.
    digits: String,
    pub scale: usize,
}

impl Decimal {
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = [whole, fraction].concat();
        let is_number = !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_digit());
        let digits = digits.trim_start_matches('0').to_owned();
        let negative = text.starts_with('-') && !digits.is_empty();
        is_number.then_some(Self { negative, digits, scale: fraction.len() })
    }

    /// Without zeros at the end of its fraction.
    pub fn trimmed(mut self) -> Self {
        while self.scale > 0 && (self.digits.is_empty() || self.digits.ends_with('0')) {
            self.digits.pop();
            self.scale -= 1;
        }
        self
    }

    /// `None` if digits would be lost.
    pub fn rescaled(self, scale: usize) -> Option<Self> {
        let mut number = self.trimmed();
        let zeros = scale.checked_sub(number.scale)?;
        if !number.digits.is_empty() {
            number.digits += &"0".repeat(zeros);
        }
        Some(Self { scale, ..number })
    }

    fn sign(&self) -> &str {
        if self.negative { "-" } else { "" }
    }

    /// `toPlainString`.
    pub fn plain(&self) -> String {
        let padded = "0".repeat((self.scale + 1).saturating_sub(self.digits.len())) + &self.digits;
        let (whole, fraction) = padded.split_at(padded.len() - self.scale);
        format!("{}{whole}{}{fraction}", self.sign(), if self.scale > 0 { "." } else { "" })
    }

    /// `toString`, which has an exponent below a millionth.
    pub fn text(&self) -> String {
        let digits = if self.digits.is_empty() { "0" } else { &self.digits };
        let power = (self.scale + 1).saturating_sub(digits.len());
        if power <= 6 {
            return self.plain();
        }
        let (first, rest) = digits.split_at(1);
        format!("{}{first}{}{rest}E-{power}", self.sign(), if rest.is_empty() { "" } else { "." })
    }

    /// The unscaled value in the fewest bytes of two's complement.
    pub fn unscaled(&self) -> Option<Vec<u8>> {
        let number: BigInt = format!("{}0{}", self.sign(), self.digits).parse().ok()?;
        Some(number.to_signed_bytes_be())
    }
}

pub fn base64(bytes: &[u8], quoted: bool, out: &mut Vec<u8>) {
    let quote = if quoted { "\"" } else { "" };
    let _ = write!(out, "{quote}{}{quote}", BASE64_STANDARD.encode(bytes));
}

/// How many bytes [`json_string`] writes.
pub fn json_string_len(text: &str) -> usize {
    let width = |byte| match byte {
        b'"' | b'\\' | 0x08 | b'\t' | b'\n' | 0x0c | b'\r' => 2,
        ..0x20 => 6,
        // Two escapes, less the three bytes that follow.
        0xf0.. => 9,
        _ => 1,
    };
    2 + text.bytes().map(width).sum::<usize>()
}

/// Jackson escapes what JSON requires, and what lies beyond 16 bits.
pub fn json_string(text: &str, out: &mut Vec<u8>) {
    out.push(b'"');
    let mut rest = text;
    let is_escaped = |byte: u8| !(0x20..0xf0).contains(&byte) || byte == b'"' || byte == b'\\';
    while let Some(at) = rest.bytes().position(is_escaped) {
        out.extend(&rest.as_bytes()[..at]);
        let mut after = rest[at..].chars();
        match after.next().unwrap_or_default() {
            '"' => out.extend(b"\\\""),
            '\\' => out.extend(b"\\\\"),
            '\x08' => out.extend(b"\\b"),
            '\t' => out.extend(b"\\t"),
            '\n' => out.extend(b"\\n"),
            '\x0c' => out.extend(b"\\f"),
            '\r' => out.extend(b"\\r"),
            other => {
                for unit in other.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04X}");
                }
            }
        }
        rest = after.as_str();
    }
    out.extend(rest.as_bytes());
    out.push(b'"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_length_of_an_escaped_string_is_known_beforehand() {
        let (text, mut out) = ("a\"\\\n\u{1}\u{e9}\u{1f600}", Vec::new());
        json_string(text, &mut out);
        assert_eq!(json_string_len(text), out.len());
    }
}
