//! Encodes the values that one dispatcher is offered, and remembers what the event in hand waits for.

use std::{future::pending, rc::Rc, time::Instant};

use outbox_crds::Problem;
use outbox_schemas::Output;

use super::subjects::{Lookup, Miss, Subjects};
use crate::kafka::Position;

pub enum Encoding {
    /// The buffer is to be given back with [`ValueEncoder::keep`].
    Done(Output),
    /// To be offered again after [`ValueEncoder::answered`].
    Later,
    /// Completes a sentence about the event.
    Bad(String),
}

pub struct ValueEncoder {
    subjects: Rc<Subjects>,
    buffer: Output,
    /// The first lookup that began after a streamed event was read, or with no position, a whole page of rows.
    since: Option<(Option<Position>, Lookup)>,
    awaited: Option<(String, Lookup)>,
}

impl ValueEncoder {
    pub fn new(subjects: Rc<Subjects>) -> Self {
        Self { subjects, buffer: Output::default(), since: None, awaited: None }
    }

    /// For a stream or a page that begins.
    pub fn begin(&mut self) {
        (self.since, self.awaited) = (None, None);
    }

    /// `streamed` is the position of an event of the stream.
    pub fn encode(
        &mut self,
        (subject, json): (&str, &[u8]),
        streamed: Option<Position>,
        now: Instant,
    ) -> Result<Encoding, Problem> {
        let since = self.since.filter(|(event, _)| *event == streamed).map(|(_, lookup)| lookup);
        self.awaited = None;
        match self.subjects.encode((subject, json), since, &mut self.buffer, now) {
            Ok(()) => Ok(Encoding::Done(std::mem::take(&mut self.buffer))),
            Err(Miss::Unsure(lookup)) => {
                self.since = Some((streamed, lookup));
                self.awaited = Some((subject.into(), lookup));
                Ok(Encoding::Later)
            }
            // A pipeline that halts at the event asks again with each try.
            Err(Miss::Misfit(why)) => {
                self.since.take_if(|(event, _)| event.is_some());
                Ok(Encoding::Bad(why))
            }
            Err(Miss::Failed(problem)) => {
                self.since = None;
                Err(problem)
            }
        }
    }

    pub fn keep(&mut self, buffer: Output) {
        self.buffer = buffer;
    }

    pub fn is_waiting(&self) -> bool {
        self.awaited.is_some()
    }

    /// Returns once, when the event that waits is worth offering again. Cancelling it loses nothing.
    pub async fn answered(&mut self) {
        let Some((subject, since)) = &self.awaited else { return pending().await };
        self.subjects.answered(subject, *since).await;
        self.awaited = None;
    }
}
