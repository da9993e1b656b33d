//! A connector inside a script, an `.http` file or a Kubernetes object.

use super::*;

const FLAGS: &str = "--bootstrap-servers kafka:9092";

fn body(patch: Value) -> String {
    format!("{:#}", json!({"name": "orders-outbox", "config": config(patch)}))
}

/// As it is written where the shell expands.
fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('$', r"\$")
}

fn import_text(file: &str, flags: &str) -> Outcome {
    read(file.as_bytes(), None, &format!("{FLAGS} {flags}")).expect(file)
}

#[test]
fn it_is_found_wherever_it_is_kept() {
    let (json, map) = (body(json!({})), format!("{:#}", config(json!({"name": null}))));
    let in_quotes = escaped(&json).replace('"', "\\\"");
    let old = body(json!({"slot.name": "old"})).replace('\n', "\n# ");
    let curl = format!("curl -X POST \"$URL/connectors\" -d '{json}'\n");
    let job = |script: &str| json!({"kind": "Job", "spec": {"template": {"spec": {"containers": [{"args": ["-c", script]}]}}}});
    let applied = json!({"annotations": {"last-applied": json!({"data": old}).to_string()}});
    let expected = with(json!({}), "").documents;
    for form in [
        format!("#!/bin/sh\n# Don't run it twice.\nURL=http://connect\n# curl -d '{old}'\n{curl}"),
        format!("URL=x\necho '{{\"ready\": 1}}'\nANSWER=\"$({curl})\"\n{curl}"),
        format!("register() {{\n  \"$WAIT\"\n  {curl}}}"),
        format!("curl -d \"{in_quotes}\" connect/connectors"),
        format!("sh -c \"curl -d '{in_quotes}' connect/connectors\""),
        format!("cat <<'END' | curl -d @- \\\n  connect/connectors\n{json}\nEND\n"),
        format!("curl -d @- connect/connectors <<-EOF\n\t{}\n\tEOF\necho", escaped(&json)),
        format!("curl -X PUT -d '{map}' \\\n connect/connectors/orders-outbox/config"),
        format!(
            "@host = x\n\n### It's new\nPUT {{{{host}}}}/connectors/orders-outbox/config\n\n{map}\n\n###"
        ),
        format!("$body = @\"\n{}\n\"@\nInvoke-RestMethod -Body $body", json.replace('$', "`$")),
        format!("# Set-up\n\nHere's how:\n\n```sh\n{curl}```\n"),
        yaml(&json!({"kind": "ConfigMap", "metadata": applied, "data": {"orders.json": json}})),
        yaml(&job(&curl)),
        yaml(&json!({"kind": "Template", "objects": [{"kind": "Service"}, job(&curl)]})),
        yaml(&json!({"services": {"init": {"command": curl.replace('$', "$$")}}})),
    ] {
        for form in [format!("\u{feff}{}", form.replace('\n', "\r\n")), form] {
            let outcome = import_text(&form, "");
            assert_eq!(outcome.documents, expected, "{form}\n{}", outcome.report);
            outcome.says(Disposition::Check, "the file", "nothing was run");
        }
    }
    let template = json!({"kind": "Template", "objects": [strimzi("orders-outbox", json!({}))]});
    assert_eq!(import_text(&yaml(&template), "").spec(), &expected[0]["spec"]);
}

#[test]
fn what_the_shell_would_fill_in_is_a_placeholder() {
    let json = body(json!({}));
    let here = |text: String| format!("curl -d @- connect <<EOF\n{text}\nEOF\n");
    let expected = with(json!({}), "").documents;
    for script in [
        format!("curl -d '{}'", json.replace("db.shop", "'\"$host\"'").replace("6543", "'$PORT'")),
        here(escaped(&json).replace("db.shop", "${host:-hunter2}").replace("6543", "$PORT")),
        json.replace("db.shop", "{{host}}").replace("6543", "${PORT}"),
    ] {
        let refused = import_text(&script, "");
        refused.says(Disposition::Refused, "database.hostname", "--var host=VALUE");
        refused.says(Disposition::Refused, "database.port", "--var PORT=VALUE");
        assert_eq!(import_text(&script, "--var host=db.shop --var PORT=6543").documents, expected);
    }
    for command in ["$(echo \"$(echo hunter2)\")", "`echo hunter2`"] {
        let outcome = import_text(&here(escaped(&json).replace("my shop", command)), "");
        outcome.says(Disposition::Refused, "database.dbname", "a command");
    }
    import_text(&here(json.replace('\\', r"\\")), "").says(
        Disposition::Refused,
        "transforms.outbox.route.topic.replacement",
        "See what the running connector has",
    );
}

#[test]
fn one_of_several_is_chosen_by_name_or_place_and_a_broken_one_is_named() {
    let post = |slot: &str| format!("curl -d '{}'\n", body(json!({"slot.name": slot})));
    let two = post("a") + &post("b");
    assert!(failure(&two, "").contains("--connector 1"));
    assert_eq!(import_text(&two, "--connector 2").spec()["postgres"]["slot"], "b");

    let broken = post("b").replace("\"b\"", "hunter2");
    assert!(failure(&broken, "").contains("it is not JSON"));
    import_text(&(broken + &post("a")), "").says(Disposition::Check, "the file", "was not read");

    let many = "curl -d '{\"connector.class\": \"x\"}'\n";
    assert!(read(many.repeat(1024).as_bytes(), None, "").is_ok());
    assert!(failure(&many.repeat(1025), "").contains("more than 1024"));
}

#[test]
fn a_worker_in_the_same_file_runs_it() {
    let script = format!("curl -d '{}'", body(json!({"key.converter": null})).replace('$', "$$"));
    let environment =
        json!({"CONNECT_BOOTSTRAP_SERVERS": "kafka:9092", "CONNECT_KEY_CONVERTER": STRING});
    let services = json!({"connect": {"environment": environment}, "init": {"command": script}});
    let outcome = read(yaml(&json!({"services": services})).as_bytes(), None, "").unwrap();
    assert_eq!(outcome.documents, with(json!({}), "").documents);
}

#[test]
fn any_other_form_is_named_with_the_way_to_the_json() {
    for (text, form) in [
        (
            "resource \"kafka-connect_connector\" \"a\" {\n  config = {\n    \"connector.class\" = \"hunter2\"\n  }\n}",
            "Terraform",
        ),
        (
            "kind: KafkaConnector\nspec:\n  config:\n{{- toYaml .Values.a }}\n    b: {{ .Values.b }}",
            "Helm",
        ),
        (
            "package shop;\nclass A { void a() { b.with(\"connector.class\", \"hunter2\"); } }",
            "source code",
        ),
        ("URL=http://connect\ncurl -d @orders.json $URL", "a script"),
        ("POST http://connect/connectors\n\n< orders.json", ".http"),
        ("services:\n  a:\n    labels: {a.b: c}", "Compose"),
        ("kind: Job", "Kubernetes"),
        ("kind: DebeziumServer", "application.properties"),
        ("a: [", "not YAML"),
    ] {
        let error = failure(text, "");
        assert!(error.contains(form) && error.contains("/connectors/NAME |"), "{error}");
    }
}
