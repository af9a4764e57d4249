//! XGBoost's tracker protocol, from 2.1 on. `docs/protocols/xgboost.md` gives the format.

mod json;

use std::net::SocketAddr;

use json::Object;
pub use json::Text;

use crate::blobs::array_at;
use crate::{DecodeError, Decoded};

/// What each side sends first.
pub const MAGIC: [u8; 4] = 0xff99_i32.to_le_bytes();
/// Written to a worker's error port, it ends the process. The stock tracker's -1 does not.
pub const STOP: [u8; 4] = 1_i32.to_le_bytes();

/// A frame is parsed in one go, so this bounds how long one printed message can hold a reactor.
pub const FRAME_BYTES_MAX: usize = 1 << 20;
/// Task ids are kept and sorted. Dask's, the longest in use, are a name and an address.
pub const TASK_ID_BYTES_MAX: usize = 1024;

/// All that a connection sends after the magic: who the worker is, and one command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// Meaningless in a start.
    pub rank: i64,
    pub task_id: Text<'a>,
    pub command: Command<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    Start { port: u16, error_port: u16 },
    Shutdown,
    Error { message: Text<'a> },
    Print { message: Text<'a> },
}

/// Decodes the two frames that follow the magic. Only their lengths are read until both are whole.
pub fn decode(input: &[u8]) -> Decoded<Request<'_>> {
    let Some((hello, hello_bytes)) = frame(input)? else { return Ok(None) };
    let Some((command, command_bytes)) = frame(&input[hello_bytes..])? else { return Ok(None) };

    let [rank, task_id, world_size] = Object(hello).fields(["rank", "task_id", "world_size"])?;
    let [cmd, port, error_port, message] =
        Object(command).fields(["cmd", "port", "error_port", "msg"])?;
    let (rank, task_id) = (rank.integer()?, task_id.text()?);
    if task_id.bytes().nth(TASK_ID_BYTES_MAX).is_some() {
        return Err(DecodeError::Malformed("an XGBoost task id is longer than 1 KiB"));
    }
    let command = match cmd.integer()? {
        1 if world_size.integer()? != -1 => {
            return Err(DecodeError::Malformed("an XGBoost worker that has a rank sent a start"));
        }
        1 => Command::Start {
            port: listening_port(port.integer()?)?,
            error_port: listening_port(error_port.integer()?)?,
        },
        2 => Command::Shutdown,
        3 => Command::Error { message: message.text()? },
        4 => Command::Print { message: message.text()? },
        other => return Err(DecodeError::UnknownOpcode(other.try_into().unwrap_or(u32::MAX))),
    };
    Ok(Some((Request { rank, task_id, command }, hello_bytes + command_bytes)))
}

fn frame(input: &[u8]) -> Decoded<&[u8]> {
    let Some(length) = array_at(input, 0).map(i32::from_le_bytes) else { return Ok(None) };
    match usize::try_from(length) {
        Ok(length @ ..=FRAME_BYTES_MAX) => Ok(input.get(4..4 + length).map(|it| (it, 4 + length))),
        _ => Err(DecodeError::Malformed("an XGBoost frame's length is negative or over 1 MiB")),
    }
}

fn listening_port(number: i64) -> Result<u16, DecodeError> {
    let port = u16::try_from(number).ok().filter(|&port| port > 0);
    port.ok_or(DecodeError::Malformed("an XGBoost worker's port is not from 1 to 65535"))
}

/// The first answer to a start.
pub fn world_size_frame(world_size: u32) -> Vec<u8> {
    framed(&format!(r#"{{"world_size":{world_size}}}"#))
}

/// The second answer: the next worker in the ring. A worker's own rank is the one before `rank`.
pub fn next_worker_frame(rank: u32, address: SocketAddr) -> Vec<u8> {
    let (host, port) = (address.ip().to_canonical(), address.port());
    framed(&format!(r#"{{"host":"{host}","port":{port},"rank":{rank}}}"#))
}

fn framed(json: &str) -> Vec<u8> {
    [&(json.len() as i32).to_le_bytes(), json.as_bytes()].concat()
}
