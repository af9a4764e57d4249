//! Runs every operation against the store at `HOST:PORT`, Muster or PyTorch's own, and checks each
//! answer. It exits with a non-zero status at the first that is wrong. Nothing else may write to
//! the store meanwhile.
//!
//! ```sh
//! cargo run -p muster-client --example tour -- 127.0.0.1:29500
//! ```

use std::time::Duration;

use muster_client::{AsyncClient, Client, Error, Options, Runtime, Tokio};

/// For waits that are meant to time out.
const BRIEF: Duration = Duration::from_millis(20);
/// For waits that are meant to succeed.
const PATIENT: Duration = Duration::from_secs(30);

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn main() -> Outcome {
    let address = &std::env::args().nth(1).ok_or("usage: tour HOST:PORT")?;
    blocking(address)?;
    println!("blocking: ok");
    on_tokio(address)?;
    println!("tokio: ok");
    #[cfg(all(feature = "tokio-uring", target_os = "linux"))]
    {
        on_uring(address)?;
        println!("tokio-uring: ok");
    }
    Ok(())
}

/// With a new prefix each time, so that the tour can run again on the same store.
fn fresh_options() -> Options {
    let run = format!("tour-{:016x}", fastrand::u64(..));
    Options::new().prefix(&run).connect_timeout(PATIENT).wait_timeout(PATIENT)
}

fn blocking(address: &str) -> Outcome {
    let options = fresh_options();
    let connect = |part| Client::connect(address, &options.clone().prefix(part));

    let mut outer = Client::connect(address, &options)?;
    let workers = outer.check_in()?;
    assert_eq!(outer.check_in()?, workers + 1);

    values(&mut connect("values")?)?;
    assert_eq!(outer.get("values/greeting")?, b"hello, world");
    counters(&mut connect("counters")?)?;
    waits(&mut connect("waits")?, &mut connect("waits")?)?;
    queues(&mut connect("queues")?, &mut connect("queues")?)?;
    refusal(&mut connect("refusal")?)
}

fn on_tokio(address: &str) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(asynchronously::<Tokio>(address))
}

#[cfg(all(feature = "tokio-uring", target_os = "linux"))]
fn on_uring(address: &str) -> Outcome {
    let runtime = tokio_uring::Runtime::new(&tokio_uring::builder())
        .map_err(|refusal| format!("this host refuses io_uring: {refusal}"))?;
    runtime.block_on(asynchronously::<muster_client::Uring>(address))
}

/// Too long for one send or one receive, and within the 8 MiB that PyTorch's server takes.
fn large_value() -> Vec<u8> {
    (0..=250).collect::<Vec<u8>>().repeat(24_000)
}

fn values(store: &mut Client) -> Outcome {
    let keys_before = store.num_keys()?;
    store.set("greeting", "hello")?;
    store.append("greeting", ", world")?;
    assert_eq!(store.get("greeting")?, b"hello, world");

    store.multi_set(&[("empty", &b""[..]), ("large", &large_value())])?;
    assert!(store.multi_get(&["large", "empty"])? == [large_value(), vec![]]);
    assert!(store.multi_get(&[""; 0])?.is_empty());
    assert!(store.check(&["greeting", "empty"])?);
    assert!(!store.check(&["greeting", "absent"])?);

    assert!(store.delete_key("large")?);
    assert!(!store.delete_key("large")?);
    assert_eq!(store.num_keys()?, keys_before + 2);
    let mut keys = store.list_keys()?;
    keys.sort();
    assert_eq!(keys, [&b"empty"[..], b"greeting"]);
    Ok(store.ping()?)
}

fn counters(store: &mut Client) -> Outcome {
    assert_eq!(store.add("count", 5)?, 5);
    assert_eq!(store.add("count", -7)?, -2);
    assert_eq!(store.get("count")?, b"-2");

    assert_eq!(store.compare_set("leader", "nobody", "a")?, b"nobody");
    assert_eq!(store.compare_set("leader", "", "a")?, b"a");
    assert_eq!(store.compare_set("leader", "", "b")?, b"a");
    assert_eq!(store.compare_set("leader", "a", "b")?, b"b");
    Ok(())
}

fn waits(ours: &mut Client, theirs: &mut Client) -> Outcome {
    ours.set_wait_timeout(BRIEF);
    assert!(matches!(ours.get("late"), Err(Error::TimedOut)));
    assert!(matches!(ours.multi_get(&["late"]), Err(Error::TimedOut)));
    assert!(matches!(ours.barrier("lonely", 2), Err(Error::TimedOut)));

    // With no time at all, the release and the cancel cross on the wire.
    ours.set_wait_timeout(Duration::ZERO);
    ours.set("early", "1")?;
    for _ in 0..100 {
        ours.wait(&["early"])?;
    }
    assert!(matches!(ours.wait(&["early", "late"]), Err(Error::TimedOut)));

    ours.set_wait_timeout(PATIENT);
    std::thread::scope(|scope| {
        let peer = scope.spawn(|| {
            theirs.set("late", "2")?;
            theirs.barrier("gate", 2)
        });
        assert_eq!(ours.multi_get(&["early", "late"])?, [b"1", b"2"]);
        ours.barrier("gate", 2)?;
        Ok(peer.join().expect("the peer does not panic")?)
    })
}

fn queues(consumer: &mut Client, producer: &mut Client) -> Outcome {
    producer.queue_push("work", "first")?;
    producer.queue_push("work", "second")?;
    assert_eq!(producer.queue_len("work")?, 2);
    assert_eq!(consumer.queue_pop("work")?, b"first");
    assert_eq!(consumer.queue_try_pop("work")?, Some(b"second".to_vec()));
    assert_eq!(consumer.queue_try_pop("work")?, None);

    consumer.set_wait_timeout(BRIEF);
    assert!(matches!(consumer.queue_pop("work"), Err(Error::TimedOut)));
    consumer.set("not-a-queue", "1")?;
    assert!(matches!(consumer.queue_pop("not-a-queue"), Err(Error::TimedOut)));
    Ok(())
}

fn refusal(store: &mut Client) -> Outcome {
    store.set("word", "abc")?;
    assert!(matches!(store.add("word", 1), Err(Error::Disconnected(_))));
    assert!(matches!(store.set("word", "1"), Err(Error::Disconnected(_))));
    Ok(())
}

async fn asynchronously<R: Runtime>(address: &str) -> Outcome {
    let options = fresh_options();
    let mut ours = AsyncClient::<R>::connect(address, &options).await?;
    let mut theirs = AsyncClient::<R>::connect(address, &options).await?;

    let large = large_value();
    let (received, ()) = tokio::try_join!(ours.get("large"), theirs.set("large", &large))?;
    assert!(received == large);
    assert!(theirs.delete_key("large").await?);
    tokio::try_join!(ours.barrier("gate", 2), theirs.barrier("gate", 2))?;

    // The wait of a dropped call is released behind our back, and must not pass for an answer.
    assert!(tokio::time::timeout(BRIEF, ours.get("late")).await.is_err());
    assert_eq!(theirs.add("late", 1).await?, 1);
    assert_eq!(ours.add("late", 1).await?, 2);

    let (item, ()) = tokio::try_join!(ours.queue_pop("work"), push_soon(&mut theirs))?;
    assert_eq!(item, b"item");

    // A later push to the queue that we waited on must not end a wait for something else.
    ours.set_wait_timeout(5 * BRIEF);
    let (waited, pushed) = tokio::join!(ours.wait(&["never"]), push_soon(&mut theirs));
    pushed?;
    assert!(matches!(waited, Err(Error::TimedOut)));
    assert_eq!(ours.queue_pop("work").await?, b"item");
    Ok(())
}

async fn push_soon<R: Runtime>(producer: &mut AsyncClient<R>) -> Result<(), Error> {
    tokio::time::sleep(BRIEF).await;
    producer.queue_push("work", "item").await?;
    producer.ping().await
}

#[cfg(test)]
mod tests {
    fn twice_on_muster(part: fn(&str) -> super::Outcome) {
        let server = musterd::Server::start(musterd::Settings::ephemeral()).unwrap();
        let address = server.job_addresses()[0].to_string();
        part(&address).unwrap();
        part(&address).unwrap();
    }

    #[test]
    fn the_blocking_tour_passes() {
        twice_on_muster(super::blocking);
    }

    #[test]
    fn the_tokio_tour_passes() {
        twice_on_muster(super::on_tokio);
    }

    #[test]
    #[cfg(all(feature = "tokio-uring", target_os = "linux"))]
    fn the_uring_tour_passes() {
        if musterd::testing::io_uring_works() {
            twice_on_muster(super::on_uring);
        }
    }
}
