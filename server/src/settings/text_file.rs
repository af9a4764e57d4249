//! Reads a small text file however an editor or a shell saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Room for a hundred thousand tenants. It stops a wrong path, such as a checkpoint's, early.
const FILE_BYTES_MAX: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum TextError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is larger than {} MiB", FILE_BYTES_MAX >> 20)]
    TooLarge,
    #[error("it is not UTF-8 text; save it as UTF-8")]
    Encoding { line: usize },
}

/// The text with no byte-order mark, and every line ending in a bare line feed.
pub(super) fn read(path: &Path) -> Result<String, TextError> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)? as u64 > FILE_BYTES_MAX {
        return Err(TextError::TooLarge);
    }
    let text = match bytes.as_slice() {
        // What `>` writes in Windows PowerShell.
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        bytes => str::from_utf8(bytes)
            .map_err(|error| bad_encoding_after(&bytes[..error.valid_up_to()]))?
            .into(),
    };
    // UTF-16 with no mark, and UTF-32, get this far with zeros between their letters.
    if let Some(zero) = text.find('\0') {
        return Err(bad_encoding_after(&text.as_bytes()[..zero]));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, TextError> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::new();
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| bad_encoding_after(text.as_bytes()))?);
    }
    if odd_byte.is_empty() { Ok(text) } else { Err(bad_encoding_after(text.as_bytes())) }
}

fn bad_encoding_after(good: &[u8]) -> TextError {
    TextError::Encoding { line: 1 + good.iter().filter(|&&byte| byte == b'\n').count() }
}
