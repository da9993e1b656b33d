//! What librdkafka's threads tell us, and what its errors mean.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use outbox_crds::{Problem, Reason};
use outbox_engine::{kafka::Objection, stats::OffsetRun};
use outbox_identity::KafkaTokens;
use rdkafka::{
    ClientContext, Message,
    config::RDKafkaLogLevel,
    consumer::ConsumerContext,
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::{DeliveryResult, ThreadedProducer},
};
use tokio::sync::Notify;

use super::security;

pub(super) type Client = Arc<ThreadedProducer<ProducerContext>>;

/// Filled by librdkafka's thread.
pub(super) struct ProducerContext {
    shared: Mutex<DeliveryReports>,
    pub arrived: Notify,
    pub tokens: Option<KafkaTokens>,
}

#[derive(Default)]
pub(super) struct DeliveryReports {
    pub reports: Vec<(usize, Option<Code>)>,
    pub offsets: Vec<OffsetRun>,
    /// The last failure of a connection since Kafka last answered.
    pub connection_error: Option<(Code, String)>,
    /// The size of the smallest value that was refused as too large, alone or with its batch.
    pub too_large: Option<usize>,
}

impl ProducerContext {
    pub fn new(tokens: Option<KafkaTokens>) -> Self {
        Self { shared: Mutex::default(), arrived: Notify::new(), tokens }
    }

    pub fn shared(&self) -> MutexGuard<'_, DeliveryReports> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn answered(&self) {
        self.shared().connection_error = None;
    }

    pub fn unreachable(&self, what: impl fmt::Display) -> Problem {
        // A broker can only refuse an expired token, which says nothing of why there is no other.
        if let Some(Err(problem)) = self.tokens.as_ref().and_then(KafkaTokens::now) {
            return problem;
        }
        match &self.shared().connection_error {
            None => Problem::new(Reason::KafkaUnreachable, what.to_string()),
            Some((code, text)) => {
                // The time that follows would make each try look like news.
                let text = text.split(" (after ").next().unwrap_or(text);
                security::diagnose(*code, text, self.tokens.is_some()).unwrap_or_else(|| {
                    Problem::new(Reason::KafkaUnreachable, format!("{what}: {text}"))
                })
            }
        }
    }
}

impl ClientContext for ProducerContext {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        // What a broker says of a refused login could quote the token.
        if self.tokens.is_none() || !message.contains("SASL") {
            tracing::debug!(facility, "{message}");
        }
    }

    fn error(&self, error: KafkaError, text: &str) {
        match error.rdkafka_error_code() {
            None | Some(Code::AllBrokersDown) => {}
            Some(code) => self.shared().connection_error = Some((code, text.into())),
        }
    }
}

impl ConsumerContext for ProducerContext {}

impl rdkafka::producer::ProducerContext for ProducerContext {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, sequence: usize) {
        let error = result.as_ref().err().map(|(error, _)| code(error));
        let mut shared = self.shared();
        if let (Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge), Err((_, message))) =
            (error, result)
        {
            shared.too_large =
                Some(message.payload_len().min(shared.too_large.unwrap_or(usize::MAX)));
        }
        if let Ok(message) = result {
            let (topic, partition) = (message.topic(), message.partition().unsigned_abs() as usize);
            let offset = message.offset();
            match shared.offsets.last_mut() {
                Some(run)
                    if (run.offsets.end, run.partition, &*run.topic)
                        == (offset, partition, topic) =>
                {
                    run.offsets.end += 1;
                }
                _ => {
                    let offsets = offset..offset.saturating_add(1);
                    shared.offsets.push(OffsetRun {
                        topic: topic.into(),
                        partition,
                        offsets,
                        sequence,
                    });
                }
            }
        }
        shared.reports.push((sequence, error));
        if shared.reports.len() == 1 {
            self.arrived.notify_one();
        }
    }
}

pub(super) fn code(error: &KafkaError) -> Code {
    match error {
        KafkaError::Transaction(error) => error.code(),
        KafkaError::AdminOp(code) => *code,
        error => error.rdkafka_error_code().unwrap_or(Code::Unknown),
    }
}

/// What Kafka holds against some record. An authorization error is none of these: the next event would meet it too.
pub(super) fn objection(code: Code) -> Option<Objection> {
    use Code::*;
    match code {
        MessageSizeTooLarge | MessageBatchTooLarge | InvalidMessageSize => Some(Objection::Size),
        InvalidTimestamp => Some(Objection::Timestamp),
        InvalidMessage | InvalidRecord | InvalidTopic => Some(Objection::Other),
        _ => None,
    }
}

pub(super) fn reason(code: Code) -> Reason {
    use Code::*;
    match code {
        NotEnoughReplicas
        | NotEnoughReplicasAfterAppend
        | KafkaStorageError
        | LeaderNotAvailable => Reason::TopicUnavailable,
        TopicAuthorizationFailed
        | ClusterAuthorizationFailed
        | TransactionalIdAuthorizationFailed
        | GroupAuthorizationFailed
        | Authentication
        | SaslAuthenticationFailed => Reason::KafkaDenied,
        UnknownTopic | UnknownTopicOrPartition | UnknownPartition => Reason::TopicMissing,
        _ => Reason::DeliveryFailed,
    }
}
