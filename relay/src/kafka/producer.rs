//! librdkafka's producer.

use std::{cell::Cell, collections::BTreeSet, future::pending, sync::Arc, time::SystemTime};

use outbox_crds::{Problem, Reason};
use outbox_engine::{
    kafka::{DeliveryError, RecordQueue, TRANSACTION_TIMEOUT},
    ports::{self, ProducerSettings, Request, StoredOffset, TopicMetadata},
    stats::OffsetRun,
};
use outbox_records::Record;
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, Producer as _, ThreadedProducer},
};
use tokio::{
    runtime::Handle,
    sync::oneshot,
    task::{JoinHandle, spawn_blocking},
};

use super::{
    Cluster,
    clients::give_token,
    context::{Client, ProducerContext, code, objection, reason},
    limits::LimitsReader,
    topics,
    transactions::Transactional,
};
use crate::telemetry::Traces;

fn delivery_error(code: Code) -> DeliveryError {
    DeliveryError {
        objection: objection(code),
        reason: reason(code),
        is_hang_up: code == Code::BrokerTransportFailure,
        text: code.to_string(),
    }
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

/// Supplies a producer's clients with tokens until it is `done`. Then a thread of its own drops the last handles:
/// that joins threads, and must not hold up a reconnect.
async fn look_after(client: Client, limits: Arc<LimitsReader>, done: oneshot::Receiver<()>) {
    let supply = async {
        let Some(tokens) = &client.context().tokens else { return pending().await };
        let hand_over = || {
            give_token(client.client());
            limits.give_token();
        };
        tokens.on_renewal(hand_over).await
    };
    tokio::select! { _ = done => {}, never = supply => match never {} }
    spawn_blocking(move || drop((client, limits)));
}

/// Gives the offsets that the open transaction has.
type EarlyOffsets = JoinHandle<Result<Vec<StoredOffset>, Problem>>;

pub struct Producer {
    client: Client,
    /// Ends [`look_after`] when it is dropped.
    _in_use: oneshot::Sender<()>,
    context: Arc<ProducerContext>,
    spare: Vec<(usize, Option<Code>)>,
    batch_bytes: usize,
    compresses: bool,
    limits: Arc<LimitsReader>,
    traces: Traces,
    cluster: Cluster,
    transactional: Arc<Transactional>,
    early_offsets: Cell<Option<EarlyOffsets>>,
}

impl Producer {
    pub(super) fn new(
        cluster: &Cluster,
        ProducerSettings { batch_bytes, transactional_id, gives_up }: ProducerSettings<'_>,
    ) -> Result<Self, Problem> {
        let (size, timeout) =
            (batch_bytes.to_string(), TRANSACTION_TIMEOUT.as_millis().to_string());
        let mut settings = vec![("batch.size", size.as_str())];
        if gives_up {
            // The pause between them doubles from 5 ms to 1 s, which makes about 3 s in all.
            settings.push(("message.send.max.retries", "10"));
        }
        if let Some(id) = transactional_id {
            settings.extend([
                ("transactional.id", id),
                // To bootstrap again, librdkafka discards its brokers but keeps one as the group's coordinator,
                // and the next commit waits for that one for good. The sink makes a new producer instead.
                ("metadata.recovery.strategy", "none"),
                ("transaction.timeout.ms", &timeout),
            ]);
        }
        let client: ThreadedProducer<ProducerContext> =
            cluster.clients.create(&settings).map_err(|error| match error {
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
        let (client, limits) = (Arc::new(client), Arc::new(LimitsReader::new(&cluster.clients)));
        let (_in_use, done) = oneshot::channel();
        tokio::spawn(look_after(client.clone(), limits.clone(), done));
        Ok(Self {
            context: client.context().clone(),
            client,
            _in_use,
            spare: Vec::new(),
            early_offsets: Cell::default(),
            batch_bytes,
            compresses: cluster.clients.settings.get("compression.type") != Some("none"),
            limits,
            traces: Traces::new(cluster.tracer.clone()),
            cluster: cluster.clone(),
            transactional: Transactional::new(
                &cluster.clients,
                transactional_id.unwrap_or_default(),
            )
            .into(),
        })
    }

    /// Runs a call that blocks on a thread of its own.
    fn request<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Client) -> Result<T, Problem> + Send + 'static,
    ) -> Request<T> {
        let client = self.client.clone();
        let call = spawn_blocking(move || call(&client));
        Box::pin(async {
            call.await.map_err(|error| Problem::new(Reason::KafkaUnreachable, error.to_string()))?
        })
    }
}

impl ports::Producer for Producer {
    async fn reported(&self) {
        self.context.arrived.notified().await;
    }

    fn take_reports(&mut self, mut each: impl FnMut(usize, Result<(), DeliveryError>)) {
        std::mem::swap(&mut self.context.shared().reports, &mut self.spare);
        // The refusal that stopped the producer says more than the purge that followed it.
        let is_unexplained = |code| {
            objection(code).is_none()
                && reason(code) == Reason::DeliveryFailed
                && code != Code::BrokerTransportFailure
        };
        self.spare.sort_by_key(|(_, error)| error.map(is_unexplained));
        if let Some(first) = self.spare.iter_mut().find_map(|(_, error)| error.as_mut()) {
            *first = explain(&self.client, *first);
        }
        for (sequence, error) in self.spare.drain(..) {
            each(sequence, error.map(delivery_error).map_or(Ok(()), Err));
        }
    }

    fn take_offsets(&mut self) -> Vec<OffsetRun> {
        std::mem::take(&mut self.context.shared().offsets)
    }

    fn delivered(&mut self, sequence: usize, latency: Option<f64>) {
        self.traces.end(sequence, latency, SystemTime::now);
    }

    fn met_size_limit(&self) -> bool {
        self.context.shared().too_large.is_some_and(|bytes| bytes <= self.batch_bytes)
    }

    fn unreachable(&self, what: &str) -> Problem {
        self.context.unreachable(what)
    }

    fn has_connection_error(&self) -> bool {
        self.context.shared().connection_error.is_some()
    }

    fn look_up(&self, topic: Option<&str>, with_limits: bool) -> Request<Option<TopicMetadata>> {
        let (topic, cluster) = (topic.map(String::from), self.cluster.clone());
        let limits = with_limits.then(|| self.limits.clone());
        self.request(move |client| {
            let mut found = topics::look_up(client, topic, &cluster)?;
            if let (Some(topic), Some(limits)) = (&mut found, limits) {
                topic.limits = limits.read(&topic.name);
            }
            Ok(found)
        })
    }

    fn init_transactions(&self) -> Request<BTreeSet<String>> {
        let transactional = self.transactional.clone();
        self.request(move |client| transactional.init(client))
    }

    fn read_offsets(&self, topics: BTreeSet<String>) -> Request<Vec<StoredOffset>> {
        let transactional = self.transactional.clone();
        self.request(move |client| transactional.read_offsets(client, &topics))
    }

    fn send_offsets_early(&self, offsets: Vec<StoredOffset>) {
        let transactional = self.transactional.clone();
        let client = self.client.clone();
        let send = move || transactional.send_offsets(&client, &offsets).map(|()| offsets);
        self.early_offsets.set(Some(spawn_blocking(send)));
    }

    fn commit_transaction(&self, offsets: Vec<StoredOffset>) -> Request<()> {
        let (transactional, early) = (self.transactional.clone(), self.early_offsets.take());
        let runtime = Handle::current();
        self.request(move |client| {
            // librdkafka takes one call on a transaction at a time.
            let sent = early.and_then(|early| runtime.block_on(early).ok()).transpose()?;
            if sent.as_ref() != Some(&offsets) {
                transactional.send_offsets(client, &offsets)?;
            }
            transactional.commit(client)
        })
    }
}

impl RecordQueue for Producer {
    fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    fn max_record_bytes(&self) -> Option<usize> {
        self.cluster.max_record_bytes
    }

    fn compresses(&self) -> bool {
        self.compresses
    }

    fn send(
        &mut self,
        sequence: usize,
        partition: usize,
        record: &Record<'_>,
    ) -> Result<(), DeliveryError> {
        self.traces.begin(sequence, partition, record);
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
            delivery_opaque: sequence,
        };
        self.client
            .send(message)
            .map_err(|(error, _)| delivery_error(explain(&self.client, code(&error))))
    }
}
