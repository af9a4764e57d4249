//! Every property on seeded mutations of its examples. `fuzz/run` searches further.

use std::panic::catch_unwind;

use fastrand::Rng;
use muster_proof::properties::{PROPERTIES, named, same_however_split};

const SEEDS: u64 = 300;
/// So many examples are left as they are. Only they must be understood, since how many mutations
/// are depends on luck and on an example's length.
const INTACT: u64 = 100;

fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..input.len());
    match rng.u8(..5) {
        0 => input[at] = rng.u8(..),
        1 => input[at] = input[at].wrapping_add_signed(rng.i8(-2..3)),
        2 => input.truncate(at + 1),
        3 => input.insert(at, rng.u8(..)),
        _ => input[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
    }
}

#[test]
fn every_property_holds() {
    for property in PROPERTIES {
        let (name, mut understood) = (property.name, 0);
        for seed in 0..SEEDS {
            let rng = &mut Rng::with_seed(seed);
            let mut input = property.example(rng);
            let is_mutated = seed >= INTACT;
            if is_mutated {
                (0..rng.u8(1..3)).for_each(|_| mutate(&mut input, rng));
            }
            let Ok(is_understood) = catch_unwind(|| property.check(&input)) else {
                panic!("{name} fails with seed {seed}, on b\"{}\"", input.escape_ascii());
            };
            understood += u64::from(is_understood && !is_mutated);
        }
        assert!(understood >= INTACT / 5, "{name} understood {understood} of {INTACT} examples");
    }
}

#[test]
#[should_panic(expected = "whole, and bytewise")]
fn a_decoder_that_takes_half_a_message_is_caught() {
    same_however_split(b"ab", || {
        |input: &[u8]| Ok((!input.is_empty()).then(|| (format!("{input:?}"), input.len())))
    });
}

/// Random mutations seldom turn a one-byte number into a well-formed long one.
#[test]
fn any_small_number_in_a_snapshot_may_be_the_largest() {
    const LARGEST: &[u8] = b"\xcf\x7f\xff\xff\xff\xff\xff\xff\xff";
    let snapshot = named("snapshot").unwrap();
    let has = |input: &[u8], text: &str| input.windows(text.len()).any(|it| it == text.as_bytes());
    for field in ["place\0", "magic", "task_id", "arrival_version"] {
        let examples = (0..SEEDS).map(|seed| snapshot.example(&mut Rng::with_seed(seed)));
        let input = { examples }.find(|input| has(input, field)).expect("no example has the field");
        for at in (1..input.len()).filter(|&at| input[at] < 4 && input[at - 1] != 0) {
            snapshot.check(&[&input[..at], LARGEST, &input[at + 1..]].concat());
        }
    }
}

#[test]
fn a_hand_over_with_more_sockets_than_its_header_says_is_refused() {
    let state = named("handover_state").unwrap();
    for seed in 0..16 {
        let mut input = state.example(&mut Rng::with_seed(seed));
        let count = &mut input[1 + b"musterd\n".len() + size_of::<u32>()];
        let was_none = *count == 0;
        *count = count.saturating_sub(1);
        assert_eq!(state.check(&input), was_none);
    }
}

#[test]
fn a_report_with_impossible_figures_is_refused_or_drawn() {
    let reports = named("bench_reports").unwrap();
    for (honest, edited, is_merged) in [
        ("[10,2]", "[10,18446744073709551615]", false),
        (r#""slices":["#, r#""slices":[{"count":1,"index":1},"#, false),
        (r#""within_seconds":60"#, r#""within_seconds":1e308"#, true),
    ] {
        for seed in 0..16 {
            let input = reports.example(&mut Rng::with_seed(seed));
            let text = str::from_utf8(&input[1..]).unwrap().replace(honest, edited);
            assert_eq!(reports.check(format!("0{text}").as_bytes()), is_merged, "{edited}");
        }
    }
}
