//! A TCP connection, with the options that a replication stream needs.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};

/// A small receive window fills soon, which the relay wants when it is behind. It also allows no more than its
/// size in one round trip, so for a server that is further away the kernel chooses.
const WINDOW_BYTES: usize = 64 << 10;
const NEARBY: Duration = Duration::from_millis(1);
/// That of a jumbo frame. Loopback's own can exceed the window, and the server's kernel then waits 200 ms to send.
const SEGMENT_BYTES: u32 = 8960;

pub(super) async fn connect(address: SocketAddr, replication: bool) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Not every system lets a segment's size be chosen. The window is then left to the kernel, too.
    let is_bounded = replication && SockRef::from(&socket).set_tcp_mss(SEGMENT_BYTES).is_ok();
    let began = Instant::now();
    let tcp = socket.connect(address).await?;
    if is_bounded && began.elapsed() < NEARBY {
        SockRef::from(&tcp).set_recv_buffer_size(WINDOW_BYTES)?;
    }
    tcp.set_nodelay(true)?;
    Ok(tcp)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn the_window_holds_several_of_a_wal_senders_segments() -> io::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let _relay = connect(listener.local_addr()?, true).await?;
        let (server, _) = listener.accept().await?;
        assert!(SockRef::from(&server).tcp_mss()? as usize <= WINDOW_BYTES / 4);
        Ok(())
    }
}
