//! PostgreSQL's protocol: frames, errors and pgoutput. It knows no pipeline.
//!
//! The feature `connect` adds all that needs a socket: URIs, TLS, login, sessions and the replication commands.

mod charset;
#[cfg(feature = "connect")]
mod connect;
mod error;
mod fixed_buffer;
mod frame;
pub mod pgoutput;
mod sql_state;

pub use charset::Charset;
#[cfg(feature = "connect")]
pub use connect::{
    Access, CALL_TIMEOUT, ConnectOptions, Parameters, RawConnection, Session, may_log, replication,
    uri, within,
};
pub use error::{Error, Result};
pub use fixed_buffer::FixedBuffer;
pub use frame::Frame;
pub use sql_state::SqlState;
