//! `selftest` on a toy model. The `tests` crate runs it on exports, and on the emulator.

use ptero_runner_llama::{Decoder, LoadOptions, Probe, selftest};
use ptero_runtime::Program;
use ptero_runtime::schema::ProgramBuilder;

use crate::support::sandbox::Sandbox;
use crate::support::toy::Toy;

/// `toy` with the answers of the default toy.
fn with_probe(toy: Toy) -> ProgramBuilder {
    let program = Program::from_bytes(Toy::default().builder().to_vec().unwrap()).unwrap();
    let mut twin = Decoder::load(&program, &[]).unwrap();
    let text = [b'\n', b'O', b'k', b'1'].map(u32::from);
    let probe = Probe::record(&mut twin, &text, &[("forward", 1, 256)], 0.03).unwrap();
    let mut builder = toy.builder();
    builder.add_named_data(Probe::KEY, probe.to_bytes());
    builder
}

#[test]
fn a_model_passes_its_own_probe_and_another_fails_it() {
    let sandbox = Sandbox::new();
    let test = |endless| {
        sandbox.write_program(
            "m.pte",
            &with_probe(Toy {
                endless,
                ..Toy::default()
            }),
        );
        selftest(sandbox.path().join("m.pte"), &LoadOptions::default()).unwrap()
    };
    let same = test(false);
    assert!(
        same.ok && same.kl < Some(1e-6) && same.top1 == Some(1.0),
        "{same}"
    );

    // Three tokens in four have another successor, where the logit is 8 and all 257 others are 0.
    // It is among the 234 tokens that the probe counts as one.
    let (other, top) = (test(true), 8_f64.exp());
    let kl = (8.0 * top + 234.0 * (234.0 / (233.0 + top)).ln()) / (top + 257.0) * 0.75;
    assert!(!other.ok && other.top1 == Some(0.25), "{other}");
    assert!((other.kl.unwrap() - kl).abs() < 0.01, "{other}");
    assert!(other.failures[0].starts_with("forward is KL"));
}

#[test]
fn a_missing_or_damaged_probe_is_named() {
    let (sandbox, mut builder) = (Sandbox::new(), Toy::default().builder());
    sandbox.write_program("m.pte", &builder);
    sandbox
        .run("selftest m.pte --json")
        .fails(1, &["has no probe", "ptero export"]);
    builder.add_named_data(Probe::KEY, b"{}".to_vec());
    sandbox.write_program("m.pte", &builder);
    sandbox
        .run("selftest m.pte")
        .fails(1, &["probe is damaged"]);
}
