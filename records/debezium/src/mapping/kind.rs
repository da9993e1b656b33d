//! What Debezium makes of a column's type, and which types can stand where in a record.

use outbox_crds::Problem;
use outbox_model::Declared;

use super::{BinaryMode, Converter, DecimalMode, Mapping, Modes, Place, TimeMode, refuse};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Bool,
    /// With its width in bits, as is a float.
    Integer(u8),
    Float(u8),
    /// With precision and scale, if it is constrained.
    Decimal(Option<(u16, u16)>),
    Text,
    Json,
    Uuid,
    Xml,
    Ltree,
    Enum,
    Bytes,
    Date,
    /// With the digits of its fraction, as are the timestamps.
    Time(u8),
    Timestamp(u8),
    ZonedTimestamp(u8),
    ZonedTime,
    Interval,
    Array(Box<Kind>),
    /// A member of a logical message, given as JSON. Each value has a type of its own.
    Member,
}

/// A column's type as the catalog spells it.
#[derive(Clone, Copy)]
pub struct ColumnType<'a> {
    pub name: &'a str,
    pub modifier: i32,
    /// It is an enum, or an array of one.
    pub is_enum: bool,
}

impl Kind {
    /// Stands for the name of a type where there is none.
    pub const MEMBER: &str = "member of a message";

    /// `None` for a type whose representation is not reproduced.
    pub fn of(column: ColumnType<'_>) -> Option<Self> {
        let digits = u8::try_from(column.modifier).unwrap_or(6).min(6);
        if let Some(name) = column.name.strip_prefix('_') {
            let item = Self::of(ColumnType { name, ..column })?;
            // Debezium leaves such arrays out.
            let is_left_out = matches!(name, "interval" | "xml" | "name");
            return (!is_left_out).then(|| Self::Array(Box::new(item)));
        }
        Some(match column.name {
            "bool" => Self::Bool,
            "int2" => Self::Integer(16),
            "int4" => Self::Integer(32),
            "int8" | "oid" => Self::Integer(64),
            "float4" => Self::Float(32),
            "float8" => Self::Float(64),
            "numeric" if column.modifier < 4 => Self::Decimal(None),
            "numeric" => {
                let packed = column.modifier - 4;
                // A negative scale has its eleventh bit set.
                let scale = u16::try_from(packed & 0xffff).ok().filter(|scale| *scale < 1024)?;
                Self::Decimal(Some((u16::try_from(packed >> 16).ok()?, scale)))
            }
            "text" | "varchar" | "bpchar" | "char" | "name" | "citext" | "inet" | "cidr"
            | "macaddr" | "macaddr8" | "int4range" | "int8range" | "numrange" | "daterange"
            | "tsrange" | "tstzrange" => Self::Text,
            "json" | "jsonb" => Self::Json,
            "uuid" => Self::Uuid,
            "xml" => Self::Xml,
            "ltree" => Self::Ltree,
            "bytea" => Self::Bytes,
            "date" => Self::Date,
            "time" => Self::Time(digits),
            "timetz" => Self::ZonedTime,
            "timestamp" => Self::Timestamp(digits),
            "timestamptz" => Self::ZonedTimestamp(digits),
            "interval" => Self::Interval,
            Self::MEMBER => Self::Member,
            _ if column.is_enum => Self::Enum,
            _ => return None,
        })
    }

    /// Whether its values reach the converter as bytes.
    pub fn is_raw(&self, modes: &Modes) -> bool {
        *self == Self::Bytes && modes.binary == BinaryMode::Bytes
    }

    /// Whether Java prints its values as data, and not as debug text.
    fn is_printable(&self, modes: &Modes) -> bool {
        match self {
            Self::Array(_) => false,
            Self::Decimal(None) => modes.decimal != DecimalMode::Precise,
            Self::Date | Self::Time(_) | Self::Timestamp(_) => modes.time != TimeMode::Connect,
            _ => !self.is_raw(modes),
        }
    }
}

impl Converter {
    /// The converter that gets values of this kind: this one, or its delegate.
    pub fn for_kind(&self, kind: &Kind, modes: &Modes) -> &Self {
        if kind.is_raw(modes) { self } else { self.delegate() }
    }
}

impl Mapping {
    /// Names the first column whose type cannot stand where it is put. `type_of` gives `None` for one
    /// that is not there.
    pub fn require_types<'a>(
        &self,
        type_of: impl Fn(&str) -> Option<ColumnType<'a>>,
    ) -> Result<(), Problem> {
        let router = &self.router;
        let key = Use::Converted("key.converter", &self.key_converter);
        let header = Use::Converted("header.converter", &self.header_converter);
        let value = Use::Converted("value.converter", &self.value_converter);
        let value = if router.has_envelope() { Use::Enveloped } else { value };
        let placed = router.placements.iter().map(|placed| {
            let used = match placed.place {
                Place::Header => header,
                Place::Envelope => Use::Enveloped,
                Place::Partition => Use::Number,
            };
            ("table.fields.additional.placement", Some(&placed.column), used)
        });
        let uses = [
            ("table.field.event.id", Some(&router.id), header),
            ("route.by.field", Some(&router.route), Use::Route),
            ("table.field.event.key", Some(&router.key), key),
            ("table.field.event.payload", Some(&router.payload), value),
            ("table.field.event.timestamp", router.timestamp.as_ref(), Use::Time),
            ("table.field.event.schema.version", router.version.as_ref(), Use::Number),
        ];
        for (option, column, used) in uses.into_iter().chain(placed) {
            let Some((column, found)) = column.and_then(|name| Some((name, type_of(name)?))) else {
                continue;
            };
            if let Err((why, remedy)) = used.allows(Kind::of(found), &self.modes) {
                let why = format!("the column {column:?} is of type {:?}, {why}", found.name);
                return Err(refuse(&router.key(option), why, &remedy));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Use<'a> {
    Converted(&'static str, &'a Converter),
    Enveloped,
    Route,
    Time,
    Number,
}

impl Use<'_> {
    /// The error is the end of a cause, and a remedy.
    fn allows(self, kind: Option<Kind>, modes: &Modes) -> Result<(), (String, String)> {
        use Kind::*;
        let needs =
            |what: &str| Err(("which cannot be used there".into(), format!("Name {what}.")));
        let Some(kind) = kind else {
            return needs("a column of another type, such as text");
        };
        match (self, &kind) {
            (Self::Enveloped, _)
            | (_, Member)
            | (Self::Route, Text | Json | Uuid | Xml | Ltree | Enum | Integer(_))
            | (Self::Time, Timestamp(_) | ZonedTimestamp(_) | Integer(64))
            | (Self::Number, Integer(_)) => Ok(()),
            (Self::Route, _) => needs("a text or enum column"),
            (Self::Time, _) => {
                needs("a timestamp, a timestamptz, or a bigint of epoch milliseconds")
            }
            (Self::Number, _) => needs("an integer column"),
            (Self::Converted(key, converter), _) => match converter.for_kind(&kind, modes) {
                Converter::String if !kind.is_printable(modes) => Err((
                    "of which StringConverter gives Java's debug text".into(),
                    format!("Set {key} to JsonConverter, or for bytea to ByteArrayConverter."),
                )),
                Converter::Bytes { .. } if !kind.is_raw(modes) => Err((
                    format!("and {key} takes only bytes"),
                    format!("Set {key} to StringConverter, which sends text as it is."),
                )),
                _ => Ok(()),
            },
        }
    }
}

impl<'a> ColumnType<'a> {
    /// Completes what a column says of its own type.
    pub fn new(name: &'a str, modifier: i32, declared: &Declared) -> Self {
        let of_domain = declared.domain.as_ref().filter(|_| modifier < 0);
        let modifier = of_domain.map_or(modifier, |domain| domain.modifier);
        Self { name, modifier, is_enum: declared.labels.is_some() }
    }
}
