//! Stopping one thread of a child, as a debugger does.
#![expect(unsafe_code, reason = "ptrace has no safe wrapper")]

use std::{fs, io, ptr};

use super::could_not_run;

/// The thread goes on when this is dropped.
pub struct Stopped(libc::pid_t);

impl Stopped {
    /// Reports the calling test as not run if the host forbids it.
    pub fn thread(process: u32, name: &str) -> Option<Self> {
        let mut tasks = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
        let is_it = |task: &fs::DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim() == name)
        };
        let thread: libc::pid_t =
            tasks.find(is_it).unwrap().file_name().to_str().unwrap().parse().unwrap();
        let none = ptr::null_mut::<libc::c_void>();
        // SAFETY: none of these calls is given any memory.
        let stopped = unsafe {
            libc::ptrace(libc::PTRACE_SEIZE, thread, none, none) == 0
                && libc::ptrace(libc::PTRACE_INTERRUPT, thread, none, none) == 0
                && libc::waitpid(thread, ptr::null_mut(), libc::__WALL) == thread
        };
        if !stopped {
            could_not_run(&format!("it needs ptrace: {}", io::Error::last_os_error()));
        }
        stopped.then(|| Self(thread))
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let none = ptr::null_mut::<libc::c_void>();
        // SAFETY: the call is given no memory.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, none, none) };
    }
}
