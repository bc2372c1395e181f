//! From `--soc phones` to a phone's own file, and to its report.

use std::fs;
use std::os::unix::fs::symlink;

use ptero_tests::{Binary, Family, Run, Sandbox, TinyEncoder, TinyModel, inputs};
use serde_json::{Value, json};

use super::phone::Phone;
use super::phone_and_file;
use crate::support::{EXPORT, assert_answers, prepare, write_quick_recipe};

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn phones_get_the_fewest_files_one_twin_and_a_report_from_the_device() {
    let model = TinyModel::new(Family::SmolLm2);
    let phone = Phone::new(prepare(Sandbox::with_sdk(), &model));
    let sandbox = &phone.sandbox;
    let options = "--context 32,64 --mode kv --emulator -o x.pte --soc phones,SM8850";
    let export = |more: &str| {
        let start = EXPORT.trim_end_matches("--context 64");
        sandbox.ptero(&format!("{start} {options} {more}"))
    };
    sandbox.write("x.catalog.json", "my own notes");
    export("").exits_with(2).has_one_error(&["is no catalog"]);
    fs::remove_file(sandbox.path("x.catalog.json")).unwrap();

    let printed = export("--no-cache --json").succeeds().json();
    let reports = printed["reports"].as_array().unwrap();
    let quantized = reports.iter().filter(|it| it["cached"] == false);
    assert_eq!((reports.len(), quantized.count()), (3, 2));
    let mut programs = sandbox.names();
    programs.retain(|name| name.ends_with(".pte"));
    let expected = ["x-SM7450.pte", "x-SM7550.pte", "x-SM8850.pte", "x.cpu.pte"];
    assert_eq!(programs, expected);

    let catalog = sandbox.read_json("x.catalog.json");
    let files = catalog["files"].as_array().unwrap();
    for (file, chips) in expected.into_iter().zip([
        "SM8450,SM7475",
        "SM8550,SM8635,SM7550,SM8650,SM8750",
        "SM8850",
        "SM8350",
    ]) {
        let entry = files.iter().find(|it| it["name"] == file).unwrap();
        assert_eq!(entry["bytes"], sandbox.read(file).len());
        let listed = entry["chips"].as_array().unwrap();
        let are_listed = chips.split(',').all(|it| listed.contains(&it.into()));
        assert_eq!(are_listed, file != "x.cpu.pte", "{entry}");
        let mut doctor = sandbox.ptero_run(&format!("doctor x.catalog.json --soc {chips}"));
        assert!(doctor.succeeds().stdout.contains(&format!("gets {file}")));
    }
    let shared = printed["files"][0].to_string();
    for part in ["Snapdragon 8 Gen 3 (SM8650)", "only 2 MB", "after v73"] {
        assert!(shared.contains(part), "{shared}");
    }
    assert_answers(sandbox, "x.catalog.json", &model);
    report_from_the_device(&phone);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn an_embedding_model_goes_to_all_phones_too() {
    let sandbox = Sandbox::with_sdk();
    TinyEncoder::Embedder.write(&sandbox.path("m"));
    write_quick_recipe(&sandbox, "16a8w");
    let mut export = sandbox.ptero("export m --recipe 16a8w.toml --context 32 --soc phones");
    let said = export.succeeds().stdout;
    for part in ["Snapdragon 8 Gen 1 (SM8450)", "may lose", "m.catalog.json"] {
        assert!(said.contains(part), "{said}");
    }
    let embed = |file: &str| {
        let mut embed = sandbox.ptero_run(&format!("embed {file} --text a --json"));
        embed.succeeds().json()["embeddings"].take()
    };
    assert_eq!(embed("m.catalog.json"), embed("m.cpu.pte"));
}

/// The device's runner is this machine's, and its libraries are the emulator.
fn report_from_the_device(phone: &Phone) {
    let sandbox = &phone.sandbox;
    phone.write_sdk("2.99.0");
    let runner = Binary::Runner.path();
    let sdk = inputs::sdk();
    let script = format!("#!/bin/sh\nQNN_SDK_ROOT={sdk:?} exec {runner:?} \"$@\"\n");
    sandbox.write("emulating", script);
    let mut deploy = phone.deploy("x.catalog.json --qnn-sdk sdk --runner emulating --report");
    let said = deploy.succeeds().stdout;
    assert!(said.contains("(estimate: "), "{said}");
    assert!(phone.take_pushed().contains(&"x-SM7550.pte".into()));

    let report = sandbox.read_json("x-SM7550.device.json");
    assert_eq!(report["selftest"]["ok"], true);
    assert_eq!(report["device"]["chip"], "SM8650");
    let lengths = report["lengths"].as_array().unwrap();
    let contexts = Value::from_iter(lengths.iter().map(|it| it["context"].clone()));
    assert_eq!(contexts, json!([32, 64]));
    for side in lengths
        .iter()
        .flat_map(|it| [&it["measured"], &it["estimated"]])
    {
        assert!(side["decode_tokens_per_s"].as_f64() > Some(0.0), "{report}");
    }
    assert_no_personal_data(phone, &report);
}

fn assert_no_personal_data(phone: &Phone, report: &Value) {
    let folder = phone.sandbox.path("phone").display().to_string();
    for private in [&folder, "ONE", "injected"] {
        assert!(!report.to_string().contains(private), "{report}");
    }
}

#[test]
fn a_report_keeps_what_failed_and_replaces_only_a_report() {
    let phone = phone_and_file("SM8650");
    let script = "#!/bin/sh\n[ $1 = --version ] && exit\n\
                  echo \"ONE says 14001 in $ADSP_LIBRARY_PATH\" >&2; exit 1";
    phone.sandbox.write("failing", script);
    let deploy = |report: &str| {
        phone.deploy(&format!(
            "m.pte --qnn-sdk sdk --runner failing --report {report}"
        ))
    };
    deploy("failing")
        .exits_with(1)
        .has_one_error(&["no such report"]);
    assert_eq!(phone.take_pushed(), [""; 0]);
    for _ in 0..2 {
        deploy("r.json").exits_with(1).says(&["14001", "r.json"]);
    }
    let report = phone.sandbox.read_json("r.json");
    assert_eq!(
        report["selftest"]["error"],
        "SERIAL says 14001 in FOLDER/lib"
    );
    assert_no_personal_data(&phone, &report);
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn a_graph_that_is_prepared_on_the_device_takes_the_compiler_along() {
    let phone = Phone::new(Sandbox::new());
    phone.write_sdk("2.99.0");
    let file = inputs::shared_data().join("pte/prepared-on-device/mlp_online.pte");
    symlink(file, phone.sandbox.path("m.pte")).unwrap();
    phone.deploy("m.pte --qnn-sdk sdk").succeeds();
    assert!(phone.take_pushed().contains(&"libQnnHtpPrepare.so".into()));

    let library = "sdk/lib/aarch64-android/libQnnHtpPrepare.so";
    fs::remove_file(phone.sandbox.path(library)).unwrap();
    let mut deploy = phone.deploy("m.pte --qnn-sdk sdk");
    deploy.exits_with(1).has_one_error(&["libQnnHtpPrepare.so"]);
}
