//! Turns a database's text into UTF-8, where PostgreSQL would fail a whole stream or query for one byte of it.
//!
//! A byte that stands for no character stays, so that its value is no UTF-8. Only one that a record needs does harm.

use std::sync::Arc;

use bytes::{Buf, BufMut};

use crate::{Error, Frame, Result};

/// CopyData's `w`, two positions and a time.
const CHANGE_HEADER_BYTES: usize = 25;

/// How the text of events becomes UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Charset {
    /// PostgreSQL converts it, or need not.
    #[default]
    Converted,
    /// `SQL_ASCII`, which holds any bytes. They are taken for UTF-8.
    Unchecked,
    /// One byte for each character, and some bytes for none, as in `WIN1252`. These are from 128 up.
    Partial(Arc<[Option<char>]>),
}

impl Charset {
    /// The name of the database's encoding, unless it has characters of several bytes.
    pub const NARROW_ENCODING: &str =
        "CASE WHEN pg_encoding_max_length(pg_char_to_encoding(getdatabaseencoding())) = 1
        THEN getdatabaseencoding()::text ELSE '' END";
    /// Has the server convert each byte, and leaves the outcome in [`Charset::CHARACTERS`].
    pub const PROBE: &str = r"DO $$DECLARE points text[]; BEGIN
        FOR byte IN 128..255 LOOP
            BEGIN
                points := points || encode(convert(set_byte('\x00', 0, byte), getdatabaseencoding(), 'UTF8'), 'hex');
            EXCEPTION WHEN untranslatable_character THEN
                points := points || ''::text;
            END;
        END LOOP;
        PERFORM set_config('outbox_operator.characters', array_to_string(points, ','), false);
    END$$";
    pub const CHARACTERS: &str = "current_setting('outbox_operator.characters')";

    /// From [`Charset::NARROW_ENCODING`]. `None` if it takes [`Charset::PROBE`] to tell.
    pub fn named(narrow_encoding: &str) -> Option<Self> {
        match narrow_encoding {
            "" | "LATIN1" => Some(Self::Converted),
            "SQL_ASCII" => Some(Self::Unchecked),
            _ => None,
        }
    }

    /// From [`Charset::CHARACTERS`].
    pub fn probed(characters: &str) -> Result<Self> {
        let character = |digits: &str| {
            let bytes = u32::from_str_radix(digits, 16).ok()?.to_be_bytes();
            str::from_utf8(&bytes).ok()?.chars().next_back()
        };
        match Vec::from_iter(characters.split(',').map(character)) {
            table if table.len() != 128 => Err(Error::protocol("a malformed list of characters")),
            table if table.contains(&None) => Ok(Self::Partial(table.into())),
            _ => Ok(Self::Converted),
        }
    }

    /// The `client_encoding` under which events are to be read.
    pub fn client_encoding(&self) -> &'static str {
        if *self == Self::Converted { "UTF8" } else { "SQL_ASCII" }
    }

    /// SQL for the UTF-8 of the expression `text`. Where there is none, it gives NULL or other bytes, and no error.
    pub fn utf8_sql(&self, text: &str) -> String {
        let Self::Partial(table) = self else {
            return format!("convert_to({text}, '{}')", self.client_encoding());
        };
        let undefined = (128_u8..=255).zip(table.iter()).filter(|(_, found)| found.is_none());
        let undefined = String::from_iter(undefined.map(|(byte, _)| format!(r"\x{byte:x}")));
        format!(
            "CASE WHEN translate({text}, E'{undefined}', '') = {text} THEN convert_to({text}, 'UTF8') END"
        )
    }

    /// Appends the UTF-8 of `text`, which was read under [`Charset::client_encoding`].
    pub fn decode(&self, text: &[u8], out: &mut Vec<u8>) {
        let table = match self {
            Self::Partial(table) if !text.is_ascii() => table,
            _ => return out.extend_from_slice(text),
        };
        for &byte in text {
            match usize::from(byte).checked_sub(128).and_then(|index| table.get(index)) {
                Some(Some(found)) => out.put(found.encode_utf8(&mut [0; 4]).as_bytes()),
                // With what follows, it could pass for a character.
                Some(None) if byte >= 0xC0 => out.extend([byte, 0xFF]),
                _ => out.push(byte),
            }
        }
    }

    /// `text` as it is sent under [`Charset::client_encoding`], with `?` for a character that the database lacks.
    pub fn encode(&self, text: &str) -> Vec<u8> {
        let Self::Partial(table) = self else { return text.into() };
        let byte = |character: char| {
            let high = || (128_u8..=255).zip(table.iter()).find(|(_, it)| **it == Some(character));
            if character.is_ascii() { character as u8 } else { high().map_or(b'?', |it| it.0) }
        };
        text.chars().map(byte).collect()
    }

    /// A row of a query or a message of pgoutput, with its text decoded. What is malformed is left to its parser.
    pub fn decode_frame(&self, frame: Frame) -> Frame {
        if *self == Self::Converted {
            return frame;
        }
        let mut copy = FrameCopy { charset: self, rest: frame.body(), out: Vec::new() };
        if copy.message(frame.tag()).is_none() {
            return frame;
        }
        copy.out.extend_from_slice(copy.rest);
        let decoded = Frame::new(frame.tag(), &copy.out);
        Frame { size: frame.oversize().unwrap_or(decoded.size), ..decoded }
    }
}

struct FrameCopy<'a> {
    charset: &'a Charset,
    rest: &'a [u8],
    out: Vec<u8>,
}

impl FrameCopy<'_> {
    /// Copies up to the end of the last text. `None` if the frame is to stay as it is.
    fn message(&mut self, tag: u8) -> Option<()> {
        let has_same_values = *self.charset == Charset::Unchecked;
        let change = self.rest.get(CHANGE_HEADER_BYTES).filter(|_| self.rest.starts_with(b"w"));
        let start = CHANGE_HEADER_BYTES + 1;
        match (tag, change) {
            (b'D', _) if !has_same_values => (0..self.count()?).try_for_each(|_| self.value()),
            (b'd', Some(b'I')) if !has_same_values => {
                self.bytes(start + 5)?;
                (0..self.count()?).try_for_each(|_| match self.bytes(1)? {
                    b"t" => self.value(),
                    _ => Some(()),
                })
            }
            (b'd', Some(b'R')) => {
                self.name_after(start + 4)?;
                self.name_after(0)?;
                self.bytes(1)?;
                (0..self.count()?).try_for_each(|_| {
                    self.name_after(1)?;
                    self.bytes(8).map(drop)
                })
            }
            (b'd', Some(b'Y')) => self.name_after(start + 4).and_then(|()| self.name_after(0)),
            // The server converts the prefix of a logical message, and never its content.
            (b'd', Some(b'M')) if !has_same_values => self.name_after(start + 9),
            _ => None,
        }
    }

    fn bytes(&mut self, count: usize) -> Option<&[u8]> {
        let bytes = self.rest.split_off(..count)?;
        self.out.extend_from_slice(bytes);
        Some(bytes)
    }

    fn count(&mut self) -> Option<u16> {
        self.bytes(2)?.try_get_u16().ok()
    }

    fn value(&mut self) -> Option<()> {
        let Ok(length) = usize::try_from(self.bytes(4)?.try_get_i32().ok()?) else {
            return Some(());
        };
        let start = self.out.len();
        self.charset.decode(self.rest.split_off(..length)?, &mut self.out);
        let length = u32::try_from(self.out.len() - start).ok()?;
        self.out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        Some(())
    }

    /// A name always becomes UTF-8, since the stream may describe any table.
    fn name_after(&mut self, skipped: usize) -> Option<()> {
        self.bytes(skipped)?;
        let (end, mut name) = (self.rest.iter().position(|byte| *byte == 0)?, Vec::new());
        self.charset.decode(self.rest.split_off(..=end)?, &mut name);
        self.out.extend_from_slice(String::from_utf8_lossy(&name).as_bytes());
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pgoutput::write;

    /// 0xC3 is `€`, 0xA9 is `x`, and no other byte is anything. So the UTF-8 of `é` reads as `€x`.
    fn charset() -> Charset {
        let mut points = [""; 128];
        (points[0xC3 - 128], points[0xA9 - 128]) = ("e282ac", "78");
        Charset::probed(&points.join(",")).unwrap()
    }

    #[test]
    fn names_and_values_are_decoded_and_a_cut_message_stays_as_it_is() {
        let messages = |text: &str| {
            [
                write::relation_in(text, 7, &["id", text]),
                write::insert(7, &[Some(text), None, Some("a")]),
                write::message(text, "é"),
                write::begin(0xC3),
            ]
        };
        let decoded = |body: &[u8]| charset().decode_frame(Frame::new(b'd', body)).body().to_vec();
        assert_eq!(messages("é").map(|sent| decoded(&sent)), messages("€x"));
        for sent in &messages("é")[..2] {
            (0..sent.len()).for_each(|end| assert_eq!(decoded(&sent[..end]), sent[..end]));
        }
        assert_eq!(charset().encode("a€ü"), b"a\xC3?");
    }

    #[test]
    fn undefined_bytes_never_make_a_character() {
        let mut out = Vec::new();
        charset().decode("ő".as_bytes(), &mut out);
        assert!(str::from_utf8(&out).is_err());
    }
}
