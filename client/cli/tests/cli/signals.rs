//! To whoever started it, `muster run` behaves as its command does.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use musterd::Server;
use rustix::process::{Signal, WaitOptions, waitpid};
use rustix::pty::{self, OpenptFlags};

use crate::support::{Expect, MUSTER, Running, isolated, launch, muster, serve};

/// Prints each signal's name, and exits 42 on SIGTERM. It gives up after a minute.
const REPORTER: &str = r#"
    for name in HUP INT QUIT USR1 USR2 ALRM; do trap "echo $name" $name; done
    trap "exit 42" TERM
    echo ready
    while [ $((naps += 1)) -lt 3000 ]; do sleep 0.02; done
    echo outlived"#;

const NEW_SESSION: [&str; 2] = ["setsid", "--ctty"];
const CONTAINER: [&str; 5] = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"];

/// `env` undoes what the test's own starter may have ignored, as a shell's `&` does.
fn launcher(server: &Server, wrapper: &[&str], script: &str) -> Command {
    let mut command = isolated("env", server.admin_address());
    command.arg("--default-signal").args(wrapper);
    command.args([MUSTER, "run", "--job=j", "sh", "-c", script]);
    command
}

fn reporter(server: &Server, wrapper: &[&str]) -> Command {
    launcher(server, wrapper, REPORTER)
}

/// Gives the command a new terminal, whose keyboard is returned.
fn on_a_terminal(mut command: Command) -> (Running, File) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let keyboard = pty::openpt(flags).unwrap();
    pty::unlockpt(&keyboard).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
    (Running::start(command.stdin(terminal)), keyboard.into())
}

#[test]
fn signals_go_in_and_the_status_comes_out() {
    let server = serve();
    let mut running = Running::start(&mut reporter(&server, &[]));
    for (signal, name) in [
        (Signal::HUP, "HUP"),
        (Signal::INT, "INT"),
        (Signal::QUIT, "QUIT"),
        (Signal::USR1, "USR1"),
        (Signal::USR2, "USR2"),
        (Signal::ALARM, "ALRM"),
    ] {
        running.signal(signal);
        assert_eq!(running.line(), name);
    }
    running.signal(Signal::TERM);
    assert_eq!(running.finish().0.code(), Some(42));
}

#[test]
fn death_by_signal_is_passed_on_after_the_hold_is_dropped() {
    let server = serve();
    for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGSEGV, libc::SIGPIPE] {
        let script = format!("ulimit -c 0; kill -{signal} $$");
        let status = launch(&server, "--job j", &script).output().unwrap().status;
        assert_eq!((status.signal(), status.core_dumped()), (Some(signal), false));
        muster(&server, "job show j").fails(3, "has ended (finished)");
    }
}

#[test]
fn the_command_does_not_outlive_a_killed_launcher() {
    let server = serve();
    let mut running = Running::start(&mut reporter(&server, &[]));
    running.signal(Signal::KILL);
    assert_eq!(running.line(), "");
}

#[test]
fn ctrl_c_arrives_once() {
    let server = serve();
    let (mut running, mut keyboard) = on_a_terminal(reporter(&server, &NEW_SESSION));
    // Held back until the command has had its own, so that a second could not merge with it.
    running.signal(Signal::STOP);
    waitpid(Some(running.pid()), WaitOptions::UNTRACED).unwrap();
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(running.line(), "INT");
    running.signal(Signal::CONT);
    running.signal(Signal::USR1);
    assert_eq!(running.line(), "USR1");
    running.signal(Signal::TERM);
    assert_eq!(running.line(), "");
}

#[test]
fn a_hang_up_that_only_the_launcher_hears_is_passed_on() {
    let server = serve();
    let (mut running, keyboard) = on_a_terminal(reporter(&server, &NEW_SESSION));
    drop(keyboard);
    assert_eq!(running.line(), "HUP");
}

#[test]
fn signals_are_passed_on_in_a_container_whose_session_and_group_are_led_from_outside() {
    // Each signal sets off the next, so the status shows that the launcher came through them all.
    let chain = r#"
        trap 'kill -HUP $PPID' INT
        trap 'exit 42' HUP
        echo ready
        while [ $((naps += 1)) -lt 3000 ]; do sleep 0.02; done"#;
    let server = serve();
    let wrapper = [&NEW_SESSION[..], &CONTAINER].concat();
    let (mut running, mut keyboard) = on_a_terminal(launcher(&server, &wrapper, chain));
    keyboard.write_all(b"\x03").unwrap();
    let (status, stderr) = running.finish();
    assert_eq!(status.code(), Some(42), "{stderr}");
}

#[test]
fn what_the_launcher_ignores_the_command_ignores() {
    let server = serve();
    let mut command = isolated("env", server.admin_address());
    command.args(["--ignore-signal=HUP,CHLD", "--block-signal=CHLD", MUSTER, "run", "sh", "-c"]);
    command.arg("kill -HUP $PPID $$; exit 3").exits(3);
}
