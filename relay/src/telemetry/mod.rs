//! What the relay tells of its work, beside status and log.

mod collector;
mod export;
mod metrics;
mod traces;

pub use export::Exporter;
pub use metrics::Metrics;
pub use traces::{Tracer, Traces};
