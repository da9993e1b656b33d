//! The disposition on each setting that translates into nothing. The names are those of Debezium 3.7 and
//! Kafka Connect 4.4, with older ones that still circulate. A final `*` stands for any ending.

use super::{draft::Draft, ignored};

/// Each group has its reason first.
type Groups = &'static [(&'static str, &'static str)];

const REFUSED: Groups = &[
    (
        "it runs Java classes that may change records, and the relay runs none",
        "producer.override.interceptor.classes producer.override.key.serializer \
         producer.override.value.serializer",
    ),
    (
        "it may change what the server sends; set such things on the role with ALTER ROLE",
        "database.initial.statements database.options driver.options",
    ),
    (
        "it changes what the slot sends, and the relay passes no such parameters",
        "slot.stream.params",
    ),
];

/// The same, only when `true`.
const REFUSED_IF_TRUE: Groups = &[
    ("a pipeline writes no transaction topic", "provide.transaction.metadata"),
    (
        "it adds comments to the schemas of records, which a pipeline does not",
        "include.schema.comments",
    ),
];

const NEEDLESS: Groups = &[
    ("it is a remark", "_* //* #* comment description"),
    ("it is the pipeline's name, unless --name gives another", "name"),
    (
        "it is about Kafka Connect",
        "tasks.max tasks.max.enforce connector.plugin.version config.action.reload config.providers* \
         transaction.boundary* admin.override.* consumer.override.* connector.client.config.override.policy",
    ),
    (
        "the relay keeps its position in the database",
        "offsets.storage.topic offset.* internal.offset.* internal.slot.* internal.log.position.* \
         slot.seek.to.known.offset.on.start",
    ),
    (
        "the relay retries by itself, and status says what fails",
        "errors.retry.* errors.log.* errors.max.retries retriable.restart.connector.wait.ms slot.max.retries \
         slot.retry.delay.ms internal.custom.retriable.exception custom.retriable.exception",
    ),
    ("it applies only to sink connectors", "errors.deadletterqueue.*"),
    (
        "the relay has a heartbeat of its own, and writes no heartbeat topic",
        "heartbeat.* topic.heartbeat.*",
    ),
    (
        "there are no signals or notifications; an OutboxTask and status take their place",
        "signal.* internal.signal.* incremental.snapshot.* notification.* read.only",
    ),
    (
        "it tunes Debezium's snapshots",
        "snapshot.delay.ms snapshot.fetch.size snapshot.max.threads* snapshot.lock* snapshot.isolation.mode \
         snapshot.mode.* snapshot.query.mode* snapshot.select.statement.overrides* snapshot.custom.class \
         snapshot.include.collection.list snapshot.tables.order.by.row.count legacy.snapshot.* \
         internal.legacy.snapshot.* internal.snapshot.* streaming.delay.ms",
    ),
    (
        "the relay has queues and time limits of its own",
        "max.batch.size max.queue.size* poll.interval.ms poll.dispatch.interval.ms queue.provider.type \
         query.fetch.size status.update.interval.ms xmin.fetch.interval.ms lsn.flush.timeout.* \
         connection.validation.timeout.ms executor.shutdown.timeout.ms internal.create.slot.command.timeout \
         memory.management.* guardrail.* database.query.timeout.ms",
    ),
    (
        "it tunes the Java driver",
        "database.tcpKeepAlive database.connectTimeout database.socketTimeout database.loginTimeout \
         database.ApplicationName database.targetServerType database.loadBalanceHosts database.prepareThreshold \
         driver.tcpKeepAlive driver.connectTimeout driver.socketTimeout driver.loginTimeout \
         driver.ApplicationName driver.targetServerType driver.loadBalanceHosts driver.prepareThreshold",
    ),
    (
        "the publication is adopted as it is, and made for the outbox alone if it is missing",
        "publication.autocreate.mode",
    ),
    (
        "the relay makes its own slots ready for a failover; see FailoverSafe in status",
        "slot.failover",
    ),
    (
        "only inserts are events",
        "tombstones.on.delete skip.messages.without.change replica.identity.autoset.values \
         unavailable.value.placeholder toasted.value.placeholder truncate.handling.mode schema.refresh.mode",
    ),
    (
        "the router replaces what it shapes",
        "topic.cache.size topic.transaction message.key.columns \
         sourceinfo.struct.maker source.struct.version transaction.metadata.factory",
    ),
    ("a value that cannot be converted is a bad event", "event.converting.failure.handling.mode"),
    (
        "a pipeline carries only its own table",
        "table.ignore.builtin table.blacklist schema.blacklist database.include.list database.exclude.list",
    ),
    (
        "it is about Debezium's metrics, logs or lineage",
        "custom.metric.tags custom.sanitize.pattern statistics.metrics.enabled internal.advanced.metrics.enable \
         openlineage.*",
    ),
    (
        "the PostgreSQL connector ignores it",
        "include.schema.changes schema.history.internal* database.history* database.server.id money.handling.mode",
    ),
];

/// Below `producer.override.`.
const NEEDLESS_FOR_THE_PRODUCER: Groups = &[
    (
        "the relay's producer is idempotent, waits for all replicas and never gives up",
        "acks enable.idempotence retries delivery.timeout.ms max.in.flight.requests.per.connection max.block.ms \
         transaction.timeout.ms",
    ),
    ("the topic's limit decides what is too large", "max.request.size"),
    (
        "it tunes the Java client",
        "buffer.memory receive.buffer.bytes client.dns.lookup compression.gzip.level compression.lz4.level \
         compression.zstd.level partitioner.adaptive.partitioning.enable partitioner.availability.timeout.ms \
         reconnect.backoff.* retry.backoff.* socket.connection.setup.* metadata.max.idle.ms metadata.recovery.* \
         metrics.* metric.reporters enable.metrics.push ssl.protocol ssl.enabled.protocols ssl.provider \
         ssl.keymanager.algorithm ssl.trustmanager.algorithm ssl.secure.random.implementation \
         sasl.login.refresh.* sasl.login.retry.* sasl.login.connect.timeout.ms sasl.login.read.timeout.ms",
    ),
];

pub fn settle(draft: &mut Draft) {
    let key = "skipped.operations";
    if draft.literal(key).is_some()
        && draft.list(key).iter().any(|kind| kind.eq_ignore_ascii_case("c"))
    {
        draft.report.refuse(key, "it skips inserts, which are what a pipeline publishes");
    }
    draft.needless(key, "only inserts are events");

    let key = "publish.via.partition.root";
    if draft.settings.contains_key(key) {
        let name = draft.spec["postgres"]["publication"].as_str().unwrap_or_default();
        let text = format!(
            "a partitioned outbox stalls with PublicationUnfit unless the adopted publication has \
             this option. If it lacks it, run ALTER PUBLICATION \"{}\" SET (publish_via_partition_root = true);",
            name.replace('"', "\"\"")
        );
        draft.report.check(key, text);
    }

    for key in draft.open("") {
        let of_producer = key.strip_prefix("producer.override.");
        let needless =
            reason(NEEDLESS, &key).or_else(|| reason(NEEDLESS_FOR_THE_PRODUCER, of_producer?));
        if let Some(why) = needless {
            draft.needless(&key, why);
        } else if draft.get(&key).is_none() {
            draft.needless(&key, "it is empty");
        } else if let Some(why) = reason(REFUSED, &key) {
            draft.report.refuse(&key, why);
        } else if let Some(why) = reason(REFUSED_IF_TRUE, &key) {
            if draft.is_true(&key) {
                draft.report.refuse(&key, why);
            }
            draft.needless(&key, "it is off");
        } else if ignored::is_ignored(&key) {
            ignored::report(draft, &key);
        } else {
            draft
                .report
                .refuse(&key, "import does not know this setting, which might change records");
        }
    }
}

fn reason(groups: Groups, key: &str) -> Option<&'static str> {
    groups.iter().find(|(_, names)| is_among(names, key)).map(|(why, _)| *why)
}

/// `names` has spaces between them.
pub fn is_among(names: &str, key: &str) -> bool {
    let is_it =
        |name: &str| name.strip_suffix('*').map_or(key == name, |start| key.starts_with(start));
    names.split_whitespace().any(is_it)
}
