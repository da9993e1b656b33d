//! A short-lived token in place of a password.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Problem;

const ONE_CLOUD: &str = "give one of aws, azure and google";
const ONE_FOR_KAFKA: &str = "give one of aws, azure, google and serviceAccountToken";

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("[has(self.aws), has(self.azure), has(self.google)].exists_one(given, given)").message(ONE_CLOUD))]
pub struct PostgresIdentity {
    /// IAM, for RDS and Aurora.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aws: Option<AwsIdentity>,
    /// Microsoft Entra, for Azure Database for PostgreSQL. Write it as {}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub azure: Option<NoSettings>,
    /// IAM, for Cloud SQL. Write it as {}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub google: Option<NoSettings>,
}

#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("[has(self.aws), has(self.azure), has(self.google), has(self.serviceAccountToken)].exists_one(given, given)").message(ONE_FOR_KAFKA))]
#[serde(rename_all = "camelCase")]
pub struct KafkaIdentity {
    /// IAM, for MSK.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aws: Option<AwsIdentity>,
    /// Microsoft Entra, for Event Hubs. Write it as {}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub azure: Option<NoSettings>,
    /// IAM, for Google Cloud Managed Service for Apache Kafka. Write it as {}.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub google: Option<NoSettings>,
    /// The service account's own token, for brokers that trust Kubernetes, as Strimzi's can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account_token: Option<ServiceAccountToken>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AwsIdentity {
    /// The region of the database or the cluster, such as eu-west-1. Tokens are signed for it.
    #[schemars(length(max = 32), regex(pattern = r"^[a-z0-9]+(-[a-z0-9]+)*$"))]
    pub region: String,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoSettings {}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceAccountToken {
    /// The audience that the brokers check. It cannot be that of the API server.
    #[schemars(length(max = 253), regex(pattern = r"^[^,\s]+$"))]
    pub audience: String,
}

/// Who vouches for a login.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Issuer {
    Aws { region: String },
    Azure,
    Google,
    Kubernetes { audience: String },
}

impl Issuer {
    /// How a service account lists it among the audiences that it permits.
    pub fn audience(&self) -> &str {
        match self {
            Self::Aws { .. } => "aws",
            Self::Azure => "azure",
            Self::Google => "google",
            Self::Kubernetes { audience } => audience,
        }
    }
}

impl PostgresIdentity {
    /// `field` is where it stands in the spec.
    pub fn issuer(&self, field: &str) -> Result<Issuer, Problem> {
        only(clouds(&self.aws, &self.azure, &self.google), field, ONE_CLOUD)
    }
}

impl KafkaIdentity {
    pub fn issuer(&self) -> Result<Issuer, Problem> {
        let token = self.service_account_token.iter();
        let token = token.map(|token| Issuer::Kubernetes { audience: token.audience.clone() });
        let given = clouds(&self.aws, &self.azure, &self.google).chain(token);
        only(given, "kafka.sasl.identity", ONE_FOR_KAFKA)
    }
}

fn clouds(
    aws: &Option<AwsIdentity>,
    azure: &Option<NoSettings>,
    google: &Option<NoSettings>,
) -> impl Iterator<Item = Issuer> + use<> {
    let aws = aws.as_ref().map(|aws| Issuer::Aws { region: aws.region.clone() });
    let others = [azure.as_ref().map(|_| Issuer::Azure), google.as_ref().map(|_| Issuer::Google)];
    [aws].into_iter().chain(others).flatten()
}

fn only(given: impl Iterator<Item = Issuer>, field: &str, rule: &str) -> Result<Issuer, Problem> {
    let [issuer] = Vec::from_iter(given).try_into().map_err(|_| Problem::invalid(field, rule))?;
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
    };
    match &issuer {
        Issuer::Aws { region } if !region.split('-').all(is_word) => {
            Err(Problem::invalid(&format!("{field}.aws.region"), "it must be like eu-west-1"))
        }
        Issuer::Kubernetes { audience }
            if audience.is_empty()
                || audience.contains(|c: char| c == ',' || c.is_whitespace()) =>
        {
            let why = "it must be given, with no comma or space";
            Err(Problem::invalid(&format!("{field}.serviceAccountToken.audience"), why))
        }
        _ => Ok(issuer),
    }
}
