//! A JSON number by its digits, and what it is in each binary type that holds it exactly.

use std::{fmt::LowerExp, str::FromStr};

use num_bigint::BigInt;

use crate::{Misfit, json::Token};

/// Any integer of so many digits fits an `i128`.
const I128_DIGITS: i64 = 38;
/// No float has more significant digits.
const MAX_FLOAT_DIGITS: usize = 767;
/// Of a decimal. Its bytes take quadratic time.
pub const MAX_PRECISION: i64 = 1000;

#[derive(Clone, Copy)]
pub struct Number<'a> {
    text: &'a str,
    is_negative: bool,
    /// The significant digits before and after the point. Zero has none.
    digits: [&'a str; 2],
    /// The power of ten of the last of them.
    power: i64,
    /// How many digits were written after the point, less the exponent.
    pub scale: i64,
}

impl<'a> Number<'a> {
    /// The number at the start of `text`, and what follows it.
    pub fn split(text: &'a str) -> Option<(Self, &'a str)> {
        let digits = |text: &'a str| {
            let count = text.bytes().take_while(u8::is_ascii_digit).count();
            (count > 0).then(|| text.split_at(count))
        };
        let unsigned = text.strip_prefix('-');
        let (whole, rest) = digits(unsigned.unwrap_or(text))?;
        if whole.len() > 1 && whole.starts_with('0') {
            return None;
        }
        let (fraction, mut rest) = rest.strip_prefix('.').map_or(Some(("", rest)), digits)?;
        let mut exponent = 0;
        if let Some(signed) = rest.strip_prefix(['e', 'E']) {
            let (size, after) = digits(signed.strip_prefix(['+', '-']).unwrap_or(signed))?;
            let size = i64::from(size.parse().unwrap_or(u32::MAX));
            (exponent, rest) = (if signed.starts_with('-') { -size } else { size }, after);
        }
        let scale = fraction.len() as i64 - exponent;
        let (digits, power) = match (whole, fraction.trim_end_matches('0')) {
            (_, "") => {
                let kept = whole.trim_end_matches('0');
                ([kept, ""], exponent + (whole.len() - kept.len()) as i64)
            }
            ("0", kept) => (["", kept.trim_start_matches('0')], exponent - kept.len() as i64),
            (_, kept) => ([whole, kept], exponent - kept.len() as i64),
        };
        let power = if digits == ["", ""] { 0 } else { power };
        let text = &text[..text.len() - rest.len()];
        Some((Self { text, is_negative: unsigned.is_some(), digits, power, scale }, rest))
    }

    pub fn parse(text: &'a str) -> Option<Self> {
        Self::split(text).filter(|(_, rest)| rest.is_empty()).map(|(number, _)| number)
    }

    fn digits(self) -> impl Iterator<Item = u8> {
        self.digits.into_iter().flat_map(str::bytes)
    }

    fn significant(self) -> usize {
        self.digits[0].len() + self.digits[1].len()
    }

    /// How many digits it has once multiplied by ten to the `scale`, unless that leaves a fraction.
    pub fn precision(self, scale: i64) -> Option<i64> {
        match self.significant() {
            0 => Some(0),
            count => (self.power + scale >= 0).then_some(count as i64 + self.power + scale),
        }
    }

    /// Multiplied by ten to the `scale`, if that gives an integer which fits.
    pub fn scaled(self, scale: i64) -> Option<i128> {
        let zeros = self.precision(scale).filter(|digits| *digits <= I128_DIGITS)?
            - self.significant() as i64;
        let digits = self.digits().fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
        let size = digits * 10_i128.pow(zeros as u32);
        Some(if self.is_negative { -size } else { size })
    }

    /// `name` is that of `T` in the schema.
    pub fn integer<T: TryFrom<i128>>(self, name: &str) -> Result<T, Misfit> {
        self.scaled(0).and_then(|whole| whole.try_into().ok()).ok_or_else(|| {
            match self.precision(0) {
                None => Misfit::new("has a fraction, and the schema takes an integer"),
                Some(_) => Misfit::new(format!("is out of the range of {name}")),
            }
        })
    }

    /// Appends it as the unscaled value of a decimal: two's complement, big-endian, in as few bytes as it takes.
    pub fn unscaled(self, scale: i64, precision: i64, out: &mut Vec<u8>) -> Result<(), Misfit> {
        let too_fine = || Misfit::new(format!("has more than {scale} digits after the point"));
        let digits = self.precision(scale).ok_or_else(too_fine)?;
        if digits > precision {
            return Err(Misfit::new(format!(
                "has more digits than a precision of {precision} allows"
            )));
        }
        if let Some(value) = self.scaled(scale) {
            let sign_bits = if value < 0 { value.leading_ones() } else { value.leading_zeros() };
            out.extend_from_slice(&value.to_be_bytes()[(sign_bits as usize - 1) / 8..]);
        } else {
            let all = self.digits().chain(std::iter::repeat(b'0')).take(digits as usize);
            let size = all.fold(BigInt::ZERO, |sum, digit| sum * 10_u8 + (digit - b'0'));
            out.extend(if self.is_negative { -size } else { size }.to_signed_bytes_be());
        }
        Ok(())
    }

    /// Whether it is a whole multiple of `unit`, as far as an `i128` can tell.
    pub fn is_multiple_of(self, unit: Self) -> bool {
        let both = self.scaled(-unit.power).zip(unit.scaled(-unit.power));
        both.is_some_and(|(value, unit)| value.checked_rem(unit) == Some(0))
    }

    /// For a validator, which sends the text on as it is.
    pub fn nearest(self) -> Result<serde_json::Number, Misfit> {
        let whole = self.scaled(0).filter(|_| self.scale == 0);
        let float = || serde_json::Number::from_f64(self.text.parse().ok()?);
        (whole.and_then(serde_json::Number::from_i128).or_else(float))
            .ok_or_else(|| Misfit::new("is out of the range of a double"))
    }

    /// The float that reads as these very digits, whether printed as shortly as can be or to as many places.
    fn float<F: Float>(self) -> Option<F> {
        let (value, count) = (self.text.parse::<F>().ok()?, self.significant());
        if count == 0 || (count <= F::DIGITS && value.is_normal()) {
            return Some(value);
        }
        let is_same = |printed: String| {
            Number::parse(&printed)
                .is_some_and(|other| other.power == self.power && other.digits().eq(self.digits()))
        };
        let is_exact = is_same(format!("{value:e}"))
            || (count <= MAX_FLOAT_DIGITS && is_same(format!("{value:.*e}", count - 1)));
        is_exact.then_some(value)
    }
}

pub trait Float: Copy + FromStr + LowerExp {
    const NAME: &str;
    /// Any number of so many digits comes back from it.
    const DIGITS: usize;

    fn is_normal(self) -> bool;

    /// A number, or the name of what JSON has no number for.
    fn of(token: &Token<'_>) -> Result<Self, Misfit> {
        let value = match token {
            Token::String(name) if matches!(&**name, "NaN" | "Infinity" | "-Infinity") => {
                name.parse().ok()
            }
            _ => token.number().ok_or_else(|| token.is_not("a number"))?.float(),
        };
        value.ok_or_else(|| Misfit::new(format!("would be rounded in a {}", Self::NAME)))
    }
}

impl Float for f32 {
    const NAME: &str = "float";
    const DIGITS: usize = Self::DIGITS as usize;

    fn is_normal(self) -> bool {
        self.is_normal()
    }
}

impl Float for f64 {
    const NAME: &str = "double";
    const DIGITS: usize = Self::DIGITS as usize;

    fn is_normal(self) -> bool {
        self.is_normal()
    }
}
