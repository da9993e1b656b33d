//! What PostgreSQL says of itself. Nothing here changes anything.

mod defaults;
mod identity;
mod publication;
mod sample;
mod server;
mod slot;
mod standbys;
mod synchronous;
mod table;

pub use defaults::Declared;
pub use identity::identify;
pub(crate) use publication::Publication;
pub use sample::{Fingerprint, Sample, flushed, unix_micros};
pub use server::{Server, Writer};
pub use slot::Slot;
pub use standbys::{Replication, ReplicationReader, Standby, awaited_standbys};
pub use synchronous::Synchronous;
pub use table::{Column, Table, built_in_type};
pub(crate) use table::{OID, partitions};
