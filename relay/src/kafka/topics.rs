//! Asks Kafka about a topic, and creates it if the pipeline says so.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason, spec::CreateTopics};
use rdkafka::{
    ClientConfig,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    error::RDKafkaErrorCode as Code,
    producer::Producer as _,
};
use tokio::{
    runtime::Handle,
    task::{JoinHandle, spawn_blocking},
};

use super::producer::{Client, Inbox, code, reason};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a topic that is being created gets to appear.
const PATIENCE: Duration = Duration::from_secs(3);
/// Leaves a number to the brokers.
const UNSET: i32 = -1;

/// A topic with its number of partitions, or with why Kafka can have none of that name.
pub(super) type Found = Option<(String, Result<usize, String>)>;

/// With no topic, asks only whether Kafka answers.
pub(super) fn look_up(
    client: Client,
    topic: Option<&str>,
    mut create: Option<(CreateTopics, ClientConfig)>,
) -> JoinHandle<Result<Found, Problem>> {
    let topic = topic.map(String::from);
    spawn_blocking(move || {
        let mut started = Instant::now();
        loop {
            let metadata = client.client().fetch_metadata(topic.as_deref(), TIMEOUT);
            let metadata = metadata
                .map_err(|_| client.context().unreachable("Kafka did not answer for 5 s"))?;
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
                    return Ok(Some((name.clone(), Ok(found.partitions().len()))));
                }
                error => error.unwrap_or(Code::UnknownTopic),
            };
            if let Some((spec, settings)) = create.take_if(|_| reason(code) == Reason::TopicMissing)
            {
                match create_topic(name, &spec, &settings) {
                    Ok(()) => started = Instant::now(),
                    Err(Code::InvalidTopic) => code = Code::InvalidTopic,
                    Err(code) => return Err(not_created(name, code)),
                }
            }
            let cause = format!("Kafka said of the topic {name:?}: {code}");
            match reason(code) {
                Reason::BadEvent => return Ok(Some((name.clone(), Err(code.to_string())))),
                Reason::KafkaDenied => return Err(Problem::new(Reason::KafkaDenied, cause)),
                _ if started.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(100)),
                Reason::TopicMissing => return Err(Problem::new(Reason::TopicMissing, cause)),
                _ => return Err(Problem::new(Reason::KafkaUnreachable, cause)),
            }
        }
    })
}

fn create_topic(name: &str, spec: &CreateTopics, settings: &ClientConfig) -> Result<(), Code> {
    let admin: AdminClient<Inbox> =
        settings.create_with_context(Inbox::default()).map_err(|error| code(&error))?;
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
