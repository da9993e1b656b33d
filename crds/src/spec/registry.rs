use std::net::IpAddr;

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use super::{SecretSource, TlsSpec, ValueSource, Verify};
use crate::Problem;

const BOTH_OR_NEITHER: &str = "give both username and password, or neither";

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.username) == has(self.password)").message(BOTH_OR_NEITHER))]
#[serde(rename_all = "camelCase")]
pub struct SchemaRegistrySpec {
    /// The https or http URL of Confluent's API, with no user or password. For Apicurio it ends in
    /// /apis/ccompat/v7.
    pub url: ValueSource,
    /// The user or API key, sent by HTTP Basic authentication, and only over verified TLS. Unset: a registry
    /// that asks for a login over verified TLS gets a token of sasl.oauth, if that is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub username: Option<ValueSource>,
    /// The user's password, or the API key's secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<SecretSource>,
    /// How an https URL is verified. Unset: by the system's roots. Nothing is taken from kafka.tls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsSpec>,
}

/// Where a registry is.
pub struct RegistryAddress {
    /// With no slash at its end.
    pub url: String,
    /// With its port. A message shows no more of the URL, which may come from a Secret.
    pub host: String,
    /// Only the intended server can read a request, so it may carry a credential.
    pub is_private: bool,
}

impl SchemaRegistrySpec {
    pub(crate) fn check(&self) -> Result<(), Problem> {
        if self.username.is_some() != self.password.is_some() {
            return Err(Problem::invalid("kafka.schemaRegistry", BOTH_OR_NEITHER));
        }
        self.url.value.iter().try_for_each(|url| self.address(url).map(drop))
    }

    /// `url` is what the field of that name holds.
    pub fn address(&self, url: &str) -> Result<RegistryAddress, Problem> {
        let invalid =
            |field: &str, why| Problem::invalid(&format!("kafka.schemaRegistry.{field}"), why);
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let host = rest.split('/').next().unwrap_or_default();
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"@?#,\\\"<>".contains(&byte);
        if !["https", "http"].contains(&scheme) || host.is_empty() || !rest.bytes().all(is_plain) {
            return Err(invalid(
                "url",
                "it must be one https or http URL with no user, password or query",
            ));
        }
        let is_private = match (scheme, &self.tls) {
            // With the system's roots and no check of the name, any public certificate would pass.
            ("https", tls) => {
                tls.as_ref().is_none_or(|it| it.verify == Verify::Full || !it.ca.is_empty())
            }
            (_, None) => is_loopback(host),
            (_, Some(_)) => {
                return Err(invalid("tls", "it is set, and the URL begins with http://"));
            }
        };
        if self.password.is_some() && !is_private {
            return Err(invalid(
                "password",
                "it goes only over verified TLS, or to a loopback address",
            )
            .with_remedy("Use an https URL. With verify: Ca, also give the authority in tls.ca."));
        }
        Ok(RegistryAddress { url: url.trim_end_matches('/').into(), host: host.into(), is_private })
    }
}

fn is_loopback(host_and_port: &str) -> bool {
    let with_port = host_and_port.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = with_port.map_or(host_and_port, |(host, _)| host).trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(url: &str, tls: Value) -> Result<(), String> {
        let password = json!({"secretKeyRef": {"name": "a", "key": "b"}});
        let spec = json!({"url": {"value": url}, "username": {"value": "u"}, "password": password, "tls": tls});
        serde_json::from_value::<SchemaRegistrySpec>(spec).unwrap().check().map_err(|it| it.cause)
    }

    #[test]
    fn a_password_goes_only_where_nobody_else_can_read_it() {
        for url in [
            "https://registry/api/",
            "http://127.0.0.1:8081",
            "http://[::1]:8081",
            "http://localhost",
        ] {
            assert_eq!(check(url, Value::Null), Ok(()), "{url}");
        }
        assert_eq!(
            check("https://registry", json!({"verify": "Ca", "ca": [{"secretName": "ca"}]})),
            Ok(())
        );
        for (url, tls, complaint) in [
            ("http://registry:8081", Value::Null, "only over verified TLS"),
            ("http://127.0.0.1.example", Value::Null, "only over verified TLS"),
            ("https://registry", json!({"verify": "Ca"}), "only over verified TLS"),
            ("http://localhost", json!({}), "begins with http://"),
            ("https://user:hidden@registry", Value::Null, "no user"),
            ("https://one,https://two", Value::Null, "one https or http URL"),
            ("registry:8081", Value::Null, "one https or http URL"),
        ] {
            let cause = check(url, tls).unwrap_err();
            assert!(cause.contains(complaint) && !cause.contains("hidden"), "{url}: {cause}");
        }
    }
}
