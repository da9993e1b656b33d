//! The path of each event, from PostgreSQL's bytes to the dispatcher. It is synchronous, and allocates nothing.

mod decoder;
mod prefixes;
mod read_coalescer;
mod relation;
mod relation_mapper;
mod stall_detector;

pub use self::{
    decoder::{DecodeOutcome, Decoder},
    relation::{Introduction, Relation, SentRows},
    relation_mapper::{Event, RelationMapper},
};
pub(crate) use self::{
    read_coalescer::ReadCoalescer,
    stall_detector::{Situation, StallDetector},
};
