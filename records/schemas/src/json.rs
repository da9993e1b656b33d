//! Reads JSON a token at a time. Unlike serde, it keeps the digits of each number, and a copy of it can go back.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::{Misfit, number::Number};

/// Of objects and arrays in an event. Each encoder recurses about as deep.
const MAX_DEPTH: usize = 64;
/// A schema takes up to four levels to describe one.
const MAX_SCHEMA_DEPTH: usize = 256;
/// A tree takes many times the memory of its text.
const MAX_TREE_VALUES: usize = 100_000;

#[derive(Clone)]
pub enum Token<'a> {
    Null,
    Bool(bool),
    Number(Number<'a>),
    String(Cow<'a, str>),
    /// Its items follow, each after [`Json::has_item`].
    Array,
    /// Its values follow, each after [`Json::member`].
    Object,
}

impl Token<'_> {
    /// For a token of another kind than is `wanted`.
    pub fn is_not(&self, wanted: &str) -> Misfit {
        let kind = match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::String(_) => "a string",
            Self::Array => "an array",
            Self::Object => "an object",
        };
        Misfit::new(format!("is {kind}, and the schema takes {wanted}"))
    }

    /// A number, or a string that spells one, as is usual for what JavaScript would round.
    pub fn number(&self) -> Option<Number<'_>> {
        match self {
            Self::Number(number) => Some(*number),
            Self::String(text) => Number::parse(text),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Json<'a> {
    rest: &'a str,
    /// How many more objects and arrays may open.
    room: usize,
    /// An object or array has just opened, so no comma is due.
    is_at_start: bool,
}

impl<'a> Json<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, room: MAX_DEPTH, is_at_start: false }
    }

    /// Reads `text` as if it were a member of the object that has just ended.
    pub fn nested<'b>(&self, text: &'b str) -> Json<'b> {
        Json { rest: text, room: self.room.saturating_sub(1), is_at_start: false }
    }

    pub fn unread_bytes(&self) -> usize {
        self.rest.len()
    }

    /// Notes how far a copy got before it failed. Nothing more is read after this.
    pub fn skip_to(&mut self, unread_bytes: usize) {
        self.rest =
            self.rest.get(self.rest.len().saturating_sub(unread_bytes)..).unwrap_or_default();
    }

    pub fn token(&mut self) -> Result<Token<'a>, Misfit> {
        self.is_at_start = false;
        match self.peek() {
            Some(b'"') => self.string().map(Token::String),
            Some(b'{') => self.open(Token::Object),
            Some(b'[') => self.open(Token::Array),
            Some(b'n') => self.word("null", Token::Null),
            Some(b't') => self.word("true", Token::Bool(true)),
            Some(b'f') => self.word("false", Token::Bool(false)),
            _ => {
                let (number, rest) = Number::split(self.rest).ok_or_else(malformed)?;
                self.rest = rest;
                Ok(Token::Number(number))
            }
        }
    }

    /// The name of the object's next member, or `None` at its end.
    pub fn member(&mut self) -> Result<Option<Cow<'a, str>>, Misfit> {
        if !self.goes_on(b'}')? {
            return Ok(None);
        }
        if self.peek() != Some(b'"') {
            return Err(malformed());
        }
        let name = self.string()?;
        if self.take(b':') { Ok(Some(name)) } else { Err(malformed()) }
    }

    pub fn has_item(&mut self) -> Result<bool, Misfit> {
        self.goes_on(b']')
    }

    /// Fails if anything follows the value.
    pub fn end(mut self) -> Result<(), Misfit> {
        self.peek().map_or(Ok(()), |_| Err(malformed()))
    }

    /// The whole as a tree. `is_shown` says whether a misfit's path may name a member.
    pub fn tree(mut self, is_shown: &impl Fn(&str) -> bool) -> Result<Value, Misfit> {
        let mut room = MAX_TREE_VALUES;
        let tree = self.subtree(&mut room, is_shown)?;
        self.end().map(|()| tree)
    }

    fn subtree(
        &mut self,
        room: &mut usize,
        is_shown: &impl Fn(&str) -> bool,
    ) -> Result<Value, Misfit> {
        let too_many = || Misfit::fatal(format!("lies past the first {MAX_TREE_VALUES} values"));
        *room = room.checked_sub(1).ok_or_else(too_many)?;
        Ok(match self.token()? {
            Token::Null => Value::Null,
            Token::Bool(value) => value.into(),
            Token::Number(number) => number.nearest()?.into(),
            Token::String(text) => text.into(),
            Token::Array => {
                let mut items = Vec::new();
                while self.has_item()? {
                    let item = self.subtree(room, is_shown);
                    items.push(item.map_err(|misfit| misfit.in_item(items.len()))?);
                }
                items.into()
            }
            Token::Object => {
                let mut members = Map::new();
                while let Some(name) = self.member()? {
                    let value = match members.contains_key(&*name) {
                        true => Err(Misfit::fatal("is there twice")),
                        false => self.subtree(room, is_shown),
                    };
                    let value = value.map_err(|misfit| match is_shown(&name) {
                        true => misfit.in_member(&name),
                        false => misfit.in_entry(),
                    })?;
                    members.insert(name.into(), value);
                }
                members.into()
            }
        })
    }

    /// The next byte that is no white space.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.rest.as_bytes().first()? {
                b' ' | b'\n' | b'\r' | b'\t' => self.rest = &self.rest[1..],
                byte => return Some(byte),
            }
        }
    }

    fn take(&mut self, wanted: u8) -> bool {
        let is_there = self.peek() == Some(wanted);
        self.rest = &self.rest[usize::from(is_there)..];
        is_there
    }

    fn word(&mut self, word: &str, token: Token<'a>) -> Result<Token<'a>, Misfit> {
        self.rest = self.rest.strip_prefix(word).ok_or_else(malformed)?;
        Ok(token)
    }

    fn open(&mut self, token: Token<'a>) -> Result<Token<'a>, Misfit> {
        self.room =
            self.room.checked_sub(1).ok_or_else(|| Misfit::fatal("is nested too deeply"))?;
        (self.rest, self.is_at_start) = (&self.rest[1..], true);
        Ok(token)
    }

    fn goes_on(&mut self, closing: u8) -> Result<bool, Misfit> {
        let is_first = std::mem::take(&mut self.is_at_start);
        if self.take(closing) {
            self.room += 1;
            return Ok(false);
        }
        if is_first || self.take(b',') { Ok(true) } else { Err(malformed()) }
    }

    /// It is copied only if it has an escape.
    fn string(&mut self) -> Result<Cow<'a, str>, Misfit> {
        let (bytes, mut end, mut has_escape) = (self.rest.as_bytes(), 1, false);
        loop {
            let found = bytes.get(end..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest));
            end += found.ok_or_else(malformed)?;
            if bytes[end] == b'"' {
                break;
            }
            (end, has_escape) = (end + 2, true);
        }
        let (quoted, rest) = self.rest.split_at(end + 1);
        self.rest = rest;
        if has_escape {
            return serde_json::from_str(quoted).map(Cow::Owned).map_err(|_| malformed());
        }
        // With no early exit, the loop is vectorized.
        let has_control = quoted.bytes().fold(false, |found, byte| found | (byte < b' '));
        if has_control { Err(malformed()) } else { Ok(Cow::Borrowed(&quoted[1..end])) }
    }
}

/// The text of an Avro or JSON schema as a tree.
pub fn schema_tree(text: &str) -> Result<Value, String> {
    let json = Json { room: MAX_SCHEMA_DEPTH, ..Json::new(text) };
    json.tree(&|_| true).map_err(|misfit| format!("in its text, {misfit}"))
}

fn malformed() -> Misfit {
    Misfit::fatal("is no well-formed JSON")
}
