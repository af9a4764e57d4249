//! What the server tells systemd. Without `NOTIFY_SOCKET` none of it does anything.

use std::fmt::Display;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};

use sd_notify::NotifyState;

/// Several signs of life in each period, so that a late one does not get the server killed.
const FEEDS_PER_PERIOD: u32 = 4;
const SERVING: NotifyState<'_> = NotifyState::Status("serving");

/// Every port is bound and served. It also ends a reload, whether or not that was accepted.
pub fn ready() {
    notify(&[NotifyState::Ready, SERVING]);
}

pub fn reloading() {
    // `Type=notify-reload` tells by the time that this answers its own signal.
    let now = NotifyState::monotonic_usec_now().ok();
    notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// For a process that has handed over. The new one feeds the watchdog from here on.
pub fn main_process_is(pid: u32) {
    notify(&[NotifyState::MainPid(pid)]);
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// Feeds systemd's watchdog, until dropped, for as long as the server is healthy.
pub struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    /// Does nothing if `WATCHDOG_PID` names another process, so a successor must not inherit that.
    pub fn start<E: Display>(
        check_health: impl Fn() -> Result<(), E> + Send + 'static,
    ) -> io::Result<Self> {
        let period = sd_notify::watchdog_enabled().filter(|period| !period.is_zero());
        let Some(period) = period else { return Ok(Self(None)) };
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("watchdog".into()).spawn(move || {
            loop {
                match check_health() {
                    Ok(()) => notify(&[NotifyState::Watchdog, SERVING]),
                    Err(ailment) => notify(&[NotifyState::Status(&ailment.to_string())]),
                }
                if stopped.recv_timeout(period / FEEDS_PER_PERIOD) != Err(RecvTimeoutError::Timeout)
                {
                    break;
                }
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}
