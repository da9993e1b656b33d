//! PostgreSQL's framing and simple queries, which is all that replication needs.
//! Memory is bounded whatever length a peer announces.

use std::{ffi::CString, io, time::Duration};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use futures::FutureExt;
use postgres_protocol::message::{backend::Message, frontend};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::oversized_row::OversizedRowReader;
use crate::{
    CALL_TIMEOUT, Charset, Error, FixedBuffer, Frame, Result, frame::HEADER_BYTES, within,
};

const READ_BYTES: usize = 128 << 10;
/// A frame gets room for all of it once this part has arrived. Until then its length is only a claim.
const TRUSTED_FRACTION: usize = 16;
const MAX_RESULT_BYTES: usize = 4 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// A connection on which a login has succeeded, or is under way.
pub struct RawConnection {
    pub(super) stream: Box<dyn Stream>,
    pub(super) fixed_buffer: Option<FixedBuffer>,
    /// Our own port, if the connection goes to this host.
    pub(super) loopback_port: Option<u16>,
    input: BytesMut,
    /// An oversized frame that has not ended yet.
    oversized: Option<OversizedRowReader>,
    /// That of the database, once it has been asked for.
    charset: Option<Charset>,
    /// That of what is sent and received. It changes only for a stream.
    spoken: Charset,
}

impl RawConnection {
    pub fn new(stream: impl Stream + 'static) -> Self {
        let (fixed_buffer, input, charset, spoken) = Default::default();
        let stream = Box::new(stream);
        Self { stream, fixed_buffer, loopback_port: None, input, oversized: None, charset, spoken }
    }

    /// The buffer that takes the server's packets, if it is our own and has a fixed size. It is not our own behind a
    /// proxy on this host, such as Cloud SQL's, where the server sees another port. Elsewhere, that may be due to NAT.
    pub async fn fixed_buffer(&mut self) -> Result<Option<FixedBuffer>> {
        let Some(port) = self.loopback_port else { return Ok(self.fixed_buffer) };
        let [seen] = self.row("SELECT coalesce(pg_catalog.inet_client_port(), 0)").await?;
        Ok(self.fixed_buffer.filter(|_| seen == port.to_string()))
    }

    pub async fn charset(&mut self) -> Result<Charset> {
        if let Some(known) = &self.charset {
            return Ok(known.clone());
        }
        let [encoding] = self.row(&format!("SELECT {}", Charset::NARROW_ENCODING)).await?;
        let charset = match Charset::named(&encoding) {
            Some(charset) => charset,
            None => {
                let probe = format!("{}; SELECT {}", Charset::PROBE, Charset::CHARACTERS);
                let [characters] = self.row(&probe).await?;
                Charset::probed(&characters)?
            }
        };
        Ok(self.charset.insert(charset).clone())
    }

    /// From here on, converts the text that the server might fail to.
    pub(super) async fn take_over_conversion(&mut self) -> Result<()> {
        let charset = self.charset().await?;
        if charset != Charset::Converted {
            self.run(&format!("SET client_encoding = '{}'", charset.client_encoding())).await?;
            self.spoken = charset;
        }
        Ok(())
    }

    /// The next frame, if all of it has arrived.
    pub fn buffered(&mut self) -> Result<Option<Frame>> {
        Ok(self.split_frame()?.map(|frame| self.spoken.decode_frame(frame)))
    }

    fn split_frame(&mut self) -> Result<Option<Frame>> {
        if let Some(oversized) = &mut self.oversized {
            let has_ended = oversized.read(&mut self.input);
            let oversized = self.oversized.take_if(|_| has_ended);
            return Ok(
                oversized.map(|OversizedRowReader { kept, size, .. }| Frame { bytes: kept, size })
            );
        }
        let Some([_, length @ ..]) = self.input.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes(*length) as usize + 1;
        if size < HEADER_BYTES {
            return Err(Error::protocol("a message shorter than its header"));
        }
        let needed = if size > Frame::MAX_BYTES { OversizedRowReader::START_BYTES } else { size };
        if self.input.len() < needed {
            if self.input.len() >= needed / TRUSTED_FRACTION {
                self.input.reserve(needed - self.input.len());
            }
            return Ok(None);
        }
        if size > Frame::MAX_BYTES {
            self.oversized = Some(OversizedRowReader::new(&mut self.input, size));
            return self.split_frame();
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
                Some(frame) if frame.tag() == b'E' => return Err(frame.into_error()),
                Some(frame) if matches!(frame.tag(), b'N' | b'S') => {}
                Some(frame) => return Ok(frame),
            }
        }
    }

    /// Runs statements, and gives each row to `each` with the number of results that came before its own.
    /// It fails once nothing has come for `silence`. After an error of the server, the connection can go on.
    pub async fn query(
        &mut self,
        statements: &str,
        silence: Duration,
        mut each: impl FnMut(usize, Frame) -> Result<()>,
    ) -> Result<()> {
        self.start(statements).await?;
        let (mut results, mut outcome) = (0_usize, Ok(()));
        loop {
            let Some(frame) = self.buffered()? else {
                within(silence, self.fill())
                    .await
                    .map_err(|error| outcome.clone().err().unwrap_or(error))?;
                continue;
            };
            match frame.tag() {
                b'T' => results += 1,
                b'D' if outcome.is_ok() => outcome = each(results.saturating_sub(1), frame),
                b'E' => outcome = Err(frame.into_error()),
                b'Z' => return outcome,
                _ => {}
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
        let command = CString::new(self.spoken.encode(command)).map_err(io::Error::from)?;
        let query = Frame::new(b'Q', command.as_bytes_with_nul());
        self.send(|bytes| {
            *bytes = query.bytes;
            Ok(())
        })
        .await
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

    /// Reads the answer to [`RawConnection::start`] to its end, however long that takes.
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
        let mut connection = RawConnection::new(io::Cursor::new(sent));
        let large = connection.answer().await.unwrap();
        assert_eq!(
            (large.oversize(), large.bytes.len()),
            (Some(size), OversizedRowReader::START_BYTES)
        );
        let small = connection.answer().await.unwrap();
        assert_eq!((small.oversize(), small.body()), (None, &b"ok"[..]));
        assert!(connection.input.capacity() <= 4 * READ_BYTES);
    }
}
