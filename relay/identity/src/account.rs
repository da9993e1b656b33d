//! A service account, the hosts that it permits, and the token for each login.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use outbox_crds::{Problem, Reason, Secret, spec::Issuer};

use crate::{
    Claims, Hosts, Origin, Token, aws, azure, broker_hosts, credential::Credential, google,
    origin::read_token, renewal::Renewal, sigv4::Signer,
};

/// A third of the life of a token for MSK.
const SIGN_AGAIN: Duration = Duration::from_secs(5 * 60);

pub struct Account {
    origin: Origin,
    /// `None` where the pipeline's author is whoever runs this process.
    permitted: Option<Hosts>,
    renewals: Mutex<BTreeMap<Need, Arc<Renewal>>>,
}

/// One credential, which all logins with that need share.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    AwsKeys,
    AzurePostgres,
    EventHubs { host: String },
    CloudSql,
    GoogleKafka,
    ServiceAccountToken { audience: String },
}

impl Account {
    /// Asks for nothing until a login needs it.
    pub fn new(origin: Origin, permitted: Option<Hosts>) -> Self {
        Self { origin, permitted, renewals: Mutex::default() }
    }

    /// `hosts` are all the names and addresses that the caller may send one of these tokens to.
    pub fn for_postgres(&self, issuer: &Issuer, hosts: &[&str]) -> Result<DatabaseTokens, Problem> {
        self.require_permitted(hosts)?;
        let need = match issuer {
            Issuer::Aws { .. } => Need::AwsKeys,
            Issuer::Azure => Need::AzurePostgres,
            Issuer::Google => Need::CloudSql,
            Issuer::Kubernetes { audience } => {
                Need::ServiceAccountToken { audience: audience.clone() }
            }
        };
        Ok(DatabaseTokens(self.source(issuer, need)))
    }

    /// The bootstrap servers are trusted to name the other brokers.
    pub fn for_kafka(
        &self,
        issuer: &Issuer,
        bootstrap_servers: &str,
    ) -> Result<KafkaTokens, Problem> {
        let hosts = broker_hosts(bootstrap_servers)?;
        self.require_permitted(&hosts)?;
        let need = match issuer {
            Issuer::Aws { .. } => Need::AwsKeys,
            Issuer::Azure => Need::EventHubs { host: hosts[0].into() },
            Issuer::Google => Need::GoogleKafka,
            Issuer::Kubernetes { audience } => {
                Need::ServiceAccountToken { audience: audience.clone() }
            }
        };
        Ok(KafkaTokens(self.source(issuer, need)))
    }

    /// Why a credential that is in use could not be renewed at the last try.
    pub fn failure(&self) -> Option<Problem> {
        let renewals = self.renewals.lock().unwrap_or_else(PoisonError::into_inner);
        renewals.values().find_map(|renewal| renewal.failure())
    }

    fn require_permitted(&self, hosts: &[&str]) -> Result<(), Problem> {
        let Some(permitted) = &self.permitted else { return Ok(()) };
        hosts.iter().find(|host| !permitted.contains(host)).map_or(Ok(()), |host| {
            let cause = format!("the service account does not permit a token to go to {host:?}");
            Err(Problem::new(Reason::IdentityNotPermitted, cause)
                .with_remedy("Correct the host, or have it added to the account's annotation outbox-operator.io/identity-hosts."))
        })
    }

    fn source(&self, issuer: &Issuer, need: Need) -> Source {
        let mut renewals = self.renewals.lock().unwrap_or_else(PoisonError::into_inner);
        // A Secret can change the host, and the former one's failures must not be reported for ever.
        let is_event_hubs = |need: &Need| matches!(need, Need::EventHubs { .. });
        if is_event_hubs(&need) {
            renewals.retain(|other, _| *other == need || !is_event_hubs(other));
        }
        let renewal = renewals.entry(need.clone()).or_insert_with(|| {
            let origin = self.origin.clone();
            Arc::new(Renewal::start(move || fetch(origin.clone(), need.clone())))
        });
        Source { issuer: issuer.clone(), renewal: renewal.clone() }
    }
}

async fn fetch(origin: Origin, need: Need) -> Result<Credential, Problem> {
    let token = match need {
        Need::AwsKeys => return aws::keys(&origin).await.map(Credential::AwsKeys),
        Need::AzurePostgres => azure::token(&origin, azure::POSTGRES_SCOPE).await,
        Need::EventHubs { host } => {
            azure::token(&origin, &format!("https://{host}/.default")).await
        }
        Need::CloudSql => google::cloud_sql_token(&origin).await,
        Need::GoogleKafka => google::kafka_token(&origin).await,
        Need::ServiceAccountToken { audience } => service_account_token(&origin, &audience),
    };
    token.map(Credential::Token)
}

fn service_account_token(origin: &Origin, audience: &str) -> Result<Token, Problem> {
    let Origin::Own { token_file } = origin else {
        return Err(Problem::new(Reason::IdentityMissing, "only the relay logs in to Kafka"));
    };
    let text = read_token(token_file)?;
    // A token with a second audience would be good for more than the pipeline says.
    let claims = Claims::of(&text).filter(|claims| claims.audiences() == [audience]);
    let expires_at = claims.and_then(|claims| Timestamp::from_second(claims.expires_at?).ok());
    expires_at.map(|expires_at| Token { text, expires_at }).ok_or_else(|| {
        let file = token_file.display();
        let cause =
            format!("{file} is not a token that expires and has the one audience {audience:?}");
        Problem::new(Reason::IdentityMissing, cause).with_remedy("Keep such a token in that file.")
    })
}

#[derive(Clone)]
struct Source {
    issuer: Issuer,
    renewal: Arc<Renewal>,
}

impl Source {
    fn token(&self, credential: Credential, sign: impl FnOnce(Signer<'_>) -> Token) -> Token {
        let region = if let Issuer::Aws { region } = &self.issuer { region.as_str() } else { "" };
        match credential {
            Credential::Token(token) => token,
            Credential::AwsKeys(keys) => {
                sign(Signer { keys: &keys, region, now: Timestamp::now() })
            }
        }
    }
}

#[derive(Clone)]
pub struct DatabaseTokens(Source);

impl DatabaseTokens {
    /// The password for one connection.
    pub async fn password(&self, host: &str, port: u16, user: &str) -> Result<Secret, Problem> {
        let credential = self.0.renewal.credential().await?;
        Ok(self.0.token(credential, |signer| signer.rds(host, port, user)).text)
    }

    /// What to check when the server refuses one.
    pub fn remedy(&self) -> &'static str {
        match self.0.issuer {
            Issuer::Aws { .. } => {
                "Grant the role rds_iam, and allow the IAM role rds-db:connect as it. Name the real endpoint in the \
                 URI, and for replication set the parameter rds.iam_auth_for_replication = 1."
            }
            Issuer::Azure => "Create the role for this identity with pgaadauth_create_principal.",
            Issuer::Google | Issuer::Kubernetes { .. } => {
                "Set the flag cloudsql.iam_authentication, add the account as an IAM user, and grant it \
                 roles/cloudsql.instanceUser. The role's name is its address less .gserviceaccount.com."
            }
        }
    }
}

#[derive(Clone)]
pub struct KafkaTokens(Source);

impl KafkaTokens {
    /// A valid token, or why there is none. `None` while the first is on its way.
    pub fn now(&self) -> Option<Result<Token, Problem>> {
        let credential = self.0.renewal.now()?;
        Some(credential.map(|credential| self.0.token(credential, |signer| signer.msk())))
    }

    /// Calls `hand_over` now, and whenever [`now`](Self::now) may have a newer token.
    pub async fn on_renewal(&self, mut hand_over: impl FnMut()) -> Infallible {
        loop {
            let next_try = self.0.renewal.next_try();
            hand_over();
            tokio::time::timeout(SIGN_AGAIN, next_try).await.ok();
        }
    }
}
