//! Access tokens from Microsoft Entra, for a service account's token (workload identity) or a client secret.

use outbox_crds::{Problem, Reason, Secret};

use crate::{
    Origin, Token,
    origin::{read_token, variable},
    token_service::TokenService,
};

pub const POSTGRES_SCOPE: &str = "https://ossrdbms-aad.database.windows.net/.default";

const CLIENT_ANNOTATION: &str = "azure.workload.identity/client-id";
const TENANT_ANNOTATION: &str = "azure.workload.identity/tenant-id";
const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

enum Proof {
    Assertion(Secret),
    ClientSecret(Secret),
}

pub async fn token(origin: &Origin, scope: &str) -> Result<Token, Problem> {
    let (client, tenant, proof) = application(origin).await?;
    // It becomes part of a path.
    if !tenant.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !tenant.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.".contains(&b))
    {
        return Err(missing("the tenant is neither an id nor a domain"));
    }
    let authority = variable("AZURE_AUTHORITY_HOST");
    let authority = authority.as_deref().unwrap_or("https://login.microsoftonline.com");
    let entra = TokenService::new(
        "Microsoft Entra",
        format!("{}/{tenant}/oauth2/v2.0/token", authority.trim_end_matches('/')),
        format!("Give the client {client} a federated credential for the relay's service account."),
    );
    let mut form =
        vec![("grant_type", "client_credentials"), ("client_id", &client), ("scope", scope)];
    match &proof {
        Proof::ClientSecret(secret) => form.push(("client_secret", secret.expose())),
        Proof::Assertion(token) => form.extend([
            ("client_assertion_type", ASSERTION_TYPE),
            ("client_assertion", token.expose()),
        ]),
    }
    entra.access_token(&entra.post(&form).await?)
}

/// The client, its tenant and its proof.
async fn application(origin: &Origin) -> Result<(String, String, Proof), Problem> {
    let Origin::Delegated(delegation) = origin else {
        let required = |name| variable(name).ok_or_else(|| missing(&format!("{name} is not set")));
        let (client, tenant) = (required("AZURE_CLIENT_ID")?, required("AZURE_TENANT_ID")?);
        let proof = match variable("AZURE_CLIENT_SECRET") {
            Some(secret) => Proof::ClientSecret(Secret::new(secret)),
            None => Proof::Assertion(read_token(required("AZURE_FEDERATED_TOKEN_FILE")?)?),
        };
        return Ok((client, tenant, proof));
    };
    let required = |name| {
        let cause = format!("the service account has no annotation {name}");
        delegation.annotation(name).ok_or_else(|| missing(&cause))
    };
    let (client, tenant) = (required(CLIENT_ANNOTATION)?, required(TENANT_ANNOTATION)?);
    let token = (delegation.request_token)("api://AzureADTokenExchange".into()).await?;
    Ok((client, tenant, Proof::Assertion(token)))
}

fn missing(cause: &str) -> Problem {
    Problem::new(Reason::IdentityMissing, cause).with_remedy(format!(
        "Annotate the service account with {CLIENT_ANNOTATION} and {TENANT_ANNOTATION}, and then restart the relay. \
         Without Kubernetes, set AZURE_CLIENT_ID, AZURE_TENANT_ID and AZURE_CLIENT_SECRET."
    ))
}
