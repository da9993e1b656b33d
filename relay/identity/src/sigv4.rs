//! The tokens of RDS and MSK. Each is a request that is signed with AWS Signature Version 4, and never sent.

use hmac::{Hmac, KeyInit, Mac};
use jiff::{SignedDuration, Timestamp};
use outbox_crds::Secret;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use crate::{Token, credential::AwsKeys, jwt};

const LIFETIME: SignedDuration = SignedDuration::from_mins(15);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct Signer<'a> {
    pub keys: &'a AwsKeys,
    pub region: &'a str,
    pub now: Timestamp,
}

impl Signer<'_> {
    pub fn rds(&self, host: &str, port: u16, user: &str) -> Token {
        let query = [("Action", "connect"), ("DBUser", user)];
        self.token(self.presign("rds-db", &format!("{host}:{port}"), &query))
    }

    pub fn msk(&self) -> Token {
        let host = format!("kafka.{}.amazonaws.com", self.region);
        let url = self.presign("kafka-cluster", &host, &[("Action", "kafka-cluster:Connect")]);
        self.token(jwt::part(format!("https://{url}&User-Agent=outbox-relay")))
    }

    fn token(&self, text: String) -> Token {
        let expires_at = self.now.saturating_add(LIFETIME).unwrap_or(self.now);
        Token { text: Secret::new(text), expires_at: expires_at.min(self.keys.expires_at) }
    }

    /// The URL, with no scheme. `own` is sorted, and sorts before `X-Amz-`.
    fn presign(&self, service: &str, host: &str, own: &[(&str, &str)]) -> String {
        let time = self.now.strftime("%Y%m%dT%H%M%SZ").to_string();
        let scope = [&time[..8], self.region, service, "aws4_request"];
        let credential = format!("{}/{}", self.keys.id, scope.join("/"));
        let seconds = LIFETIME.as_secs().to_string();
        let session = self.keys.session_token.as_ref().map(Secret::expose);
        let parameters = (own.iter().copied())
            .chain([
                ("X-Amz-Algorithm", "AWS4-HMAC-SHA256"),
                ("X-Amz-Credential", &credential),
                ("X-Amz-Date", &time),
                ("X-Amz-Expires", &seconds),
            ])
            .chain(session.map(|token| ("X-Amz-Security-Token", token)))
            .chain([("X-Amz-SignedHeaders", "host")])
            .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED)));
        let query = Vec::from_iter(parameters).join("&");

        let digest = |text: &str| hex::encode(Sha256::digest(text));
        let signed_host = host.to_ascii_lowercase();
        let request = format!("GET\n/\n{query}\nhost:{signed_host}\n\nhost\n{}", digest(""));
        let text = format!("AWS4-HMAC-SHA256\n{time}\n{}\n{}", scope.join("/"), digest(&request));
        let secret = format!("AWS4{}", self.keys.secret.expose()).into_bytes();
        let signature = scope.into_iter().chain([text.as_str()]).fold(secret, |key, message| {
            let mac = Hmac::<Sha256>::new_from_slice(&key).expect("HMAC takes a key of any length");
            mac.chain_update(message).finalize().into_bytes().to_vec()
        });
        format!("{host}/?{query}&X-Amz-Signature={}", hex::encode(signature))
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

    use super::*;

    /// The signatures are those of botocore 1.45.11 and aws-msk-iam-sasl-signer-python 1.0.2.
    #[test]
    fn signatures_are_those_of_the_makers() {
        let now: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        let keys = AwsKeys {
            id: "AKIDEXAMPLE".into(),
            secret: Secret::new("secret"),
            session_token: Some(Secret::new("to/ken+=")),
            expires_at: now + SignedDuration::from_mins(10),
        };
        let signer = Signer { keys: &keys, region: "us-east-1", now };
        let rds = signer.rds("db.example.com", 5432, "relay");
        assert!(rds.text.expose().ends_with(
            "Signature=8a176a1e9251fea5f766df9f63d907e845ca82f20942a10f8624ee994c6d6ae4"
        ));
        assert_eq!(rds.expires_at, keys.expires_at);
        let msk = URL_SAFE_NO_PAD.decode(signer.msk().text.expose()).unwrap();
        assert!(String::from_utf8(msk).unwrap().contains(
            "Signature=97817bd2771b6673af9111c542004d9dba6ccd19e829d42c3fb0644903955bb9&"
        ));
    }
}
