//! The requests of a transactional producer. Each blocks.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use outbox_crds::{Problem, Reason};
use outbox_engine::ports::StoredOffset;
use rdkafka::{
    consumer::{Consumer, ConsumerGroupMetadata},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    producer::Producer as _,
};

use super::{
    clients::Clients,
    context::{Client, ProducerContext, code, reason},
    offsets,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const NO_GROUP: KafkaError = KafkaError::Global(Code::InvalidGroupId);

pub(super) struct Transactional {
    clients: Arc<Clients>,
    /// Both the transactional id and the group.
    id: String,
    /// Known once offsets have been read.
    group: OnceLock<ConsumerGroupMetadata>,
}

impl Transactional {
    pub fn new(clients: &Arc<Clients>, id: &str) -> Self {
        Self { clients: clients.clone(), id: id.into(), group: OnceLock::new() }
    }

    pub fn init(&self, client: &Client) -> Result<BTreeSet<String>, Problem> {
        self.attempt(client, "begin a transaction", || {
            client.init_transactions(TIMEOUT)?;
            let metadata = client.client().fetch_metadata(None, TIMEOUT)?;
            client.begin_transaction()?;
            Ok(metadata.topics().iter().map(|topic| topic.name().into()).collect())
        })
    }

    pub fn read_offsets(
        &self,
        client: &Client,
        topics: &BTreeSet<String>,
    ) -> Result<Vec<StoredOffset>, Problem> {
        self.attempt(client, "give the group's offsets", || {
            let consumer = offsets::consumer(&self.clients, &self.id)?;
            let stored = offsets::read(&consumer, topics, TIMEOUT)?;
            let group = consumer.group_metadata().ok_or(NO_GROUP)?;
            self.group.get_or_init(|| group);
            Ok(stored)
        })
    }

    pub fn send_offsets(&self, client: &Client, stored: &[StoredOffset]) -> Result<(), Problem> {
        self.attempt(client, "commit a transaction", || {
            let group = self.group.get().ok_or(NO_GROUP)?;
            client.send_offsets_to_transaction(&offsets::list(stored)?, group, TIMEOUT)
        })
    }

    /// Leaves the next transaction begun, which costs no request.
    pub fn commit(&self, client: &Client) -> Result<(), Problem> {
        self.attempt(client, "commit a transaction", || {
            // While a report is still being handed over, the commit's own flush would sleep for 100 ms.
            for _ in 0..100 {
                if client.flush(Duration::from_millis(1)).is_ok() {
                    break;
                }
            }
            client.commit_transaction(TIMEOUT)?;
            client.begin_transaction()
        })
    }

    fn attempt<T>(
        &self,
        client: &Client,
        what: &str,
        call: impl FnOnce() -> KafkaResult<T>,
    ) -> Result<T, Problem> {
        call().map_err(|error| failure(client.context(), what, &self.id, &error))
    }
}

fn failure(context: &ProducerContext, what: &str, name: &str, error: &KafkaError) -> Problem {
    let code = code(error);
    let cause = format!("Kafka did not {what}: {code}");
    match (code, reason(code)) {
        (_, Reason::KafkaDenied) => Problem::new(Reason::KafkaDenied, cause).with_remedy(format!(
            "Grant Write on the transactional id {name}, Read on the group of that name, and Read on the topics."
        )),
        (Code::OperationTimedOut | Code::BrokerTransportFailure, _) => context.unreachable(cause),
        (Code::ConcurrentTransactions, _) => Problem::new(
            Reason::TopicUnavailable,
            "Kafka cannot end the last transaction, since one of its topics takes no writes",
        ),
        _ => Problem::new(Reason::TransactionFailed, cause),
    }
}
