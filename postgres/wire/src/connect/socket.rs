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

use crate::FixedBuffer;

/// Linux grants this much by default, and doubles what it grants.
const NEAR_BUFFER_BYTES: u32 = 200_000;
/// Once doubled, that allows a gigabit a second.
const BYTES_PER_MICROSECOND: u128 = 64;

pub(super) async fn connect(
    address: SocketAddr,
    replication: bool,
) -> io::Result<(TcpStream, Option<FixedBuffer>)> {
    let dial = |wanted| async move {
        let (socket, fixed) = socket(address, wanted)?;
        let began = Instant::now();
        let tcp = socket.connect(address).await?;
        let round_trip = began.elapsed();
        tcp.set_nodelay(true)?;
        Ok(((tcp, fixed.map(|bytes| FixedBuffer { bytes, round_trip })), round_trip))
    };
    if replication {
        dial_with_buffer(|bytes| dial(Some(bytes))).await
    } else {
        Ok(dial(None).await?.0)
    }
}

/// `dial` connects with a buffer of so many bytes, and also gives how long that took.
async fn dial_with_buffer<T, Dialing>(dial: impl Fn(u32) -> Dialing) -> io::Result<T>
where
    Dialing: Future<Output = io::Result<(T, Duration)>>,
{
    let (near, round_trip) = dial(NEAR_BUFFER_BYTES).await?;
    let Some(bytes) = far_buffer_bytes(round_trip) else { return Ok(near) };
    drop(near);
    let (far, round_trip) = dial(bytes).await?;
    if far_buffer_bytes(round_trip).is_some() {
        return Ok(far);
    }
    // The first attempt had only waited for a core, or lost a packet.
    drop(far);
    Ok(dial(NEAR_BUFFER_BYTES).await?.0)
}

/// `None` if the usual buffer is large enough.
fn far_buffer_bytes(round_trip: Duration) -> Option<u32> {
    let bytes = (round_trip.as_micros() * BYTES_PER_MICROSECOND).min(i32::MAX as u128) as u32;
    Some(bytes).filter(|bytes| *bytes > NEAR_BUFFER_BYTES)
}

/// Also gives the size that the buffer is fixed at. A much smaller one than is wanted would cap the rate, so where
/// the system grants less than half, the kernel chooses.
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

    #[tokio::test]
    async fn one_slow_attempt_does_not_make_a_server_far() -> io::Result<()> {
        for (millis, buffer_bytes) in
            [(&[1][..], 200_000), (&[20, 21], 1_280_000), (&[20, 1, 1], 200_000)]
        {
            let attempts = std::cell::RefCell::new(millis.iter());
            let dial = |bytes| {
                let took =
                    attempts.borrow_mut().next().map(|millis| Duration::from_millis(*millis));
                async move { Ok((bytes, took.ok_or(io::ErrorKind::ConnectionRefused)?)) }
            };
            assert_eq!(dial_with_buffer(dial).await?, buffer_bytes);
        }
        Ok(())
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
