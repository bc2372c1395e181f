//! The families whose maths departs from Llama's, through the whole export.

use ptero_tests::{Run, Sandbox, Variant, edit_json};
use serde_json::{Value, json};

use crate::support::write_quick_recipe;

fn export(sandbox: &Sandbox, options: &str) -> Value {
    let arguments = format!("export m --context 48 --prefill 16 -o x.pte --json {options}");
    sandbox.ptero(&arguments).succeeds().json()
}

fn figure(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap()
}

/// The twin runs with a cache and the runner's masks, and the float model with neither.
#[test]
fn every_variant_keeps_its_logits_on_the_twin() {
    for variant in Variant::ALL {
        let sandbox = Sandbox::new();
        variant.write(&sandbox.path("m"));
        write_quick_recipe(&sandbox, "16a16w");
        let kl = figure(
            &export(&sandbox, "--backend cpu --recipe 16a16w.toml"),
            "kl",
        );
        println!("{variant:?}: {kl}");
        assert!(kl < 1e-3, "{variant:?}: {kl}");
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_family_compiles_for_both_generations_and_runs_on_the_emulator() {
    use Variant::{Gemma2, Gemma3, Granite4, Mistral, Phi4Mini, SmolLm3};
    for variant in [Granite4, SmolLm3, Mistral, Phi4Mini, Gemma2, Gemma3] {
        let sandbox = Sandbox::with_sdk();
        variant.write(&sandbox.path("m"));
        write_quick_recipe(&sandbox, "16a4w");
        for soc in ["SM8650", "SA8295"] {
            let report = export(&sandbox, &format!("--soc {soc} --recipe 16a4w.toml"));
            let (kl, emulator_kl) = (figure(&report, "kl"), figure(&report, "emulator_kl"));
            println!("{variant:?} on {soc}: {kl} {emulator_kl}");
            assert!(emulator_kl < 0.01, "{variant:?} on {soc}: {report:#}");
        }
    }
}

/// One length lies before the crossing, and the emulator's calls in the other lie around it.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn long_rope_holds_on_the_emulator_on_both_sides_of_its_crossing() {
    let sandbox = Sandbox::with_sdk();
    Variant::Phi4Mini.write(&sandbox.path("m"));
    let changes = json!({"original_max_position_embeddings": 40});
    edit_json(&sandbox.path("m/config.json"), &changes);
    write_quick_recipe(&sandbox, "16a16w");
    for recipe in ["fp16", "16a16w.toml"] {
        let options = format!("--context 24,48 --prefill 12 --emulator --recipe {recipe}");
        let export = format!("export m --soc SM8650 -o x.pte --json {options}");
        let report = sandbox.ptero(&export).succeeds().json();
        assert!(figure(&report, "emulator_float_kl") < 2e-3, "{report:#}");
    }
    sandbox.ptero("selftest x.pte").succeeds();
}
