//! Clients that are deaf, slow, silent or abrupt, and a whole job that gives up at once.

use muster_wire::pytorch::{STOP_WAITING, WAIT_CANCELED};

use super::Bystander;
use crate::harness::{Client, Musterd, Setup, crowd, noise, request};

on_both_drivers!(
    no_kind_of_bad_client_holds_up_a_job_on_the_same_reactor,
    sixteen_thousand_waiters_cancel_or_die_as_their_key_is_set,
);

fn no_kind_of_bad_client_holds_up_a_job_on_the_same_reactor(setup: Setup) {
    let server = setup.start_with(|settings| settings.reactors = 1);
    let (mut bystander, mut reader) = (Bystander::lease(server.admin), server.rank());
    let large = noise(0, 4 << 20);
    reader.send(request().set("large", &large)).sync();

    let mut silent = Client::connect(server.address());
    let mut deaf = server.rank();
    deaf.write(request().get("large").bytes().repeat(8));
    let mut trickler = Client::connect(server.address());
    let trickle = request().validate().multi_set(&[("a", "1"), ("b", "2")]).add("a", 1).take();
    for &byte in &trickle {
        trickler.write([byte]);
        let mut resetter = server.rank();
        resetter.send(request().add("reset", 1).get("large")).read(100);
        resetter.reset();
        Client::connect(server.address()).send(request().validate().append("closed", [byte]));
        bystander.works();
    }

    assert_eq!(trickler.number(), 2);
    silent.send(request().validate()).sync();
    (0..8).for_each(|_| assert!(deaf.blob() == large));
    server.admin.await_metric("muster_connections", 6);
    assert_eq!(reader.add("reset", 0), trickle.len() as i64);
    assert_eq!(reader.get("closed").len(), trickle.len());
    bystander.lost_nothing();
}

fn sixteen_thousand_waiters_cancel_or_die_as_their_key_is_set(setup: Setup) {
    const WAITERS: usize = 16_384;
    let Some(_crowd) = crowd(WAITERS + 1024) else { return };
    let mut server = Musterd::spawn(&mut setup.command(&[]));
    let (address, admin) = (server.address(), server.admin());
    let (mut bystander, mut writer) = (Bystander::lease(admin), Client::join(address));
    let mut waiters = Vec::new();
    for rank in 1..=WAITERS {
        let mut waiter = Client::connect(address);
        waiter.send(request().validate().wait(&["key"]));
        // The backlog may be as short as 128, and an overflow costs a second.
        if rank % 128 == 0 {
            waiter.sync();
        }
        waiters.push(waiter);
    }
    admin.await_metric("muster_waiters", WAITERS as u64 + 1);

    let (mut cancelled, mut patient) = (Vec::new(), Vec::new());
    for (rank, mut waiter) in waiters.into_iter().enumerate() {
        if rank == WAITERS / 2 {
            writer.send(request().set("key", "value"));
        }
        match rank % 64 {
            0 => patient.push(waiter),
            1..32 => waiter.reset(),
            _ => {
                waiter.send(request().cancel_wait().ping(*b"done"));
                cancelled.push(waiter);
            }
        }
        if rank % 512 == 0 {
            bystander.works();
        }
    }
    for mut waiter in cancelled {
        let first = waiter.byte();
        assert_eq!(if first == STOP_WAITING { waiter.byte() } else { first }, WAIT_CANCELED);
        assert_eq!(waiter.read(4), b"done");
        waiter.reset();
    }
    patient.into_iter().for_each(|mut waiter| waiter.expect_release().sync());
    admin.await_metric("muster_connections", 3);
    assert_eq!((admin.metric("muster_waiters"), writer.get("key")), (1, b"value".into()));
    bystander.lost_nothing();
}
