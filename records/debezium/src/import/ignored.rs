//! Settings that Debezium 3.7 and Kafka Connect 4.4 pass over: a misspelling, or one of another connector.

use super::{draft::Draft, remainder::is_among};

/// What they read, or pass on to something that may, and no step of import knows.
const READ: &str = "producer.override.* driver.* internal.* sanitize.field.names multi.partition.mode \
    snapshot.scan.all.columns.force";

/// The same below `database.`, from where Debezium passes all to the JDBC driver.
const READ_BY_THE_DRIVER: &str = "adaptiveFetch* allowEncodingChanges assumeMinServerVersion \
    authenticationPluginClassName autosave binaryTransfer* cancelSignalTimeout channelBinding \
    classLoaderStrategy cleanupSavepoints connect* convertBooleanToNumeric currentSchema \
    databaseMetadataCache* defaultRowFetchSize disableColumnSanitiser escapeSyntaxCallMode \
    flushCacheOnDdl groupStartupParameters gss* hideUnprivilegedObjects hostRecheckSeconds jaas* \
    kerberosServerName localSocketAddress log* max* on.connect.* pemKeyAlgorithm PG* preferQueryMode \
    preparedStatementCache* protocolVersion queryTimeout quoteReturningIdentifiers readOnly* \
    receiveBufferSize replication requireAuth reWriteBatchedInserts* scramMaxIterations \
    sendBufferSize service socketFactory* ssl sslfactoryarg sslhostnameverifier sslNegotiation \
    sslpasswordcallback sslResponseTimeout sspiServiceClass stringtype tcpNoDelay unknownLength url \
    useSpnego xmlFactoryFactory";

/// For a setting that no step of import knows.
pub fn is_ignored(key: &str) -> bool {
    match key.strip_prefix("database.") {
        Some(name) => !is_among(READ_BY_THE_DRIVER, name),
        None => !is_among(READ, key),
    }
}

/// It is for a person to see, since it may have been meant to do something.
pub fn report(draft: &mut Draft, key: &str) {
    leave_out(draft, key, "Debezium 3.7 and Kafka Connect 4.4 ignore it");
}

/// Those that `record.debezium` would refuse by their names alone.
pub fn leave_out_of_the_mapping(draft: &mut Draft) {
    let has_processors = draft.get("post.processors").is_some();
    // Debezium 1 calls it database.server.name.
    let is_past_version_1 = draft.get("topic.prefix").is_some();
    for key in draft.open("") {
        if key.starts_with("converters.")
            || (key.starts_with("post.processors.") && !has_processors)
        {
            report(draft, &key);
        } else if is_past_version_1
            && key.starts_with("transforms.")
            && key.ends_with(".table.field.event.payload.id")
        {
            leave_out(draft, &key, "only Debezium 1 reads it; table.field.event.key names the key");
        }
    }
}

fn leave_out(draft: &mut Draft, key: &str, why: &str) {
    draft.unfilled.remove(key);
    draft.report.check(key, format!("left out: {why}"));
}
