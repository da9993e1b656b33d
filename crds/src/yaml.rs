//! Users' YAML, within the limits that docs/internals/limits.md states.

use serde_json::Value;
use serde_saphyr::{Error, alias_limits, budget, options};

pub fn documents(text: &str) -> Result<Vec<Value>, Error> {
    let budget = budget! {
        max_nodes: 250_000,
        max_total_scalar_bytes: 32 << 20,
        max_depth: 64,
        max_documents: 1024,
        // One anchor may well be used a hundred times.
        enforce_alias_anchor_ratio: false,
    };
    // A few lines of aliases can stand for any number of nodes.
    let aliases = alias_limits! { max_total_replayed_events: 20_000 };
    // A snippet could show a Secret from the same file.
    let options = options! { with_snippet: false, budget: budget, alias_limits: aliases };
    serde_saphyr::from_multiple_with_options(text, options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_met_and_then_named() {
        type Shape = fn(usize) -> String;
        let shapes: [(usize, Shape, &str); 5] = [
            (250_000, |nodes| format!("[{}]", "a,".repeat(nodes - 1)), "Nodes"),
            (64, |levels| "[".repeat(levels) + &"]".repeat(levels), "Depth"),
            (1024, |count| "---\na\n".repeat(count), "Documents"),
            (20_000, |uses| format!("[&a a,{}]", "*a,".repeat(uses)), "alias"),
            (32, |mib| format!("[&a {},{}]", "a".repeat(1 << 20), "*a,".repeat(mib - 1)), "Bytes"),
        ];
        for (limit, shape, name) in shapes {
            assert_eq!(documents(&shape(limit)).err().map(|error| error.to_string()), None);
            let refusal = documents(&shape(limit + 1)).map(drop).unwrap_err().to_string();
            assert!(refusal.contains(name), "{refusal}");
        }
    }
}
