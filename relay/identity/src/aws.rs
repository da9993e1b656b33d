//! AWS keys: from STS for a service account's token (IRSA), from the agent of EKS Pod Identity or ECS, or as given.

use jiff::{SignedDuration, Timestamp};
use outbox_crds::{Problem, Reason, Secret};
use serde::Deserialize;

use crate::{
    Delegation, Origin,
    credential::AwsKeys,
    origin::{read_token, variable},
    token_service::{TokenService, xml_text},
};

const ROLE_ANNOTATION: &str = "eks.amazonaws.com/role-arn";
const AUDIENCE_ANNOTATION: &str = "eks.amazonaws.com/audience";
/// MSK counts it as part of the principal, and refuses a connection whose principal changes.
const SESSION_NAME: &str = "outbox-relay";

pub async fn keys(origin: &Origin) -> Result<AwsKeys, Problem> {
    match origin {
        Origin::Own { .. } => from_environment().await,
        Origin::Delegated(delegation) => from_annotations(delegation).await,
    }
}

async fn from_annotations(delegation: &Delegation) -> Result<AwsKeys, Problem> {
    let role = delegation.annotation(ROLE_ANNOTATION).ok_or_else(|| {
        let cause = format!(
            "the service account has no annotation {ROLE_ANNOTATION}, and EKS Pod Identity serves only the relay's Pods"
        );
        Problem::new(Reason::OwnerNeedsLogin, cause)
    })?;
    let audience = delegation.annotation(AUDIENCE_ANNOTATION);
    let token = (delegation.request_token)(audience.unwrap_or("sts.amazonaws.com".into())).await?;
    assume_role(&role, &token, SESSION_NAME).await
}

/// In the order of AWS's own libraries, which would go on to the node's identity.
async fn from_environment() -> Result<AwsKeys, Problem> {
    if let Some((id, secret)) = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"))
    {
        return Ok(AwsKeys {
            id,
            secret: Secret::new(secret),
            session_token: variable("AWS_SESSION_TOKEN").map(Secret::new),
            expires_at: Timestamp::now() + SignedDuration::from_hours(1),
        });
    }
    if let Some((role, file)) =
        variable("AWS_ROLE_ARN").zip(variable("AWS_WEB_IDENTITY_TOKEN_FILE"))
    {
        let session = variable("AWS_ROLE_SESSION_NAME").unwrap_or(SESSION_NAME.into());
        return assume_role(&role, &read_token(file)?, &session).await;
    }
    let of_ecs = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    let of_ecs = of_ecs.map(|path| format!("http://169.254.170.2{path}"));
    match of_ecs.or(variable("AWS_CONTAINER_CREDENTIALS_FULL_URI")) {
        Some(url) => from_agent(url).await,
        None => Err(Problem::new(Reason::IdentityMissing, "the environment names no AWS identity")
            .with_remedy(format!(
                "Annotate the service account with {ROLE_ANNOTATION}, or make a Pod Identity association, and then \
                 restart the relay. Without Kubernetes, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ))),
    }
}

fn sts_url() -> String {
    let regional = variable("AWS_REGION").or(variable("AWS_DEFAULT_REGION")).map(|region| {
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        format!("https://sts.{region}.{domain}/")
    });
    let given = variable("AWS_ENDPOINT_URL_STS").or(variable("AWS_ENDPOINT_URL"));
    given.or(regional).unwrap_or("https://sts.amazonaws.com/".into())
}

async fn assume_role(role: &str, token: &Secret, session: &str) -> Result<AwsKeys, Problem> {
    let remedy = format!("Make the trust policy of {role} allow the relay's service account.");
    let sts = TokenService::new("AWS STS", sts_url(), remedy);
    let form = [
        ("Action", "AssumeRoleWithWebIdentity"),
        ("Version", "2011-06-15"),
        ("RoleArn", role),
        ("RoleSessionName", session),
        ("WebIdentityToken", token.expose()),
    ];
    let answer = sts.post(&form).await?;
    let text = |name| xml_text(&answer, name).ok_or_else(|| sts.unreadable());
    Ok(AwsKeys {
        id: text("AccessKeyId")?,
        secret: Secret::new(text("SecretAccessKey")?),
        session_token: Some(Secret::new(text("SessionToken")?)),
        expires_at: text("Expiration")?.parse().map_err(|_| sts.unreadable())?,
    })
}

async fn from_agent(url: String) -> Result<AwsKeys, Problem> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        access_key_id: String,
        secret_access_key: String,
        token: String,
        expiration: Timestamp,
    }
    let remedy = "Check the Pod Identity association, and the trust policy of its role.";
    let agent = TokenService::new("the AWS credentials agent", url, remedy);
    let proof = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").map(read_token).transpose()?;
    let proof = proof.or(variable("AWS_CONTAINER_AUTHORIZATION_TOKEN").map(Secret::new));
    let header = proof.as_ref().map(|proof| ("authorization", proof.expose()));
    let answer: Answer = agent.json(&agent.get(header.as_slice()).await?)?;
    Ok(AwsKeys {
        id: answer.access_key_id,
        secret: Secret::new(answer.secret_access_key),
        session_token: Some(Secret::new(answer.token)),
        expires_at: answer.expiration,
    })
}
