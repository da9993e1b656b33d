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

pub(super) async fn connect(address: SocketAddr, replication: bool) -> io::Result<TcpStream> {
    let began = Instant::now();
    let mut tcp =
        socket(address, replication.then_some(NEAR_BUFFER_BYTES))?.connect(address).await?;
    if let Some(bytes) = far_buffer_bytes(began.elapsed()).filter(|_| replication) {
        drop(tcp);
        tcp = socket(address, Some(bytes))?.connect(address).await?;
    }
    tcp.set_nodelay(true)?;
    Ok(tcp)
}

/// `None` if the usual buffer is large enough.
fn far_buffer_bytes(round_trip: Duration) -> Option<u32> {
    let bytes = (round_trip.as_micros() * BYTES_PER_MICROSECOND).min(i32::MAX as u128) as u32;
    Some(bytes).filter(|bytes| *bytes > NEAR_BUFFER_BYTES)
}

/// A smaller buffer than is wanted would cap the rate, so where the system grants less, the kernel chooses.
fn socket(address: SocketAddr, buffer_bytes: Option<u32>) -> io::Result<TcpSocket> {
    let new = || if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    let socket = new()?;
    match buffer_bytes {
        Some(bytes)
            if socket.set_recv_buffer_size(bytes).is_err()
                || socket.recv_buffer_size()? < bytes =>
        {
            new()
        }
        _ => Ok(socket),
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
        let size = |bytes| socket(([127, 0, 0, 1], 1).into(), bytes)?.recv_buffer_size();
        assert!(size(Some(NEAR_BUFFER_BYTES))? >= NEAR_BUFFER_BYTES);
        assert_eq!(size(far_buffer_bytes(Duration::MAX))?, size(None)?);
        Ok(())
    }
}
