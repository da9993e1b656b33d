//! Asks Kafka about a topic, and creates it if the pipeline says so.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, spec::CreateTopics};
use outbox_engine::ports::TopicMetadata;
use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    error::RDKafkaErrorCode as Code,
    producer::Producer as _,
};
use tokio::runtime::Handle;

use super::{
    Cluster,
    context::{Client, ProducerContext, code, objection, reason},
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a topic that is being created gets to appear.
const CREATION_TIMEOUT: Duration = Duration::from_secs(3);
/// Leaves a number to the brokers.
const UNSET: i32 = -1;

/// With no topic, asks only whether Kafka answers. It blocks.
pub(super) fn look_up(
    client: &Client,
    topic: Option<String>,
    cluster: &Cluster,
) -> Result<Option<TopicMetadata>, Problem> {
    let mut create = cluster.create_topics.as_ref();
    let mut started = Instant::now();
    loop {
        let metadata = client.client().fetch_metadata(topic.as_deref(), TIMEOUT);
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
                return Ok(Some(TopicMetadata {
                    name: name.clone(),
                    partitions: Ok(found.partitions().len()),
                    limits: None,
                }));
            }
            error => error.unwrap_or(Code::UnknownTopic),
        };
        if let Some(spec) = create.take_if(|_| reason(code) == Reason::TopicMissing) {
            match create_topic(name, spec, &cluster.settings) {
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

fn create_topic(name: &str, spec: &CreateTopics, settings: &ClientConfig) -> Result<(), Code> {
    let admin: AdminClient<ProducerContext> =
        settings.create_with_context(ProducerContext::default()).map_err(|error| code(&error))?;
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
        _ => Problem::new(Reason::TopicMissing, cause)
            .with_remedy("Correct kafka.createTopics, or create the topic yourself."),
    }
}
