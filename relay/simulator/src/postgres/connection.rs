//! Connections, which can end before a call, or between its effect and its answer.

use std::{cell::RefCell, io, rc::Rc};

use outbox_engine::ports::Clock;
use outbox_wire::{Error, Result};

use super::Postgres;
use crate::run::Run;

/// The server's ends, by pid.
#[derive(Default)]
pub struct Backends {
    pub alive: Vec<i32>,
    last_pid: i32,
    /// Has the lease's lock.
    pub holder: Option<i32>,
    /// The replication connections that a holder has marked.
    pub marked: Vec<i32>,
    /// Is using the slot.
    pub sender: Option<i32>,
}

impl Backends {
    pub fn end(&mut self, pid: i32) {
        self.alive.retain(|alive| *alive != pid);
        self.marked.retain(|marked| *marked != pid);
        for role in [&mut self.holder, &mut self.sender] {
            role.take_if(|had| *had == pid);
        }
    }

    pub fn end_all(&mut self) {
        *self = Self { last_pid: self.last_pid, ..Self::default() };
    }

    /// Ends the lease's connections, other than `own`.
    pub fn evict(&mut self, own: i32) {
        for pid in self.marked.clone().into_iter().chain(self.holder).filter(|pid| *pid != own) {
            self.end(pid);
        }
    }
}

pub struct Connection {
    run: Rc<Run>,
    postgres: Rc<RefCell<Postgres>>,
    pub pid: i32,
}

fn unreachable() -> Error {
    io::Error::other("the server closed it").into()
}

impl Connection {
    pub fn open(postgres: &Rc<RefCell<Postgres>>) -> Result<Self> {
        let mut server = postgres.borrow_mut();
        if !server.is_up() {
            return Err(unreachable());
        }
        let pid = server.backends.last_pid + 1;
        server.backends.last_pid = pid;
        server.backends.alive.push(pid);
        Ok(Self { run: server.run.clone(), postgres: postgres.clone(), pid })
    }

    pub fn is_alive(&self) -> bool {
        self.postgres.borrow().backends.alive.contains(&self.pid)
    }

    pub async fn closed(&self) -> Error {
        self.run.until(|| !self.is_alive() && self.run.one_in(4)).await;
        unreachable()
    }

    /// Like a write to a socket: when the server is gone, that may take some tries to show.
    pub fn send(&self, effect: impl FnOnce(&mut Postgres)) -> Result<()> {
        if self.is_alive() {
            effect(&mut self.postgres.borrow_mut());
        } else if self.run.one_in(4) {
            return Err(unreachable());
        }
        Ok(())
    }

    pub async fn call<T>(&self, effect: impl FnOnce(&mut Postgres) -> T) -> Result<T> {
        let is_slow = self.run.now() < self.postgres.borrow().slow_until;
        let delays = self.run.below(if is_slow { 2 } else { 10 });
        if delays == 0 {
            self.run.pause().await;
        }
        let answer = self.is_alive().then(|| effect(&mut self.postgres.borrow_mut()));
        if delays == 1 {
            self.run.pause().await;
        }
        match answer {
            Some(answer) if self.is_alive() || self.run.one_in(2) => Ok(answer),
            _ => {
                self.run.sleep_until(self.run.within(2000)).await;
                Err(unreachable())
            }
        }
    }
}

impl Drop for Connection {
    /// Now and then the server does not learn of it, and keeps the locks until someone ends the backend.
    fn drop(&mut self) {
        let backends = &mut self.postgres.borrow_mut().backends;
        let has_lock = backends.holder == Some(self.pid) || backends.marked.contains(&self.pid);
        if !has_lock || !self.run.one_in(8) {
            backends.end(self.pid);
        }
    }
}
