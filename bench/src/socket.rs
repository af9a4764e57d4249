//! Socket options that let one host stand in for thousands.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// From `linux/in.h`. It applies to IPv6 sockets too.
const IP_LOCAL_PORT_RANGE: libc::c_int = 51;

pub fn prepare(socket: BorrowedFd<'_>) -> io::Result<()> {
    use_ports_of_either_parity(socket);
    // Close with a reset. An orderly close holds its port for a minute in TIME_WAIT, and two large
    // runs would leave the whole host without ephemeral ports.
    Ok(rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO))?)
}

/// `connect` tries every even port before any odd one, so once half the range is taken each call
/// costs a long search. From Linux 6.8, a socket with a range of its own is spared that. Older
/// kernels refuse or ignore the option, and are only slower.
#[expect(unsafe_code, reason = "neither rustix nor socket2 has this option")]
fn use_ports_of_either_parity(socket: BorrowedFd<'_>) {
    // 1 to 65535, which the kernel narrows to the host's range.
    let range: u32 = 0xFFFF_0001;
    // SAFETY: the pointer and the length describe `range`, which outlives the call.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IP,
            IP_LOCAL_PORT_RANGE,
            (&raw const range).cast(),
            size_of_val(&range) as libc::socklen_t,
        );
    }
}
