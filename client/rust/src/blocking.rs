//! The blocking client: the async one, on a transport that never has to be polled twice.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::transport::blocking::Blocking;
use crate::{AsyncClient, Error, Options};

/// A connection to a store that blocks the calling thread, and needs no runtime. Its operations
/// are those of [`AsyncClient`], where they are described.
///
/// ```
/// use muster_client::{Client, Error, Options};
///
/// fn exchange(address: &str, rank: u32) -> Result<Vec<Vec<u8>>, Error> {
///     let mut store = Client::connect(address, &Options::new())?;
///     store.set(format!("host/{rank}"), format!("node-{rank}"))?;
///     store.multi_get(&["host/0", "host/1"])
/// }
///
/// # let server = musterd::Server::start(musterd::Settings::ephemeral())?;
/// # let address = &server.job_addresses()[0].to_string();
/// std::thread::scope(|ranks| {
///     for rank in 0..2 {
///         ranks.spawn(move || assert_eq!(exchange(address, rank).unwrap(), [b"node-0", b"node-1"]));
///     }
/// });
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Client(AsyncClient<Blocking>);

macro_rules! blocking_forms {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $answer:ty;)*) => {$(
        #[doc = concat!("The blocking form of [`AsyncClient::", stringify!($name), "`].")]
        pub fn $name(&mut self, $($argument: $kind),*) -> Result<$answer, Error> {
            complete(self.0.$name($($argument),*))
        }
    )*};
}

impl Client {
    /// The blocking form of [`AsyncClient::connect`].
    pub fn connect(address: &str, options: &Options) -> Result<Self, Error> {
        complete(AsyncClient::connect(address, options)).map(Self)
    }

    /// Replaces [`Options::wait_timeout`] for the calls that follow.
    pub fn set_wait_timeout(&mut self, timeout: Duration) {
        self.0.set_wait_timeout(timeout);
    }

    blocking_forms! {
        fn ping() -> ();
        fn check_in() -> i64;
        fn set(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> ();
        fn multi_set(pairs: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> ();
        fn append(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> ();
        fn compare_set(
            key: impl AsRef<[u8]>, expected: impl AsRef<[u8]>, desired: impl AsRef<[u8]>
        ) -> Vec<u8>;
        fn add(key: impl AsRef<[u8]>, delta: i64) -> i64;
        fn get(key: impl AsRef<[u8]>) -> Vec<u8>;
        fn multi_get(keys: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>>;
        fn check(keys: &[impl AsRef<[u8]>]) -> bool;
        fn wait(keys: &[impl AsRef<[u8]>]) -> ();
        fn barrier(key: impl AsRef<[u8]>, world_size: u32) -> ();
        fn delete_key(key: impl AsRef<[u8]>) -> bool;
        fn num_keys() -> u64;
        fn list_keys() -> Vec<Vec<u8>>;
        fn queue_push(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> ();
        fn queue_try_pop(key: impl AsRef<[u8]>) -> Option<Vec<u8>>;
        fn queue_pop(key: impl AsRef<[u8]>) -> Vec<u8>;
        fn queue_len(key: impl AsRef<[u8]>) -> u64;
    }
}

fn complete<T>(call: impl Future<Output = T>) -> T {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(answer) => answer,
        Poll::Pending => unreachable!("the blocking transport never yields"),
    }
}
