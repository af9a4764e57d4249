//! Deciding whether a connection may speak TLS, and whether it must. The reactor does the rest.

use super::detect::Opening;
use super::{Context, Effect};
use crate::jobs::Refusal;

/// A fatal `protocol_version` alert. It makes a TLS client fail at once instead of retrying.
const ALERT: [u8; 7] = [0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x46];
/// In place of a PING's echo, it makes a plaintext PyTorch client fail at once.
const PYTORCH_TLS_REQUIRED: [u8; 4] = 0x7F4C_5352_u32.to_le_bytes();
/// What PyTorch names its pre-shared key. It is the same for everyone, so it identifies no tenant.
const PRE_SHARED_KEY_IDENTITY: &[u8] = b"torch.distributed.TCPStore.psk";
const RECORD_HEADER_BYTES: usize = 5;

/// Handles a connection whose `first` bytes are the start of a ClientHello.
pub fn answer_hello(first: &[u8], cx: &mut Context<'_>) -> Result<(), Refusal> {
    let Some(&[.., high, low]) = first.first_chunk::<RECORD_HEADER_BYTES>() else { return Ok(()) };
    let length = RECORD_HEADER_BYTES + usize::from(u16::from_be_bytes([high, low]));
    let cause = match first.get(..length) {
        _ if cx.is_secure => "it offered TLS inside TLS",
        Some(hello)
            if hello
                .windows(PRE_SHARED_KEY_IDENTITY.len())
                .any(|it| it == PRE_SHARED_KEY_IDENTITY) =>
        {
            "it offered a pre-shared key, and only certificates are accepted; unset \
             TORCH_TCPSTORE_TLS_PSK and TORCH_TCPSTORE_TLS_PSK_FILE"
        }
        _ if cx.job.tenant.tls().is_none() => {
            "it offered TLS, and the job's tenant has no client_ca"
        }
        Some(_) => {
            cx.effects.socket.push(Effect::StartTls);
            return Ok(());
        }
        None => return Ok(()),
    };
    cx.outbox.put(&ALERT);
    Err(Refusal::Tls(cause.into()))
}

/// Refuses plaintext on a job that requires TLS.
pub fn require(opening: Opening, cx: &mut Context<'_>) -> Result<(), Refusal> {
    if cx.is_secure || !cx.job.requires_tls() {
        return Ok(());
    }
    match opening {
        Opening::PyTorch => cx.outbox.put(&PYTORCH_TLS_REQUIRED),
        Opening::TorchNpu => cx.effects.socket.push(Effect::ResetOnClose),
        _ => {}
    }
    Err(Refusal::Tls("it spoke plaintext to a job that requires a certificate".into()))
}
