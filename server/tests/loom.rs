//! Every interleaving of the two places where reactors meet without a shard lock: the claim that
//! ends a wait, and the mailbox. The server's own source files are compiled here against loom.

#[path = "../src/store/claim.rs"]
mod claim;
#[path = "../src/reactor/mailbox.rs"]
mod mailbox;
mod sync {
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::AtomicU32;
}

use std::sync::Arc;

use loom::sync::atomic::{AtomicBool, Ordering};
use loom::thread::{self, JoinHandle};

use claim::{Claim, Tick};
use mailbox::Mailbox;

fn writers(claim: &Arc<Claim>, count: usize) -> Vec<JoinHandle<Tick>> {
    (0..count).map(|_| claim.clone()).map(|claim| thread::spawn(move || claim.tick())).collect()
}

fn releases(filer: Tick, writers: Vec<JoinHandle<Tick>>) -> usize {
    let ticks = writers.into_iter().map(|writer| writer.join().unwrap()).chain([filer]);
    ticks.filter(|&tick| tick == Tick::Released).count()
}

#[test]
fn exactly_one_of_the_filer_and_the_writers_releases_a_wait() {
    loom::model(|| {
        let claim = Arc::new(Claim::filing(0));
        let writers = writers(&claim, 2);
        assert_eq!(releases(claim.filed(2), writers), 1);
        assert!(claim.is_released());
    });
}

#[test]
fn nobody_releases_a_wait_that_still_misses_a_key() {
    loom::model(|| {
        let claim = Arc::new(Claim::filing(0));
        let writers = writers(&claim, 2);
        assert_eq!(releases(claim.filed(3), writers), 0);
        assert!(!claim.is_released());
    });
}

#[test]
fn a_wait_is_released_or_abandoned_and_never_both() {
    loom::model(|| {
        let claim = Arc::new(Claim::filing(0));
        let writers = writers(&claim, 2);
        let filer = claim.filed(2);
        let abandoned = claim.abandon();
        assert_eq!(releases(filer, writers) + usize::from(abandoned), 1);
    });
}

#[test]
fn a_queue_item_is_not_spent_on_a_wait_that_was_abandoned() {
    loom::model(|| {
        let claim = Arc::new(Claim::filing(0));
        claim.filed(1);
        let pusher = writers(&claim, 1).remove(0);
        let expected = if claim.abandon() { Tick::Lost } else { Tick::Released };
        assert_eq!(pusher.join().unwrap(), expected);
        assert!(claim.is_abandoned());
    });
}

#[test]
fn an_item_is_spent_on_a_merged_wait_only_if_its_owner_finds_a_client_released() {
    loom::model(|| {
        let claim = Arc::new(Claim::filing(1));
        claim.filed(1);
        let pusher = thread::spawn({
            let claim = claim.clone();
            move || claim.release_other() || claim.tick() == Tick::Released
        });
        let withdrawn = claim.keep_others(0) + u32::from(claim.abandon());
        assert_eq!((withdrawn + u32::from(pusher.join().unwrap()), claim.others()), (2, 0));
    });
}

#[test]
fn whoever_sees_the_release_sees_what_was_written_before_it() {
    loom::model(|| {
        let (claim, written) = (Arc::new(Claim::filing(0)), Arc::new(AtomicBool::new(false)));
        claim.filed(1);
        let writer = thread::spawn({
            let (claim, written) = (claim.clone(), written.clone());
            move || {
                written.store(true, Ordering::Relaxed);
                claim.tick();
            }
        });
        assert!(!claim.is_released() || written.load(Ordering::Relaxed));
        writer.join().unwrap();
    });
}

/// A mailbox and its eventfd.
#[derive(Default)]
struct Door {
    mailbox: Mailbox<u8>,
    ringing: sync::Mutex<bool>,
}

impl Door {
    fn post(&self, batch: &[u8]) {
        self.mailbox.post(batch.iter().copied(), || *self.ringing.lock().unwrap() = true);
    }

    /// A reactor looks in its mailbox only when the bell rings.
    fn answer(&self) -> Vec<u8> {
        let mut messages = Vec::new();
        if *self.ringing.lock().unwrap() {
            self.mailbox.collect(&mut messages, || *self.ringing.lock().unwrap() = false);
        }
        messages
    }
}

#[test]
fn no_message_is_left_in_the_mailbox_without_a_ring() {
    loom::model(|| {
        let door = Arc::new(Door::default());
        let posters = [&[1, 2][..], &[3]].map(|batch| {
            let door = door.clone();
            thread::spawn(move || door.post(batch))
        });
        let mut received = door.answer();
        posters.into_iter().for_each(|poster| poster.join().unwrap());
        received.extend(door.answer());
        assert!(received == [1, 2, 3] || received == [3, 1, 2], "{received:?}");
    });
}
