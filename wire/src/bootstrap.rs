//! The bootstrap root of rocSHMEM, MSCCL++ and NCCL. `docs/protocols/bootstrap.md` describes the
//! bytes.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use crate::blobs::{array_at, u64_at};
use crate::{DecodeError, Decoded};

pub const UNIQUE_ID_BYTES: usize = 128;
/// A Linux `sockaddr_in6`, or a `sockaddr_in` and padding.
pub const ADDRESS_BYTES: usize = 28;
/// From 2.23, NCCL's ranks describe themselves with this much in place of an address.
pub const CONNECT_INFO_BYTES: usize = 128;

const MINT_MARK: u16 = u16::from_le_bytes(*b"mu");
const SOCKET_TYPE: u32 = 1;
/// The magic, the socket type and the payload's length.
const HEAD_BYTES: usize = 16;
// Linux's numbers, whatever the host.
const FAMILY_IPV4: u16 = 2;
const FAMILY_IPV6: u16 = 10;

/// Names a communicator. It is the start of the unique id, and of every connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Magic(pub u64);

impl Magic {
    /// Keeps 48 bits of `random`, behind two bytes that begin no other protocol.
    pub fn mint(random: u64) -> Self {
        Self(random << 16 | u64::from(MINT_MARK))
    }

    /// Then it is meant for one communicator. Others may be constants that every launch uses.
    pub fn is_minted(self) -> bool {
        self.0 as u16 == MINT_MARK
    }
}

impl fmt::Display for Magic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// All that a rank ever says. Its numbers have not been checked against each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckIn<'a> {
    pub magic: Magic,
    pub rank: i32,
    pub ranks: i32,
    /// False for NCCL's communicators with several roots, and for those that are growing.
    pub is_ordinary: bool,
    /// Where the rank waits for the root.
    pub dial_back: SocketAddr,
    /// How other ranks reach it. Opaque, and passed on unchanged.
    pub contact: &'a [u8],
}

pub fn decode(input: &[u8]) -> Decoded<CheckIn<'_>> {
    let word_at = |offset| array_at(input, offset).map(u32::from_le_bytes);
    if word_at(8).is_some_and(|socket_type| socket_type != SOCKET_TYPE) {
        return Err(DecodeError::Malformed("its socket type is not the bootstrap's"));
    }
    let (Some(magic), Some(length)) = (u64_at(input, 0), word_at(12)) else { return Ok(None) };
    // After the rank and the count: a root's index, the number of roots, and an offset.
    let ordinary: &[u32] = match length {
        64 => &[],
        172 => &[0, 1],
        176 => &[0, 1, 0],
        _ => return Err(DecodeError::Malformed("a check-in is not 64, 172 or 176 bytes long")),
    };
    let end = HEAD_BYTES + length as usize;
    let Some(message) = input.get(..end) else { return Ok(None) };

    let number = |index: usize| word_at(HEAD_BYTES + 4 * index).unwrap_or_default();
    let addresses = &message[HEAD_BYTES + 4 * (2 + ordinary.len())..];
    let (dial_back, contact) = addresses.split_at(ADDRESS_BYTES);
    let check_in = CheckIn {
        magic: Magic(magic),
        rank: number(0).cast_signed(),
        ranks: number(1).cast_signed(),
        is_ordinary: (2..).zip(ordinary).all(|(index, usual)| number(index) == *usual),
        dial_back: decode_address(dial_back)
            .ok_or(DecodeError::Malformed("its dial-back address is neither IPv4 nor IPv6"))?,
        contact,
    };
    Ok(Some((check_in, end)))
}

impl CheckIn<'_> {
    /// As a rank would write it: with a connect info, in NCCL's newest form.
    pub fn encode(&self) -> Vec<u8> {
        let roots = if self.is_ordinary { 1 } else { 2 };
        let numbers = [self.rank, self.ranks, 0, roots, 0].map(i32::to_le_bytes);
        let numbers = &numbers[..if self.contact.len() == ADDRESS_BYTES { 2 } else { 5 }];
        let payload = [numbers.as_flattened(), &encode_address(self.dial_back), self.contact];
        message(self.magic, &payload.concat())
    }
}

/// A connection's whole content. The root's `payload` is the next rank's contact.
pub fn message(magic: Magic, payload: &[u8]) -> Vec<u8> {
    [&head(magic, payload.len())[..], payload].concat()
}

/// There is no error message, but a rank fails at once on a length above the one it expects.
pub fn failure(magic: Magic, contact_bytes: usize) -> Vec<u8> {
    head(magic, contact_bytes + 1)
}

fn head(magic: Magic, length: usize) -> Vec<u8> {
    let words = [SOCKET_TYPE, length as u32].map(u32::to_le_bytes);
    [&magic.0.to_le_bytes(), words.as_flattened()].concat()
}

/// What sends every rank that is given it to `root`.
pub fn unique_id(magic: Magic, root: SocketAddr) -> [u8; UNIQUE_ID_BYTES] {
    let mut id = [0; UNIQUE_ID_BYTES];
    id[..8].copy_from_slice(&magic.0.to_le_bytes());
    id[8..][..ADDRESS_BYTES].copy_from_slice(&encode_address(root));
    id
}

pub fn encode_address(address: SocketAddr) -> [u8; ADDRESS_BYTES] {
    let mut bytes = [0; ADDRESS_BYTES];
    let family = match address.ip() {
        IpAddr::V4(ip) => {
            bytes[4..8].copy_from_slice(&ip.octets());
            FAMILY_IPV4
        }
        IpAddr::V6(ip) => {
            bytes[8..24].copy_from_slice(&ip.octets());
            FAMILY_IPV6
        }
    };
    bytes[..2].copy_from_slice(&family.to_le_bytes());
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    bytes
}

/// Leaves out an IPv6 scope, which means nothing on another host.
fn decode_address(bytes: &[u8]) -> Option<SocketAddr> {
    let ip = match u16::from_le_bytes(array_at(bytes, 0)?) {
        FAMILY_IPV4 => IpAddr::from(array_at::<4>(bytes, 4)?),
        FAMILY_IPV6 => IpAddr::from(array_at::<16>(bytes, 8)?),
        _ => return None,
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(array_at(bytes, 2)?)))
}
