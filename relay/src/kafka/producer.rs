//! librdkafka, and what its errors mean to us.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    time::Instant,
};

use outbox_crds::{Problem, Reason};
use rdkafka::{
    ClientConfig, ClientContext,
    config::RDKafkaLogLevel,
    consumer::ConsumerContext,
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer},
};
use tokio::{sync::Notify, task::spawn_blocking};

use super::security;
use crate::{
    core::{Dispatcher, Record, Refusal, Sink, TRANSACTION_TIMEOUT},
    telemetry::Traces,
};

pub(super) type Client = Arc<ThreadedProducer<Inbox>>;

/// Filled by librdkafka's thread.
#[derive(Default)]
pub(super) struct Inbox {
    mail: Mutex<Mail>,
    arrived: Notify,
}

#[derive(Default)]
struct Mail {
    reports: Vec<(usize, Option<Code>)>,
    /// The last trouble with a connection since Kafka last answered.
    trouble: Option<(Code, String)>,
    /// The size of the smallest value that was refused as too large, alone or with its batch.
    too_large: Option<usize>,
}

impl Inbox {
    fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn answered(&self) {
        self.mail().trouble = None;
    }

    pub fn unreachable(&self, what: impl fmt::Display) -> Problem {
        match &self.mail().trouble {
            None => Problem::new(Reason::KafkaUnreachable, what.to_string()),
            Some((code, text)) => {
                // The time that follows would make each try look like news.
                let text = text.split(" (after ").next().unwrap_or(text);
                security::diagnose(*code, text).unwrap_or_else(|| {
                    Problem::new(Reason::KafkaUnreachable, format!("{what}: {text}"))
                })
            }
        }
    }
}

impl ClientContext for Inbox {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, text: &str) {
        match error.rdkafka_error_code() {
            None | Some(Code::AllBrokersDown) => {}
            Some(code) => self.mail().trouble = Some((code, text.into())),
        }
    }
}

impl ConsumerContext for Inbox {}

impl ProducerContext for Inbox {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: usize) {
        let error = result.as_ref().err().map(|(error, _)| code(error));
        let mut mail = self.mail();
        if let (Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge), Err((_, message))) =
            (error, result)
        {
            mail.too_large = Some(message.payload_len().min(mail.too_large.unwrap_or(usize::MAX)));
        }
        mail.reports.push((ticket, error));
        if mail.reports.len() == 1 {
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

/// An authorization error is never a bad event: the next event would meet it too.
pub(super) fn reason(code: Code) -> Reason {
    use Code::*;
    match code {
        MessageSizeTooLarge | MessageBatchTooLarge | InvalidMessageSize | InvalidMessage
        | InvalidRecord | InvalidTimestamp | InvalidTopic => Reason::BadEvent,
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

fn refusal(code: Code) -> Refusal {
    Refusal { reason: reason(code), text: code.to_string() }
}

/// When Kafka will not add a partition to a transaction, its records are purged with no word of why. The
/// next call on the transaction gives that.
fn explain(client: &Client, error: Code) -> Code {
    if !matches!(error, Code::PurgeQueue | Code::State) {
        return error;
    }
    let cause = client.begin_transaction().err().as_ref().map(code);
    cause.filter(|cause| reason(*cause) == Reason::KafkaDenied).unwrap_or(error)
}

pub struct Producer {
    client: Client,
    /// Dropped after `client`, which lets a thread of its own drop the last handle: that joins threads,
    /// and must not hold up a reconnect.
    _in_use: mpsc::Sender<()>,
    inbox: Arc<Inbox>,
    spare: Vec<(usize, Option<Code>)>,
    batch_bytes: usize,
    pub(super) traces: Traces,
}

impl Producer {
    pub(super) fn new(
        settings: &ClientConfig,
        batch_bytes: usize,
        transactional_id: Option<&str>,
    ) -> Result<Self, Problem> {
        let mut settings = settings.clone();
        if let Some(id) = transactional_id {
            settings
                .set("transactional.id", id)
                // To bootstrap again, librdkafka discards its brokers but keeps one as the group's coordinator,
                // and the next commit waits for that one for good. The outlet makes a new producer instead.
                .set("metadata.recovery.strategy", "none")
                .set("transaction.timeout.ms", TRANSACTION_TIMEOUT.as_millis().to_string());
        }
        let client: ThreadedProducer<Inbox> = settings
            .set("batch.size", batch_bytes.to_string())
            .create_with_context(Inbox::default())
            .map_err(|error| match error {
                // Its own text would show the value, which may be a credential.
                KafkaError::ClientConfig(_, _, key, _) => {
                    Problem::invalid("kafka", format!("the value for {key} is refused"))
                }
                error => {
                    let cause =
                        format!("a credential or certificate for Kafka is unusable: {error}");
                    Problem::new(Reason::InvalidSecret, cause)
                }
            })?;
        let client = Arc::new(client);
        let (last, (_in_use, done)) = (client.clone(), mpsc::channel());
        spawn_blocking(move || drop((done.recv(), last)));
        Ok(Self {
            inbox: client.context().clone(),
            client,
            _in_use,
            spare: Vec::new(),
            batch_bytes,
            traces: Traces::default(),
        })
    }

    pub(super) async fn reported(&self) {
        self.inbox.arrived.notified().await;
    }

    pub(super) fn report_to(&mut self, dispatcher: &mut Dispatcher, now: Instant) {
        std::mem::swap(&mut self.inbox.mail().reports, &mut self.spare);
        // The refusal that stopped the producer says more than the purge that followed it.
        self.spare
            .sort_by_key(|(_, error)| error.map(|code| reason(code) == Reason::DeliveryFailed));
        if let Some(first) = self.spare.iter_mut().find_map(|(_, error)| error.as_mut()) {
            *first = explain(&self.client, *first);
        }
        for (ticket, error) in self.spare.drain(..) {
            dispatcher.report(ticket, error.map(refusal).map_or(Ok(()), Err), now);
        }
    }

    /// Whether smaller batches might have passed a topic's size limit.
    pub(super) fn met_size_limit(&self) -> bool {
        self.inbox.mail().too_large.is_some_and(|bytes| bytes <= self.batch_bytes)
    }

    pub(super) fn unreachable(&self, what: impl fmt::Display) -> Problem {
        self.inbox.unreachable(what)
    }

    /// Whether a connection has failed since Kafka last answered.
    pub(super) fn has_trouble(&self) -> bool {
        self.inbox.mail().trouble.is_some()
    }

    pub(super) fn client(&self) -> Client {
        self.client.clone()
    }
}

impl Sink for Producer {
    fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    fn send(
        &mut self,
        ticket: usize,
        partition: usize,
        record: &Record<'_>,
    ) -> Result<(), Refusal> {
        self.traces.begin(ticket, partition, record);
        let headers = record.headers.iter().fold(OwnedHeaders::new(), |headers, (key, value)| {
            headers.insert(Header { key, value })
        });
        let message = BaseRecord {
            topic: record.topic,
            partition: i32::try_from(partition).ok(),
            key: record.key,
            payload: record.value,
            timestamp: record.timestamp,
            headers: Some(headers),
            delivery_opaque: ticket,
        };
        self.client.send(message).map_err(|(error, _)| refusal(explain(&self.client, code(&error))))
    }
}
