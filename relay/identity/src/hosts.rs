//! Which hosts may be sent a token.

use std::{fmt, net::Ipv6Addr, str::FromStr};

use outbox_crds::Problem;

/// Names and addresses. `*.example.com` stands for every name below that one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts(Vec<String>);

impl Hosts {
    pub fn contains(&self, host: &str) -> bool {
        let host = host.to_ascii_lowercase();
        let matches = |entry: &String| match entry.strip_prefix('*') {
            // An address has no domain.
            Some(domain) => host.ends_with(domain) && !host.ends_with(|c: char| c.is_ascii_digit()),
            None => *entry == host,
        };
        is_host(&host) && self.0.iter().any(matches)
    }

    /// Like [`contains`](Self::contains), for an entry of another list.
    pub fn covers(&self, entry: &str) -> bool {
        self.0.iter().any(|own| own == entry) || self.contains(entry)
    }
}

impl FromStr for Hosts {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let entry = |entry: &str| match is_host(entry.strip_prefix("*.").unwrap_or(entry)) {
            true => Ok(entry.to_ascii_lowercase()),
            false => {
                Err(format!("{entry:?} is neither a host with no port nor like *.example.com"))
            }
        };
        items(list).map(entry).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

fn is_host(text: &str) -> bool {
    let is_name = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
    (is_name && !text.is_empty()) || text.parse::<Ipv6Addr>().is_ok()
}

/// The hosts of `kafka.bootstrapServers`. Whatever librdkafka might read as another host is refused.
pub fn broker_hosts(bootstrap_servers: &str) -> Result<Vec<&str>, Problem> {
    let host = |server| {
        let server = str::strip_prefix(server, "SASL_SSL://").unwrap_or(server);
        let (host, port) = server.rsplit_once(':')?;
        let host = match host.strip_prefix('[') {
            Some(address) => address.strip_suffix(']')?,
            None => Some(host).filter(|host| !host.contains(':'))?,
        };
        (is_host(host) && port.parse::<u16>().is_ok()).then_some(host)
    };
    let hosts: Option<Vec<_>> = items(bootstrap_servers).map(host).collect();
    hosts.filter(|hosts| !hosts.is_empty()).ok_or_else(|| {
        Problem::invalid("kafka.bootstrapServers", "with identity, each must be host:port")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_holds_its_names_and_those_below_a_wildcard() {
        let hosts: Hosts = " DB.example.com,\r\n*.kafka.example.com, ::1, *.0.1,".parse().unwrap();
        for host in ["db.example.com", "DB.Example.com", "b-1.x.kafka.example.com", "::1"] {
            assert!(hosts.contains(host), "{host}");
        }
        for host in [
            "example.com",
            "x.db.example.com",
            "db.example.com.other.test",
            "kafka.example.com",
            "otherkafka.example.com",
            "other.test/.kafka.example.com",
            "10.0.0.1",
            "",
        ] {
            assert!(!hosts.contains(host), "{host}");
        }
    }

    #[test]
    fn no_entry_stands_for_every_host() {
        for list in ["*", "*.", "*example.com", "db.example.com:5432", "$(HOST)"] {
            assert!(list.parse::<Hosts>().is_err(), "{list}");
        }
    }

    #[test]
    fn a_broker_is_a_host_and_a_port_and_nothing_else() {
        assert_eq!(broker_hosts("a:1, SASL_SSL://b:2 [::1]:3\n").unwrap(), ["a", "b", "::1"]);
        for list in ["", "a", "other.test/a:1", "other.test:1/a:1", "x://a:1", "a:1,[b:2"] {
            assert!(broker_hosts(list).is_err(), "{list}");
        }
    }
}
