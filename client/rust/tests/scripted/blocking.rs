//! Time-outs and bad replies. All three clients share the code for these.

use std::io::ErrorKind;

use muster_client::{Client, Error};

use crate::peer::{BRIEF, PATIENT, Script, blob, options, requests};

#[test]
fn a_time_out_cancels_the_wait() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().wait(&["k"]).cancel_wait()).send([1]).answer_add();
    });
    let mut client = Client::connect(&script.address, &options().wait_timeout(BRIEF)).unwrap();
    assert!(matches!(client.get("k"), Err(Error::TimedOut)));
    assert_eq!(client.add("n", 1).unwrap(), 42);
    script.finish();
}

#[test]
fn a_release_that_overtakes_the_cancel_counts() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().barrier("b", 2).cancel_wait()).send([0, 1]).answer_add();
    });
    let mut client = Client::connect(&script.address, &options().wait_timeout(BRIEF)).unwrap();
    client.barrier("b", 2).unwrap();
    assert_eq!(client.add("n", 1).unwrap(), 42);
    script.finish();
}

#[test]
fn a_stalled_reply_is_discarded_when_it_comes() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().num_keys()).send([7, 0, 0]).await_cue().send([0; 5]);
        peer.expect(requests().set("k", "v"));
    });
    let mut client = Client::connect(&script.address, &options().reply_timeout(BRIEF)).unwrap();
    assert!(matches!(client.num_keys(), Err(Error::Unresponsive)));
    assert!(matches!(client.set("never", "sent"), Err(Error::Unresponsive)));
    script.cue();
    while let Err(error) = client.set("k", "v") {
        assert!(matches!(error, Error::Unresponsive), "{error}");
    }
    script.finish();
}

#[test]
fn a_consumer_that_loses_its_item_waits_again() {
    let script = Script::after_handshake(|peer| {
        for _ in 0..2 {
            peer.expect(requests().queue_pop("q")).send([0; 8]);
            peer.expect(requests().wait(&["q"])).send([0]);
            peer.expect(requests().cancel_wait()).send([1]);
        }
        peer.expect(requests().queue_pop("q")).send(1_i64.to_le_bytes()).send(blob(b"item"));
    });
    let mut client = Client::connect(&script.address, &options().wait_timeout(PATIENT)).unwrap();
    assert_eq!(client.queue_pop("q").unwrap(), b"item");
    script.finish();
}

#[test]
fn an_announced_exabyte_is_not_allocated() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().compare_set("k", "", "v")).send((1_u64 << 60).to_le_bytes());
    });
    let mut client = Client::connect(&script.address, &options()).unwrap();
    let Err(Error::Disconnected(cause)) = client.compare_set("k", "", "v") else { panic!() };
    assert_eq!(cause.kind(), ErrorKind::UnexpectedEof);
    script.finish();
}

#[test]
fn a_reply_that_cannot_be_right_ends_the_connection() {
    for reply in [vec![0; 9], (-1_i64).to_le_bytes().to_vec()] {
        let script = Script::after_handshake(|peer| {
            peer.expect(requests().num_keys()).send(reply).expect_close();
        });
        let mut client = Client::connect(&script.address, &options()).unwrap();
        assert!(matches!(client.num_keys(), Err(Error::Protocol(_))));
        assert!(matches!(client.set("k", "v"), Err(Error::Disconnected(_))));
        drop(client);
        script.finish();
    }
}

#[test]
fn prefixes_nest_as_in_pytorch() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().startup_add()).send(1_i64.to_le_bytes());
        peer.expect(requests().set("job//k", "v").list_keys()).send(3_i64.to_le_bytes());
        peer.send(blob(b"init/")).send(blob(b"/job//k")).send(blob(b"/job/other"));
    });
    let mut client = Client::connect(&script.address, &options().prefix("job").prefix("")).unwrap();
    assert_eq!(client.check_in().unwrap(), 1);
    client.set("k", "v").unwrap();
    assert_eq!(client.list_keys().unwrap(), [b"k"]);
    script.finish();
}
