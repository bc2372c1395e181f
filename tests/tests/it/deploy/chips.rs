//! Naming chips, and several at once.

use ptero_backend_qnn::Soc;
use ptero_tests::{Family, Run, Sandbox, TinyModel};

use super::phone_and_file;
use crate::support::{EXPORT, assert_answers, prepare};

#[test]
fn doctor_holds_a_file_against_every_chip_of_a_list() {
    let sandbox = phone_and_file("SM8650").sandbox;
    let doctor = |chips| sandbox.ptero_run(&format!("doctor m.pte --soc {chips}"));
    doctor("'SM8650,Snapdragon 8 Elite'").succeeds();
    let said = doctor("SM8650,SM8550").exits_with(1).stdout;
    assert!(said.contains("not for SM8550"), "{said}");
    doctor("SM8650,SM1").exits_with(2).has_one_error(&["`SM1`"]);

    let listed = sandbox.ptero("chips").succeeds().stdout;
    assert!(
        listed.contains("SM8635    v73   4 MB      68  no    Snapdragon 8s Gen 3\n"),
        "{listed}"
    );
    let chips = sandbox.ptero("chips --json").succeeds().json();
    assert_eq!(chips["chips"].as_array().unwrap().len(), Soc::all().len());
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn chips_with_the_same_features_share_one_quantization() {
    let model = TinyModel::new(Family::SmolLm2);
    let sandbox = prepare(Sandbox::with_sdk(), &model);
    let export = |options: &str| sandbox.ptero(&format!("{EXPORT} --mode kv -o x.pte {options}"));
    let before = sandbox.names();
    // What the second chip rules out is found before the first is exported.
    let mut fp16 = sandbox.ptero("export m --context 64 --recipe fp16 --soc SM8650,SM8635");
    fp16.exits_with(1).has_one_error(&["SM8635"]);
    export("--backend cpu --soc SM8650,SM8550")
        .exits_with(2)
        .has_one_error(&["one chip"]);
    assert_eq!(sandbox.names(), before);

    let mut three = export("--no-cache --json --soc '8 Gen 3,id66-v73-8mb,SM7325'");
    let printed = three.succeeds().json();
    let expected = [("SM8650", false), ("id66-v73-8mb", true), ("SM7325", false)];
    for (index, (chip, is_shared)) in expected.into_iter().enumerate() {
        let report = sandbox.read_json(&format!("x-{chip}.report.json"));
        assert_eq!(
            (&report["soc"], &report["cached"]),
            (&chip.into(), &is_shared.into())
        );
        assert_eq!(printed["reports"][index], report);
        let inspect = format!("inspect x-{chip}.pte --json");
        assert_eq!(sandbox.ptero(&inspect).succeeds().json()["soc"], chip);
    }
    assert_answers(&sandbox, "x-id66-v73-8mb.pte", &model);
    assert!(!sandbox.names().iter().any(|name| name.starts_with('.')));
    let cache = sandbox.home().join(".cache/ptero/quantized");
    assert_eq!(cache.read_dir().into_iter().flatten().count(), 0);
}
