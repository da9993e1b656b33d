//! PostgreSQL's URI. Whatever is percent-encoded in one comes back as it was, and no error shows the password.

use std::{cell::RefCell, collections::BTreeMap};

use outbox_crds::{Pipeline, Secrets, manifest};
use outbox_wire::{Access, ConnectOptions, uri};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{Parser, texts, uncounted};

pub const PARSER: Parser =
    Parser { name: "uris", examples, read, memory: |input| (16 << 10) + 128 * input.len() };

thread_local! {
    static PIPELINE: RefCell<Pipeline> = uncounted(|| {
        let text = "{apiVersion: outbox-operator.io/v1, kind: OutboxPipeline, metadata: {name: p}, spec: {
            postgres: {uri: {value: x}}, kafka: {bootstrapServers: {value: k}}, outbox: {table: t}}}";
        Pipeline::new(&manifest::parse(text).unwrap()).unwrap().into()
    });
}

fn examples() -> Vec<Vec<u8>> {
    texts(&[
        "postgresql://u%40x:p%3A@h:1/d%20b",
        "postgres://u@a,[::1]:2,c:3/d?ssl=true&connect_timeout=10&options=-c%20a=b",
        "postgresql:///d?user=u&host=a,b&hostaddr=,::1&port=7&target_session_attrs=primary",
        "postgresql://u@h?require_auth=!none,!md5&channel_binding=require&sslmode=disable",
    ])
}

fn read(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    what_is_encoded_comes_back(&text);
    // This settles what to connect to, and connects to nothing.
    PIPELINE.with_borrow_mut(|pipeline| {
        pipeline.spec.postgres.uri.value = Some(text.to_string());
        let _ = ConnectOptions::new(
            &pipeline.spec.postgres,
            &Secrets::default(),
            Access::Restricted,
            "p",
        );
    });
    let with_password = text.replacen("://", "://u:hunter2", 1);
    if let Err(problem) = uri::parse(&with_password) {
        assert!(!problem.message().contains("hunter2"), "{problem}");
    }
    uri::parse(&text).is_ok()
}

fn what_is_encoded_comes_back(text: &str) {
    let encoded = utf8_percent_encode(text, NON_ALPHANUMERIC);
    let parsed =
        uri::parse(&format!("postgresql://{encoded}:{encoded}@h/{encoded}?options={encoded}"));
    if text.contains('\0') {
        assert!(parsed.is_err(), "a NUL would end a parameter of the login, and start another");
    } else if !text.is_empty() {
        let given = ["user", "password", "dbname", "options"].map(|keyword| (keyword, text));
        let all = given.into_iter().chain([("host", "h")]);
        assert_eq!(parsed, Ok(BTreeMap::from_iter(all.map(|(key, it)| (key.into(), it.into())))));
    }
}
