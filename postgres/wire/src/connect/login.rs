//! The startup message and authentication.

use fallible_iterator::FallibleIterator;
use outbox_crds::{Problem, Reason, Secret};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
    },
    message::{backend::Message, frontend},
};

use super::{
    ConnectOptions, RawConnection,
    options::choose,
    uri::{Keywords, invalid},
};
use crate::{Error, Result};

const METHODS: [&str; 7] = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];

/// What `require_auth` and `channel_binding` let a server ask for.
#[derive(Clone, Debug)]
pub(super) struct AuthPolicy {
    methods: Vec<&'static str>,
    may_bind: bool,
    must_bind: bool,
}

impl AuthPolicy {
    pub fn new(keywords: &mut Keywords) -> std::result::Result<Self, Problem> {
        let binding = choose(keywords, "channel_binding", &["disable", "prefer", "require"])?;
        let mut methods = METHODS.to_vec();
        if let Some(list) = keywords.remove("require_auth") {
            let negated = list.starts_with('!');
            let named: Option<Vec<&str>> = (list.split(','))
                .map(|name| if negated { name.strip_prefix('!') } else { Some(name) })
                .map(|name| name.filter(|name| METHODS.contains(name)))
                .collect();
            let named = named.ok_or_else(|| invalid("has a malformed require_auth"))?;
            methods.retain(|method| named.contains(method) != negated);
        }
        Ok(Self { methods, may_bind: binding != Some(0), must_bind: binding == Some(2) })
    }

    fn permit(&self, method: &str, bound: bool) -> Result<()> {
        let rule = match (self.methods.contains(&method), self.must_bind && !bound) {
            (false, _) => "require_auth",
            (true, true) => "channel_binding=require",
            (true, false) => return Ok(()),
        };
        Err(refused(format!("the server's way of logging in ({method}) does not meet {rule}")))
    }
}

fn refused(cause: impl Into<String>) -> Error {
    Error::new(Reason::AuthenticationFailed, cause)
}

/// Logs in, and gives the process id that the server claims.
pub(super) async fn login(
    connection: &mut RawConnection,
    target: &ConnectOptions,
    password: Option<&Secret>,
    binding: Option<Vec<u8>>,
    replication: bool,
) -> Result<i32> {
    let parameters = [
        ("user", target.user.as_str()),
        ("database", &target.database),
        ("application_name", &target.application_name),
        ("client_encoding", "UTF8"),
    ];
    let parameters = (parameters.into_iter())
        .chain(target.options.as_deref().map(|options| ("options", options)))
        .chain(replication.then_some(("replication", "database")));
    connection.send(|bytes| frontend::startup_message(parameters, bytes)).await?;

    let auth_policy = &target.auth_policy;
    let password = || {
        let given = password.map(|password| password.expose().as_bytes());
        given.ok_or_else(|| refused("the server asks for a password, and none is given"))
    };
    match connection.answer().await?.parse()? {
        Message::AuthenticationOk => auth_policy.permit("none", false)?,
        Message::AuthenticationCleartextPassword => {
            auth_policy.permit("password", false)?;
            let password = password()?;
            connection.send(|bytes| frontend::password_message(password, bytes)).await?;
        }
        Message::AuthenticationMd5Password(body) => {
            auth_policy.permit("md5", false)?;
            let hash = md5_hash(target.user.as_bytes(), password()?, body.salt());
            connection.send(|bytes| frontend::password_message(hash.as_bytes(), bytes)).await?;
        }
        Message::AuthenticationSasl(body) => {
            let offered: Vec<&str> = body.mechanisms().collect().map_err(Error::protocol)?;
            let (mechanism, binding) = match binding.filter(|_| auth_policy.may_bind) {
                Some(data) if offered.contains(&SCRAM_SHA_256_PLUS) => {
                    (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(data))
                }
                Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
            };
            auth_policy.permit("scram-sha-256", mechanism == SCRAM_SHA_256_PLUS)?;
            scram(connection, mechanism, ScramSha256::new(password()?, binding)).await?;
        }
        _ => return Err(refused("the server asks for neither a password nor a certificate")),
    }

    let mut pid = 0;
    loop {
        match connection.answer().await?.parse()? {
            Message::AuthenticationOk => {}
            Message::BackendKeyData(key) => pid = key.process_id(),
            Message::ReadyForQuery(_) => return Ok(pid),
            _ => return Err(Error::protocol("a message out of turn in the login")),
        }
    }
}

async fn scram(
    connection: &mut RawConnection,
    mechanism: &str,
    mut exchange: ScramSha256,
) -> Result<()> {
    let unproven = |why: &dyn std::fmt::Display| refused(format!("the server failed SCRAM: {why}"));
    connection
        .send(|bytes| frontend::sasl_initial_response(mechanism, exchange.message(), bytes))
        .await?;
    let Message::AuthenticationSaslContinue(body) = connection.answer().await?.parse()? else {
        return Err(unproven(&"it sent no challenge"));
    };
    exchange.update(body.data()).map_err(|error| unproven(&error))?;
    connection.send(|bytes| frontend::sasl_response(exchange.message(), bytes)).await?;
    let Message::AuthenticationSaslFinal(body) = connection.answer().await?.parse()? else {
        return Err(unproven(&"it sent no proof"));
    };
    exchange.finish(body.data()).map_err(|error| unproven(&error))
}
