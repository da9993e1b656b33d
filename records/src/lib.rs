//! From a row or a logical message to a Kafka record. No I/O.

mod check;
mod cloudevents;
mod layout;
mod lookalike;
mod mapper;
mod message;
mod native;
mod record;
mod screen;
mod template;
mod time;

pub use check::{check, id_columns, id_counter, key_parts, resolve, resolve_for_messages};
use layout::Layout;
pub use mapper::{Mapper, Origin};
pub use message::MessageMapper;
pub use record::{Headers, Record, name_event};
pub use template::{Part, Template};
