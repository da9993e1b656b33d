//! Splits a URI into libpq's keywords by libpq's rules, which are not those of the web.
//! No error quotes the URI, since any part of a miswritten one can be the password.

use std::collections::BTreeMap;

use outbox_crds::{Problem, Reason};
use percent_encoding::percent_decode_str;

pub(super) type Keywords = BTreeMap<String, String>;

pub(super) fn invalid(why: impl AsRef<str>) -> Problem {
    Problem::new(Reason::InvalidUri, format!("postgres.uri {}", why.as_ref()))
}

pub fn parse(uri: &str) -> Result<Keywords, Problem> {
    let uri = uri.trim();
    let rest = (uri.strip_prefix("postgresql://").or_else(|| uri.strip_prefix("postgres://")))
        .ok_or_else(|| invalid("does not start with postgresql://"))?;
    let (credentials, rest) = match rest.split_once('@') {
        Some((credentials, rest)) if !credentials.contains('/') => (credentials, rest),
        _ => ("", rest),
    };
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    if rest.contains('@') {
        return Err(invalid("has an @ or a / that is not percent-encoded"));
    }
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) =
        servers.split(',').map(host_and_port).collect::<Result<_, _>>()?;

    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", dbname),
    ];
    let mut keywords = Keywords::new();
    for (keyword, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
        keywords.insert(keyword.into(), decode(value)?);
    }
    for pair in query.split_terminator('&') {
        let (keyword, value) =
            pair.split_once('=').ok_or_else(|| invalid("has a parameter with no ="))?;
        match (decode(keyword)?, decode(value)?) {
            (keyword, value) if keyword == "ssl" && value == "true" => {
                keywords.insert("sslmode".into(), "require".into())
            }
            (keyword, value) => keywords.insert(keyword, value),
        };
    }
    Ok(keywords)
}

/// Splits `host`, `host:port`, `[v6]` or `[v6]:port`. A port left out is empty.
pub(super) fn host_and_port(server: &str) -> Result<(&str, &str), Problem> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    bracketed
        .split_once(']')
        .and_then(|(host, rest)| {
            Some((host, if rest.is_empty() { rest } else { rest.strip_prefix(':')? }))
        })
        .ok_or_else(|| invalid("has a malformed IPv6 address"))
}

fn decode(text: &str) -> Result<String, Problem> {
    let escaped = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_decode_str(text).decode_utf8().ok();
    decoded
        .filter(|decoded| text.split('%').skip(1).all(escaped) && !decoded.contains('\0'))
        .map(String::from)
        .ok_or_else(|| invalid("has a % that starts no valid escape; write % itself as %25"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flat(uri: &str) -> String {
        let pairs: Vec<_> = parse(uri).unwrap().iter().map(|(k, v)| format!("{k}={v}")).collect();
        pairs.join(" ")
    }

    #[test]
    fn splits_as_libpq_does() {
        for (uri, keywords) in [
            ("postgres://", ""),
            (
                "postgresql://u:p%40:?#w@h:1/d%20b\n",
                "dbname=d b host=h password=p@:?#w port=1 user=u",
            ),
            ("postgresql://a,[::1]:2,c:3/d", "dbname=d host=a,::1,c port=,2,3"),
            ("postgresql://h/d?user=me@srv", "dbname=d host=h user=me@srv"),
            ("postgresql://h:5?port=6&ssl=true", "host=h port=6 sslmode=require"),
            (
                "postgresql://%2Frun%2Fpg/d?options=-c%20a=b+c",
                "dbname=d host=/run/pg options=-c a=b+c",
            ),
        ] {
            assert_eq!(flat(uri), keywords);
        }
    }

    #[test]
    fn an_error_names_the_cause_and_never_the_password() {
        for (uri, cause) in [
            ("jdbc:postgresql://h/d?password=hunter2", "does not start"),
            ("postgresql://u:12/hunter2@h/d", "not percent-encoded"),
            ("postgresql://u:a@hunter2@h/d", "not percent-encoded"),
            ("postgresql://u:hunter2%@h/d", "%25"),
            ("postgresql://u:hunter2%00@h/d", "%25"),
            ("postgresql://[::1/d", "IPv6"),
            ("postgresql://h/d?password=a&hunter2", "no ="),
        ] {
            let message = parse(uri).unwrap_err().message();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
