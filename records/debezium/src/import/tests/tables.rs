//! Tables and logical messages.

use super::*;

const DECODER: &str =
    "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent";

#[test]
fn the_outbox_is_told_from_heartbeat_and_signal_tables() {
    for (list, key, value, left_out) in [
        (r"^app\.Log$, app.tick", "heartbeat.action.query", "UPDATE tick SET n = 1", "app.tick"),
        (r"app[.](Log|asks)", "signal.data.collection", "app.asks", "app.asks"),
        (r"app.pulse,\Qapp.Log\E", "heartbeat.interval.ms", "1", "app.pulse"),
    ] {
        let outcome = with(json!({"table.include.list": list, key: value}), "");
        assert_eq!(outcome.spec()["outbox"]["table"], "app.Log");
        outcome.says(Disposition::Check, "table.include.list", &format!("{left_out} is left out"));
        outcome.says(Disposition::Check, "table.include.list", "--table app.log");
    }
    let beating = with(json!({"heartbeat.action.query": "INSERT INTO outbox VALUES (1)"}), "");
    beating.says(Disposition::Check, "heartbeat.action.query", "those events stop");
    let chosen = with(json!({"table.include.list": "public.a,public.b"}), "--table a");
    chosen.says(Disposition::Check, "table.include.list", "public.b is left out");
    with(json!({"table.include.list": null}), "").says(
        Disposition::Refused,
        "table.include.list",
        "--table",
    );
}

#[test]
fn several_tables_or_a_pattern_make_one_pipeline() {
    for (list, tables, is_wider) in [
        ("public.outbox_.*", json!(["public.outbox_*"]), false),
        (
            "public.(orders|invoices)_outbox",
            json!(["public.invoices_outbox", "public.orders_outbox"]),
            false,
        ),
        (r"tenant_.+\.outbox,public.debezium_heartbeat", json!(["tenant_*.outbox"]), false),
        (r"shard_[ab]\.outbox", json!(["shard_a.outbox", "shard_b.outbox"]), false),
        (".*outbox", json!(["*.*outbox"]), false),
        (r"tenant_\d+\.outbox", json!(["tenant_*.outbox"]), true),
    ] {
        let outcome = with(json!({"table.include.list": list}), "");
        assert_eq!(outcome.spec()["outbox"]["tables"], tables, "{list}");
        assert_eq!(outcome.spec()["postgres"], with(json!({}), "").spec()["postgres"]);
        if is_wider {
            outcome.says(Disposition::Check, "table.include.list", "becomes tenant_*.outbox");
        }
    }
    let filtered = |key: &str, flags| {
        with(json!({"table.include.list": r".*\.outbox", key: "tenant_.*"}), flags)
    };
    assert_eq!(
        filtered("schema.include.list", "").spec()["outbox"]["tables"],
        json!(["tenant_*.outbox"])
    );
    filtered("schema.exclude.list", "").says(
        Disposition::Refused,
        "schema.exclude.list",
        "--table",
    );
    let chosen = filtered("schema.exclude.list", "--table a.outbox --table b.outbox");
    assert_eq!(chosen.spec()["outbox"]["tables"], json!(["a.outbox", "b.outbox"]));
    chosen.says(Disposition::Check, "table.include.list", "is left out");
}

#[test]
fn logical_messages_keep_their_prefixes() {
    let decoding = |list: Value| {
        json!({
            "transforms": "decode,outbox",
            "transforms.decode.type": DECODER,
            "message.prefix.include.list": list,
        })
    };
    for (list, prefixes) in [
        (Value::Null, json!(["*"])),
        (json!("a,b"), json!(["a", "b"])),
        (json!("out.*"), json!(["out*"])),
    ] {
        assert_eq!(with(decoding(list.clone()), "").spec()["outbox"]["messagePrefixes"], prefixes);
        assert_eq!(
            with(decoding(list), "--message-prefix a").spec()["outbox"]["messagePrefix"],
            "a"
        );
    }
    let mut all_but_one = decoding(Value::Null);
    all_but_one["message.prefix.exclude.list"] = json!("audit");
    with(all_but_one, "").says(
        Disposition::Refused,
        "message.prefix.exclude.list",
        "--message-prefix",
    );
    let mut alone = decoding(json!("outbox"));
    alone["table.include.list"] = Value::Null;
    assert_eq!(with(alone, "").spec()["outbox"], json!({"messagePrefix": "outbox"}));
}

#[test]
fn an_outbox_that_the_heartbeat_writes_to_is_still_an_outbox() {
    let beating = |list: &str, table: &str| {
        let query = format!("INSERT INTO {table} VALUES (1)");
        with(json!({"table.include.list": list, "heartbeat.action.query": query}), "")
    };
    let two = beating("public.orders_outbox,public.billing_outbox", "orders_outbox");
    assert_eq!(
        two.spec()["outbox"]["tables"],
        json!(["public.billing_outbox", "public.orders_outbox"])
    );
    for (other, written) in
        [("debezium_signal", "outbox"), ("outbox_heartbeat", "outbox_heartbeat")]
    {
        let outcome = beating(&format!("public.outbox,public.{other}"), written);
        assert_eq!(outcome.spec()["outbox"]["table"], "public.outbox");
    }
    beating("public.events,public.debezium_signal", "events").says(
        Disposition::Refused,
        "table.include.list",
        "--table",
    );
}

#[test]
fn messages_and_a_heartbeat_table_make_a_pipeline_with_no_table() {
    let patch = json!({
        "transforms": "decode,outbox",
        "transforms.decode.type": DECODER,
        "table.include.list": "public.heartbeat",
    });
    assert_eq!(with(patch, "").spec()["outbox"], json!({"messagePrefixes": ["*"]}));
}

#[test]
fn a_partitioned_outbox_is_given_the_sql_for_its_publication() {
    let key = "publish.via.partition.root";
    let sql = r#"ALTER PUBLICATION "Orders" SET (publish_via_partition_root = true);"#;
    with(json!({key: true, "publication.name": "Orders"}), "").says(Disposition::Check, key, sql);
}
