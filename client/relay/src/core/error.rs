use muster_wire::DecodeError;

/// Why one local connection must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("{0}")]
    Misuse(&'static str),
}

/// Why the link, and so every local connection, must be closed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    #[error("the server refused the relay: {0}")]
    Refused(String),
    #[error("the server does not speak the relay's protocol: {0}")]
    Decode(#[from] DecodeError),
    #[error("the server broke the relay's protocol with {0}")]
    Unexpected(&'static str),
}
