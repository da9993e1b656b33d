//! One way in for both kinds of connection: a URI becomes a [`Target`], whose primary is found and logged
//! in to on a [`Wire`]. The relay replicates on that, and a [`Session`] hands it to tokio-postgres.

mod dial;
mod local;
mod login;
mod owner;
mod session;
mod skim;
mod socket;
mod target;
mod tls;
mod uri;
mod wire;

pub use session::Session;
pub use target::{Access, Target};
pub use wire::{Frame, Wire};
