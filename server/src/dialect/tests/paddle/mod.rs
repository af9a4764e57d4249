//! Stories in Paddle's protocol, and the words that they share.

mod guard;
mod requests;

use muster_wire::paddle::{Numbering, Request, STARTUP_KEY};

use super::world::{Client, World};

const JOIN: Request<'_> = Request::Add { key: STARTUP_KEY, delta: 1 };

fn ask(world: &mut World, client: Client, request: Request<'_>) -> Vec<u8> {
    world.send(client, &request.encode(Numbering::Current).unwrap());
    world.replies(client)
}

fn ranks<const N: usize>(world: &mut World) -> [Client; N] {
    std::array::from_fn(|_| {
        let client = world.connect();
        assert_eq!(ask(world, client, JOIN).len(), 8);
        client
    })
}

#[track_caller]
fn set(world: &mut World, client: Client, key: &str, value: &str) {
    let request = Request::Set { key: key.as_bytes(), value: value.as_bytes() };
    assert_eq!(ask(world, client, request), b"");
}

/// Returns whether it was answered at once.
fn wait(world: &mut World, client: Client, key: &str) -> bool {
    !ask(world, client, Request::Wait { key: key.as_bytes() }).is_empty()
}

/// As Paddle does it: WAIT, which must not park, then GET.
#[track_caller]
fn fetch(world: &mut World, client: Client, key: &str) -> String {
    assert!(wait(world, client, key), "{key} is not there yet");
    let reply = ask(world, client, Request::Get { key: key.as_bytes() });
    String::from_utf8(reply[8..].into()).unwrap()
}
