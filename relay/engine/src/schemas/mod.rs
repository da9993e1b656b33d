//! Which schema a value is encoded with, and when the registry is asked.
//!
//! ```text
//! Dispatcher ── ValueEncoder ──▶ Subjects ◀── watch ──▶ the registry's port
//! ```
//!
//! An event whose subject is known never waits for the registry. An event is bad only if it does not fit what the
//! registry gave in a lookup that began after the event was read. Any other trouble makes it wait.

mod fetch;
mod subjects;
mod trial;
mod value_encoder;
mod watch;

pub use self::trial::Trial;
pub(crate) use self::{
    fetch::{by_id, context_of},
    subjects::Subjects,
    value_encoder::{Encoding, ValueEncoder},
    watch::watch,
};

#[cfg(test)]
mod tests;
