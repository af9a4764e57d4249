//! Keys that differ in one number, as `addr/0`, `addr/1` and so on do.

use super::groups::Group;

/// Longer numbers are ids or times, not ranks.
const DIGITS_MAX: usize = 7;
/// How many of a key's numbers, from its end, might be the rank.
const CANDIDATES_MAX: usize = 4;
/// A longer key is shown with its middle left out.
const SHOWN_BYTES_MAX: usize = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Family<'a> {
    before: &'a [u8],
    after: &'a [u8],
}

impl<'a> Family<'a> {
    /// The families that `key` could be in. The last number is the likeliest, and comes first.
    pub fn candidates(key: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut end = key.len();
        let runs = std::iter::from_fn(move || {
            let last = key[..end].iter().rposition(u8::is_ascii_digit)? + 1;
            end = key[..last].iter().rposition(|it| !it.is_ascii_digit()).map_or(0, |at| at + 1);
            Some((last - end, Self { before: &key[..end], after: &key[last..] }))
        });
        runs.filter(|(digits, _)| *digits <= DIGITS_MAX).map(|(_, it)| it).take(CANDIDATES_MAX)
    }

    /// The number that makes `key` one of this family.
    pub fn member(&self, key: &[u8]) -> Option<u32> {
        let digits = key.len().checked_sub(self.before.len() + self.after.len())?;
        if !(1..=DIGITS_MAX).contains(&digits) {
            return None;
        }
        let digits = key.strip_prefix(self.before)?.strip_suffix(self.after)?;
        digits
            .iter()
            .try_fold(0, |number, &digit| Some(number * 10 + char::from(digit).to_digit(10)?))
    }

    pub fn group(&self) -> Option<Group> {
        Group::of(self.before)
    }

    pub fn show(&self) -> String {
        format!("{}<n>{}", show_key(self.before), show_key(self.after))
    }
}

/// A key as printable ASCII. Clients choose keys, and operators read them in terminals.
pub fn show_key(key: &[u8]) -> String {
    if key.len() <= SHOWN_BYTES_MAX {
        return key.escape_ascii().to_string();
    }
    let (head, tail) = (&key[..SHOWN_BYTES_MAX / 2], &key[key.len() - SHOWN_BYTES_MAX / 2..]);
    format!("{}...{}", head.escape_ascii(), tail.escape_ascii())
}
