//! Everything that it takes to connect, from the URI, the fields that override it, and Secrets.

use std::time::Duration;

use outbox_crds::{Problem, Secret, Secrets, spec::PostgresSpec};

use super::{
    identity::Password,
    local,
    login::AuthPolicy,
    tls::Tls,
    uri::{self, Keywords, invalid},
};

/// What a URI may make this process use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Its files, Unix sockets and environment, as libpq would.
    Local,
    /// Only the network, because whoever wrote the pipeline is not whoever runs this process.
    Restricted,
}

const FILES: [&str; 5] = ["sslrootcert", "sslcert", "sslkey", "sslcrl", "passfile"];

/// Keywords of libpq that change nothing here. Dead peers are found by deadlines of our own.
const NO_EFFECT: [&str; 14] = [
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "fallback_application_name",
    "client_encoding",
    "load_balance_hosts",
    "replication",
    "sslcompression",
    "krbsrvname",
    "gsslib",
    "gssdelegation",
    "max_protocol_version",
];

#[derive(Clone, Debug)]
pub(super) struct Host {
    /// A DNS name or address, or the directory of a Unix socket.
    pub name: String,
    /// Where to connect in place of `name`, which is then only checked against the certificate.
    pub address: Option<String>,
    pub port: u16,
    pub password: Option<Secret>,
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }
}

#[derive(Clone)]
pub struct ConnectOptions {
    pub(super) hosts: Vec<Host>,
    pub(super) standby_hosts: Vec<Host>,
    pub(super) user: String,
    pub(super) database: String,
    pub(super) application_name: String,
    pub(super) options: Option<String>,
    pub(super) connect_timeout: Duration,
    pub(super) tls: Tls,
    pub(super) auth_policy: AuthPolicy,
    pub(super) password: Password,
    pub(super) owner: Option<Box<Self>>,
    /// For the owner, the relay's role.
    pub(super) acts_for: Option<String>,
}

impl ConnectOptions {
    /// `program` is the `application_name`, unless the URI gives one.
    pub fn new(
        spec: &PostgresSpec,
        secrets: &Secrets,
        access: Access,
        program: &str,
    ) -> Result<Self, Problem> {
        let mut keywords = keywords(spec, secrets, access)?;
        let tls = Tls::new(&mut keywords, spec.tls.as_ref(), secrets)?;
        let auth_policy = AuthPolicy::new(&mut keywords)?;
        choose(&mut keywords, "target_session_attrs", &["any", "primary", "read-write"])?;
        choose(&mut keywords, "gssencmode", &["disable", "prefer"])?;
        let user = keywords.remove("user").ok_or_else(|| {
            invalid("names no user").with_remedy("Name one there, or set postgres.username.")
        })?;
        let database = keywords.remove("dbname").unwrap_or_else(|| user.clone());
        let connect_timeout = match keywords.remove("connect_timeout").map(|text| text.parse()) {
            None | Some(Ok(..=0)) => 5,
            Some(Ok(seconds @ 1..)) => i32::unsigned_abs(seconds).clamp(2, 30),
            Some(Err(_)) => return Err(invalid("has a connect_timeout that is no number")),
        };

        let mut hosts = hosts(&mut keywords, access)?;
        let mut standby_hosts = standby_hosts(spec, hosts.first().map_or(5432, |host| host.port))?;
        let password = keywords.remove("password").map(Secret::new);
        let password_file = match (keywords.remove("passfile"), access) {
            (Some(path), _) => Some(local::read("passfile", &path)?),
            (None, Access::Local) => local::default_password_file(),
            (None, Access::Restricted) => None,
        };
        for host in hosts.iter_mut().chain(&mut standby_hosts) {
            let name = if host.is_socket() { "localhost" } else { &host.name };
            let wanted = [name, &host.port.to_string(), &database, &user];
            host.password =
                password.clone().or_else(|| local::password(password_file.as_deref()?, wanted));
        }

        let application_name = keywords.remove("application_name").unwrap_or(program.into());
        let options = keywords.remove("options");
        refuse_the_rest(&keywords)?;
        let target = Self {
            hosts,
            standby_hosts,
            user,
            database,
            application_name,
            options,
            connect_timeout: Duration::from_secs(connect_timeout.into()),
            tls,
            auth_policy,
            password: if spec.issuer()?.is_some() { Password::Withheld } else { Password::OfHost },
            owner: None,
            acts_for: None,
        };
        if spec.issuer()?.or(spec.owner_issuer()?).is_some() {
            target.require_verified_tls()?;
        }
        let owner = spec.owner.as_ref().map(|owner| target.for_owner(owner, secrets));
        Ok(Self { owner: owner.transpose()?.map(Box::new), ..target })
    }

    /// The same text for every target that leads to the same servers.
    pub fn servers(&self) -> String {
        let server =
            |host: &Host| format!("{}:{}", host.address.as_ref().unwrap_or(&host.name), host.port);
        self.hosts.iter().map(server).collect::<Vec<_>>().join(",")
    }
}

fn keywords(spec: &PostgresSpec, secrets: &Secrets, access: Access) -> Result<Keywords, Problem> {
    let mut keywords = uri::parse(secrets.value(&spec.uri)?.expose())?;
    let has_password = ["password", "sslpassword"].iter().any(|key| keywords.contains_key(*key));
    if spec.uri.value.is_some() && has_password {
        return Err(invalid("is given as text and holds a password")
            .with_remedy("Use postgres.password or uri.secretKeyRef."));
    }
    if let Some(username) = &spec.username {
        keywords.insert("user".into(), secrets.value(username)?.expose().into());
    }
    if let Some(password) = &spec.password {
        keywords.insert("password".into(), secrets.key(&password.secret_key_ref)?.expose().into());
    }
    if access == Access::Local {
        local::add_environment(&mut keywords);
    }
    keywords.retain(|_, value| !value.is_empty());
    let is_file = |keyword: &&str| {
        keywords
            .get(*keyword)
            .is_some_and(|path| (*keyword, path.as_str()) != ("sslrootcert", "system"))
    };
    match FILES.into_iter().find(is_file) {
        Some(keyword) if access == Access::Restricted => Err(invalid(format!(
            "names a file in {keyword}, which a pipeline in Kubernetes may not"
        ))
        .with_remedy("Use postgres.tls and postgres.password.")),
        _ => Ok(keywords),
    }
}

/// Takes a keyword that has one of a few values, and gives the index of that value.
pub(super) fn choose(
    keywords: &mut Keywords,
    keyword: &str,
    values: &[&str],
) -> Result<Option<usize>, Problem> {
    let index = |given: String| {
        values.iter().position(|value| *value == given).ok_or_else(|| {
            invalid(format!("has a value for {keyword} that cannot be used"))
                .with_remedy(format!("Give one of {}.", values.join(", ")))
        })
    };
    keywords.remove(keyword).map(index).transpose()
}

fn hosts(keywords: &mut Keywords, access: Access) -> Result<Vec<Host>, Problem> {
    let [names, addresses, ports] = ["host", "hostaddr", "port"].map(|keyword| {
        let list = keywords.remove(keyword);
        list.iter().flat_map(|list| list.split(',')).map(String::from).collect::<Vec<_>>()
    });
    let count = names.len().max(addresses.len()).max(1);
    if ![0, 1, count].contains(&ports.len()) || count > 32 {
        return Err(invalid("needs one port, or one for each of at most 32 hosts"));
    }
    let host = |index: usize| {
        let item = |list: &[String]| list.get(index).filter(|item| !item.is_empty()).cloned();
        let address = item(&addresses);
        let host = Host {
            name: item(&names).or(address.clone()).unwrap_or_else(|| "/var/run/postgresql".into()),
            address,
            port: port(ports.get(index).or(ports.first()).map_or("", String::as_str), 5432)
                .ok_or_else(|| invalid("has a port that is no number from 1 to 65535"))?,
            password: None,
        };
        if host.is_socket() && access == Access::Restricted {
            return Err(invalid(
                "names no host, or a Unix socket, which a pipeline in Kubernetes may not",
            ));
        }
        Ok(host)
    };
    (0..count).map(host).collect()
}

fn standby_hosts(spec: &PostgresSpec, default_port: u16) -> Result<Vec<Host>, Problem> {
    let host = |text: &String| {
        let parts = uri::host_and_port(text).ok().filter(|(name, _)| !name.contains('/'));
        parts
            .and_then(|(name, given)| {
                let port = port(given, default_port)?;
                Some(Host { name: name.into(), address: None, port, password: None })
            })
            .ok_or_else(|| {
                let why = format!("{text:?} is neither host nor host:port");
                Problem::invalid("postgres.standbys.hosts", why)
            })
    };
    spec.standbys.hosts.iter().map(host).collect()
}

fn port(text: &str, default: u16) -> Option<u16> {
    if text.is_empty() { Some(default) } else { text.parse().ok().filter(|port| *port != 0) }
}

/// A keyword that is ignored could be one that was meant to protect the connection.
fn refuse_the_rest(keywords: &Keywords) -> Result<(), Problem> {
    match keywords.keys().find(|keyword| !NO_EFFECT.contains(&keyword.as_str())) {
        None => Ok(()),
        Some(keyword) => {
            let plain = keyword.bytes().all(|b| b.is_ascii_alphabetic() || b == b'_');
            let name = if plain { keyword } else { "with an odd name" };
            Err(invalid(format!("has the parameter {name}, which is not supported"))
                .with_remedy("Remove it."))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn restricted(uri: &str) -> Result<ConnectOptions, Problem> {
        let spec = serde_json::from_value(json!({"uri": {"value": uri}})).unwrap();
        ConnectOptions::new(&spec, &Secrets::default(), Access::Restricted, "test")
    }

    #[test]
    fn each_host_has_its_port() {
        let ports = |uri| restricted(uri).unwrap().hosts.iter().map(|h| h.port).collect::<Vec<_>>();
        assert_eq!(ports("postgresql://u@a,b:2/d?keepalives_count=3"), [5432, 2]);
        assert_eq!(ports("postgresql://u@/d?host=a,b&port=7&target_session_attrs=primary"), [7, 7]);
    }

    #[test]
    fn a_pipeline_in_kubernetes_reaches_no_file_or_socket() {
        for (uri, cause) in [
            ("postgresql://u@h/d?sslrootcert=/ca.crt", "file in sslrootcert"),
            ("postgresql://u@h/d?sslkey=system", "file in sslkey"),
            ("postgresql://u@h/d?passfile=x", "file in passfile"),
            ("postgresql://u@%2Frun/d", "Unix socket"),
            ("postgresql://u@h,/d", "Unix socket"),
            ("postgresql://u@/d", "no host"),
            ("postgresql://h/d", "no user"),
            ("postgresql://u@h/d?service=x", "parameter service"),
            ("postgresql://u@h/d?sslmode=verify", "sslmode"),
            ("postgresql://u@h/d?target_session_attrs=standby", "target_session_attrs"),
            ("postgresql://u:p@h/d", "holds a password"),
            ("postgresql://u@h:x/d", "port"),
        ] {
            let problem = restricted(uri).err().expect(uri);
            assert!(problem.cause.contains(cause), "{uri}: {problem}");
        }
        assert!(restricted("postgresql://u@h/d?sslrootcert=system").is_ok());
    }
}
