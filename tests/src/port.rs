//! Ports that no other test, in this process or another, is given.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};
use tokio::net::TcpSocket;

/// Below the ephemeral ranges, so that no outgoing connection takes a stopped server's port.
const RANGE: Range<u16> = 15_000..30_000;

/// Set, to the node's directory, for a command that runs inside the node.
pub(crate) const NODE_VARIABLE: &str = "OUTBOX_TEST_NODE";
pub(crate) const NODE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 1);

/// Where servers listen: loopback, or inside the node an address that its Pods can reach.
pub fn host() -> Ipv4Addr {
    match std::env::var_os(NODE_VARIABLE) {
        Some(_) => NODE_ADDRESS,
        None => Ipv4Addr::LOCALHOST,
    }
}

/// A TCP port on [`host`], reserved until dropped, even while nothing listens on it.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    /// The UDP port of the same number is the lock: all processes see it, and it dies with us.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        (0..1000)
            .find_map(|_| Self::try_reserve((host(), fastrand::u16(RANGE)).into()).ok())
            .with_context(|| format!("no free port in {RANGE:?} on {}", host()))
    }

    fn try_reserve(address: SocketAddr) -> std::io::Result<Self> {
        let lock = UdpSocket::bind(address)?;
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(address)?;
        Ok(Self { address, _lock: lock })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_port_is_not_given_out_again() {
        let port = Port::reserve().unwrap();
        assert!(Port::try_reserve(port.address()).is_err());
    }
}
