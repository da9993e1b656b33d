//! One way in for both kinds of connection: a URI becomes [`ConnectOptions`], whose primary is found and logged in
//! to on a [`RawConnection`]. The relay replicates on that, and a [`Session`] hands it to tokio-postgres.

mod dial;
mod identity;
mod local;
mod login;
mod options;
mod oversized_row;
mod owner;
mod pooler;
mod raw_connection;
pub mod replication;
mod session;
mod shutdown;
mod socket;
mod timeout;
mod tls;
pub mod uri;

pub use options::{Access, ConnectOptions};
pub use raw_connection::RawConnection;
pub use session::{Parameters, Session, may_log};
pub use timeout::{CALL_TIMEOUT, within};
