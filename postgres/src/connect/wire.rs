//! PostgreSQL's framing and simple queries, which is all that replication needs.
//! Memory is bounded whatever length a peer announces.

use std::{io, time::Duration};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use futures::FutureExt;
use postgres_protocol::message::{
    backend::{ErrorFields, Message},
    frontend,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::skim::Skim;
use crate::{
    Error, Result, SqlState,
    error::{CALL_TIMEOUT, within},
};

const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 128 << 10;
/// A frame gets room for all of it once this part has arrived. Until then its length is only a claim.
const EARNEST: usize = 16;
const MAX_RESULT_BYTES: usize = 4 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// One message of the server.
pub struct Frame {
    bytes: BytesMut,
    size: usize,
}

impl Frame {
    /// Of a larger frame only the start is read into memory or, if it is a row, the short values.
    pub const MAX_BYTES: usize = 8 << 20;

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
    pub fn complaint(self) -> Error {
        match self.parse() {
            Ok(Message::ErrorResponse(body)) => complaint(body.fields()),
            Ok(Message::NoticeResponse(body)) => complaint(body.fields()),
            Ok(_) => Error::protocol("a message out of turn"),
            Err(error) => error,
        }
    }

    pub(super) fn parse(mut self) -> Result<Message> {
        let whole = self.oversize().is_none();
        let parsed = if whole { Message::parse(&mut self.bytes) } else { Ok(None) };
        parsed.map_err(Error::protocol)?.ok_or_else(|| Error::protocol("an oversized message"))
    }
}

fn complaint(mut fields: ErrorFields<'_>) -> Error {
    let (mut code, mut message) = (SqlState::INTERNAL_ERROR, String::new());
    while let Ok(Some(field)) = fields.next() {
        let value = String::from_utf8_lossy(field.value_bytes());
        match field.type_() {
            b'C' => code = SqlState::from_code(&value),
            b'M' => message = value.chars().take(500).collect(),
            _ => {}
        }
    }
    Error::server(code, &message)
}

/// A connection on which a login has succeeded, or is under way.
pub struct Wire {
    pub(super) stream: Box<dyn Stream>,
    input: BytesMut,
    /// An oversized frame that has not ended yet.
    skim: Option<Skim>,
}

impl Wire {
    pub(super) fn new(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::new(stream), input: BytesMut::new(), skim: None }
    }

    /// The next frame, if all of it has arrived.
    pub fn buffered(&mut self) -> Result<Option<Frame>> {
        if let Some(skim) = &mut self.skim {
            let has_ended = skim.read(&mut self.input);
            let skim = self.skim.take_if(|_| has_ended);
            return Ok(skim.map(|Skim { kept, size, .. }| Frame { bytes: kept, size }));
        }
        let Some([_, length @ ..]) = self.input.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes(*length) as usize + 1;
        if size < HEADER_BYTES {
            return Err(Error::protocol("a message shorter than its header"));
        }
        let needed = if size > Frame::MAX_BYTES { Skim::START_BYTES } else { size };
        if self.input.len() < needed {
            if self.input.len() >= needed / EARNEST {
                self.input.reserve(needed - self.input.len());
            }
            return Ok(None);
        }
        if size > Frame::MAX_BYTES {
            self.skim = Some(Skim::new(&mut self.input, size));
            return self.buffered();
        }
        Ok(Some(Frame { bytes: self.input.split_to(size), size }))
    }

    /// Waits for more bytes, and gives their number. Cancelling it loses none.
    pub async fn fill(&mut self) -> Result<usize> {
        if self.input.capacity() - self.input.len() < READ_BYTES / 4 {
            self.input.reserve(READ_BYTES);
        }
        let before = self.input.len();
        if self.stream.read_buf(&mut self.input).await? == 0 {
            return Err(io::Error::other("the server closed it").into());
        }
        // TLS gives one record at a time. An error comes again at the next call.
        while self.input.len() < self.input.capacity()
            && let Some(Ok(1..)) = self.stream.read_buf(&mut self.input).now_or_never()
        {}
        Ok(self.input.len() - before)
    }

    /// The next frame that is no notice or change of a setting. An error of the server is returned as one.
    pub async fn answer(&mut self) -> Result<Frame> {
        loop {
            match self.buffered()? {
                None => drop(self.fill().await?),
                Some(frame) if frame.tag() == b'E' => return Err(frame.complaint()),
                Some(frame) if matches!(frame.tag(), b'N' | b'S') => {}
                Some(frame) => return Ok(frame),
            }
        }
    }

    pub(super) async fn send(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<()> {
        let mut bytes = BytesMut::new();
        encode(&mut bytes)?;
        within(CALL_TIMEOUT, async {
            self.stream.write_all(&bytes).await?;
            self.stream.flush().await
        })
        .await
    }

    /// Sends a command, and leaves its answer to be read as frames.
    pub async fn start(&mut self, command: &str) -> Result<()> {
        self.send(|bytes| frontend::query(command, bytes)).await
    }

    pub async fn copy_data(&mut self, data: &[u8]) -> Result<()> {
        self.send(|bytes| frontend::CopyData::new(data).map(|message| message.write(bytes))).await
    }

    /// Says goodbye and waits briefly for the server to hang up, by which time it has let go of the slot.
    pub async fn close(mut self) {
        let goodbye = async {
            self.send(|bytes| {
                frontend::terminate(bytes);
                Ok(())
            })
            .await?;
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await.map_err(Error::from)
        };
        // The socket closes either way.
        let _ = within(Duration::from_millis(250), goodbye).await;
    }

    /// The first `N` columns of the last row of a command's result, with NULL as empty text.
    /// After an error the connection is of no further use.
    pub async fn row<const N: usize>(&mut self, command: &str) -> Result<[String; N]> {
        let mut row = self.run(command).await?;
        row.truncate(N);
        row.try_into().map_err(|_| Error::protocol("a result with too few columns"))
    }

    /// Runs a command to its end, and gives its last row if it has any.
    pub async fn run(&mut self, command: &str) -> Result<Vec<String>> {
        self.start(command).await?;
        within(CALL_TIMEOUT, self.finish()).await
    }

    /// Reads the answer to [`Wire::start`] to its end, however long that takes.
    pub async fn finish(&mut self) -> Result<Vec<String>> {
        let mut last = Vec::new();
        loop {
            let frame = self.answer().await?;
            if frame.size > MAX_RESULT_BYTES {
                return Err(Error::protocol("an oversized result"));
            }
            match frame.parse()? {
                Message::ReadyForQuery(_) => return Ok(last),
                Message::DataRow(row) => {
                    let text = |range: Option<_>| {
                        let bytes: &[u8] = range.map_or(&[], |range| &row.buffer()[range]);
                        Ok(String::from_utf8_lossy(bytes).into_owned())
                    };
                    // Its own `collect` would make room for as many values as the row claims to have.
                    let values = row.ranges().map(text).iterator();
                    last = values.collect::<io::Result<_>>().map_err(Error::protocol)?;
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_oversized_frame_is_cut_and_the_next_is_whole() {
        let size = Frame::MAX_BYTES * 3;
        let header = [&b"d"[..], &u32::try_from(size - 1).unwrap().to_be_bytes()].concat();
        let sent = [header, vec![7; size - HEADER_BYTES], b"d\0\0\0\x06ok".to_vec()].concat();
        let mut wire = Wire::new(io::Cursor::new(sent));
        let large = wire.answer().await.unwrap();
        assert_eq!((large.oversize(), large.bytes.len()), (Some(size), Skim::START_BYTES));
        let small = wire.answer().await.unwrap();
        assert_eq!((small.oversize(), small.body()), (None, &b"ok"[..]));
        assert!(wire.input.capacity() <= 4 * READ_BYTES);
    }
}
