//! The files that a schema can import: its references, and those that a registry takes for granted. None is on disk.

use std::collections::HashMap;

use protox::{
    Error,
    file::{File, FileResolver, GoogleFileResolver},
};

/// Confluent's registry needs no reference for these, as for `google/protobuf`.
const BUILT_IN: [(&str, &str); 7] = [
    (
        "confluent/meta.proto",
        r#"package confluent; import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
    ),
    (
        "confluent/type/decimal.proto",
        "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    (
        "google/type/date.proto",
        "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }",
    ),
    ("google/type/decimal.proto", "package google.type; message Decimal { string value = 1; }"),
    (
        "google/type/latlng.proto",
        "package google.type; message LatLng { double latitude = 1; double longitude = 2; }",
    ),
    (
        "google/type/money.proto",
        "package google.type; message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    (
        "google/type/timeofday.proto",
        "package google.type; message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

pub(super) struct Files(HashMap<String, String>);

impl Files {
    /// A registry keeps no file name for the schema itself.
    pub const MAIN: &str = "(the schema)";

    pub fn new(text: &str, referenced: &[(String, String)]) -> Self {
        let built_in =
            BUILT_IN.map(|(name, text)| (name.into(), format!("syntax = \"proto3\"; {text}")));
        let all = built_in.into_iter().chain(referenced.iter().cloned());
        Self(all.chain([(Self::MAIN.into(), text.into())]).collect())
    }
}

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, Error> {
        GoogleFileResolver::new()
            .open_file(name)
            .or_else(|missing| File::from_source(name, self.0.get(name).ok_or(missing)?))
    }
}
