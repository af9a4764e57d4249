use super::Resource::{Bytes, Connections};
use super::*;

const LIMIT: u64 = 1 << 20;

#[test]
fn a_tenants_jobs_share_its_limit_and_a_refusal_costs_nothing() {
    let server = Account::server();
    let tenant = server.child(Scope::Tenant);
    tenant.set_limit(Resource::Keys, Some(3));
    let (first, second) = (tenant.child(Scope::Job), tenant.child(Scope::Job));

    let held = first.charge(Resource::Keys, 2).unwrap();
    let refused = second.charge(Resource::Keys, 2).unwrap_err();
    assert_eq!(refused, OverQuota { scope: Scope::Tenant, resource: Resource::Keys, limit: 3 });
    assert_eq!((second.used(Resource::Keys), server.used(Resource::Keys)), (0, 2));

    drop(held);
    assert!(second.charge(Resource::Keys, 3).is_ok());
    assert_eq!(server.used(Resource::Keys), 0);
}

fn server(resource: Resource) -> Arc<Account> {
    let server = Account::server();
    server.set_limit(resource, Some(LIMIT));
    server.set_has_tenants(true);
    server
}

/// A new job of `tenant` that grows until it has `amount` or is refused.
fn job_with(tenant: &Arc<Account>, resource: Resource, amount: u64) -> Charge {
    let mut held = tenant.child(Scope::Job).charge(resource, 0).unwrap();
    while (held.amount() as u64) < amount && held.resize(held.amount() + 64).is_ok() {}
    held
}

fn is_chosen(job: &Charge) -> bool {
    job.account.evictions().chosen().iter().any(|it| Arc::ptr_eq(&it.job, &job.account))
}

#[test]
fn the_job_that_fills_the_server_leaves_room_for_small_ones() {
    let server = server(Bytes);
    let tenants = [(); 2].map(|()| server.child(Scope::Tenant));
    let giant = job_with(&tenants[0], Bytes, LIMIT);
    assert!(giant.amount() as u64 > LIMIT / 8 * 7);
    let small = tenants.each_ref().map(|tenant| job_with(tenant, Bytes, LIMIT / 64));
    assert!(small.iter().all(|it| it.amount() as u64 == LIMIT / 64));
    assert!(!is_chosen(&giant));
}

#[test]
fn however_many_runaways_a_tenant_has_another_tenant_can_grow() {
    for resource in [Bytes, Connections] {
        let server = server(resource);
        let [careless, careful] = [(); 2].map(|()| server.child(Scope::Tenant));
        let mut running = job_with(&careful, resource, 640);
        // Nobody carries the evictions out, so this is the worst that they can do meanwhile.
        let _runaways = [(); 50].map(|()| job_with(&careless, resource, LIMIT));
        assert_eq!(running.resize(6400), Ok(()), "{resource:?}");
        assert!(server.used(resource) <= LIMIT + LIMIT / CREDIT_DIVISOR);
    }
}

#[test]
fn a_refused_job_gives_way_to_a_smaller_one_and_to_no_larger() {
    let server = server(Bytes);
    let tenant = server.child(Scope::Tenant);
    let large = job_with(&tenant, Bytes, LIMIT / 2);
    let runaway = job_with(&tenant, Bytes, LIMIT);
    assert!(runaway.amount() < large.amount() && server.evictions().chosen().is_empty());

    assert!(large.account.charge(Bytes, LIMIT as usize / 4).is_err());
    assert!(!is_chosen(&runaway));
    drop(large);
    let _newcomer = job_with(&tenant, Bytes, runaway.amount() as u64 / 2);
    let _healthy = job_with(&tenant, Bytes, runaway.amount() as u64 - 64);
    assert!(is_chosen(&runaway));
}

#[test]
fn a_job_that_was_refused_one_huge_request_is_not_evicted() {
    let tenant = server(Bytes).child(Scope::Tenant);
    let healthy = job_with(&tenant, Bytes, LIMIT / 2);
    assert!(healthy.account.charge(Bytes, 2 * LIMIT as usize).is_err());
    let _runaway = job_with(&tenant, Bytes, LIMIT);
    assert!(!is_chosen(&healthy));
}

#[test]
fn a_job_that_stops_short_of_its_refusal_gives_way_to_a_far_smaller_one() {
    for (resource, asking_tenant) in [(Bytes, 0), (Bytes, 1), (Connections, 0), (Connections, 1)] {
        let server = server(resource);
        let tenants = [(); 2].map(|()| server.child(Scope::Tenant));
        let giant = job_with(&tenants[0], resource, LIMIT / 16 * 14);
        let small = job_with(&tenants[asking_tenant], resource, LIMIT / 8);
        assert!(is_chosen(&giant) && !is_chosen(&small), "{resource:?}, {asking_tenant}");
    }
}

#[test]
fn a_dominant_tenant_gives_way_with_its_largest_job_and_only_to_another_tenant() {
    let server = server(Bytes);
    let [crowded, other] = [(); 2].map(|()| server.child(Scope::Tenant));
    let largest = job_with(&crowded, Bytes, LIMIT / 16);
    let _rest = [(); 26].map(|()| job_with(&crowded, Bytes, LIMIT / 32));
    assert!(crowded.child(Scope::Job).charge(Bytes, LIMIT as usize / 15).is_err());
    assert!(server.evictions().chosen().is_empty());

    let newcomer = job_with(&other, Bytes, LIMIT / 8);
    assert_eq!(newcomer.amount() as u64, LIMIT / 8);
    assert!(is_chosen(&largest) && server.evictions().chosen().len() == 1);
}

#[test]
fn a_server_that_is_full_of_like_jobs_refuses_the_newcomer() {
    let server = server(Bytes);
    server.set_has_tenants(false);
    let tenant = server.child(Scope::Tenant);
    let _running = [(); 4].map(|()| job_with(&tenant, Bytes, LIMIT / 100 * 24));
    let newcomer = job_with(&tenant, Bytes, LIMIT / 100 * 24);
    assert!((newcomer.amount() as u64) < LIMIT / 20 && server.evictions().chosen().is_empty());
}

#[test]
fn descriptors_are_never_overdrawn() {
    let server = server(Connections);
    server.set_has_tenants(false);
    let tenant = server.child(Scope::Tenant);
    let [leak, next] = [(); 2].map(|()| job_with(&tenant, Connections, LIMIT));
    assert!(is_chosen(&leak) && next.account.awaits_room(Connections));
    assert!(server.used(Connections) <= LIMIT);
}

#[test]
fn a_spare_charge_evicts_nobody_and_leaves_a_quarter_of_each_limit() {
    let server = server(Bytes);
    let [dominant, other] = [(); 2].map(|()| server.child(Scope::Tenant));
    other.set_limit(Bytes, Some(100));
    let mut spare = other.charge_spare(Bytes, 70).unwrap();
    assert!(spare.grow_into_spare(75) && !spare.grow_into_spare(76));
    assert_eq!(server.used(Bytes), 75);

    other.set_limit(Bytes, None);
    let _job = job_with(&dominant, Bytes, LIMIT / 10 * 8);
    assert!(other.charge_spare(Bytes, LIMIT as usize / 4).is_none());
    assert!(server.evictions().chosen().is_empty());
}

#[test]
fn an_allowance_passes_every_limit_but_the_servers_descriptors() {
    let server = Account::server();
    let tenant = server.child(Scope::Tenant);
    let (job, other) = (tenant.child(Scope::Job), tenant.child(Scope::Job));
    for resource in [Resource::Bytes, Resource::Connections] {
        tenant.set_limit(resource, Some(1));
        job.set_allowance(resource, 3);
    }
    server.set_limit(Resource::Bytes, Some(2));
    server.set_limit(Resource::Connections, Some(2));

    let bytes = job.charge(Resource::Bytes, 3).unwrap();
    assert_eq!((tenant.used(Resource::Bytes), server.used(Resource::Bytes)), (3, 3));
    assert!(job.charge(Resource::Bytes, 1).is_err() && other.charge(Resource::Bytes, 1).is_err());
    let connections = [(); 3].map(|()| job.charge(Resource::Connections, 1));
    assert_eq!(connections.each_ref().map(Result::is_ok), [true, true, false]);
    drop((bytes, connections));
    assert_eq!((server.used(Resource::Bytes), server.used(Resource::Connections)), (0, 0));
}

#[test]
fn deferring_refuses_exactly_what_posting_would() {
    let granted = |defers: bool| {
        let job = server(Bytes).child(Scope::Tenant).child(Scope::Job);
        let (mut random, mut held, mut outcomes) = (fastrand::Rng::with_seed(1), vec![], vec![]);
        let mut work = || {
            for _ in 0..100_000 {
                let amount = if random.u8(..) == 0 { random.usize(..1 << 19) } else { 100 };
                let charge = job.charge(Bytes, amount);
                outcomes.push(charge.is_ok());
                held.extend(charge);
                if random.u8(..3) == 0 && !held.is_empty() {
                    held.swap_remove(random.usize(..held.len()));
                }
            }
        };
        if defers {
            job.defer_during(work)
        } else {
            work()
        }
        assert_eq!(job.root().used(Bytes), held.iter().map(|it| it.amount() as u64).sum::<u64>());
        outcomes
    };
    let posted = granted(false);
    assert!(posted.contains(&false) && posted == granted(true));
}

#[test]
fn another_thread_may_give_back_what_is_still_deferred() {
    let job = server(Bytes).child(Scope::Job);
    job.defer_during(|| {
        let (posted, deferred) = (job.charge(Bytes, 1), job.charge(Bytes, 100));
        assert_eq!(job.used(Bytes), 1);
        let elsewhere = || {
            drop((posted, deferred));
            assert_eq!((job.used(Bytes), job.charge(Bytes, 10).is_ok()), (0, true));
        };
        std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
    });
    assert_eq!(job.charge(Bytes, 10).map(|_| job.used(Bytes)), Ok(10));
}
