//! A TCP proxy that misbehaves on request.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Port;

/// Freezes a proxy at one write of a client.
#[derive(Clone, Copy, Debug)]
pub struct Trap {
    pub springs_on: fn(&[u8]) -> bool,
    /// The server gets that write, so that only the answer is held.
    pub lets_it_pass: bool,
}

#[derive(Clone, Copy, Debug)]
struct Rules {
    target: SocketAddr,
    refusing: bool,
    frozen: bool,
    /// How many more writes of clients pass before it freezes.
    allowance: Option<u32>,
    bytes_per_second: Option<u32>,
    trap: Option<Trap>,
    rewrite: Option<fn(&mut [u8])>,
    rewrite_answers: Option<fn(&mut [u8])>,
    /// A connection ends when this differs from what it was at the start.
    cuts: u64,
}

/// Forwards connections to a target, until dropped.
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    rules: watch::Sender<Rules>,
    _acceptor: JoinSet<()>,
    _port: Option<Port>,
}

impl Proxy {
    pub fn start(target: SocketAddr) -> Result<Self> {
        let port = Port::reserve()?;
        let proxy = Self::serve(std::net::TcpListener::bind(port.address())?, target)?;
        Ok(Self { _port: Some(port), ..proxy })
    }

    pub(crate) fn serve(listener: std::net::TcpListener, target: SocketAddr) -> Result<Self> {
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let rules = watch::Sender::new(Rules {
            target,
            refusing: false,
            frozen: false,
            allowance: None,
            bytes_per_second: None,
            trap: None,
            rewrite: None,
            rewrite_answers: None,
            cuts: 0,
        });
        let mut acceptor = JoinSet::new();
        acceptor.spawn(accept(TcpListener::from_std(listener)?, rules.clone()));
        Ok(Self { address, rules, _acceptor: acceptor, _port: None })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sends new connections to `target`. Open ones stay where they are, as with a Service.
    pub fn move_to(&self, target: SocketAddr) {
        self.rules.send_modify(|rules| rules.target = target);
    }

    /// Closes the open connections. New ones are served.
    pub fn cut(&self) {
        self.rules.send_modify(|rules| rules.cuts += 1);
    }

    /// Closes the open connections, and each new one at once, until [`heal`](Self::heal).
    pub fn block(&self) {
        self.refuse();
        self.cut();
    }

    /// Closes each new connection at once, until [`heal`](Self::heal). Open ones go on.
    pub fn refuse(&self) {
        self.rules.send_modify(|rules| rules.refusing = true);
    }

    /// Passes on nothing, not even a close, on open and new connections, until [`heal`](Self::heal).
    pub fn freeze(&self) {
        self.rules.send_modify(|rules| rules.frozen = true);
    }

    /// Freezes once clients have made this many more writes, which stops one between two requests.
    pub fn freeze_after(&self, writes: u32) {
        self.rules.send_modify(|rules| rules.allowance = Some(writes));
    }

    pub fn freeze_at(&self, trap: Trap) {
        self.rules.send_modify(|rules| rules.trap = Some(trap));
    }

    /// Waits until the trap has sprung, though it may have been frozen before.
    pub async fn sprung(&self) {
        let _ = self.rules.subscribe().wait_for(|rules| rules.trap.is_none()).await;
    }

    /// Removes a trap that has not sprung.
    pub fn disarm(&self) {
        self.rules.send_modify(|rules| rules.trap = None);
    }

    /// Waits until it is frozen.
    pub async fn frozen(&self) -> Result<()> {
        let mut rules = self.rules.subscribe();
        tokio::time::timeout(2 * crate::DEADLINE, rules.wait_for(|rules| rules.frozen)).await??;
        Ok(())
    }

    /// Limits each direction of each connection, until [`heal`](Self::heal).
    pub fn throttle(&self, bytes_per_second: u32) {
        self.rules.send_modify(|rules| rules.bytes_per_second = Some(bytes_per_second.max(1)));
    }

    /// Passes each write of a client through `change`, until [`heal`](Self::heal).
    pub fn rewrite(&self, change: fn(&mut [u8])) {
        self.rules.send_modify(|rules| rules.rewrite = Some(change));
    }

    /// The same for what the server sends, for good.
    pub fn rewrite_answers(&self, change: fn(&mut [u8])) {
        self.rules.send_modify(|rules| rules.rewrite_answers = Some(change));
    }

    /// Ends refusing, freezing, throttling and rewriting. Bytes that were held go on their way.
    pub fn heal(&self) {
        self.rules.send_modify(|rules| {
            rules.refusing = false;
            rules.frozen = false;
            rules.allowance = None;
            rules.bytes_per_second = None;
            rules.rewrite = None;
        });
    }
}

async fn accept(listener: TcpListener, rules: watch::Sender<Rules>) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        let at_start = *rules.borrow();
        let (Ok((client, _)), false) = (accepted, at_start.refusing) else {
            continue;
        };
        let rules = rules.clone();
        connections.spawn(async move {
            let mut watched = rules.subscribe();
            tokio::select! {
                biased;
                _ = watched.wait_for(|now| now.cuts != at_start.cuts) => {}
                _ = forward(client, at_start.target, rules) => {}
            }
        });
    }
}

async fn forward(
    mut client: TcpStream,
    target: SocketAddr,
    rules: watch::Sender<Rules>,
) -> io::Result<()> {
    thawed(&mut rules.subscribe()).await?;
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    tokio::try_join!(
        pump(from_client, to_server, rules.subscribe(), |bytes| note_write(&rules, bytes)),
        pump(from_server, to_client, rules.subscribe(), |bytes| {
            rules.borrow().rewrite_answers.iter().for_each(|change| change(bytes));
            false
        })
    )
    .map(drop)
}

/// Gives whether the write passes, though it may have frozen the proxy.
fn note_write(rules: &watch::Sender<Rules>, bytes: &mut [u8]) -> bool {
    if let Some(change) = rules.borrow().rewrite {
        change(bytes);
    }
    let mut sprung = None;
    rules.send_if_modified(|rules| {
        sprung = rules.trap.take_if(|trap| (trap.springs_on)(bytes));
        rules.frozen |= rules.allowance == Some(0) || sprung.is_some();
        rules.allowance = rules.allowance.map(|left| left.saturating_sub(1));
        rules.allowance.is_some() || sprung.is_some()
    });
    sprung.is_some_and(|trap| trap.lets_it_pass)
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut rules: watch::Receiver<Rules>,
    passes: impl Fn(&mut [u8]) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        // A twentieth of a second's worth at a time, so that a slow link does not look frozen.
        let rate = rules.borrow().bytes_per_second;
        let limit = rate.map_or(buffer.len(), |rate| (rate as usize / 20).clamp(1, buffer.len()));
        let read = from.read(&mut buffer[..limit]).await;
        let rate = match passes(&mut buffer[..*read.as_ref().unwrap_or(&0)]) {
            true => rate,
            false => thawed(&mut rules).await?.bytes_per_second,
        };
        let length = read?;
        if length == 0 {
            return to.shutdown().await;
        }
        to.write_all(&buffer[..length]).await?;
        if let Some(rate) = rate {
            let pause = Duration::from_secs_f64(length as f64 / f64::from(rate));
            let healed = rules.wait_for(|rules| rules.bytes_per_second.is_none());
            let _ = tokio::time::timeout(pause, healed).await;
        }
    }
}

async fn thawed(rules: &mut watch::Receiver<Rules>) -> io::Result<Rules> {
    let rules = rules.wait_for(|rules| !rules.frozen).await;
    rules.map(|rules| *rules).map_err(io::Error::other)
}
