//! What a file seems to be, to tell someone whose file has no connector that can be read.

use std::sync::LazyLock;

use regex::RegexSet;

pub const TERRAFORM: &str = "Terraform, whose values only Terraform can work out";
pub const COMPOSE: &str = "a Compose file; if it mounts the connector's file, import that one";
pub const KUBERNETES: &str =
    "Kubernetes objects; if another file has the connector's JSON, import that one";
pub const SERVER_RESOURCE: &str =
    "a DebeziumServer resource; import the ConfigMap with its application.properties";

/// The first that matches counts.
const SIGNS: [(&str, &str); 7] = [
    (r"(?m)^```", "Markdown"),
    (
        r#"(?m)^\s*(resource|module|variable|provider)\s+"[\w-]+".*\{|^\s*"connector\.class"\s*=\s"#,
        TERRAFORM,
    ),
    (
        r"\{\{-?\s*(\.(Values|Release|Chart)|include )",
        "a Helm template; import what helm template prints",
    ),
    (
        r"(?m)^(POST|PUT|GET)\s+(http|/|\{\{)",
        "an .http file; if it sends another file, import that one",
    ),
    (r"(?m)^(package|using|namespace|import|from)\s+[\w{*(\x22]", "a program's source code"),
    (
        r"(?m)\A#!/|^\s*(curl|wget|http|Invoke-\w+)\s+[^\s=:]",
        "a script; if it sends another file, import that one",
    ),
    (r"\A\s*<[?\w]", "XML or HTML"),
];

static PATTERNS: LazyLock<RegexSet> =
    LazyLock::new(|| RegexSet::new(SIGNS.map(|(sign, _)| sign)).expect("they are constants"));

pub fn guess(text: &str) -> Option<&'static str> {
    PATTERNS.matches(text).iter().next().map(|index| SIGNS[index].1)
}
