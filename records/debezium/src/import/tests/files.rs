//! The forms in which a connector is a whole file.

use super::*;

#[test]
fn every_form_reads_alike_however_it_was_saved() {
    let map = config(json!({}));
    let pretty = |value: &Value| format!("{value:#}");
    let line = |(key, value): (&String, &Value)| {
        let text = value.as_str().map_or(value.to_string(), |text| text.replace('\\', r"\\"));
        format!("{key} = \\\n  {text}\n")
    };
    let ours = strimzi("orders-outbox", json!({}));
    let sink = strimzi("sink", json!({"connector.class": "FileStreamSink"}));
    let forms = [
        format!("// ours\n{}", pretty(&map).replacen('{', "{ /* all of it */", 1)),
        format!("# ours\n{}", pretty(&map)),
        pretty(
            &json!({"name": "orders-outbox", "config": config(json!({"name": null})), "tasks": []}),
        ),
        pretty(&json!({"orders-outbox": {"info": {"config": map}, "status": {"type": "source"}}})),
        format!(
            "# ours\n! too\n\n{}",
            String::from_iter(map.as_object().unwrap().iter().map(line))
        ),
        yaml(&map),
        format!("# ours\n---\nkind: Secret\n---\n{}--- # next\n{}---\n", yaml(&sink), yaml(&ours)),
        yaml(&json!({"kind": "List", "items": [sink, ours]})),
    ];
    let expected = with(json!({}), "-n shop").documents;
    for form in forms {
        let windows = format!("\u{feff}{}", form.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [form.as_bytes(), windows.as_bytes(), &utf16] {
            let outcome = read(bytes, None, "-n shop --bootstrap-servers kafka:9092").expect(&form);
            assert_eq!(outcome.documents, expected, "{form}\n{}", outcome.report);
        }
    }
}

#[test]
fn a_file_that_cannot_be_used_says_why_and_shows_no_password() {
    let two = format!("{}---\n{}", yaml(&strimzi("a", json!({}))), yaml(&strimzi("b", json!({}))));
    for (text, cause) in [
        ("", "no connector"),
        ("kind: Secret", "no connector"),
        (r#"{"database.password": "hunter2", "#, "not JSON"),
        ("database.password: hunter2\n  b: [", "not YAML"),
        (r#"{"a.b": "c", "transforms": ["hunter2"]}"#, "transforms is a list"),
        (&two, "a, b; choose one with --connector"),
    ] {
        let error = failure(text, "");
        assert!(error.contains(cause), "{error}");
    }
    let chosen = read(two.as_bytes(), None, "--connector b --bootstrap-servers k:1").unwrap();
    assert_eq!(chosen.documents[0]["metadata"], json!({"name": "b", "namespace": "shop"}));
}

#[test]
fn a_comment_in_properties_has_no_escapes_and_no_continuation() {
    let text = "# from C:\\users\\me\\\r\na.b=one\\\r\n  #two\r\n ! \\u\r\nc.d=3";
    let connector = Contents::parse(text.as_bytes(), true).unwrap().connector(None).unwrap();
    assert_eq!(json!(connector.settings), json!({"a.b": "one#two", "c.d": "3"}));
}
