//! One message of PostgreSQL's protocol.

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use outbox_model::MAX_EVENT_BYTES;
use postgres_protocol::message::backend::{ErrorFields, Message};

use crate::{Error, Result, SqlState};

pub(crate) const HEADER_BYTES: usize = 5;

/// One message of the server.
pub struct Frame {
    /// With its header.
    pub(crate) bytes: BytesMut,
    pub(crate) size: usize,
}

impl Frame {
    /// Of a larger frame only the start is read into memory or, if it is a row, the short values.
    pub const MAX_BYTES: usize = MAX_EVENT_BYTES;

    /// As the server would send it.
    pub fn new(tag: u8, body: &[u8]) -> Self {
        let length = u32::try_from(body.len() + 4).unwrap_or(u32::MAX).to_be_bytes();
        let bytes = BytesMut::from(&[&[tag][..], &length, body].concat()[..]);
        Self { size: bytes.len(), bytes }
    }

    pub fn tag(&self) -> u8 {
        self.bytes[0]
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes[HEADER_BYTES..]
    }

    /// The whole size, if `body` is only a part.
    pub fn oversize(&self) -> Option<usize> {
        (self.size > Self::MAX_BYTES).then_some(self.size)
    }

    /// The code and text of an error or a notice.
    pub fn into_error(self) -> Error {
        match self.parse() {
            Ok(Message::ErrorResponse(body)) => server_error(body.fields()),
            Ok(Message::NoticeResponse(body)) => server_error(body.fields()),
            Ok(_) => Error::protocol("a message out of turn"),
            Err(error) => error,
        }
    }

    pub(crate) fn parse(mut self) -> Result<Message> {
        let whole = self.oversize().is_none();
        let parsed = if whole { Message::parse(&mut self.bytes) } else { Ok(None) };
        parsed.map_err(Error::protocol)?.ok_or_else(|| Error::protocol("an oversized message"))
    }
}

fn server_error(mut fields: ErrorFields<'_>) -> Error {
    let (mut code, mut message) = (SqlState::INTERNAL_ERROR, String::new());
    while let Ok(Some(field)) = fields.next() {
        let value = String::from_utf8_lossy(field.value_bytes());
        match field.type_() {
            b'C' => code = SqlState::new(&value),
            b'M' => message = value.chars().take(500).collect(),
            _ => {}
        }
    }
    Error::server(code, &message)
}
