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

    /// Clients reach the first listener directly, so only the others are for lease.
    pub(super) fn first_direct(doors: &[Door]) -> Result<Self> {
        let mut lanes = Self::reserve(doors)?;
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

    /// Has the broker answer with no topics when it is asked for all of them, until healed.
    pub fn list_no_topics(&self) {
        self.rewrite(|requests| ask_for_no_topics(requests, |count| count == ALL_TOPICS));
    }

    /// Has it never answer a request for all topics, until healed.
    pub fn freeze_at_request_for_all_topics(&self) {
        let springs_on = |requests: &[u8]| {
            let mut changed = requests.to_vec();
            ask_for_no_topics(&mut changed, |count| count == ALL_TOPICS);
            changed != requests
        };
        self.freeze_at(crate::Trap { springs_on, lets_it_pass: false });
    }

    /// Has the broker answer with no topics whichever it is asked for, until healed.
    pub fn describe_no_topics(&self) {
        self.rewrite(|requests| ask_for_no_topics(requests, |_| true));
    }
}

/// A request gives the length of its list of topics plus one, and 0 for no list.
const ALL_TOPICS: u8 = 0;
const NO_TOPICS: u8 = 1;

/// Empties the list of topics in each Metadata request whose count `applies`.
fn ask_for_no_topics(mut requests: &mut [u8], applies: fn(u8) -> bool) {
    while let Some((length, rest)) = requests.split_first_chunk_mut() {
        let length = u32::from_be_bytes(*length) as usize;
        let Some((request, rest)) = rest.split_at_mut_checked(length) else { return };
        // The API key, version and correlation id, the client id after its length, and no tagged fields.
        if let [0, 3, _, _, _, _, _, _, 0, id_length, body @ ..] = request
            && let Some(count) = body.get_mut(usize::from(*id_length) + 1)
            && applies(*count)
        {
            *count = NO_TOPICS;
        }
        requests = rest;
    }
}

impl Deref for Lane {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.proxy
    }
}
