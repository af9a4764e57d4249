//! PyTorch 1.13 to 2.1, whose ambiguous requests are settled by the reactor's timers.

use muster_wire::pytorch::Encoder;

use crate::harness::{Client, Setup, request};

in_every_setup!(an_unpinned_delete_is_refused_and_spares_the_key_and_the_silent_connection);

/// One request, under the opcode that releases before 2.2 gave it.
pub fn numbered(opcode: u8, request: &Encoder) -> Vec<u8> {
    [&[opcode], &request.bytes()[1..]].concat()
}

fn an_unpinned_delete_is_refused_and_spares_the_key_and_the_silent_connection(setup: Setup) {
    let server = setup.start();
    let [mut old, _silent] = [(); 2].map(|()| Client::connect(server.address()));
    old.write([6]);
    assert_eq!(old.number(), 0);
    old.write(numbered(0, request().set("/k", "kept")));
    old.write(numbered(8, request().delete_key("/k")));
    assert_eq!(old.read_until_closed(), b"");

    assert_eq!(server.admin.metric("muster_refusals_total{reason=\"unknown_protocol\"}"), 1);
    server.admin.await_metric("muster_connections", 1);
    assert_eq!(server.rank().get("/k"), b"kept");
}
