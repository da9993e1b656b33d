//! The code that comes with each of PostgreSQL's errors.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SqlState([u8; 5]);

impl SqlState {
    pub const CANNOT_CONNECT_NOW: Self = Self(*b"57P03");
    pub const DATA_CORRUPTED: Self = Self(*b"XX001");
    pub const INSUFFICIENT_PRIVILEGE: Self = Self(*b"42501");
    pub const INTERNAL_ERROR: Self = Self(*b"XX000");
    pub const INVALID_AUTHORIZATION_SPECIFICATION: Self = Self(*b"28000");
    pub const LOCK_NOT_AVAILABLE: Self = Self(*b"55P03");
    pub const OBJECT_NOT_IN_PREREQUISITE_STATE: Self = Self(*b"55000");
    pub const QUERY_CANCELED: Self = Self(*b"57014");
    pub const UNDEFINED_FILE: Self = Self(*b"58P01");
    pub const UNDEFINED_OBJECT: Self = Self(*b"42704");
    pub const UNDEFINED_TABLE: Self = Self(*b"42P01");
    pub const UNTRANSLATABLE_CHARACTER: Self = Self(*b"22P05");

    /// What is no code counts as an internal error.
    pub fn new(code: &str) -> Self {
        code.as_bytes().try_into().map_or(Self::INTERNAL_ERROR, Self)
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}
