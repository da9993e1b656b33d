//! Asks Kubernetes for a token of a pipeline's service account. The chart gives the operator no right to: the
//! account's namespace grants it, for that one account.

use std::{fs, sync::Arc};

use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::ServiceAccount,
};
use kube::{Api, Client, Config, api::PostParams};
use outbox_crds::{Problem, Reason, Secret};
use outbox_identity::{Claims, RequestToken};
use secrecy::ExposeSecret;

use super::permit::refuse_api_audience;

/// The least that Kubernetes grants. The token is exchanged at once.
const LIFETIME_SECONDS: i64 = 600;

/// What the operator's own token says.
#[derive(Clone, Default)]
pub struct OwnClaims {
    username: Option<String>,
    /// Kubernetes mounts a token that has all of them.
    pub api_audiences: Option<Vec<String>>,
}

impl OwnClaims {
    pub fn read(config: &Config) -> Self {
        let login = &config.auth_info;
        let mounted = login.token_file.as_ref().and_then(|path| fs::read_to_string(path).ok());
        let token = mounted.or(login.token.as_ref().map(|token| token.expose_secret().into()));
        let Some(claims) = token.and_then(|token| Claims::of(&Secret::new(token.trim()))) else {
            return Self::default();
        };
        let audiences = Vec::from_iter(claims.audiences().into_iter().map(String::from));
        Self {
            api_audiences: (!audiences.is_empty()).then_some(audiences),
            username: Some(claims.subject),
        }
    }
}

pub fn requester(client: &Client, own: &OwnClaims, namespace: &str, account: &str) -> RequestToken {
    let requester = Arc::new(Requester {
        api: Api::namespaced(client.clone(), namespace),
        own: own.clone(),
        namespace: namespace.into(),
        account: account.into(),
    });
    Arc::new(move |audience| Box::pin(requester.clone().request(audience)))
}

struct Requester {
    api: Api<ServiceAccount>,
    own: OwnClaims,
    namespace: String,
    account: String,
}

impl Requester {
    async fn request(self: Arc<Self>, audience: String) -> Result<Secret, Problem> {
        refuse_api_audience(&audience, self.own.api_audiences.as_deref())?;
        let spec = TokenRequestSpec {
            audiences: vec![audience],
            expiration_seconds: Some(LIFETIME_SECONDS),
            bound_object_ref: None,
        };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        match self.api.create_token_request(&self.account, &PostParams::default(), &request).await {
            Ok(TokenRequest { status: Some(status), .. }) => Ok(Secret::new(status.token)),
            Err(kube::Error::Api(status)) if status.code == 403 => Err(self.not_granted()),
            // Another error could quote the answer.
            Err(kube::Error::Api(status)) => Err(self.failed(&status.message)),
            _ => Err(self.failed("the API server gave no usable answer")),
        }
    }

    fn failed(&self, why: &str) -> Problem {
        let cause =
            format!("Kubernetes gave no token of the service account {}: {why}", self.account);
        Problem::new(Reason::TokenUnavailable, cause)
    }

    fn not_granted(&self) -> Problem {
        let Self { namespace, account, own, .. } = self;
        let (role, user) =
            (format!("outbox-token-{account}"), own.username.as_deref().unwrap_or_default());
        let cause =
            format!("the operator may not request a token of the service account {account}");
        Problem::new(Reason::IdentityNotPermitted, cause).with_remedy(format!(
            "Give postgres.owner a password, or have the account's owner run: \
             kubectl create role {role} -n {namespace} --verb=create --resource=serviceaccounts/token --resource-name={account} \
             && kubectl create rolebinding {role} -n {namespace} --role={role} --user={user}"
        ))
    }
}
