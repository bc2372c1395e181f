//! Exports of a model that takes pictures.

use ptero_tests::{Run, Sandbox, TinyVision};
use serde_json::Value;

use crate::support::{number, write_quick_recipe};

const EXPORT: &str = "export m --context 256 --prefill 32 --json";

fn prepare(sandbox: Sandbox, model: TinyVision) -> Sandbox {
    model.write(&sandbox.path("m"));
    write_quick_recipe(&sandbox, "16a8w");
    sandbox
}

/// A PPM file under a picture's name, as the bytes tell the format.
fn write_picture(sandbox: &Sandbox, name: &str, seed: usize) {
    let pixels = (0..40 * 20 * 3).map(|at| (at * (seed + 3) / 7) as u8);
    let header = b"P6\n40 20\n255\n".iter().copied();
    sandbox.write(name, Vec::from_iter(header.chain(pixels)));
}

/// Text alone would give ranges that clip the rows, and a KL of several nats.
fn assert_both_networks_are_close(report: &Value) {
    assert!(number(report, "/kl") < 0.02, "{report:#}");
    assert!(number(report, "/kl_by_text/pictures") < 0.02, "{report:#}");
    assert_eq!(report["other_networks"][0]["network"], "image_encoder");
    assert!(number(report, "/other_networks/0/lowest_cosine") > 0.999);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn both_networks_pass_the_emulator_and_the_selftest() {
    let sandbox = prepare(Sandbox::with_sdk(), TinyVision::default());
    let export = format!("{EXPORT} --recipe 16a8w.toml --soc SM8650 --emulator -o x.pte");
    let report = sandbox.ptero(&export).succeeds().json();
    assert_both_networks_are_close(&report);
    assert!(number(&report, "/emulator_kl") < 0.005, "{report:#}");
    assert!(number(&report, "/other_networks/0/emulator_cosine") > 0.9999);

    write_picture(&sandbox, "a.png", 0);
    let answer = |file: &str| {
        let run = format!("run {file} --image a.png --prompt Hi --max-new-tokens 1 --json");
        sandbox.ptero(&run).succeeds().token_ids()
    };
    assert_eq!(answer("x.pte"), answer("x.cpu.pte"));
    let selftest = sandbox.ptero("selftest x.pte --json").succeeds().stdout;
    assert!(selftest.contains("encode_image"), "{selftest}");
}

#[test]
fn the_users_pictures_and_each_networks_entries_of_a_recipe_are_taken() {
    let model = TinyVision {
        model_type: "smolvlm",
        is_tied: true,
        ..TinyVision::default()
    };
    let sandbox = prepare(Sandbox::new(), model);
    std::fs::create_dir(sandbox.path("photos")).unwrap();
    for (seed, name) in ["a.JPG", "b.png", "c.webp", "d.jpeg"].iter().enumerate() {
        write_picture(&sandbox, &format!("photos/{name}"), seed);
    }
    sandbox.write("photos/._a.JPG", "no picture");
    sandbox.write("photos/notes.txt", "no picture");
    sandbox.write("words.txt", "Some words of the user's.");
    let entries = ["vision.layers.1.mlp.*.up", "layers.0.mlp.up"]
        .map(|name| format!("[[quantize.layers]]\nname = '{name}'\nweights = 'int16'\n"));
    let recipe = [sandbox.read("16a8w.toml"), entries.concat().into()];
    sandbox.write("own.toml", recipe.concat());

    let export = format!("{EXPORT} --recipe own.toml --backend cpu -o x.pte");
    let given = format!("{export} --calibration photos --calibration words.txt");
    let outcome = sandbox.ptero(&given).succeeds();
    outcome.says(&[
        "notes.txt",
        "4 pictures given, 3 are calibrated on and 1 check",
    ]);
    let report = outcome.json();
    assert_both_networks_are_close(&report);
    let encoder = &report["other_networks"][0];
    assert_eq!(encoder["calibration"]["supplied"], 5);
    assert!(number(&report, "/calibration/supplied") > 0.0);
    assert_eq!(
        encoder["layers"][2]["formats"]["vision.layers.1.mlp.run0.up"],
        "int16"
    );
    assert_eq!(report["layers"][1]["formats"]["layers.0.mlp.up"], "int16");

    // Other pictures change the decoder's ranges too, so neither network comes from the cache.
    write_picture(&sandbox, "photos/a.JPG", 9);
    let again = sandbox.ptero(&given).succeeds().json();
    assert!(again["cached"] == false && again["other_networks"][0]["cached"] == false);
}

#[test]
fn what_cannot_work_is_refused_before_any_work() {
    let sandbox = prepare(Sandbox::new(), TinyVision::default());
    std::fs::create_dir(sandbox.path("empty")).unwrap();
    sandbox.write("broken.png", "no picture");
    for (options, status, expected) in [
        ("--context 64", 2, &["too short", "--context"][..]),
        ("--calibration empty", 2, &["empty", "folder of pictures"]),
        ("--calibration broken.png", 1, &["broken.png"]),
        ("--calibration missing.jpg", 1, &["missing.jpg"]),
    ] {
        let export = format!("export m --backend cpu -o x.pte {options}");
        let outcome = sandbox.ptero(&export).exits_with(status);
        outcome.has_one_error(expected);
    }
    assert!(!sandbox.path("x.pte").exists());
}
