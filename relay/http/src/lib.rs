//! The HTTP client and listener that the programs share.

mod client;
mod listener;

pub use bytes::Bytes;
pub use client::{Client, Trust};
pub use hyper::{Request, Response, StatusCode, Uri};
pub use listener::listen;
