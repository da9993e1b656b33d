//! The relay's decisions, as synchronous state machines that are fed messages, reports and time.

mod checkpoints;
pub mod course;
mod decoder;
mod dispatcher;
mod history;
mod ledger;
mod mapper;
pub mod pgoutput;
mod quorum;
mod routes;

pub use checkpoints::Checkpoints;
pub use decoder::{Decoder, Fed};
pub use dispatcher::{Dispatcher, Refusal, Sink};
pub use history::History;
pub use ledger::Position;
pub use mapper::{Mapper, Origin, Record};
pub use quorum::Quorum;
