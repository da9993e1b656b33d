//! Where a value or a certificate comes from. Every reference stays in the pipeline's own namespace.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const OBJECT_NAME: &str = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
const KEY: &str = r"^[-._a-zA-Z0-9]+$";

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.value) != has(self.secretKeyRef)").message("give either value or secretKeyRef"))]
#[serde(rename_all = "camelCase")]
pub struct ValueSource {
    /// The value itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub value: Option<String>,
    /// The key of a Secret that holds the value. A final newline is ignored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_key_ref: Option<SecretKeyRef>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretSource {
    /// The key of a Secret that holds the value. A final newline is ignored.
    pub secret_key_ref: SecretKeyRef,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretKeyRef {
    /// A Secret in the pipeline's namespace.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
    /// A key of that Secret.
    #[schemars(length(max = 253), regex(pattern = KEY))]
    pub key: String,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TlsSpec {
    /// Full checks the server's certificate and its host name. Ca checks only who signed it.
    #[serde(default)]
    pub verify: Verify,
    /// The authorities to trust, in PEM. Unset: the system's roots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub ca: Vec<CaSource>,
    /// A certificate to present to the server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_certificate: Option<ClientCertificate>,
}

#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verify {
    #[default]
    Full,
    Ca,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.secretName) != has(self.configMapName)").message("give either secretName or configMapName"))]
#[serde(rename_all = "camelCase")]
pub struct CaSource {
    /// A Secret in the pipeline's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub secret_name: Option<String>,
    /// A ConfigMap in the pipeline's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub config_map_name: Option<String>,
    /// The key that holds the certificates. Unset: every key named ca*.crt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = KEY))]
    pub key: Option<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientCertificate {
    /// A Secret in the pipeline's namespace.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub secret_name: String,
    /// The key that holds the certificate chain, in PEM.
    #[serde(default = "tls_crt")]
    #[schemars(length(max = 253), regex(pattern = KEY))]
    pub cert_key: String,
    /// The key that holds the private key, in PEM.
    #[serde(default = "tls_key")]
    #[schemars(length(max = 253), regex(pattern = KEY))]
    pub key_key: String,
}

fn tls_crt() -> String {
    "tls.crt".into()
}

fn tls_key() -> String {
    "tls.key".into()
}
