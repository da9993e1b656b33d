//! What PostgreSQL says of itself. Nothing here changes anything.

mod defaults;
mod fingerprint;
mod identity;
mod publication;
mod replication_reader;
mod sample;
mod server;
mod slot;
mod standbys;
mod synchronous;
mod table;
mod unstreamed;

pub use defaults::Declared;
pub use fingerprint::Fingerprint;
pub use identity::identify;
pub(crate) use publication::{Child, Publication};
pub use replication_reader::ReplicationReader;
pub use sample::{Sample, flushed, unix_micros};
pub use server::{Server, Writer};
pub use slot::Slot;
pub use standbys::{Replication, Standby, awaited_standbys};
pub use synchronous::Synchronous;
pub use table::{Column, Kinship, Table, built_in_type};
pub(crate) use table::{OID, partitions};
pub(crate) use unstreamed::{MADE_EMPTY, Unstreamed};
