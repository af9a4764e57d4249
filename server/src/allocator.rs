//! The allocator, set so that the process's size follows what jobs are charged.
//!
//! glibc's keeps what each thread has freed for that thread, so the process grew to several times
//! `memory_max`. `docs/performance.md` has this one's figures.

pub use mimalloc::MiMalloc as Allocator;

/// What an allocation wastes up to here is within the fixed overheads that are charged with it.
const ROUNDED_FROM_BYTES: usize = 1024;
const PAGE_BYTES: usize = 4096;

/// Any delay lets a job that churns large values hold twice what it is charged.
pub fn return_freed_memory_at_once() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
}

/// What an allocation really takes. Whole pages at its end that are never written take nothing.
#[inline]
pub fn resident_bytes(bytes: usize) -> usize {
    match bytes {
        ..=ROUNDED_FROM_BYTES => bytes,
        _ => mimalloc::good_size(bytes).min(bytes + PAGE_BYTES),
    }
}
