//! One client's way to every server of a kind, which breaks and heals as a whole.

use std::net::SocketAddr;
use std::ops::Deref;

use anyhow::Result;
use futures::future::select_all;
use tokio::sync::Mutex;

use crate::Proxy;

pub(super) struct Link {
    proxies: Vec<Box<dyn Deref<Target = Proxy>>>,
    /// Held by the fault that has broken the link, and will heal it.
    pub turn: Mutex<()>,
}

impl Link {
    pub fn new(proxies: Vec<impl Deref<Target = Proxy> + 'static>) -> Self {
        let proxies = proxies.into_iter().map(|proxy| Box::new(proxy) as _).collect();
        Self { proxies, turn: Mutex::new(()) }
    }

    pub fn to(servers: &[SocketAddr]) -> Result<Self> {
        let proxies = servers.iter().map(|&server| Proxy::start(server).map(Box::new));
        Ok(Self::new(proxies.collect::<Result<Vec<_>>>()?))
    }

    fn proxies(&self) -> impl Iterator<Item = &Proxy> {
        self.proxies.iter().map(|proxy| &***proxy)
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.proxies().map(Proxy::address).collect()
    }

    pub fn each(&self, action: impl Fn(&Proxy)) {
        self.proxies().for_each(action);
    }

    /// Waits until the trap of any proxy has sprung.
    pub async fn sprung(&self) {
        select_all(self.proxies().map(|proxy| Box::pin(proxy.sprung()))).await;
    }
}

pub(super) fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}
