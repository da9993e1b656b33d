//! Placeholders and references.

use super::*;

#[test]
fn references_become_secrets_and_are_never_followed() {
    let outcome = with(
        json!({
            "database.hostname": "${env:HOST}",
            "database.user": "${secrets:shop/db:user}",
            "database.password": "${file:/opt/db.properties:password}",
            "database.sslmode": "verify-full",
            "database.sslrootcert": "/opt/ca.crt",
        }),
        "-n other",
    );
    let postgres = &outcome.spec()["postgres"];
    let provided = |key| json!({"secretKeyRef": {"name": "orders-outbox-provided", "key": key}});
    assert_eq!(outcome.documents.len(), 1);
    assert_eq!(
        [&postgres["uri"], &postgres["password"]],
        [&provided("uri"), &provided("password")]
    );
    assert_eq!(postgres["username"], json!({"secretKeyRef": {"name": "db", "key": "user"}}));
    assert_eq!(postgres["tls"]["ca"][0]["key"], "postgres-ca.crt");
    outcome.says(Disposition::Check, "database.user", "copy the Secret db from shop to other");
    outcome.says(Disposition::Check, "postgres.uri", "postgresql://${env:HOST}:6543/");
    outcome.says(
        Disposition::Check,
        "a Secret to make",
        "-n other --from-file=postgres-ca.crt=FILE",
    );
}

#[test]
fn a_variable_is_asked_for_and_its_default_is_not_shown() {
    for password in [
        "${DB_PASSWORD:-hunter2}",
        "${DB_PASSWORD:hunter2}",
        "${env:DB_PASSWORD:-hunter2}",
        "${secrets:db:-hunter2}",
        "${DB_PASSWORD}",
        "${secretsmanager:prod/db:password}",
        "${secretManager:db:password}",
    ] {
        let outcome =
            with(json!({"database.password": password, "database.dbname": "${DB:-hunter2}"}), "");
        let source = &outcome.spec()["postgres"]["password"]["secretKeyRef"];
        assert_eq!(source["name"], "orders-outbox-provided", "{password}");
    }
}

const REPLACEMENT: &str = "transforms.outbox.route.topic.replacement";

#[test]
fn a_placeholder_in_any_form_is_filled_or_refused_by_name() {
    for form in [
        "${X_Y}",
        "${X_Y:-hunter2}",
        "${X_Y:hunter2}",
        "${env:X_Y}",
        "$X_Y",
        "$(X_Y)",
        "{{X_Y}}",
        "{{ X_Y | lower }}",
        "${{X_Y}}",
        "#{X_Y}",
        "<X_Y>",
        "__X_Y__",
        "%X_Y%",
    ] {
        for key in ["publication.name", REPLACEMENT] {
            let patch = json!({key: format!("a.{form}.b")});
            let refused = with(patch.clone(), "");
            refused.says(Disposition::Refused, key, "--var X_Y=VALUE");
            assert_eq!(refused.report.dispositions(key).count(), 1, "{}", refused.report);
            let filled = with(patch, "--var X_Y=z");
            assert_eq!(filled.spec(), with(json!({key: "a.z.b"}), "").spec(), "{form}");
        }
    }
}

#[test]
fn no_setting_carries_a_placeholder_into_the_pipeline() {
    let more = json!({
        "slot.name": "", "slot.drop.on.stop": "", "snapshot.mode": "", "schema.exclude.list": "",
        "topic.creation.default.cleanup.policy": "", "producer.override.client.id": "",
        "transforms.outbox.route.by.field": "", "errors.tolerance": "", "database.sslmode": "",
    });
    let keys = config(more);
    let apart = ["name", "database.password", "tombstones.on.delete"];
    for key in keys.as_object().unwrap().keys().filter(|key| !apart.contains(&key.as_str())) {
        with(json!({key: "x${X}"}), "").says(Disposition::Refused, key, "--var X=VALUE");
    }
    let named = json!({"name": "${X}-outbox"});
    with(named.clone(), "").says(Disposition::Refused, "the name", "--var X=VALUE, or --name");
    assert_eq!(with(named, "--var X=a").documents[0]["metadata"]["name"], "a-outbox");
    let older = json!({"table.include.list": null, "table.whitelist": "${X}.outbox"});
    with(older, "").says(Disposition::Refused, "table.include.list", "--var X=VALUE");
}

#[test]
fn one_in_a_setting_with_no_effect_does_no_harm() {
    let patch = json!({"heartbeat.interval.ms": "${X}", "value.converter.schemas.enable": "${Y}"});
    let outcome = with(patch, "--var Z=1");
    assert_eq!(outcome.spec(), with(json!({}), "").spec());
    outcome.says(Disposition::Check, "--var Z", "no setting has");
}

#[test]
fn a_group_is_no_placeholder_however_it_is_escaped() {
    let regex = "(?<kind>.*)-(?<routedByValue>.*)";
    for written in ["${kind}.$(routedByValue).$1", "$${kind}.$$(routedByValue).$$1"] {
        let patch = json!({"transforms.outbox.route.topic.regex": regex, REPLACEMENT: written});
        let outcome = with(patch, "");
        assert_eq!(
            outcome.spec()["record"]["debezium"][REPLACEMENT],
            "${kind}.$(routedByValue).$1"
        );
    }
}

#[test]
fn a_password_keeps_its_signs_unless_it_is_a_placeholder() {
    for password in ["pa$WORD", "$hunter2", "a<b>c%DE%", "$(hunter2)"] {
        let outcome = with(json!({"database.password": password}), "");
        assert_eq!(outcome.documents[1]["stringData"]["password"], password);
    }
    for password in ["$PASSWORD", "{{password}}", "hunter2${SUFFIX}", "<your password>"] {
        let outcome = with(json!({"database.password": password}), "");
        outcome.says(Disposition::Check, "database.password", "orders-outbox-provided");
        assert_eq!(outcome.documents.len(), 1);
    }
    let filled = with(json!({"database.password": "$PASSWORD"}), "--var PASSWORD=hunter2");
    assert_eq!(filled.documents, with(json!({}), "").documents);

    let login = json!({
        "producer.override.security.protocol": "SASL_SSL",
        "producer.override.sasl.mechanism": "PLAIN",
        "producer.override.sasl.jaas.config": r#"M required username="a-${U}" password="$P";"#,
    });
    let outcome = with(login, "");
    for part in ["username", "password"] {
        let source = &outcome.spec()["kafka"]["sasl"][part]["secretKeyRef"];
        assert_eq!(source["name"], "orders-outbox-provided");
    }
}
