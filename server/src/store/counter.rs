//! Counters are values that hold decimal text.

/// Leading blanks and zeros cost time to skip, so a longer run of them is not a number.
const TEXT_BYTES_MAX: usize = 4096;

/// Reads a number as C's `strtoll` does, which is what every stock server uses: blanks, one sign,
/// at least one digit, and then anything at all.
pub fn parse(text: &[u8]) -> Option<i64> {
    let cut_short = text.len() > TEXT_BYTES_MAX;
    let text = &text[..text.len().min(TEXT_BYTES_MAX)];
    let blanks = text.iter().take_while(|byte| matches!(byte, b' ' | b'\t'..=b'\r')).count();
    let (sign, rest) = match &text[blanks..] {
        [b'-', rest @ ..] => (-1, rest),
        [b'+', rest @ ..] | rest => (1, rest),
    };
    let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
    if digits == 0 || (cut_short && digits == rest.len()) {
        return None;
    }
    rest[..digits].iter().try_fold(0_i64, |number, digit| {
        number.checked_mul(10)?.checked_add(sign * i64::from(digit - b'0'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_strtoll_reads_them() {
        for text in [" \t\n\x0b5", "+5", "5 ", "5\x006", "005", "5abc", "5.9"] {
            assert_eq!(parse(text.as_bytes()), Some(5), "{text:?}");
        }
        assert_eq!(parse(b"0x10"), Some(0));
        assert_eq!(parse(b"-9223372036854775808"), Some(i64::MIN));
        assert_eq!(parse(b"9223372036854775807"), Some(i64::MAX));
        for text in ["", "abc", "+ 5", "--5", "-", "9223372036854775808", "-9223372036854775809"] {
            assert_eq!(parse(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn digits_past_the_bound_are_refused_rather_than_dropped() {
        assert_eq!(parse(&[&[b'0'; TEXT_BYTES_MAX - 1][..], b"12"].concat()), None);
        assert_eq!(parse(&[b"12", &[b'x'; TEXT_BYTES_MAX][..]].concat()), Some(12));
    }
}
