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

/// A default export has several lengths, and so calls of three widths.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn both_families_have_a_ladder_in_which_drafts_cost_no_call() {
    for model in [Hybrid::lfm2(), Hybrid::qwen3_5()] {
        let sandbox = prepare(Sandbox::with_sdk(), &model.planted());
        let options = "--recipe 16a8w.toml --context 32,64 --prefill 16 --emulator";
        let export = format!("export m --soc SM8750 {options} -o x.pte --json");
        let report = sandbox.ptero(&export).succeeds().json();
        assert_eq!(report["checked_methods"].as_object().unwrap().len(), 5);
        let prompt = "--prompt-ids 5,6,7,5,6,8,5,9,7,6 --max-new-tokens 40 --ignore-eos --json";
        let answer = sandbox.ptero_run(&format!("run x.pte {prompt}")).succeeds();
        assert!(number(&answer.json(), "/drafted_tokens") > 0.0, "{answer}");
        let calls = number(&answer.json(), "/decode_calls");
        assert!(calls <= answer.token_ids().len() as f64, "{answer}");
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
