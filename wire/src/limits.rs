//! What a decoder refuses, and why.

use std::fmt;

/// Bounds on one request. Each is checked as soon as the length that breaks it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub key_bytes_max: usize,
    pub value_bytes_max: usize,
    pub request_keys_max: usize,
    pub request_bytes_max: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            // PyTorch's own server allows 8 KiB, and Paddle's 16 KiB.
            key_bytes_max: 64 << 10,
            // Eight times what PyTorch's allows.
            value_bytes_max: 64 << 20,
            // One key for each rank of a million-rank job.
            request_keys_max: 1 << 20,
            // Several values of the largest size in one request.
            request_bytes_max: 512 << 20,
        }
    }
}

impl Limits {
    /// Returns `announced` if the limit on `measure` allows it.
    #[inline]
    pub fn admit(&self, measure: Measure, announced: u64) -> Result<usize, DecodeError> {
        let limit = match measure {
            Measure::KeyBytes => self.key_bytes_max,
            Measure::ValueBytes => self.value_bytes_max,
            Measure::RequestKeys => self.request_keys_max,
            Measure::RequestBytes => self.request_bytes_max,
        };
        match usize::try_from(announced) {
            Ok(size) if size <= limit => Ok(size),
            _ => Err(DecodeError::TooLarge { measure, announced, limit }),
        }
    }
}

/// Which of the [`Limits`] applies. It displays as the name of the setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    KeyBytes,
    ValueBytes,
    RequestKeys,
    RequestBytes,
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KeyBytes => "key_bytes_max",
            Self::ValueBytes => "value_bytes_max",
            Self::RequestKeys => "request_keys_max",
            Self::RequestBytes => "request_bytes_max",
        })
    }
}

/// Bytes that no amount of further input can turn into an acceptable request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("unknown opcode {0}")]
    UnknownOpcode(u32),
    #[error("a size of {announced} is past {measure} = {limit}")]
    TooLarge { measure: Measure, announced: u64, limit: usize },
    #[error("{0}")]
    Malformed(&'static str),
}
