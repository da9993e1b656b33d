//! Asks Kafka about a topic, and creates it if the pipeline says so.

use std::{
    sync::PoisonError,
    time::{Duration, Instant},
};

use outbox_crds::{Problem, Reason, spec::CreateTopics};
use outbox_engine::ports::TopicMetadata;
use rdkafka::{
    admin::{AdminOptions, NewTopic, TopicReplication},
    error::RDKafkaErrorCode as Code,
    producer::Producer as _,
};
use tokio::runtime::Handle;

use super::{
    Cluster,
    clients::Clients,
    context::{Client, code, objection, reason},
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a topic that is being created gets to appear.
const CREATION_TIMEOUT: Duration = Duration::from_secs(3);
/// Leaves a number to the brokers.
const UNSET: i32 = -1;
/// No topic can have this name. A request that names none would be answered with all of them.
const NO_TOPIC: &str = ".";

/// With no topic, asks only whether Kafka answers. It blocks.
pub(super) fn look_up(
    client: &Client,
    topic: Option<String>,
    cluster: &Cluster,
) -> Result<Option<TopicMetadata>, Problem> {
    let known_topic = || cluster.known_topic.lock().unwrap_or_else(PoisonError::into_inner);
    let asked_for = topic.clone().or_else(|| known_topic().clone()).unwrap_or(NO_TOPIC.into());
    let (mut started, mut may_create) = (Instant::now(), true);
    loop {
        let metadata = client.client().fetch_metadata(Some(&asked_for), TIMEOUT);
        let metadata =
            metadata.map_err(|_| client.context().unreachable("Kafka did not answer for 5 s"))?;
        client.context().answered();
        if metadata.brokers().is_empty() {
            return Err(Problem::new(Reason::KafkaUnreachable, "Kafka lists no brokers"));
        }
        let Some(name) = &topic else { return Ok(None) };
        let Some(found) = metadata.topics().iter().find(|found| found.name() == name) else {
            let cause = format!("Kafka left the topic {name:?} out of its answer");
            return Err(Problem::new(Reason::KafkaUnreachable, cause));
        };
        let mut code = match found.error().map(Code::from) {
            None if !found.partitions().is_empty() => {
                *known_topic() = Some(name.clone());
                return Ok(Some(TopicMetadata {
                    name: name.clone(),
                    partitions: Ok(found.partitions().len()),
                    limits: None,
                }));
            }
            error => error.unwrap_or(Code::UnknownTopic),
        };
        if reason(code) == Reason::TopicMissing && std::mem::take(&mut may_create) {
            let created = match &cluster.create_topics {
                Some(spec) => create_topic(name, spec, &cluster.clients),
                None => invite_creation(name, &cluster.clients),
            };
            match created {
                Ok(()) => started = Instant::now(),
                Err(Code::InvalidTopic) => code = Code::InvalidTopic,
                Err(code) => return Err(not_created(name, code)),
            }
        }
        let cause = format!("Kafka said of the topic {name:?}: {code}");
        match reason(code) {
            _ if objection(code).is_some() => {
                return Ok(Some(TopicMetadata {
                    name: name.clone(),
                    partitions: Err(code.to_string()),
                    limits: None,
                }));
            }
            Reason::KafkaDenied => return Err(Problem::new(Reason::KafkaDenied, cause)),
            _ if started.elapsed() < CREATION_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(100))
            }
            Reason::TopicMissing => return Err(Problem::new(Reason::TopicMissing, cause)),
            _ => return Err(Problem::new(Reason::KafkaUnreachable, cause)),
        }
    }
}

/// Lets the brokers make the topic, if `auto.create.topics.enable` is on and this user may create it. They answer
/// any other user with a refusal that is about creating, and would be taken to be about writing.
fn invite_creation(name: &str, clients: &Clients) -> Result<(), Code> {
    let admin = clients.admin(&[("allow.auto.create.topics", "true")]);
    let asked = admin.and_then(|admin| admin.inner().fetch_metadata(Some(name), TIMEOUT));
    asked.map(drop).map_err(|error| code(&error))
}

fn create_topic(name: &str, spec: &CreateTopics, clients: &Clients) -> Result<(), Code> {
    let admin = clients.admin(&[]).map_err(|error| code(&error))?;
    let replication = TopicReplication::Fixed(spec.replication_factor.unwrap_or(UNSET));
    let mut topic = NewTopic::new(name, spec.partitions.unwrap_or(UNSET), replication);
    topic.config = spec.config.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
    let options =
        AdminOptions::new().request_timeout(Some(2 * TIMEOUT)).operation_timeout(Some(TIMEOUT));
    let outcomes = Handle::current().block_on(admin.create_topics([&topic], &options));
    match outcomes.map_err(|error| code(&error))?.pop() {
        None | Some(Ok(_) | Err((_, Code::TopicAlreadyExists))) => {
            tracing::info!(topic = name, "created a topic");
            Ok(())
        }
        Some(Err((_, code))) => Err(code),
    }
}

fn not_created(name: &str, code: Code) -> Problem {
    let cause = format!("Kafka did not create the topic {name:?}: {code}");
    match reason(code) {
        Reason::KafkaDenied => Problem::new(Reason::KafkaDenied, cause)
            .with_remedy("Grant Create on the topic, or create it yourself."),
        _ if matches!(code, Code::OperationTimedOut | Code::BrokerTransportFailure) => {
            Problem::new(Reason::KafkaUnreachable, cause)
        }
        _ => Problem::new(Reason::TopicMissing, cause)
            .with_remedy("Correct kafka.createTopics, or create the topic yourself."),
    }
}
