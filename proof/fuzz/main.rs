//! Fuzzes the property that `$PROPERTY` names. `run` starts one of these for each.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs, process};

use muster_proof::properties::{PROPERTIES, Property, named};

const EXAMPLES: u64 = 64;
/// A little over the longest value that the properties allow.
const FIELD_BYTES_MAX: usize = 1600;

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

/// Gives what looks like a length, and the bytes that it counts, another size. libFuzzer's own
/// mutations change one or the other, which leaves a message that never ends.
fn resize_a_field(input: &[u8], rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let width = rng.choice([size_of::<u32>(), size_of::<u64>()])?;
    let fields = input.windows(width).enumerate().filter_map(|(at, field)| {
        let length = field.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
        Some((at, input[at + width..].get(length..).filter(|_| length > 0)?))
    });
    let (at, rest) = rng.choice(Vec::from_iter(fields))?;
    let (old, length) =
        (&input[at + width..input.len() - rest.len()], rng.usize(..=FIELD_BYTES_MAX));
    let new = Vec::from_iter(old.iter().copied().cycle().take(length));
    Some([&input[..at], &length.to_le_bytes()[..width], &new, rest].concat())
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, size_max: usize, seed: u32| {
    let rng = &mut fastrand::Rng::with_seed(seed.into());
    let resized = (rng.u8(..4) == 0).then(|| resize_a_field(&data[..size], rng)).flatten();
    match resized.filter(|it| it.len() <= size_max) {
        Some(resized) => {
            data[..resized.len()].copy_from_slice(&resized);
            resized.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, size_max),
    }
});
