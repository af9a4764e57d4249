//! JSON as XGBoost writes it, which a JSON library refuses: strings are any bytes, and a backslash
//! before `u` is never doubled, so `C:\users` arrives just so.

use crate::DecodeError;

const NOT_AN_OBJECT: DecodeError = DecodeError::Malformed("an XGBoost frame is not a JSON object");
const BAD_FIELD: DecodeError =
    DecodeError::Malformed("an XGBoost frame lacks a field, or has one of the wrong type");

/// A string, still escaped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<'a>(&'a [u8]);

impl<'a> Text<'a> {
    /// `\u` stays as it is, as in the stock tracker: it may be an escape or the worker's own text.
    pub fn bytes(self) -> impl Iterator<Item = u8> + 'a {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let (byte, taken) = match rest {
                [] => return None,
                [b'\\', b'b', ..] => (0x08, 2),
                [b'\\', b'f', ..] => (0x0c, 2),
                [b'\\', b'n', ..] => (b'\n', 2),
                [b'\\', b'r', ..] => (b'\r', 2),
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', itself @ (b'"' | b'\\' | b'/'), ..] => (*itself, 2),
                [byte, ..] => (*byte, 1),
            };
            rest = &rest[taken..];
            Some(byte)
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    Text(Text<'a>),
    /// A number, `true`, `false` or `null`.
    Word(&'a [u8]),
    /// Absent, an array or an object.
    Other,
}

impl<'a> Field<'a> {
    pub fn text(self) -> Result<Text<'a>, DecodeError> {
        let Self::Text(text) = self else { return Err(BAD_FIELD) };
        Ok(text)
    }

    pub fn integer(self) -> Result<i64, DecodeError> {
        let Self::Word(word) = self else { return Err(BAD_FIELD) };
        str::from_utf8(word).ok().and_then(|word| word.parse().ok()).ok_or(BAD_FIELD)
    }
}

/// What is still unread of one frame.
pub(super) struct Object<'a>(pub &'a [u8]);

impl<'a> Object<'a> {
    /// The fields of these names. Others are passed over, since a later XGBoost may add some.
    pub fn fields<const N: usize>(
        mut self,
        names: [&str; N],
    ) -> Result<[Field<'a>; N], DecodeError> {
        let mut fields = [Field::Other; N];
        self.expect(b'{')?;
        loop {
            let Text(name) = self.string()?;
            self.expect(b':')?;
            let value = self.value()?;
            if let Some(index) = names.iter().position(|wanted| wanted.as_bytes() == name) {
                fields[index] = value;
            }
            if self.expect(b',').is_err() {
                break;
            }
        }
        self.expect(b'}')?;
        if self.peek().is_none() { Ok(fields) } else { Err(NOT_AN_OBJECT) }
    }

    fn peek(&mut self) -> Option<u8> {
        self.0 = self.0.trim_ascii_start();
        self.0.first().copied()
    }

    fn expect(&mut self, byte: u8) -> Result<(), DecodeError> {
        self.0 = self.0.trim_ascii_start().strip_prefix(&[byte]).ok_or(NOT_AN_OBJECT)?;
        Ok(())
    }

    fn value(&mut self) -> Result<Field<'a>, DecodeError> {
        match self.peek() {
            Some(b'"') => self.string().map(Field::Text),
            Some(b'[' | b'{') => self.skip_nested().map(|()| Field::Other),
            _ => {
                let is_in_word = |it: &&u8| it.is_ascii_alphanumeric() || b"+-.".contains(it);
                let (word, rest) = self.0.split_at(self.0.iter().take_while(is_in_word).count());
                self.0 = rest;
                if word.is_empty() { Err(NOT_AN_OBJECT) } else { Ok(Field::Word(word)) }
            }
        }
    }

    fn string(&mut self) -> Result<Text<'a>, DecodeError> {
        self.expect(b'"')?;
        let mut end = 0;
        loop {
            match self.0.get(end).ok_or(NOT_AN_OBJECT)? {
                b'"' => break,
                b'\\' => end += 2,
                _ => end += 1,
            }
        }
        let text = Text(&self.0[..end]);
        self.0 = &self.0[end + 1..];
        Ok(text)
    }

    /// Counts brackets instead of recursing, so no depth can overflow the stack.
    fn skip_nested(&mut self) -> Result<(), DecodeError> {
        let mut depth = 0_usize;
        loop {
            match self.peek().ok_or(NOT_AN_OBJECT)? {
                b'"' => {
                    self.string()?;
                    continue;
                }
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                _ => {}
            }
            self.0 = &self.0[1..];
            if depth == 0 {
                return Ok(());
            }
        }
    }
}
