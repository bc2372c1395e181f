//! The part of fuzzing that is quick and repeatable.

use std::fs;
use std::path::Path;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const MUTANTS: usize = 300;

fn mutate(random: &mut impl Rng, seed: &[u8]) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    let at = random.random_range(0..bytes.len());
    match random.random_range(0..5) {
        0 => bytes.truncate(at),
        1 => bytes[at] = random.random(),
        2 => bytes[at] ^= 1 << random.random_range(0..8),
        3 => bytes[at] = seed[random.random_range(0..seed.len())],
        _ => bytes[at..(at + 4).min(seed.len())].fill(0xFF),
    }
    bytes
}

fn check(name: &str, run: fn(&[u8]) -> bool, seeds: &[Vec<u8>]) {
    for (index, seed) in seeds.iter().enumerate() {
        assert!(run(seed), "seed {index} is refused");
    }
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let accepted = (0..MUTANTS)
        .map(|_| {
            let seed = seeds.choose(random).unwrap();
            mutate(random, seed)
        })
        .filter(|mutant| run(mutant))
        .count();
    assert!((1..MUTANTS).contains(&accepted), "{accepted} were accepted");

    let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings");
    for path in crate::files_in(&findings) {
        if path.extension() == Some(name.as_ref()) {
            println!("{}", path.display());
            run(&fs::read(path).unwrap());
        }
    }
}

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), crate::$name::run, &crate::$name::seeds());
        }
    )*};
}

targets!(
    catalog,
    chat_template,
    samples,
    checkpoint,
    pt2,
    compile_spec,
    data_file,
    ir_text,
    picture,
    program,
    qnn_blob,
    sentence_files,
    tokenizer,
    tool_calls,
    twin_blob,
    xnnpack_blob
);
