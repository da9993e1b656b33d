//! One request to a token service. No error quotes a request, or more of an answer than its error code.

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::OnceLock,
    time::Duration,
};

use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use outbox_crds::{Problem, Reason, Secret};
use outbox_http::{Client, Request, StatusCode, Uri};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::Token;

const TIMEOUT: Duration = Duration::from_secs(4);

pub struct TokenService {
    /// As messages call it.
    name: &'static str,
    url: String,
    /// What to do when it refuses.
    remedy: String,
}

impl TokenService {
    pub fn new(name: &'static str, url: String, remedy: impl Into<String>) -> Self {
        Self { name, url, remedy: remedy.into() }
    }

    pub async fn post(&self, form: &[(&str, &str)]) -> Result<Bytes, Problem> {
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        self.send("POST", &[("content-type", "application/x-www-form-urlencoded")], form).await
    }

    pub async fn get(&self, headers: &[(&str, &str)]) -> Result<Bytes, Problem> {
        self.send("GET", headers, String::new()).await
    }

    pub fn json<T: DeserializeOwned>(&self, answer: &[u8]) -> Result<T, Problem> {
        serde_json::from_slice(answer).map_err(|_| self.unreadable())
    }

    /// Reads the answer that OAuth 2 prescribes.
    pub fn access_token(&self, answer: &[u8]) -> Result<Token, Problem> {
        #[derive(Deserialize)]
        struct Granted {
            access_token: String,
            expires_in: u32,
        }
        let Granted { access_token, expires_in } = self.json(answer)?;
        let expires_at = Timestamp::now() + SignedDuration::from_secs(expires_in.into());
        Ok(Token { text: Secret::new(access_token), expires_at })
    }

    pub fn unreadable(&self) -> Problem {
        self.unavailable("gave an answer that holds no credential")
    }

    fn unavailable(&self, what: impl AsRef<str>) -> Problem {
        let uri = self.url.parse::<Uri>().unwrap_or_default();
        let host = uri.host().unwrap_or_default();
        Problem::new(Reason::TokenUnavailable, format!("{} at {host} {}", self.name, what.as_ref()))
    }

    async fn send(
        &self,
        method: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> Result<Bytes, Problem> {
        let request = Request::builder().method(method).uri(&self.url);
        let request = headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
        let request = request.body(Bytes::from(body)).ok().filter(|it| is_private(it.uri()));
        let request = request.ok_or_else(|| {
            let cause = format!("the environment gives no usable https URL for {}", self.name);
            Problem::new(Reason::IdentityMissing, cause)
                .with_remedy("Correct the variable. Plain http may lead only to this node.")
        })?;
        let answer = match client() {
            Ok(client) => {
                client.send(request).await.map_err(|error| error.root_cause().to_string())
            }
            Err(error) => Err(error.clone()),
        };
        let answer = answer.map_err(|why| self.unavailable(format!("cannot be reached: {why}")))?;
        if answer.status() == StatusCode::OK {
            return Ok(answer.into_body());
        }
        let code = error_code(answer.body());
        let detail = code.as_ref().map_or(String::new(), |code| format!(", with {code}"));
        let problem = self.unavailable(format!("answered {}{detail}", answer.status()));
        // STS gives these two the status of a refusal.
        let passes = [408, 429].contains(&answer.status().as_u16())
            || matches!(code.as_deref(), Some("Throttling" | "IDPCommunicationError"));
        match answer.status().is_client_error() && !passes {
            true => {
                Err(Problem::new(Reason::TokenRefused, problem.cause).with_remedy(&self.remedy))
            }
            false => Err(problem),
        }
    }
}

/// Made once, since reading the system's roots takes tens of milliseconds.
fn client() -> &'static Result<Client, String> {
    static CLIENT: OnceLock<Result<Client, String>> = OnceLock::new();
    CLIENT.get_or_init(|| Client::new(TIMEOUT).map_err(|error| error.to_string()))
}

/// Whether the request is encrypted, or does not leave the node.
fn is_private(uri: &Uri) -> bool {
    const POD_IDENTITY_AGENT: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23);
    let host = uri.host().unwrap_or_default();
    let is_on_node = match host.trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(address)) => address.is_loopback() || address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.is_loopback() || address == POD_IDENTITY_AGENT,
        Err(_) => ["localhost", crate::google::METADATA_HOST].contains(&host),
    };
    uri.scheme_str() == Some("https") || (uri.scheme_str() == Some("http") && is_on_node)
}

/// The text of the first element called `name`.
pub fn xml_text(document: &[u8], name: &str) -> Option<String> {
    let document = roxmltree::Document::parse(str::from_utf8(document).ok()?).ok()?;
    let element = document.descendants().find(|node| node.tag_name().name() == name)?;
    Some(element.text()?.trim().into())
}

pub fn error_code(answer: &[u8]) -> Option<String> {
    let json: Value = serde_json::from_slice(answer).unwrap_or_default();
    let entra = json["error_codes"][0].as_u64().map(|number| format!("AADSTS{number}"));
    let code = entra.or(json["error"].as_str().map(String::from)).or(xml_text(answer, "Code"))?;
    let is_word = code.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
    (is_word && code.len() <= 40).then_some(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_leads_only_to_this_node() {
        let check = |url: &str| is_private(&url.parse().unwrap());
        for url in ["https://sts.example", "http://169.254.170.23/v1", "http://[fd00:ec2::23]/v1"] {
            assert!(check(url), "{url}");
        }
        for url in ["http://sts.example", "http://10.0.0.1", "http://127.0.0.1.example", "/token"] {
            assert!(!check(url), "{url}");
        }
    }

    #[test]
    fn of_a_refusal_only_its_code_is_kept() {
        for (answer, code) in [
            ("<E><Code>AccessDenied</Code><Message>a.b.c</Message></E>", Some("AccessDenied")),
            (r#"{"error": "invalid_client", "error_codes": [70021]}"#, Some("AADSTS70021")),
            (r#"{"error": "invalid_grant", "error_description": "a.b.c"}"#, Some("invalid_grant")),
            (r#"{"error": "the token a.b.c is wrong"}"#, None),
            ("a.b.c", None),
        ] {
            assert_eq!(error_code(answer.as_bytes()).as_deref(), code);
        }
    }
}
