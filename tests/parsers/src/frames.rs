//! PostgreSQL's framing. However the bytes arrive, the frames are those that their lengths mark out.
//!
//! The input's first byte says how many bytes arrive at a time. Where it is [`FLOODS`], zeros follow the
//! input, enough to complete a frame that is past the size limit.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use futures::executor::block_on;
use outbox_wire::{Frame, RawConnection};
use tokio::io::{AsyncRead, ReadBuf};

use crate::{Parser, uncounted};

pub const PARSER: Parser = Parser { name: "frames", examples, read, memory };

const FLOODS: u8 = 0xF1;
const FLOOD_BYTES: usize = Frame::MAX_BYTES + (1 << 10);

fn examples() -> Vec<Vec<u8>> {
    let frame = |tag: u8, body: &[u8], unsent: usize| {
        [&[tag][..], &((4 + body.len() + unsent) as u32).to_be_bytes(), body].concat()
    };
    let (row, ready) = (b"\0\x03\0\0\0\x011\xFF\xFF\xFF\xFF\0\0\0\x030/8", frame(b'Z', b"I", 0));
    let (long, rest) = (b"\0\x80\0\0", Frame::MAX_BYTES);
    let insert = [&b"w"[..], &[0; 24], b"I\0\0\0\x07N\0\x03t\0\0\0\x011nt", long].concat();
    vec![
        [&[1][..], &frame(b'S', b"a\0b\0", 0), &frame(b'D', row, 0), &ready].concat(),
        [&[7][..], &frame(b'N', b"C01000\0Mhm\0\0", 0), &frame(b'C', b"BEGIN\0", 0)].concat(),
        [&[3][..], &frame(b'T', b"\0\x01a\0", 0), &frame(b'E', b"C55000\0Mno\0\0", 0)].concat(),
        [&[200][..], &frame(b'W', b"\0\0\0", 0), &frame(b'd', &[b'k'; 18], 0)].concat(),
        [&[FLOODS][..], &frame(b'd', &insert, rest)].concat(),
        [&[FLOODS][..], &frame(b'D', &[&b"\0\x02\0\0\0\x011"[..], long].concat(), rest)].concat(),
    ]
}

/// A buffer that doubles is held beside the old one for a moment.
fn memory(input: &[u8]) -> usize {
    match input.first() {
        Some(&FLOODS) => 3 * Frame::MAX_BYTES + (1 << 20),
        _ => (512 << 10) + 32 * input.len(),
    }
}

fn read(input: &[u8]) -> bool {
    let Some((&reads, start)) = input.split_first() else { return false };
    let (step, flood) = if reads == FLOODS { (50_000, FLOOD_BYTES) } else { (reads.into(), 0) };
    let connect = || {
        let mut bytes = uncounted(|| vec![0; start.len() + flood]);
        bytes[..start.len()].copy_from_slice(start);
        let server = Server { bytes, sent: 0, step: usize::max(step, 1), pauses: false };
        RawConnection::new(tokio::io::join(server, tokio::io::sink()))
    };
    let has_frames = block_on(compare(connect(), start, flood));
    let _ = block_on(connect().finish());
    has_frames
}

/// Gives whether all of `start` is in frames.
async fn compare(mut connection: RawConnection, mut start: &[u8], flood: usize) -> bool {
    while !start.is_empty() {
        let mut header = [0; 5];
        header.iter_mut().zip(start).for_each(|(byte, sent)| *byte = *sent);
        let [tag, length @ ..] = header;
        let size = 1 + u32::from_be_bytes(length) as usize;
        let frame = next(&mut connection).await;
        assert_eq!(frame.is_some(), (5..=start.len() + flood).contains(&size));
        let Some(frame) = frame else { return false };
        let sent = start.split_off(..size.min(start.len())).unwrap_or_default();
        assert_eq!(
            (frame.tag(), frame.oversize()),
            (tag, (size > Frame::MAX_BYTES).then_some(size))
        );
        if frame.oversize().is_none() {
            assert_eq!(frame.body().len(), size - 5);
            assert!(frame.body().starts_with(sent.get(5..).unwrap_or_default()));
        }
        frame.into_error();
    }
    true
}

async fn next(connection: &mut RawConnection) -> Option<Frame> {
    loop {
        match connection.buffered().ok()? {
            None => connection.fill().await.ok()?,
            frame => return frame,
        };
    }
}

/// Sends `step` bytes, pauses, and so on until it hangs up.
struct Server {
    bytes: Vec<u8>,
    sent: usize,
    step: usize,
    pauses: bool,
}

impl AsyncRead for Server {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.pauses = !self.pauses;
        if self.pauses {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let count = self.step.min(buffer.remaining()).min(self.bytes.len() - self.sent);
        buffer.put_slice(&self.bytes[self.sent..][..count]);
        self.sent += count;
        Poll::Ready(Ok(()))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        uncounted(|| self.bytes = Vec::new());
    }
}
