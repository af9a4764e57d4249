//! Fuzzes the property that `$PROPERTY` names. `run` starts one of these for each.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs, process};

use muster_proof::properties::{PROPERTIES, Property, named};

const EXAMPLES: u64 = 64;

static PROPERTY: LazyLock<&Property> = LazyLock::new(|| {
    env::var("PROPERTY").ok().and_then(|name| named(&name)).unwrap_or_else(|| {
        eprintln!("PROPERTY may be any of:");
        PROPERTIES.iter().for_each(|property| println!("{}", property.name));
        process::exit(2)
    })
});

fn seed_the_corpus() {
    LazyLock::force(&PROPERTY);
    let Ok(corpus) = env::var("CORPUS") else { return };
    for seed in 0..EXAMPLES {
        let example = PROPERTY.example(&mut fastrand::Rng::with_seed(seed));
        fs::write(format!("{corpus}/example-{seed}"), example).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: seed_the_corpus(), |input: &[u8]| {
    PROPERTY.check(input);
});
