//! The connection to PostgreSQL, the slot and the publication.

use outbox_crds::{Identifier, SlotName};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::{
    credentials::{has_reference, masked},
    draft::Draft,
};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ADDRESS: [&str; 3] = ["database.hostname", "database.port", "database.dbname"];

pub fn translate(draft: &mut Draft) {
    connector(draft);
    let ssl_mode = tls(draft);
    uri(draft, ssl_mode);
    login(draft);
    slot(draft);
}

fn connector(draft: &mut Draft) {
    let key = "connector.class";
    let class = draft.literal(key);
    match class
        .as_deref()
        .map(|class| class.trim_start_matches("io.debezium.connector.postgresql."))
    {
        None | Some("PostgresConnector" | "Postgres") => {
            draft.needless(key, "the relay takes its place")
        }
        Some(other) => {
            draft.report.refuse(key, format!("{other} is not Debezium's PostgreSQL connector"));
        }
    }
}

fn uri(draft: &mut Draft, ssl_mode: Option<String>) {
    let [host, port, database] = ADDRESS.map(|key| draft.get(key));
    for (key, value) in [(ADDRESS[0], &host), (ADDRESS[2], &database)] {
        if value.is_none() {
            draft.report.refuse(key, format!("it is missing; give it with --set {key}=VALUE"));
        }
    }
    let (host, database) = (host.unwrap_or_default(), database.unwrap_or_default());
    let port = port.unwrap_or_else(|| "5432".into());
    if !has_reference(&port) && !port.parse().is_ok_and(|port: u16| port > 0) {
        draft.report.refuse(ADDRESS[1], "it is no number from 1 to 65535");
    }
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._:,[] ".contains(c);
    if !has_reference(&host) && !host.chars().all(is_plain) {
        draft.report.refuse(ADDRESS[0], "it is no host name or address, nor a list of them");
    }

    let database = match has_reference(&database) {
        true => database,
        false => utf8_percent_encode(&database, ESCAPED).to_string(),
    };
    // The driver's URL is host:port as well, so that in a list of hosts the port is the last one's.
    let host = host.replace(' ', "");
    let query = ssl_mode.map(|mode| format!("?sslmode={mode}")).unwrap_or_default();
    let uri = format!("postgresql://{host}:{port}/{database}{query}");
    let source = if has_reference(&uri) {
        let what = format!("{}, with each reference filled in,", masked(&uri));
        let name = draft.ask_for("postgres.uri", "uri", &what);
        json!({"secretKeyRef": {"name": name, "key": "uri"}})
    } else {
        json!({"value": uri})
    };
    draft.put("postgres.uri", source);
    for key in ADDRESS {
        if draft.get(key).is_some_and(|value| has_reference(&value)) {
            draft.credentials.mark_asked_for(key);
        }
        draft.translated(key, "postgres.uri");
    }
}

fn login(draft: &mut Draft) {
    let key = "database.user";
    match draft.get(key) {
        Some(user) => {
            let source = draft.value(key, &user, "username");
            draft.translate(key, "postgres.username", source);
        }
        None => draft.report.refuse(key, format!("it is missing; give it with --set {key}=ROLE")),
    }
    let key = "database.password";
    // Not trimmed: a space may be part of it.
    match draft.settings.get(key).filter(|password| !password.is_empty()).cloned() {
        Some(hidden) if hidden.chars().all(|c| c == '*' || c == '•') => {
            let name = draft.ask_for(key, "password", "the password, which this file masks,");
            draft.put("postgres.password.secretKeyRef", json!({"name": name, "key": "password"}));
        }
        Some(password) => {
            let source = draft.secret(key, &password, "password");
            draft.put("postgres.password", source);
        }
        None => draft.needless(key, "it is empty"),
    }
}

/// Gives the `sslmode` for the URI, where `postgres.tls` does not say it all.
fn tls(draft: &mut Draft) -> Option<String> {
    let (key, roots, factory) = ("database.sslmode", "database.sslrootcert", "database.sslfactory");
    let mut mode = draft.word(key);
    match draft.get(factory).as_deref().map(|class| class.trim_start_matches("org.postgresql.ssl."))
    {
        None | Some("LibPQFactory" | "DefaultJavaSSLFactory") => {
            draft.needless(factory, "the relay has TLS of its own");
        }
        Some("NonValidatingFactory") => {
            mode =
                mode.map(|mode| if mode.starts_with("verify-") { "require".into() } else { mode });
            draft.translated(factory, "the server's certificate is not verified");
        }
        Some(_) => draft.report.refuse(factory, "the relay loads no Java class; use postgres.tls"),
    }
    let has_identity =
        draft.get("database.sslcert").is_some() && mode.as_deref() != Some("disable");
    let verify = match mode.as_deref() {
        Some("verify-full") => "Full",
        Some("verify-ca") => "Ca",
        None | Some("allow" | "prefer" | "require") if has_identity => {
            let text = "with a client certificate the relay verifies who signed the server's";
            draft.report.check(key, text);
            "Ca"
        }
        None | Some("disable" | "allow" | "prefer" | "require") => {
            draft.translated(key, "postgres.uri");
            for key in [roots, "database.sslcert", "database.sslkey", "database.sslpassword"] {
                draft.needless(key, "it has no effect in this database.sslmode");
            }
            return mode;
        }
        Some(_) => {
            let modes = "disable, allow, prefer, require, verify-ca or verify-full";
            draft.report.refuse(key, format!("it must be {modes}"));
            return None;
        }
    };
    draft.translate(key, "postgres.tls.verify", verify);
    if draft.get(roots).is_some() {
        let name = draft.ask_for(roots, "postgres-ca.crt", "that file, as PEM,");
        draft.put("postgres.tls.ca", json!([{"secretName": name, "key": "postgres-ca.crt"}]));
    } else {
        let text = "unset, so the relay trusts the system's roots; name others in postgres.tls.ca";
        draft.report.check(roots, text);
    }
    if has_identity {
        let (certificate, key) = ("postgres-tls.crt", "postgres-tls.key");
        draft.ask_for("database.sslcert", certificate, "that file, as PEM,");
        let name = draft.ask_for("database.sslkey", key, "that key, as PEM with no passphrase,");
        let source = json!({"secretName": name, "certKey": certificate, "keyKey": key});
        draft.put("postgres.tls.clientCertificate", source);
    }
    draft.needless("database.sslpassword", "a key in a Secret has no passphrase");
    None
}

fn slot(draft: &mut Draft) {
    let key = "slot.name";
    let slot = draft.literal(key).unwrap_or_else(|| "debezium".into());
    if let Err(why) = SlotName::new(&slot) {
        draft.report.refuse(key, why);
    }
    draft.translate(key, "postgres.slot", slot.as_str());

    let key = "publication.name";
    let publication = draft.literal(key).unwrap_or_else(|| "dbz_publication".into());
    if let Err(why) = Identifier::new(&publication) {
        draft.report.refuse(key, why);
    }
    draft.translate(key, "postgres.publication", publication.as_str());

    let key = "plugin.name";
    match draft.word(key).as_deref() {
        Some("pgoutput") => draft.needless(key, "the relay always uses pgoutput"),
        other => {
            let plugin = other.unwrap_or("unset, which to Debezium means decoderbufs");
            let text = format!(
                "{plugin}, and the relay reads only a pgoutput slot. Do not drop the slot {slot}, which \
                 holds events. While the connector still runs, follow the steps of \
                 `kubectl outbox docs migration#a-slot-of-another-plugin` with that slot and the publication {publication}"
            );
            draft.report.check(key, text);
        }
    }

    let key = "slot.drop.on.stop";
    if draft.is_true(key) {
        let why = "stopping the connector would drop the slot, and with it the events not yet \
                   sent; an update restarts the task and drops it too, so pause the writers, \
                   set it to false on the running connector, and import that";
        draft.report.refuse(key, why);
    }
    draft.needless(key, "deletionPolicy: Retain keeps the slot");

    for (key, manual) in [("flush.lsn.source", "false"), ("lsn.flush.mode", "manual")] {
        if draft.word(key).as_deref() == Some(manual) {
            let text =
                "the relay starts where the slot was last confirmed, so it repeats all since then";
            draft.report.check(key, text);
        }
        draft.needless(key, "the relay confirms what Kafka has acknowledged");
    }
}
