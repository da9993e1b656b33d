//! The relay's decisions, as synchronous state machines that are fed messages, reports and time.

mod backlog;
mod checkpoints;
mod clock;
pub mod course;
mod decoder;
mod dispatcher;
mod flow;
mod history;
mod ledger;
mod mapper;
mod pace;
pub mod pgoutput;
mod quorum;
mod receipts;
mod record;
pub mod replay;
mod routes;
mod shape;
mod standby_lag;
mod transactions;
pub mod words;

pub use backlog::Backlog;
pub use checkpoints::Checkpoints;
pub use clock::Clock;
pub use decoder::{Decoder, Fed};
pub use dispatcher::{Dispatcher, Offer, Refusal, Sink};
pub use flow::Flow;
pub use history::History;
pub use ledger::Position;
pub use mapper::{Column, MessageMapper, Origin};
pub use pace::Pace;
pub use quorum::Quorum;
pub use receipts::Tally;
pub use record::Record;
pub use shape::{Event, Shape};
pub use transactions::{Commit, TRANSACTION_TIMEOUT};
