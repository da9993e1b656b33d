//! The producer's TLS and login.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;
use serde_json::{Value, json};

use super::{draft::Draft, placeholders};

const JAAS: &str = "producer.override.sasl.jaas.config";

const MSK_PACKAGE: &str = "software.amazon.msk.";

static MSK_HOST: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com").expect("it is a constant")
});

static JAAS_OPTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"([\w.]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))"#)
        .expect("it is a constant")
});

static ESCAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\\(.)").expect("it is a constant"));

fn key(name: &str) -> String {
    format!("producer.override.{name}")
}

pub fn translate(draft: &mut Draft) {
    let protocol = key("security.protocol");
    let has = |draft: &Draft, prefix| !draft.open(&key(prefix)).is_empty();
    let (tls, sasl) = match draft.word(&protocol).as_deref() {
        Some("plaintext") => (false, false),
        Some("ssl") => (true, false),
        Some("sasl_plaintext") => (false, true),
        Some("sasl_ssl") => (true, true),
        Some(_) => {
            return draft
                .report
                .refuse(&protocol, "it must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL");
        }
        // A KafkaConnect has said which.
        None if draft.spec["kafka"].get("tls").or(draft.spec["kafka"].get("sasl")).is_some() => {
            (draft.spec["kafka"].get("tls").is_some(), draft.get(JAAS).is_some())
        }
        None if has(draft, "ssl.") || has(draft, "sasl.") => {
            let why =
                format!("it is left to the worker; give --worker FILE or --set {protocol}=VALUE");
            return draft.report.refuse(&protocol, why);
        }
        None => return,
    };
    draft.translated(&protocol, "kafka.tls and kafka.sasl");
    for (used, field, prefix, translate) in
        [(tls, "tls", "ssl.", self::tls as fn(&mut Draft)), (sasl, "sasl", "sasl.", self::sasl)]
    {
        if used {
            translate(draft);
            continue;
        }
        if draft.get(&protocol).is_some()
            && let Some(kafka) = draft.spec["kafka"].as_object_mut()
        {
            kafka.remove(field);
        }
        for key in draft.open(&key(prefix)) {
            draft.needless(&key, "it has no effect with this security.protocol");
        }
    }
}

fn tls(draft: &mut Draft) {
    let check = key("ssl.endpoint.identification.algorithm");
    let unchecked = draft.settings.get(&check).is_some_and(|name| name.trim().is_empty());
    draft.translate(&check, "kafka.tls.verify", if unchecked { "Ca" } else { "Full" });

    let given = |draft: &Draft, names: [&str; 2]| {
        names.map(key).into_iter().find(|key| draft.get(key).is_some())
    };
    if let Some(setting) = given(draft, ["ssl.truststore.location", "ssl.truststore.certificates"])
    {
        let name = draft.ask_for(&setting, "kafka-ca.crt", "these certificates, as PEM,");
        draft.put("kafka.tls.ca", json!([{"secretName": name, "key": "kafka-ca.crt"}]));
    }
    if let Some(setting) = given(draft, ["ssl.keystore.location", "ssl.keystore.key"]) {
        let (certificate, key) = ("kafka-tls.crt", "kafka-tls.key");
        draft.ask_for(&setting, certificate, "the certificate chain, as PEM,");
        let name = draft.ask_for(&setting, key, "the key, as PEM with no passphrase,");
        let source = json!({"secretName": name, "certKey": certificate, "keyKey": key});
        draft.put("kafka.tls.clientCertificate", source);
    }
    for prefix in ["ssl.truststore.", "ssl.keystore.", "ssl.key.password"] {
        for key in draft.open(&key(prefix)) {
            draft.needless(&key, "the relay reads PEM from a Secret");
        }
    }
}

fn sasl(draft: &mut Draft) {
    let setting = key("sasl.mechanism");
    let inherited = draft.spec["kafka"]["sasl"]["mechanism"].as_str().map(String::from);
    let mechanism = draft.literal(&setting).or(inherited).unwrap_or_default().to_uppercase();
    let handler = draft.get(&key("sasl.login.callback.handler.class")).unwrap_or_default();
    let is_msk = mechanism == "AWS_MSK_IAM" || handler.starts_with(MSK_PACKAGE);
    let mechanism = if is_msk { "OAUTHBEARER".into() } else { mechanism };
    let mut sasl = match mechanism.as_str() {
        _ if is_msk => json!({"identity": {"aws": {"region": msk(draft, &setting)}}}),
        "PLAIN" | "SCRAM-SHA-256" | "SCRAM-SHA-512" => json!({
            "username": option(draft, "username", None, "kafka-username", Draft::value),
            "password": option(draft, "password", None, "kafka-password", Draft::secret),
        }),
        "OAUTHBEARER" => json!({"oauth": oauth(draft)}),
        _ => {
            let why = "it must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER or AWS_MSK_IAM";
            return draft.report.refuse(&setting, why);
        }
    };
    sasl["mechanism"] = mechanism.into();
    draft.translate(&setting, "kafka.sasl", sasl);
    draft.translated(JAAS, "kafka.sasl");
}

/// Translates the rest of a login by AWS IAM, and gives its region.
fn msk(draft: &mut Draft, mechanism: &str) -> String {
    for side in ["client", "login"] {
        let handler = key(&format!("sasl.{side}.callback.handler.class"));
        draft.needless(&handler, "the relay signs its tokens itself");
    }
    let (account, options) = (format!("{}-relay", draft.name), jaas(draft));
    let role = options.get("awsRoleArn").map_or("the connector's IAM role", String::as_str);
    draft.put("relay.serviceAccountName", account.as_str());
    draft.report.check(
        "a service account to make",
        format!(
            "{account}, with {role} and the annotations that permit its identity; see `kubectl outbox docs aws`"
        ),
    );
    let servers = draft.spec["kafka"]["bootstrapServers"]["value"].as_str().unwrap_or_default();
    let region = MSK_HOST.captures(servers).map(|found| found[1].to_owned());
    let given = draft.literal("aws.region");
    draft.translated("aws.region", "kafka.sasl.identity");
    given.or(region).unwrap_or_else(|| {
        draft
            .report
            .refuse(mechanism, "the brokers' names show no region; give --set aws.region=REGION");
        String::new()
    })
}

fn oauth(draft: &mut Draft) -> Value {
    let client = |part| Some(key(&format!("sasl.oauthbearer.client.credentials.client.{part}")));
    let mut oauth = json!({
        "clientId": option(draft, "clientId", client("id"), "kafka-client-id", Draft::value),
        "clientSecret": option(draft, "clientSecret", client("secret"), "kafka-client-secret", Draft::secret),
    });
    let endpoint = key("sasl.oauthbearer.token.endpoint.url");
    match draft.literal(&endpoint) {
        Some(url) => oauth["tokenEndpoint"] = url.into(),
        None => draft.report.refuse(&endpoint, "the relay gets tokens only from such a URL"),
    }
    let scope = key("sasl.oauthbearer.scope");
    let options = jaas(draft);
    if let Some(scope) = draft.literal(&scope).or_else(|| options.get("scope").cloned()) {
        oauth["scope"] = scope.into();
    }
    for (option, value) in &options {
        let extension = option.strip_prefix("extension_");
        if (extension.is_some() || oauth["scope"] == *value) && placeholders::is_in(option, value) {
            let why = format!("{option} must be known now; give its value with --var or --set");
            draft.report.refuse(JAAS, why);
        } else if let Some(name) = extension {
            oauth["extensions"][name] = value.as_str().into();
        }
    }
    for setting in [endpoint, scope] {
        draft.translated(&setting, "kafka.sasl.oauth");
    }
    let handler = key("sasl.login.callback.handler.class");
    if draft.get(&handler).is_some_and(|class| class.starts_with("org.apache.kafka.")) {
        draft.needless(&handler, "the relay gets tokens itself");
    }
    oauth
}

/// The source of one option of the login, from the setting `own` or else from the JAAS line.
fn option(
    draft: &mut Draft,
    name: &str,
    own: Option<String>,
    secret_key: &'static str,
    source: fn(&mut Draft, &str, &str, &'static str) -> Value,
) -> Value {
    if let Some((setting, text)) = own.and_then(|own| draft.get(&own).map(|text| (own, text))) {
        let source = source(draft, &setting, &text, secret_key);
        draft.translated(&setting, "kafka.sasl");
        return source;
    }
    if let Some(text) = jaas(draft).get(name) {
        return source(draft, JAAS, text, secret_key);
    }
    if draft.get(JAAS).is_some_and(|line| placeholders::is_in(JAAS, &line)) {
        let secret = draft.ask_for(JAAS, secret_key, &format!("its {name}"));
        return json!({"secretKeyRef": {"name": secret, "key": secret_key}});
    }
    draft.report.refuse(JAAS, format!("it gives no {name}"));
    Value::Null
}

fn jaas(draft: &Draft) -> BTreeMap<String, String> {
    let line = draft.get(JAAS).unwrap_or_default();
    let options = JAAS_OPTION.captures_iter(&line).filter_map(|found| {
        let value = found.iter().skip(2).flatten().next()?;
        Some((found[1].to_owned(), ESCAPE.replace_all(value.as_str(), "$1").into_owned()))
    });
    options.collect()
}
