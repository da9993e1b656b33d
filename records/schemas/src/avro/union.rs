//! Finds the branch of a union that a plain value belongs to.

use super::{Type, writer::Writer};
use crate::{
    Misfit,
    json::{Json, Token},
};

const RANKS: [u8; 3] = [0, 1, 2];

/// How far a value of this kind is from being of that type. `None` if it cannot be.
fn rank(kind: &Type, token: &Token<'_>) -> Option<u8> {
    match (token, kind) {
        (Token::Null, Type::Null)
        | (Token::Bool(_), Type::Boolean)
        | (Token::Array, Type::Array(_))
        | (Token::Object, Type::Record(_))
        | (Token::Number(_), Type::Int | Type::Long)
        | (Token::String(_), Type::String | Type::Enum(_) | Type::Uuid(_) | Type::Time { .. }) => {
            Some(0)
        }
        (Token::Object, Type::Map(_))
        | (Token::Number(_), Type::Double | Type::Decimal { .. })
        | (Token::String(_), Type::Long | Type::Decimal { .. } | Type::Double) => Some(1),
        (Token::Number(_), Type::Float | Type::Time { .. })
        | (Token::String(_), Type::Float | Type::Bytes(_)) => Some(2),
        _ => None,
    }
}

impl Writer<'_> {
    /// Takes the first branch that fits, among those of the lowest rank. Which record an object is tells a consumer what
    /// has happened, so that is never guessed.
    pub(super) fn union(
        &mut self,
        branches: &[usize],
        token: &Token<'_>,
        json: &mut Json<'_>,
    ) -> Result<(), Misfit> {
        let (types, before) = (self.types, *json);
        // Of the branches that do not fit, the one that got furthest is likeliest to have been meant.
        let mut nearest: Option<(usize, Misfit)> = None;
        // A default is of the first branch that it fits.
        let is_default = self.is_default;
        let rank =
            |kind: usize| rank(&types[kind], token).map(|it| if is_default { 0 } else { it });
        for wanted in RANKS {
            let mut is_found = false;
            for (index, &kind) in branches.iter().enumerate() {
                if rank(kind) != Some(wanted) {
                    continue;
                }
                let mut rest = before;
                match self.try_branch((index, kind), token, &mut rest)? {
                    Ok(()) if is_found => return Err(ambiguous()),
                    Ok(()) => {
                        (*json, is_found) = (rest, true);
                        if is_default || !matches!(token, Token::Object) {
                            return Ok(());
                        }
                    }
                    Err(misfit) => {
                        let unread = rest.unread_bytes();
                        nearest = nearest.filter(|it| it.0 <= unread).or(Some((unread, misfit)));
                    }
                }
            }
            if is_found {
                return Ok(());
            }
        }
        if matches!(token, Token::Object) && self.named_record(branches, json)? {
            return Ok(());
        }
        if let Some((unread, _)) = nearest {
            json.skip_to(unread);
        }
        Err(nearest.map_or_else(
            || {
                token.is_not(
                    &Vec::from_iter(branches.iter().map(|it| types[*it].in_words())).join(" or "),
                )
            },
            |(_, misfit)| misfit,
        ))
    }

    /// The inner error says that the branch does not fit, and then nothing is written.
    fn try_branch(
        &mut self,
        (index, kind): (usize, usize),
        token: &Token<'_>,
        json: &mut Json<'_>,
    ) -> Result<Result<(), Misfit>, Misfit> {
        let (start, base, unread) = (self.out.len(), self.out.spans.len(), json.unread_bytes());
        self.out.zigzag(index as i64);
        match self.write(kind, token, json) {
            Err(misfit) if !misfit.is_fatal() => {
                self.spend(unread - json.unread_bytes())?;
                self.out.bytes.truncate(start);
                self.out.spans.truncate(base);
                Ok(Err(misfit))
            }
            outcome => outcome.map(Ok),
        }
    }

    /// Writes `{"shop.Paid": {…}}` as that record, which is the one way to tell apart records of the same shape.
    fn named_record(&mut self, branches: &[usize], json: &mut Json<'_>) -> Result<bool, Misfit> {
        let Some(name) = json.member()? else { return Ok(false) };
        let is_named =
            |kind: &usize| matches!(&self.types[*kind], Type::Record(it) if it.full_name == name);
        let Some(index) = branches.iter().position(is_named) else { return Ok(false) };
        self.out.zigzag(index as i64);
        self.value(branches[index], json).map_err(|misfit| misfit.in_member(&name))?;
        json.member()?.map_or(Ok(true), |other| Err(Misfit::unknown_member(&other)))
    }
}

fn ambiguous() -> Misfit {
    Misfit::fatal(
        "fits several records of its union; put it in an object, under the full name of the one that is meant",
    )
}
