//! The schemas that `JsonConverter` writes for columns.

use super::{java, time::Unit};
use crate::mapping::{DecimalMode, Kind, Modes};

/// A schema without its closing brace, since a default or a field's name may follow.
pub fn of_column(kind: &Kind, optional: bool, labels: &str, modes: &Modes) -> String {
    let plain = |kind: &str| format!(r#"{{"type":"{kind}","optional":{optional}"#);
    let named = |kind: &str, name: &str| format!(r#"{},"name":"{name}","version":1"#, plain(kind));
    let temporal = |what: &str| {
        let (narrow, ours) =
            (if what == "Timestamp" { "int64" } else { "int32" }, "io.debezium.time");
        match Unit::of(kind, modes.time) {
            Unit::Connect => named(narrow, &format!("org.apache.kafka.connect.data.{what}")),
            Unit::Iso => named("string", &format!("{ours}.Iso{what}")),
            Unit::Days | Unit::Millis => named(narrow, &format!("{ours}.{what}")),
            Unit::Micros => named("int64", &format!("{ours}.Micro{what}")),
            Unit::Nanos => named("int64", &format!("{ours}.Nano{what}")),
        }
    };
    match kind {
        Kind::Bool => plain("boolean"),
        Kind::Integer(bits) => plain(&format!("int{bits}")),
        Kind::Float(32) => plain("float"),
        Kind::Float(_) => plain("double"),
        Kind::Decimal(digits) => match (modes.decimal, digits) {
            (DecimalMode::Double, _) => plain("double"),
            (DecimalMode::String, _) => plain("string"),
            (DecimalMode::Precise, Some((precision, scale))) => format!(
                r#"{},"parameters":{{"scale":"{scale}","connect.decimal.precision":"{precision}"}}"#,
                named("bytes", "org.apache.kafka.connect.data.Decimal")
            ),
            (DecimalMode::Precise, None) => format!(
                concat!(
                    r#"{{"type":"struct","fields":[{{"type":"int32","optional":false,"field":"scale"}},"#,
                    r#"{{"type":"bytes","optional":false,"field":"value"}}],"optional":{},"#,
                    r#""name":"io.debezium.data.VariableScaleDecimal","version":1,"#,
                    r#""doc":"Variable scaled decimal""#
                ),
                optional
            ),
        },
        Kind::Json => named("string", "io.debezium.data.Json"),
        Kind::Uuid => named("string", "io.debezium.data.Uuid"),
        Kind::Xml => named("string", "io.debezium.data.Xml"),
        Kind::Ltree => named("string", "io.debezium.data.Ltree"),
        Kind::Enum => {
            let mut allowed = Vec::new();
            java::json_string(labels, &mut allowed);
            let (head, allowed) =
                (named("string", "io.debezium.data.Enum"), String::from_utf8_lossy(&allowed));
            format!(r#"{head},"parameters":{{"allowed":{allowed}}}"#)
        }
        Kind::Bytes if kind.is_raw(modes) => plain("bytes"),
        Kind::Text | Kind::Bytes | Kind::Member => plain("string"),
        Kind::Date => temporal("Date"),
        Kind::Time(_) => temporal("Time"),
        Kind::Timestamp(_) => temporal("Timestamp"),
        Kind::ZonedTimestamp(_) => named("string", "io.debezium.time.ZonedTimestamp"),
        Kind::ZonedTime => named("string", "io.debezium.time.ZonedTime"),
        Kind::Interval if modes.interval_as_text => named("string", "io.debezium.time.Interval"),
        Kind::Interval => named("int64", "io.debezium.time.MicroDuration"),
        Kind::Array(item) => {
            let items = of_column(item, **item != Kind::Enum, labels, modes);
            format!(r#"{{"type":"array","items":{items}}},"optional":{optional}"#)
        }
    }
}

/// `schema.name.adjustment.mode=avro`.
pub fn avro_name(name: &str) -> String {
    let is_kept = |it: &char| it.is_ascii_alphanumeric() || *it == '.';
    let adjust = |unit: u16| char::from_u32(unit.into()).filter(is_kept).unwrap_or('_');
    let start = name.starts_with(|first: char| first.is_ascii_digit()).then_some('_');
    start.into_iter().chain(name.encode_utf16().map(adjust)).collect()
}
