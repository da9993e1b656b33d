//! What PostgreSQL says of itself. Nothing here changes anything.

mod candidate;
mod identity;
mod listing;
mod platform;
mod publication;
mod replication_reader;
mod server;
mod standbys;
mod table;
mod unstreamed;

pub use candidate::{
    examine, flushed, read_candidate, read_examined_candidate, table_definition, unix_micros,
};
pub use identity::identify;
pub use listing::list_tables;
pub(crate) use listing::listed;
pub(crate) use publication::{entries, read_publication};
pub use replication_reader::ReplicationReader;
pub use server::{Server, oldest_writer, open_writers, refuse_synchronous};
pub use standbys::{awaited_standbys, flushed_here_and_on_standbys};
pub(crate) use table::{IS_IDENTIFIED, IS_UNLOGGED, OID, partitions, present_table_name};
pub use table::{kinship, read_table, read_tables};
pub(crate) use unstreamed::MADE_EMPTY;
