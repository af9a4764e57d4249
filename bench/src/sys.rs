//! The system calls that have no safe wrapper.

#![expect(unsafe_code, reason = "this file holds all of bench's")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use muster_relay::driver::Link;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, UnshareFlags, sched_setaffinity};
use tokio::io::unix::AsyncFd;

/// From `linux/in.h`. It applies to IPv6 sockets too.
const IP_LOCAL_PORT_RANGE: libc::c_int = 51;

/// `connect` tries every even port before any odd one, so once half the range is taken each call
/// costs a long search. From Linux 6.8, a socket with a range of its own is spared that. Older
/// kernels refuse or ignore the option, and are only slower.
pub fn use_ports_of_either_parity(socket: BorrowedFd<'_>) {
    // 1 to 65535, which the kernel narrows to the host's range.
    set_ip_option(socket, IP_LOCAL_PORT_RANGE, 0xFFFF_0001).ok();
}

/// Leaves the port to `connect`, which may use the same one from each source address.
pub fn bind_without_port(socket: BorrowedFd<'_>) -> io::Result<()> {
    set_ip_option(socket, libc::IP_BIND_ADDRESS_NO_PORT, 1)
}

fn set_ip_option(socket: BorrowedFd<'_>, name: libc::c_int, value: u32) -> io::Result<()> {
    let (pointer, length) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, name, pointer, length) })
}

pub fn descriptor(stream: &tokio_uring::net::TcpStream) -> BorrowedFd<'_> {
    // SAFETY: the stream keeps its descriptor open, and the result borrows the stream.
    unsafe { BorrowedFd::borrow_raw(stream.as_raw_fd()) }
}

/// Has tokio say when the link can be read or written.
pub fn watch(link: Link) -> io::Result<AsyncFd<Link>> {
    // SAFETY: a link owns one socket all its life, and we never assign to one that is watched.
    Ok(unsafe { AsyncFd::register(link) }?)
}

/// The time that all threads of a process have run, ended ones included, to the nanosecond.
pub fn process_cpu_time(pid: u32) -> io::Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the pointer is to a local of the right type.
    match unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) } {
        // SAFETY: likewise.
        0 => check(unsafe { libc::clock_gettime(clock, &mut time) })?,
        error => return Err(io::Error::from_raw_os_error(error)),
    }
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The child will run on `cpus`, and the kernel will kill it when the calling thread ends.
pub fn tie_to_this_thread(command: &mut Command, cpus: CpuSet) {
    let parent = getpid();
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(sched_setaffinity(None, &cpus)?)
    };
    // SAFETY: between fork and exec, `prepare` only makes system calls. It takes no lock and does
    // not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// With `as_new_user`, the process must have one thread.
pub fn enter_new_network(as_new_user: bool) -> io::Result<()> {
    let user = if as_new_user { UnshareFlags::NEWUSER } else { UnshareFlags::empty() };
    // SAFETY: the call is unsafe for unsharing the descriptor table, which these flags do not.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET | user) }?)
}

pub fn bring_up_loopback() -> io::Result<()> {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None)?;
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: this request reads one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
