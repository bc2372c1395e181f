//! LFM2 and Qwen3.5 through Qualcomm's compiler and emulator.

use ptero_tests::{Hybrid, Run, Sandbox};

use crate::support::{number, write_quick_recipe};

fn prepare(sandbox: Sandbox, model: &Hybrid) -> Sandbox {
    model.write(&sandbox.path("m"));
    write_quick_recipe(&sandbox, "16a8w");
    sandbox
}

/// Each method is checked at the end of its context, from the state that the twin saved.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn both_families_run_on_the_emulator_in_shards() {
    for (model, soc) in [(Hybrid::lfm2(), "SA8295"), (Hybrid::qwen3_5(), "SM8750")] {
        let sandbox = prepare(Sandbox::with_sdk(), &model.planted());
        let options = "--recipe 16a8w.toml --context 160 --prefill 40 --shards 2 --emulator";
        let export = format!("export m --soc {soc} {options} -o x.pte --json");
        let report = sandbox.ptero(&export).succeeds().json();
        println!("{soc}: {}", report["checked_methods"]);
        assert!(number(&report, "/emulator_kl") < 1e-3, "{report:#}");
        sandbox.ptero("selftest x.pte").succeeds();
    }
}

#[test]
fn a_chip_without_wide_products_is_refused_before_a_weight_is_read() {
    let sandbox = prepare(Sandbox::new(), &Hybrid::qwen3_5());
    sandbox.write("m/model.safetensors", "no weights");
    let mut export = sandbox.ptero("export m --soc SM8450 -o x.pte");
    export
        .exits_with(1)
        .has_one_error(&["delta rule", "v73", "SM8450"]);
}
