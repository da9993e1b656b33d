//! The alerts, their tests and their page, and what the chart makes for Prometheus and Grafana.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use outbox_crds::Reason;
use outbox_tests::{Scratch, promtool, tools};
use serde_json::{Value, json};

use crate::{of_kind, output, render};

const RULES: &str = "deploy/monitoring/alerts.yaml";
const TESTS: &str = "tests/fixtures/alerts.yaml";

fn read(path: &str) -> Result<String> {
    Ok(fs::read_to_string(tools::repository().join(path))?)
}

/// The items of the list `inner` of each item of the list `outer`.
fn nested<'a>(value: &'a Value, outer: &str, inner: &str) -> Vec<&'a Value> {
    let items = |list: &'a Value| list.as_array().into_iter().flatten();
    items(&value[outer]).flat_map(|item| items(&item[inner])).collect()
}

async fn rendered_rules(mut values: Value) -> Result<Value> {
    values["enabled"] = true.into();
    let manifests = render(json!({"monitoring": {"prometheusRule": values}})).await?;
    Ok(of_kind(&manifests, "PrometheusRule")?.pop().context("no PrometheusRule")?["spec"].take())
}

#[tokio::test]
async fn the_alerts_pass_their_tests() -> Result<()> {
    let path = |file| tools::repository().join(file).display().to_string();
    promtool(&["check", "rules", "--lint-fatal", &path(RULES)], "").await?;
    promtool(&["test", "rules", &path(TESTS)], "").await.map(drop)
}

#[test]
fn each_alert_is_tested_both_ways_and_has_its_entry() -> Result<()> {
    let rules: Value = serde_saphyr::from_str(&read(RULES)?)?;
    let tests: Value = serde_saphyr::from_str(&read(TESTS)?)?;
    let (cases, page) = (nested(&tests, "tests", "alert_rule_test"), read("docs/alerts.md")?);
    let mut names = Vec::new();
    for rule in nested(&rules, "groups", "rules") {
        let [name, severity, wait] = [&rule["alert"], &rule["labels"]["severity"], &rule["for"]]
            .map(|text| text.as_str().unwrap_or_default());
        for fires in [true, false] {
            let shows = |case: &&Value| {
                case["alertname"] == name && case["exp_alerts"][0].is_object() == fires
            };
            assert!(
                cases.iter().any(shows),
                "{TESTS} has no case of {name} where firing is {fires}"
            );
        }
        let anchor = name.to_lowercase();
        assert_eq!(rule["annotations"]["runbook_url"], format!("docs/alerts.md#{anchor}"));
        let command = format!("kubectl outbox runbook {name}");
        assert_eq!(rule["annotations"]["runbook_command"], command);
        let row = page.lines().find(|line| line.starts_with(&format!("| [{name}](#{anchor}) ")));
        let cells = Vec::from_iter(row.unwrap_or_default().split('|').map(str::trim));
        assert_eq!([cells.get(2), cells.get(4)], [Some(&severity), Some(&wait)], "{name}'s row");
        names.push(name);
    }
    assert_eq!(Vec::from_iter(page.lines().filter_map(|line| line.strip_prefix("## "))), names);
    for case in cases {
        // promtool finds that an alert which does not exist does not fire.
        assert!(names.iter().any(|name| case["alertname"] == *name), "{case}");
    }
    Ok(())
}

#[test]
fn the_reasons_that_alerts_match_and_link_to_exist() -> Result<()> {
    let (rules, page) = (read(RULES)?, read("docs/alerts.md")?);
    let matchers = ["reason=\"", "reason!=\"", "reason=~\""].into_iter();
    let matched = matchers.flat_map(|matcher| rules.split(matcher).skip(1));
    for name in matched.flat_map(|rest| rest.split('"').next()).flat_map(|list| list.split('|')) {
        assert!(Reason::ALL.iter().any(|reason| reason.to_string() == name), "{name}");
    }
    for anchor in page.split("(runbook.md#").skip(1).flat_map(|rest| rest.split(')').next()) {
        let is_it = |reason: &Reason| reason.to_string().to_lowercase() == anchor;
        assert!(Reason::ALL.iter().any(is_it), "{anchor}");
    }
    Ok(())
}

#[tokio::test]
async fn a_released_chart_links_to_the_pages_of_its_own_tag_unless_told_otherwise() -> Result<()> {
    let (scratch, source) = (Scratch::new("chart")?, "charts/outbox-operator");
    let stamped = read(&format!("{source}/Chart.yaml"))? + "sources: [https://git.example/a/b]\n";
    let chart = scratch.write("Chart.yaml", &stamped)?.with_file_name("");
    let parts = ["files", "templates", "values.yaml"];
    let mut copy = Command::new("cp");
    copy.current_dir(tools::repository().join(source)).arg("-R").args(parts).arg(&chart);
    assert!(copy.status()?.success());

    let version = env!("CARGO_PKG_VERSION");
    let own = format!("https://git.example/a/b/blob/v{version}/docs");
    for (given, expected) in [("", own.as_str()), ("https://example.com", "https://example.com")] {
        let set = "--set=monitoring.prometheusRule";
        let values = format!("{set}.enabled=true,monitoring.prometheusRule.docsUrl={given}");
        let manifests = output("helm", &["template", &chart.to_string_lossy(), &values]).await?;
        let rules = of_kind(&manifests, "PrometheusRule")?.pop().context("no PrometheusRule")?;
        assert_eq!(
            nested(&rules["spec"], "groups", "rules")[0]["annotations"]["runbook_url"],
            format!("{expected}/alerts.md#outboxpipelinehalted")
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_chart_holds_the_same_alerts_and_values_change_them() -> Result<()> {
    let plain: Value = serde_saphyr::from_str(&read(RULES)?)?;
    assert_eq!(rendered_rules(json!({})).await?, plain);

    let values = json!({
        "docsUrl": "https://example.com/docs/",
        "alertLabels": {"team": "data"},
        "disabled": ["OutboxEventsDelayed"],
        "overrides": {"OutboxSlotInactive": {"for": "5m", "labels": {"severity": "warning"}}},
    });
    let changed = rendered_rules(values).await?;
    let rules = nested(&changed, "groups", "rules");
    assert_eq!(rules.len() + 1, nested(&plain, "groups", "rules").len());
    assert!(rules.iter().all(|rule| rule["labels"]["team"] == "data"));
    let rule =
        rules.iter().find(|rule| rule["alert"] == "OutboxSlotInactive").context("it is gone")?;
    assert_eq!([&rule["for"], &rule["labels"]["severity"]], ["5m", "warning"]);
    assert_eq!(
        rule["annotations"]["runbook_url"],
        "https://example.com/docs/alerts.md#outboxslotinactive"
    );

    for values in [json!({"disabled": ["Typo"]}), json!({"overrides": {"Typo": {"for": "1m"}}})] {
        let complaint = rendered_rules(values).await.unwrap_err().to_string();
        assert!(complaint.contains("\"Typo\". Use one of: OutboxPipelineHalted"), "{complaint}");
    }
    Ok(())
}

#[tokio::test]
async fn relays_are_scraped_wherever_they_are_served_and_the_dashboard_arrives_whole() -> Result<()>
{
    let monitoring = json!({
        "podMonitor": {"enabled": true, "labels": {"release": "stack"}},
        "dashboard": {"enabled": true},
    });
    for (watched, selector) in [
        (json!([]), json!({"any": true})),
        (json!(["shop", "2024"]), json!({"matchNames": ["shop", "2024"]})),
    ] {
        let manifests =
            render(json!({"watchNamespaces": watched, "monitoring": monitoring})).await?;
        let monitors = of_kind(&manifests, "PodMonitor")?;
        let selectors = monitors.iter().map(|monitor| &monitor["spec"]["namespaceSelector"]);
        assert_eq!(Vec::from_iter(selectors), [&Value::Null, &selector]);
        assert!(monitors.iter().all(|monitor| monitor["metadata"]["labels"]["release"] == "stack"));

        let config_map = of_kind(&manifests, "ConfigMap")?.pop().context("no ConfigMap")?;
        assert_eq!(config_map["metadata"]["labels"]["grafana_dashboard"], "1");
        assert_eq!(
            config_map["data"]["outbox-operator.json"],
            read("deploy/monitoring/dashboard.json")?
        );
    }
    Ok(())
}
