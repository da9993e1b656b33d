//! Reads the replication stream and pgoutput's protocol 1 in place. Nothing is allocated on a length's say-so.

use std::ops::Range;

use bytes::Buf;
use outbox_model::Lsn;

use crate::Error;

/// From PostgreSQL's epoch, the year 2000, to Unix's.
const EPOCH_MILLIS: i64 = 946_684_800_000;

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// Every transaction that committed before `sent` has been sent.
    Keepalive {
        sent: Lsn,
        wants_reply: bool,
    },
    Begin {
        commit: Lsn,
        unix_millis: i64,
        xid: u32,
    },
    Commit {
        end: Lsn,
    },
    /// A slot that was made for two-phase decoding gives a transaction when it is prepared, whether asked to or not.
    BeginPrepare,
    /// The end of that. The transaction may yet be rolled back.
    Prepare,
    /// Precedes a table that has a column of a domain, or of a type that is not built in.
    Type {
        oid: u32,
        /// For a domain, that of the type beneath it.
        name: &'a str,
    },
    /// Each column with the OID and the modifier of its type.
    Relation {
        oid: u32,
        /// Its schema and name at the time of the change.
        name: (&'a str, &'a str),
        columns: Vec<(&'a str, u32, i32)>,
    },
    Insert {
        relation: u32,
        tuple: &'a [u8],
    },
    /// From `pg_logical_emit_message`.
    Logical {
        transactional: bool,
        prefix: &'a [u8],
        /// Only its start, or nothing, if the frame was cut for its size.
        content: &'a [u8],
    },
    /// Updates, deletes and the like, which an adopted publication may carry.
    Other,
}

/// Reads the body of a CopyData message.
pub fn parse(data: &[u8]) -> Result<Message<'_>, Error> {
    read(data).ok_or_else(|| Error::protocol("a malformed replication message"))
}

/// When the server sent a change, by its own clock, in Unix milliseconds.
pub fn sent_at(data: &[u8]) -> Option<i64> {
    Some(data.strip_prefix(b"w")?.get(16..)?.try_get_i64().ok()? / 1000 + EPOCH_MILLIS)
}

fn read(mut data: &[u8]) -> Option<Message<'_>> {
    let data = &mut data;
    match data.try_get_u8().ok()? {
        b'w' => skip(data, 24)?,
        b'k' => {
            let sent = lsn(data)?;
            skip(data, 8)?;
            return Some(Message::Keepalive { sent, wants_reply: data.try_get_u8().ok()? != 0 });
        }
        _ => return None,
    }
    Some(match data.try_get_u8().ok()? {
        b'B' => Message::Begin {
            commit: lsn(data)?,
            unix_millis: data.try_get_i64().ok()? / 1000 + EPOCH_MILLIS,
            xid: data.try_get_u32().ok()?,
        },
        b'C' => Message::Commit { end: skip(data, 9).and_then(|()| lsn(data))? },
        b'b' => Message::BeginPrepare,
        b'P' => Message::Prepare,
        b'Y' => Message::Type {
            oid: data.try_get_u32().ok()?,
            name: text(data).and_then(|_schema| text(data))?,
        },
        b'R' => {
            let oid = data.try_get_u32().ok()?;
            let (name, _identity) = ((text(data)?, text(data)?), skip(data, 1)?);
            let columns = (0..data.try_get_u16().ok()?).map(|_| {
                skip(data, 1)?;
                Some((text(data)?, data.try_get_u32().ok()?, data.try_get_i32().ok()?))
            });
            Message::Relation { oid, name, columns: columns.collect::<Option<_>>()? }
        }
        b'I' => {
            let relation = data.try_get_u32().ok()?;
            Message::Insert { relation, tuple: data.strip_prefix(b"N")? }
        }
        b'M' => {
            let (flags, _position) = (data.try_get_u8().ok()?, lsn(data)?);
            // Anyone may emit a prefix that is no UTF-8, or so long that the frame is cut within it.
            let mut parts = data.splitn(2, |byte| *byte == 0);
            let (prefix, rest) = (parts.next()?, parts.next().unwrap_or_default());
            Message::Logical {
                transactional: flags & 1 != 0,
                prefix,
                content: rest.get(4..).unwrap_or_default(),
            }
        }
        _ => Message::Other,
    })
}

fn skip(data: &mut &[u8], count: usize) -> Option<()> {
    data.split_off(..count).map(drop)
}

fn lsn(data: &mut &[u8]) -> Option<Lsn> {
    data.try_get_u64().ok().map(Lsn)
}

fn text<'a>(data: &mut &'a [u8]) -> Option<&'a str> {
    let text = std::ffi::CStr::from_bytes_until_nul(data).ok()?.to_str().ok()?;
    skip(data, text.len() + 1).map(|()| text)
}

/// The `typname` of a type that the stream does not describe, because every server has it.
pub fn built_in_type(oid: u32) -> String {
    postgres_types::Type::from_oid(oid).map_or(String::new(), |kind| kind.name().into())
}

/// The two ways in which PostgreSQL lays out a row of text values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Tuple,
    DataRow,
}

/// Finds where each value lies in `row`, or `None` for NULL. Gives whether the row was whole; if not,
/// `cells` has those before the cut.
pub fn split(encoding: Encoding, row: &[u8], cells: &mut Vec<Option<Range<usize>>>) -> bool {
    cells.clear();
    let mut rest = row;
    let mut read = || {
        for _ in 0..rest.try_get_u16().ok()? {
            let length = match encoding {
                Encoding::DataRow => rest.try_get_i32().ok()?,
                Encoding::Tuple => match rest.try_get_u8().ok()? {
                    b'n' => -1,
                    b't' => rest.try_get_i32().ok()?,
                    _ => return None,
                },
            };
            let start = row.len() - rest.len();
            cells.push(match usize::try_from(length) {
                Ok(length) => Some(skip(&mut rest, length).map(|()| start..start + length)?),
                Err(_) => None,
            });
        }
        Some(())
    };
    read().is_some()
}

/// Writes what the server would, for tests and the simulator.
pub mod write {
    fn change(parts: &[&[u8]]) -> Vec<u8> {
        [&b"w"[..], &[0; 24], &parts.concat()].concat()
    }

    pub fn keepalive(sent: u64) -> Vec<u8> {
        [&b"k"[..], &sent.to_be_bytes(), &[0; 9]].concat()
    }

    pub fn begin(commit: u64) -> Vec<u8> {
        begin_at(commit, 0, 0)
    }

    pub fn begin_at(commit: u64, micros: u64, xid: u32) -> Vec<u8> {
        change(&[b"B", &commit.to_be_bytes(), &micros.to_be_bytes(), &xid.to_be_bytes()])
    }

    pub fn message(prefix: &str, content: &str) -> Vec<u8> {
        let length = (content.len() as u32).to_be_bytes();
        change(&[b"M\x01", &[0; 8], prefix.as_bytes(), b"\0", &length, content.as_bytes()])
    }

    pub fn commit(end: u64) -> Vec<u8> {
        change(&[b"C", &[0; 9], &end.to_be_bytes(), &[0; 8]])
    }

    pub fn relation(oid: u32, names: &[&str]) -> Vec<u8> {
        relation_in("s", oid, names)
    }

    /// Of the table `t` in `schema`.
    pub fn relation_in(schema: &str, oid: u32, names: &[&str]) -> Vec<u8> {
        let column = |name: &&str| [b"\0", name.as_bytes(), b"\0\0\0\0\x19\0\0\0\0"].concat();
        let columns: Vec<u8> = names.iter().flat_map(column).collect();
        change(&[
            b"R",
            &oid.to_be_bytes(),
            schema.as_bytes(),
            b"\0t\0d",
            &(names.len() as u16).to_be_bytes(),
            &columns,
        ])
    }

    pub fn tuple(values: &[Option<&str>]) -> Vec<u8> {
        let value = |value: &Option<&str>| match value {
            None => b"n".to_vec(),
            Some(text) => [b"t", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat(),
        };
        (values.len() as u16)
            .to_be_bytes()
            .into_iter()
            .chain(values.iter().flat_map(value))
            .collect()
    }

    pub fn insert(oid: u32, values: &[Option<&str>]) -> Vec<u8> {
        change(&[b"I", &oid.to_be_bytes(), b"N", &tuple(values)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cut_anywhere_is_refused_or_read_and_never_panics() {
        let relation = write::relation(7, &["id", "payload"]);
        let columns = vec![("id", 25, 0), ("payload", 25, 0)];
        assert_eq!(
            parse(&relation).unwrap(),
            Message::Relation { oid: 7, name: ("s", "t"), columns }
        );
        for end in 0..relation.len() {
            assert!(parse(&relation[..end]).is_err(), "{end}");
        }
    }

    #[test]
    fn a_cut_row_gives_the_values_before_the_cut() {
        let (row, mut cells) = (write::tuple(&[Some("a"), None, Some("long")]), Vec::new());
        assert!(split(Encoding::Tuple, &row, &mut cells));
        assert_eq!(cells, [Some(7..8), None, Some(14..18)]);
        assert!(!split(Encoding::Tuple, &row[..17], &mut cells));
        assert_eq!(cells, [Some(7..8), None]);
    }
}
