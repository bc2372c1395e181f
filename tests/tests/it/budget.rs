//! The head and the table in the budget of bits, and the sizes and KL that a user may ask for.

use ptero_tests::{Family, Run, Sandbox, TinyModel};
use serde_json::Value;

use crate::support::{EXPORT, assert_answers, number, prepare};

fn export(sandbox: &Sandbox, options: &str) -> Value {
    let options = format!("{EXPORT} --backend cpu --max-kl 9 --json -o x.pte {options}");
    sandbox.ptero(&options).succeeds().json()
}

fn random() -> Sandbox {
    prepare(Sandbox::new(), &TinyModel::new(Family::Llama32).random())
}

#[test]
fn a_tied_table_is_stored_once_and_gives_the_same_answers() {
    let model = TinyModel::new(Family::Llama32);
    let sandbox = prepare(Sandbox::new(), &model);
    let shared = export(&sandbox, "");
    assert_eq!(shared["pass_matches"]["share_table"], 1);
    assert_answers(&sandbox, "x.pte", &model);

    let recipe = String::from_utf8(sandbox.read("16a4w.toml")).unwrap();
    sandbox.write(
        "16a4w.toml",
        recipe.replace("embedding = 8", "embedding = 16"),
    );
    let apart = export(&sandbox, "");
    let beyond_weights = |it: &Value| number(it, "/files/x.pte") - number(it, "/weight_bytes");
    let table_bytes = (2 * 64 * model.vocab_size()) as f64;
    assert!(beyond_weights(&apart) - beyond_weights(&shared) > 0.9 * table_bytes);
    assert!(
        number(&apart, "/file_bits_per_weight") > number(&shared, "/file_bits_per_weight") + 1.0
    );
}

#[test]
fn a_size_is_met_and_more_bytes_lose_less() {
    let sandbox = random();
    let [small, large] = [110, 160].map(|kilobytes| {
        let report = export(&sandbox, &format!("--target-read {kilobytes}kB"));
        let share = number(&report, "/weight_bytes") / f64::from(1000 * kilobytes);
        assert!((0.97..=1.0).contains(&share), "{report:#}");
        report
    });
    assert!(number(&large, "/kl") < 0.7 * number(&small, "/kl"));

    let most = number(&large, "/files/x.pte");
    let report = export(&sandbox, &format!("--target-size {most}B"));
    let file = number(&report, "/files/x.pte");
    assert!(
        number(&small, "/files/x.pte") < file && file <= most,
        "{report:#}"
    );

    let too_small = export(&sandbox, "--target-size 90kB");
    assert!(too_small["warnings"].to_string().contains("was not met"));
}

#[test]
fn a_kl_is_met_without_spending_every_bit() {
    let sandbox = random();
    let widest = export(&sandbox, "--target-read 1MB");
    let most = number(&export(&sandbox, ""), "/kl_by_position/0") / 3.0;
    let report = export(&sandbox, &format!("--target-kl {most}"));
    assert!(number(&report, "/kl_by_position/0") <= most, "{report:#}");
    assert!(number(&report, "/weight_bytes") < number(&widest, "/weight_bytes"));
    assert_eq!(
        export(&sandbox, &format!("--target-kl {most}"))["cached"],
        true
    );
}

#[test]
fn a_goal_that_cannot_be_is_refused_by_name() {
    let sandbox = random();
    for (options, words) in [
        ("--target-size 1kB", ["--target-size", "at 4 bits"]),
        ("--target-size 140", ["--target-size", "a unit"]),
        ("--target-kl 0", ["--target-kl", "above zero"]),
        (
            "--target-kl 1 --recipe 16a8w",
            ["--target-kl", "several formats"],
        ),
        (
            "--target-kl 1 --target-read 1MB",
            ["--target-kl", "--target-read"],
        ),
    ] {
        let mut export = sandbox.ptero(&format!("export m --backend cpu {options}"));
        export.exits_with(2).says(&words);
    }
}

#[test]
fn effort_sets_the_text_and_threads_change_nothing() {
    let sandbox = random();
    let quick = |threads| {
        let options = format!("--effort quick --threads {threads} --no-cache --max-kl 9 --json");
        let mut export = sandbox.ptero(&format!(
            "export m --backend cpu --context 64 -o x.pte {options}"
        ));
        let outcome = export.succeeds();
        outcome.says(&["takes about"]);
        (
            outcome.json()["calibration"]["tokens"].clone(),
            sandbox.read("x.pte"),
        )
    };
    let (one, three) = (quick(1), quick(3));
    assert_eq!(one.0, 2560);
    assert!(one == three);
}
