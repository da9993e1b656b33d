//! Kafka Connect's converters, which turn a key, a value or a header into bytes.

use outbox_crds::Problem;

use super::{Properties, refuse};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Converter {
    String,
    Json {
        schemas: bool,
        /// `decimal.format=NUMERIC`, and not base64.
        numeric_decimals: bool,
    },
    /// Bytes go out as they are, and anything else through the delegate.
    Bytes {
        delegate: Option<Box<Converter>>,
    },
    /// `SimpleHeaderConverter`.
    Simple,
}

impl Converter {
    pub(super) fn parse(properties: &mut Properties<'_>, key: &str) -> Result<Self, Problem> {
        let is_header = key == "header.converter";
        let is_delegate = key.ends_with(".type");
        let option = |name: &str| format!("{key}.{name}");
        let class = match properties.text(key) {
            Some(class) => class,
            None if is_header => "SimpleHeaderConverter",
            None => {
                return Err(refuse(
                    key,
                    "it is missing, so the worker's converter decided the bytes",
                    &format!("Copy {key} and {key}.* from the Kafka Connect worker's settings."),
                ));
            }
        };
        // Connect takes a class by its simple name too, with or without the suffix.
        let converter = match class {
            "org.apache.kafka.connect.storage.StringConverter" | "StringConverter" | "String" => {
                properties.choice(&option("converter.encoding"), &[("UTF-8", ()), ("UTF8", ())])?;
                Self::String
            }
            "org.apache.kafka.connect.json.JsonConverter" | "JsonConverter" | "Json" => {
                properties.ignore(&option("replace.null.with.default"), "NULL stays NULL");
                Self::Json {
                    schemas: properties.flag(&option("schemas.enable"), true)?,
                    numeric_decimals: properties.choice(
                        &option("decimal.format"),
                        &[("BASE64", false), ("NUMERIC", true)],
                    )?,
                }
            }
            "org.apache.kafka.connect.converters.ByteArrayConverter"
            | "ByteArrayConverter"
            | "ByteArray" => Self::Bytes { delegate: None },
            "io.debezium.converters.BinaryDataConverter"
            | "io.debezium.converters.ByteArrayConverter"
            | "io.debezium.converters.ByteBufferConverter"
            | "BinaryDataConverter"
                if !is_delegate =>
            {
                let key = option("delegate.converter.type");
                let delegate = properties.has(&key).then(|| Self::parse(properties, &key));
                Self::Bytes { delegate: delegate.transpose()?.map(Box::new) }
            }
            "org.apache.kafka.connect.storage.SimpleHeaderConverter" | "SimpleHeaderConverter"
                if is_header =>
            {
                Self::Simple
            }
            _ => {
                return Err(refuse(
                    key,
                    format!("{class:?} is not supported"),
                    "Use StringConverter, JsonConverter, ByteArrayConverter or BinaryDataConverter. \
                     For another format, have the application write the bytes into a bytea column.",
                ));
            }
        };
        properties.ignore_below(&option(""), "this converter writes the same bytes without it");
        Ok(converter)
    }

    /// The converter for what is not bytes.
    pub fn delegate(&self) -> &Self {
        match self {
            Self::Bytes { delegate: Some(delegate) } => delegate,
            other => other,
        }
    }

    pub fn has_schemas(&self) -> bool {
        matches!(self.delegate(), Self::Json { schemas: true, .. })
    }
}
