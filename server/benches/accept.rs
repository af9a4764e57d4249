//! What a connection costs the one reactor that has its job's listener, beyond what it costs the
//! reactor that serves it. More cores do not share that part.
//!
//! `cargo bench -p musterd --bench accept`. Two reactors take half the connections each, and only
//! one of them accepts, so the serial part is the difference between their CPU clocks.

use std::net::TcpStream;
use std::time::Duration;

use musterd::reactor::Stats;
use musterd::settings::IoChoice;
use musterd::{Server, Settings};
use socket2::SockRef;

const RUNS: usize = 9;
/// They must all fit the listen queue, and both their ends the open-file limit.
const CONNECTIONS: usize = 2000;

fn stats(server: &Server) -> Vec<Stats> {
    server.reactors().reports().into_iter().map(|it| it.expect("the reactor answers")).collect()
}

fn serial_cost(io: IoChoice) -> Duration {
    let settings = Settings { io, reactors: 2, spread_after: 0, ..Settings::ephemeral() };
    let server = Server::start(settings).expect("the server starts");
    let before = stats(&server);

    // As in a storm, the queue is full by the time that the reactor looks.
    let paused = [0, 1].map(|reactor| server.reactors().quiesce(reactor));
    let connect = |_| {
        let client = TcpStream::connect(server.job_addresses()[0]).expect("try ulimit -n 8192");
        SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
        client
    };
    let _clients: Vec<_> = (0..CONNECTIONS).map(connect).collect();
    drop(paused);

    let after = loop {
        std::thread::sleep(Duration::from_millis(50));
        let now = stats(&server);
        if now.iter().map(|it| it.connections).sum::<usize>() == CONNECTIONS {
            break now;
        }
    };
    let [first, second] = [0, 1].map(|reactor| after[reactor].cpu - before[reactor].cpu);
    first.abs_diff(second) / CONNECTIONS as u32
}

fn main() {
    for io in [IoChoice::Uring, IoChoice::Epoll] {
        let mut costs: Vec<_> = (0..RUNS).map(|_| serial_cost(io)).collect();
        costs.sort();
        let (median, least, most) = (costs[RUNS / 2], costs[0], costs[RUNS - 1]);
        let ceiling = 1.0 / median.as_secs_f64();
        println!("{io:?}: {median:?} ({least:?}-{most:?}) a connection, or {ceiling:.0} a second");
    }
}
