//! Paths to a broker that one test can break without disturbing the others.
//!
//! A plain proxy will not do: a client leaves it for the address that the broker advertises. So
//! each lane is a listener of its own, advertised at the proxy's address.

use std::net::{SocketAddr, TcpListener};
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{DEADLINE, Port, Proxy, eventually};

const LANES: usize = 12;

#[derive(Debug)]
struct Route {
    inner: Port,
    outer: Port,
    /// Stays bound between leases, since a dropped proxy's task lets go of it only later.
    listener: Arc<Mutex<TcpListener>>,
}

#[derive(Debug)]
pub(super) struct Lanes(Vec<Route>);

impl Lanes {
    pub(super) fn reserve() -> Result<Self> {
        let route = |_| {
            let (inner, outer) = (Port::reserve()?, Port::reserve()?);
            let listener = Arc::new(Mutex::new(TcpListener::bind(outer.address())?));
            Ok(Route { inner, outer, listener })
        };
        (0..LANES).map(route).collect::<Result<_>>().map(Self)
    }

    pub(super) fn routes(&self) -> Vec<(SocketAddr, SocketAddr)> {
        self.0.iter().map(|route| (route.inner.address(), route.outer.address())).collect()
    }

    pub(super) async fn lease(&self) -> Result<Lane> {
        eventually("a lane is free", 5 * DEADLINE, || async {
            for route in &self.0 {
                if let Ok(lease) = route.listener.clone().try_lock_owned() {
                    let proxy = Proxy::serve(lease.try_clone()?, route.inner.address())?;
                    return Ok(Lane { proxy, _lease: lease });
                }
            }
            anyhow::bail!("all {LANES} are leased")
        })
        .await
    }
}

/// A leased path to the broker. It is a [`Proxy`]: block, cut, freeze, throttle and heal it.
#[derive(Debug)]
pub struct Lane {
    proxy: Proxy,
    _lease: OwnedMutexGuard<TcpListener>,
}

impl Lane {
    /// The `host:port` for a client whose every connection is to take this lane.
    pub fn bootstrap(&self) -> String {
        self.proxy.address().to_string()
    }
}

impl Deref for Lane {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.proxy
    }
}
