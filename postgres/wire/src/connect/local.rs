//! What libpq takes from the machine that it runs on. Only a relay outside Kubernetes may do the same.

use std::{env, fs};

use outbox_crds::{Problem, Secret};

use super::uri::{Keywords, invalid};

const VARIABLES: [(&str, &str); 20] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("user", "USER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("require_auth", "PGREQUIREAUTH"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcrl", "PGSSLCRL"),
    ("sslsni", "PGSSLSNI"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
];

/// Fills in what the URI left out.
pub(super) fn add_environment(keywords: &mut Keywords) {
    for (keyword, variable) in VARIABLES {
        if let Ok(value) = env::var(variable) {
            keywords.entry(keyword.into()).or_insert(value);
        }
    }
}

pub(super) fn read(keyword: &str, path: &str) -> Result<String, Problem> {
    fs::read_to_string(path).map_err(|error| {
        invalid(format!("has {keyword}={path}, which cannot be read: {error}"))
            .with_remedy("Correct the path or the file's permissions.")
    })
}

/// `~/.pgpass`, which need not exist.
pub(super) fn default_password_file() -> Option<String> {
    fs::read_to_string(env::home_dir()?.join(".pgpass")).ok()
}

/// The first line of a password file that matches host, port, database and user.
pub(super) fn password(file: &str, wanted: [&str; 4]) -> Option<Secret> {
    file.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let mut fields = vec![String::new()];
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            match c {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.push(chars.next().unwrap_or(c)),
                c => fields.last_mut()?.push(c),
            }
        }
        let matches = fields.iter().zip(wanted).all(|(field, want)| field == "*" || field == want);
        fields.get(4).filter(|_| matches).map(Secret::new)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_of_a_password_file_wins() {
        let file =
            "# h:*:*:*:no\r\nother:*:*:*:no\r\nh:5432\r\nh:*:*:app:a\\:b\\\\\r\n*:*:*:*:late\r\n";
        assert_eq!(password(file, ["h", "5432", "d", "app"]).unwrap().expose(), "a:b\\");
        assert_eq!(password("h:1:d:u:p", ["h", "2", "d", "u"]), None);
    }
}
