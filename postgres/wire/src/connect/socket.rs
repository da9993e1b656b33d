//! A TCP connection, with the receive buffer that a replication stream needs.
//!
//! A relay that is behind keeps its receive window full, so that the server's kernel joins small packets. Left to
//! itself, our kernel would then enlarge the buffer by many megabytes. So it gets a fixed size, which must allow for
//! the round trip, and which counts only if it is set before connecting.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use tokio::net::{TcpSocket, TcpStream};

/// Linux grants this much by default, and doubles what it grants.
const NEAR_BUFFER_BYTES: u32 = 200_000;
/// Once doubled, that allows a gigabit a second.
const BYTES_PER_MICROSECOND: u128 = 64;

/// A receive buffer that the kernel does not enlarge. The window that it allows is somewhat larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FixedBuffer {
    pub bytes: u32,
    /// How long connecting took.
    pub round_trip: Duration,
}

pub(super) async fn connect(
    address: SocketAddr,
    replication: bool,
) -> io::Result<(TcpStream, Option<FixedBuffer>)> {
    let began = Instant::now();
    let (near, mut buffer_bytes) = socket(address, replication.then_some(NEAR_BUFFER_BYTES))?;
    let mut tcp = near.connect(address).await?;
    let round_trip = began.elapsed();
    if let Some(bytes) = far_buffer_bytes(round_trip).filter(|_| replication) {
        drop(tcp);
        let (far, granted) = socket(address, Some(bytes))?;
        (tcp, buffer_bytes) = (far.connect(address).await?, granted);
    }
    tcp.set_nodelay(true)?;
    Ok((tcp, buffer_bytes.map(|bytes| FixedBuffer { bytes, round_trip })))
}

/// `None` if the usual buffer is large enough.
fn far_buffer_bytes(round_trip: Duration) -> Option<u32> {
    let bytes = (round_trip.as_micros() * BYTES_PER_MICROSECOND).min(i32::MAX as u128) as u32;
    Some(bytes).filter(|bytes| *bytes > NEAR_BUFFER_BYTES)
}

/// Also gives the size that the buffer is fixed at. A smaller one than is wanted would cap the rate, so where the
/// system grants less, the kernel chooses.
fn socket(address: SocketAddr, buffer_bytes: Option<u32>) -> io::Result<(TcpSocket, Option<u32>)> {
    let new = || if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    let socket = new()?;
    let Some(wanted) = buffer_bytes else { return Ok((socket, None)) };
    match socket.set_recv_buffer_size(wanted).and_then(|()| socket.recv_buffer_size()) {
        Ok(doubled) if doubled >= wanted => Ok((socket, Some(doubled / 2))),
        _ => Ok((new()?, None)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_grows_with_the_round_trip() {
        let bytes = [0, 2, 20].map(|millis| far_buffer_bytes(Duration::from_millis(millis)));
        assert_eq!(bytes, [None, None, Some(1_280_000)]);
    }

    #[test]
    fn a_buffer_that_the_system_would_cut_short_is_left_to_the_kernel() -> io::Result<()> {
        let sizes = |bytes| -> io::Result<_> {
            let (socket, fixed) = socket(([127, 0, 0, 1], 1).into(), bytes)?;
            Ok((socket.recv_buffer_size()?, fixed))
        };
        let (near, fixed) = sizes(Some(NEAR_BUFFER_BYTES))?;
        assert!(near >= NEAR_BUFFER_BYTES);
        assert_eq!(fixed, Some(near / 2));
        assert_eq!(sizes(far_buffer_bytes(Duration::MAX))?, (sizes(None)?.0, None));
        Ok(())
    }
}
