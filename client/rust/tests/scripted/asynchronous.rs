//! Dropped futures and time-outs, on each async runtime.

use std::time::Duration;

use muster_client::{AsyncClient, Error, Runtime, Tokio};
use tokio::time::{sleep, timeout};

use crate::peer::{BRIEF, Script, blob, options, requests};

/// More than the socket buffers of both ends hold together.
const OVERSIZE_BYTES: usize = 48 << 20;

macro_rules! on_each_runtime {
    ($($story:ident),* $(,)?) => {
        mod on_tokio {$(
            #[tokio::test]
            async fn $story() {
                super::$story::<muster_client::Tokio>().await;
            }
        )*}

        #[cfg(all(feature = "tokio-uring", target_os = "linux"))]
        mod on_uring {$(
            #[test]
            fn $story() {
                if musterd::testing::io_uring_works() {
                    tokio_uring::start(super::$story::<muster_client::Uring>());
                }
            }
        )*}
    };
}

on_each_runtime!(
    a_time_out_leaves_the_connection_usable,
    a_dropped_wait_is_cancelled_by_the_next_call,
    a_dropped_call_has_the_rest_of_its_reply_discarded,
    a_dropped_call_has_the_rest_of_its_request_sent,
    dropping_a_parked_client_closes_its_connection,
);

async fn connect<R: Runtime>(script: &Script) -> AsyncClient<R> {
    AsyncClient::connect(&script.address, &options()).await.unwrap()
}

/// Starts `call`, which the script keeps from finishing, and drops it.
async fn abandon<T>(call: impl Future<Output = T>) {
    assert!(timeout(BRIEF, call).await.is_err());
}

async fn assert_in_step<R: Runtime>(mut client: AsyncClient<R>, script: Script) {
    assert_eq!(client.add("n", 1).await.unwrap(), 42);
    script.finish();
}

async fn a_time_out_leaves_the_connection_usable<R: Runtime>() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().wait(&["k"]).cancel_wait()).send([1]);
        peer.expect(requests().wait(&["k"]).cancel_wait()).send([0]).send([1]);
        peer.expect(requests().get("k")).send(blob(b"v")).answer_add();
    });
    let mut client = connect::<R>(&script).await;
    client.set_wait_timeout(BRIEF);
    assert!(matches!(client.get("k").await, Err(Error::TimedOut)));
    assert_eq!(client.get("k").await.unwrap(), b"v");
    assert_in_step(client, script).await;
}

async fn a_dropped_wait_is_cancelled_by_the_next_call<R: Runtime>() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().wait(&["k"])).await_cue().send([0]);
        peer.expect(requests().cancel_wait()).await_cue().send([1]).answer_add();
    });
    let mut client = connect::<R>(&script).await;
    client.set_wait_timeout(Duration::MAX);
    abandon(client.wait(&["k"])).await;
    script.cue();
    // This one is dropped while it clears up after the first, between the `00` and the `01`.
    abandon(client.set("never", "sent")).await;
    script.cue();
    assert_in_step(client, script).await;
}

async fn a_dropped_call_has_the_rest_of_its_reply_discarded<R: Runtime>() {
    let script = Script::after_handshake(|peer| {
        let reply = blob(&[9; 100_000]);
        peer.expect(requests().compare_set("k", "", "v")).send(&reply[..1000]);
        peer.await_cue().send(&reply[1000..]).answer_add();
    });
    let mut client = connect::<R>(&script).await;
    abandon(client.compare_set("k", "", "v")).await;
    script.cue();
    assert_in_step(client, script).await;
}

async fn a_dropped_call_has_the_rest_of_its_request_sent<R: Runtime>() {
    let value = Vec::from_iter(0..=250).repeat(OVERSIZE_BYTES / 251);
    let mut expected = requests();
    expected.set("k", &value);
    let script = Script::after_handshake(move |it| it.await_cue().expect(&expected).answer_add());
    let mut client = connect::<R>(&script).await;
    abandon(client.set("k", value)).await;
    abandon(client.ping()).await;
    script.cue();
    assert_in_step(client, script).await;
}

async fn dropping_a_parked_client_closes_its_connection<R: Runtime>() {
    let script = Script::after_handshake(|it| it.expect(requests().wait(&["k"])).expect_close());
    let mut client = connect::<R>(&script).await;
    abandon(client.wait(&["k"])).await;
    drop(client);
    // On tokio-uring the socket closes only if the runtime keeps turning.
    while !script.has_ended() {
        sleep(BRIEF).await;
    }
    script.finish();
}

#[tokio::test]
async fn a_tokio_client_can_be_spawned() {
    let script = Script::after_handshake(|peer| {
        peer.expect(requests().multi_set(&[("k", "v")]).wait(&["k"])).send([0]);
        peer.expect(requests().multi_get(&["k"])).send(blob(b"v"));
        peer.expect(requests().queue_pop("q")).send(1_i64.to_le_bytes()).send(blob(b"item"));
    });
    let address = script.address.clone();
    let task = tokio::spawn(async move {
        let mut client = AsyncClient::<Tokio>::connect(&address, &options()).await?;
        client.multi_set(&[("k", "v")]).await?;
        Ok::<_, Error>((client.multi_get(&["k"]).await?, client.queue_pop("q").await?))
    });
    assert_eq!(task.await.unwrap().unwrap(), (vec![b"v".to_vec()], b"item".to_vec()));
    script.finish();
}
