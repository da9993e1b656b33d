//! Paths to a broker that one test can break without disturbing the others.
//!
//! A plain proxy will not do: a client leaves it for the address that the broker advertises. So
//! each lane is a listener of its own, advertised at the proxy's address.

use std::net::TcpListener;
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Door;
use crate::{DEADLINE, Port, Proxy, eventually};

#[derive(Debug)]
pub(super) struct Route {
    pub(super) name: String,
    pub(super) door: Door,
    /// Where the broker listens.
    pub(super) inner: Port,
    /// What it tells clients of that listener. `None` where no proxy may come between.
    pub(super) outer: Option<Port>,
    /// Stays bound between leases, since a dropped proxy's task lets go of it only later.
    listener: Arc<Mutex<TcpListener>>,
}

#[derive(Debug, Default)]
pub(super) struct Lanes(Vec<Route>);

impl Lanes {
    pub(super) fn reserve(doors: &[Door]) -> Result<Self> {
        let route = |(index, &door)| {
            let (inner, outer) = (Port::reserve()?, Port::reserve()?);
            let listener = Arc::new(Mutex::new(TcpListener::bind(outer.address())?));
            Ok(Route { name: format!("LANE{index}"), door, inner, outer: Some(outer), listener })
        };
        doors.iter().enumerate().map(route).collect::<Result<_>>().map(Self)
    }

    /// One listener that clients reach directly, and that is not for lease.
    pub(super) fn direct(door: Door) -> Result<Self> {
        let mut lanes = Self::reserve(&[door])?;
        lanes.0[0].outer = None;
        Ok(lanes)
    }

    pub(super) fn routes(&self) -> &[Route] {
        &self.0
    }

    pub(super) async fn lease(&self, door: Door) -> Result<Lane> {
        eventually("a lane is free", 5 * DEADLINE, || async {
            for route in self.0.iter().filter(|route| route.door == door) {
                if let Ok(lease) = route.listener.clone().try_lock_owned() {
                    let proxy = Proxy::serve(lease.try_clone()?, route.inner.address())?;
                    return Ok(Lane { proxy, name: route.name.clone(), _lease: lease });
                }
            }
            anyhow::bail!("all to {door:?} are leased")
        })
        .await
    }
}

/// A leased path to the broker. It is a [`Proxy`]: block, cut, freeze, throttle and heal it.
#[derive(Debug)]
pub struct Lane {
    proxy: Proxy,
    /// Of its listener.
    pub(super) name: String,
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
