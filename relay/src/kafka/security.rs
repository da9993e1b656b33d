//! `kafka.tls` and `kafka.sasl` as settings of librdkafka. Certificates and keys go in as text, never as paths.

use outbox_crds::{
    Problem, Reason, Secrets,
    spec::{KafkaSpec, Login, Mechanism, OAuthSpec, SaslSpec, TlsSpec, Verify},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rdkafka::{ClientConfig, error::RDKafkaErrorCode as Code};

pub(super) fn apply(
    settings: &mut ClientConfig,
    spec: &KafkaSpec,
    secrets: &Secrets,
) -> Result<(), Problem> {
    let protocol = match (&spec.sasl, &spec.tls) {
        (None, None) => "plaintext",
        (None, Some(_)) => "ssl",
        (Some(_), None) => "sasl_plaintext",
        (Some(_), Some(_)) => "sasl_ssl",
    };
    settings.set("security.protocol", protocol);
    spec.tls.iter().try_for_each(|spec| tls(settings, spec, secrets))?;
    spec.sasl.iter().try_for_each(|spec| sasl(settings, spec, secrets))
}

fn tls(settings: &mut ClientConfig, spec: &TlsSpec, secrets: &Secrets) -> Result<(), Problem> {
    let host_check = if spec.verify == Verify::Full { "https" } else { "none" };
    settings
        .set("enable.ssl.certificate.verification", "true")
        .set("ssl.endpoint.identification.algorithm", host_check);
    if let Some(roots) = secrets.authorities(&spec.ca)? {
        settings.set("ssl.ca.pem", roots);
    }
    if let Some(source) = &spec.client_certificate {
        let (chain, key) = secrets.identity(source)?;
        settings.set("ssl.certificate.pem", chain).set("ssl.key.pem", key.expose());
    }
    Ok(())
}

fn sasl(settings: &mut ClientConfig, spec: &SaslSpec, secrets: &Secrets) -> Result<(), Problem> {
    let mechanism = match spec.mechanism {
        Mechanism::ScramSha512 => "SCRAM-SHA-512",
        Mechanism::ScramSha256 => "SCRAM-SHA-256",
        Mechanism::Plain => "PLAIN",
        Mechanism::OAuthBearer => "OAUTHBEARER",
    };
    settings.set("sasl.mechanism", mechanism);
    match spec.login()? {
        Login::Token(spec) => oauth(settings, spec, secrets),
        Login::Identity(_) => Ok(()),
        Login::Password { username, password } => {
            settings
                .set("sasl.username", secrets.value(username)?.expose())
                .set("sasl.password", secrets.key(&password.secret_key_ref)?.expose());
            Ok(())
        }
    }
}

fn oauth(settings: &mut ClientConfig, spec: &OAuthSpec, secrets: &Secrets) -> Result<(), Problem> {
    let secret = secrets.key(&spec.client_secret.secret_key_ref)?;
    settings
        .set("sasl.oauthbearer.method", "oidc")
        .set("sasl.oauthbearer.token.endpoint.url", &spec.token_endpoint)
        .set("sasl.oauthbearer.client.id", secrets.value(&spec.client_id)?.expose())
        .set("sasl.oauthbearer.client.secret", secret.expose());
    if let Some(scope) = &spec.scope {
        // librdkafka puts it into the form as it is.
        let scope = utf8_percent_encode(scope, NON_ALPHANUMERIC);
        settings.set("sasl.oauthbearer.scope", scope.to_string());
    }
    if !spec.extensions.is_empty() {
        let pairs = spec.extensions.iter().map(|(name, value)| format!("{name}={value}"));
        settings.set("sasl.oauthbearer.extensions", Vec::from_iter(pairs).join(","));
    }
    if let Some(roots) = secrets.authorities(&spec.ca)? {
        settings.set("https.ca.pem", roots);
    }
    Ok(())
}

/// What librdkafka's complaint about a connection means, if it is about TLS or the login.
pub(super) fn diagnose(code: Code, text: &str, has_identity: bool) -> Option<Problem> {
    // It may quote a token endpoint's whole error page.
    let text: String = text.lines().next().unwrap_or_default().chars().take(400).collect();
    if text.contains("certificate verify failed") {
        // The rest advises settings that a pipeline does not have.
        let broker = text.split(": ").next().unwrap_or_default();
        let cause = format!(
            "the certificate of {broker} is not trusted, has expired or names another host"
        );
        return Some(Problem::new(Reason::KafkaTlsFailed, cause));
    }
    match code {
        // The broker's own words could quote the token.
        Code::Authentication | Code::SaslAuthenticationFailed if has_identity => {
            let broker = text.split(": ").next().unwrap_or_default();
            Some(Problem::new(Reason::KafkaDenied, format!("{broker} refused the identity's token"))
                .with_remedy("Allow the identity to connect to the cluster, and check kafka.sasl.identity."))
        }
        Code::Authentication if text.contains("OAUTHBEARER token") => Some(
            Problem::new(Reason::KafkaDenied, text)
                .with_remedy("Check kafka.sasl.oauth, its Secret and the token endpoint."),
        ),
        Code::Authentication | Code::SaslAuthenticationFailed => Some(
            Problem::new(Reason::KafkaDenied, text)
                .with_remedy("Correct kafka.sasl or the credentials in its Secret."),
        ),
        Code::ClusterAuthorizationFailed | Code::TopicAuthorizationFailed => {
            Some(Problem::new(Reason::KafkaDenied, text))
        }
        // Under TLS 1.3 a client certificate is refused after the handshake.
        _ if code == Code::SSL || text.contains("SSL alert") => {
            Some(Problem::new(Reason::KafkaTlsFailed, text))
        }
        _ => None,
    }
}
