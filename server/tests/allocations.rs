//! The requests that ranks repeat allocate nothing on a reactor. This is a binary of its own
//! because it replaces the allocator.
#![expect(unsafe_code, reason = "an allocator is unsafe to implement")]

#[path = "sockets/harness/mod.rs"]
#[expect(dead_code, unused_imports, unused_macros, reason = "the socket suite uses the rest")]
mod harness;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use musterd::settings::IoChoice;

use harness::{Client, Setup, request};

static REACTOR_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: all the work is left to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // Asking the standard library for the thread's name could allocate.
        let mut name = [0_u8; 16];
        // SAFETY: the call writes at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        REACTOR_ALLOCATIONS.fetch_add(name.starts_with(b"reactor-").into(), SeqCst);
        // SAFETY: our caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the memory came from `System`, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn allocations_during(work: impl FnOnce()) -> usize {
    let before = REACTOR_ALLOCATIONS.load(SeqCst);
    work();
    REACTOR_ALLOCATIONS.load(SeqCst) - before
}

fn poll(rank: &mut Client, rounds: usize) {
    for _ in 0..rounds {
        rank.add("count", 1);
        assert_eq!(rank.send(request().check(&["id"]).check(&["missing"])).read(2), [0, 1]);
        assert_eq!(rank.get("id"), [7; 128]);
    }
}

fn steady_requests_allocate_nothing(setup: Setup) {
    let server = setup.start_with(|settings| settings.reactors = 1);
    let mut rank = server.rank();
    assert_ne!(allocations_during(|| rank.send(request().set("id", [7; 128])).sync()), 0);
    poll(&mut rank, 100);
    assert_eq!(allocations_during(|| poll(&mut rank, 500)), 0, "{setup:?}");
}

/// One test, since the count is the whole process's.
#[test]
fn add_check_get_and_a_satisfied_wait_allocate_nothing() {
    for io in [IoChoice::Epoll, IoChoice::Uring] {
        Setup { io, layout: harness::Layout::AtHome }.run(steady_requests_allocate_nothing);
    }
}
