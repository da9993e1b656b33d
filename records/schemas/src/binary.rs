//! Bytes that JSON holds as text.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

use crate::Misfit;

const ANY_PADDING: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
static STANDARD: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, ANY_PADDING);
static URL_SAFE: GeneralPurpose = GeneralPurpose::new(&alphabet::URL_SAFE, ANY_PADDING);

/// Appends what `text` stands for, in either alphabet.
pub fn base64(text: &str, out: &mut Vec<u8>) -> Result<(), Misfit> {
    let engine = if text.contains(['-', '_']) { &URL_SAFE } else { &STANDARD };
    engine
        .decode_vec(text, out)
        .map_err(|_| Misfit::new("is no base64, and the schema takes bytes"))
}

pub fn uuid(text: &str) -> Result<[u8; 16], Misfit> {
    let mut digits = text.bytes().filter(|byte| *byte != b'-');
    let value = digits.try_fold(0, |sum: u128, digit| {
        Some(sum << 4 | u128::from(char::from(digit).to_digit(16)?))
    });
    let has_shape = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    value.filter(|_| has_shape).map(u128::to_be_bytes).ok_or_else(|| Misfit::new("is no UUID"))
}
