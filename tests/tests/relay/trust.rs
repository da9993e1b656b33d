//! A pipeline's author gets the Secrets of the namespace and nothing more. `--no-provision` puts the relay
//! under the same limits as the operator.

use std::{fs, io::ErrorKind, os::unix::net::UnixListener};

use anyhow::Result;
use outbox_crds::Reason;
use outbox_tests::*;
use serde_json::json;

use crate::{secured::secret, stage::*};

#[tokio::test]
async fn no_field_names_another_namespace_a_file_a_library_a_command_or_an_image() -> Result<()> {
    let (unused, scratch) = (Port::reserve()?, Scratch::new("trust")?);
    let address = unused.address().to_string();
    let file = scratch.write("file", "")?.display().to_string();
    let password = |source| json!({"postgres": {"password": source}});
    let producer = |key: &str| json!({"kafka": {"producer": {key: file}}});
    let endpoint = |url: String| {
        let oauth = json!({"tokenEndpoint": url, "clientId": {"value": "a"}, "clientSecret": secret("a", "b")});
        json!({"kafka": {"sasl": {"mechanism": "OAUTHBEARER", "oauth": oauth}}})
    };
    let elsewhere = json!({"secretKeyRef": {"namespace": "other", "name": "a", "key": "b"}});
    for (patch, cause) in [
        (password(elsewhere), "secretKeyRef.namespace"),
        (password(secret("..", "pipeline.yaml")), "only letters"),
        (password(secret("shop-app", &file)), "only letters"),
        (producer("ssl.ca.location"), "unknown field"),
        (producer("plugin.library.paths"), "unknown field"),
        (producer("sasl.kerberos.kinit.cmd"), "unknown field"),
        (producer("acks"), "unknown field"),
        (producer("queue.buffering.max.kbytes"), "unknown field"),
        (json!({"kafka": {"producer": {"linger.ms": 5000}}}), "from 0 to 500"),
        (json!({"kafka": {"sasl": {"mechanism": "GSSAPI"}}}), "unknown variant"),
        (endpoint(format!("file://{file}")), "https or http URL"),
        (endpoint(format!("https://a:s3cret@{address}/")), "no user or password"),
        (json!({"relay": {"image": "other"}}), "unknown field spec.relay.image"),
    ] {
        let manifest = Manifest::new(&Postgres::uri_at(&[unused.address()]), &address).spec(patch);
        let Finished { status, stdout, .. } = Relay::check(&manifest).await?;
        assert!(!status.success() && !stdout.contains("s3cret"), "{stdout}");
        assert_names(&stdout, "InvalidSpec");
        assert_names(&stdout, cause);
    }
    Ok(())
}

#[tokio::test]
async fn a_uri_borrows_no_file_socket_environment_or_identity_of_the_process() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let home = Scratch::new("home")?;
    let passwords = home.write(".pgpass", format!("*:*:*:*:{}", Postgres::PASSWORD))?;
    let socket = UnixListener::bind(home.join(".s.PGSQL.5432"))?;
    socket.set_nonblocking(true)?;
    let address = stage.postgres.address();
    stage.set_uri(&format!("postgresql://app@{address}/app"));
    let relay = Relay::start_with(&stage.manifest, |command| {
        command.arg("--no-provision").env("HOME", home.path()).env("PGPASSFILE", &passwords);
        command.env("PGPASSWORD", Postgres::PASSWORD).env("PGUSER", "app").env("USER", "app")
    })?;
    assert_names(&relay.stopped_by(Reason::AuthenticationFailed).await?, "none is given");

    for (uri, cause) in [
        (format!("{address}/app"), "names no user"),
        (format!("app@{address}/app?passfile={}", passwords.display()), "names a file in passfile"),
        (format!("app@/app?host={}", home.path().display()), "Unix socket"),
    ] {
        relay.set_secret("shop-app", "uri", &format!("postgresql://{uri}"))?;
        relay.logged(cause).await?;
        relay.stopped_by(Reason::InvalidUri).await?;
    }
    assert_eq!(socket.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    Ok(())
}

#[tokio::test]
async fn names_and_values_stay_text_in_sql() -> Result<()> {
    let mut stage = Stage::new(NEWEST_POSTGRES, Table::Created).await?;
    let odd = |name| format!(r#"{name}"'; SELECT 1/0; --\"#);
    let quoted = |name| format!("\"{}\"", odd(name).replace('"', "\"\""));
    let role =
        format!("CREATE ROLE {} LOGIN REPLICATION PASSWORD '{}'", quoted("r"), Postgres::PASSWORD);
    stage.postgres.execute(&role).await?;
    stage.outbox.table = quoted("t");
    stage.secret("owner", &[("password", Postgres::PASSWORD)]);
    stage.manifest = stage.manifest.patch(json!({
        "metadata": {"name": odd("n")},
        "spec": {
            "postgres": {
                "username": {"value": odd("r")},
                "owner": {"username": {"value": "app"}, "password": secret("owner", "password")},
                "publication": odd("p"),
                "stateSchema": odd("s"),
            },
            "outbox": {"table": quoted("t")},
        },
    }));

    stage.flows(&stage.start()?).await?.exactly_once()?;
    let row = format!("SELECT owner_name FROM {}.pipelines", quoted("s"));
    assert_eq!(stage.postgres.value::<String>(&row).await?, odd("n"));
    Ok(())
}

#[tokio::test]
async fn no_credential_is_in_the_log_the_status_the_row_or_the_arguments() -> Result<()> {
    let (mut stage, broker, _lane) = Stage::secured(Door::SaslTls).await?;
    stage.trust_kafka(&broker.cluster_ca)?;
    stage.log_in_to_kafka("PLAIN", "shop", "wrong-s3cret");
    let Identity { certificate, key } = broker.clients_ca.client("shop")?;
    stage.spec(json!({"kafka": {"tls": {"clientCertificate": {"secretName": "me"}}}}));
    stage.secret("me", &[("tls.crt", &certificate), ("tls.key", &key)]);

    let relay = Relay::start_with(&stage.manifest, |command| command.env("RUST_LOG", "trace"))?;
    let mut shown = relay.stopped_by(Reason::KafkaDenied).await?;
    shown += &relay.get("/status").await?.1;
    shown += &stage.postgres.value::<String>(&row_has("pipelines::text")).await?;
    relay.set_secret("kafka-user", "password", SecuredKafka::PASSWORD)?;
    stage.flows(&relay).await?;
    shown += &fs::read_to_string(format!("/proc/{}/cmdline", relay.process().id()))?;
    shown += &relay.log();

    let key_line = key.lines().nth(1).unwrap();
    assert!(!shown.contains("s3cret") && !shown.contains(key_line));
    Ok(())
}
