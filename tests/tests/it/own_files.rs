//! `export` and `eval` destroy no file that they did not make.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use ptero_tests::{Family, Run, Sandbox, TinyModel};

use crate::support::prepare;

const QUICK: &str = "--recipe 16a4w.toml --context 16 --max-kl 9";

fn model() -> TinyModel {
    TinyModel::new(Family::Qwen25).layers(1)
}

/// The command is refused as wrong usage, by the name of `file`, which keeps its bytes.
#[track_caller]
fn assert_spares(sandbox: &Sandbox, arguments: &str, file: &str) {
    let before = sandbox.read(file);
    let names = sandbox.names();
    sandbox
        .ptero(arguments)
        .exits_with(2)
        .has_one_error(&[file]);
    assert!(sandbox.read(file) == before);
    assert_eq!(sandbox.names(), names);
}

#[test]
fn no_output_replaces_an_input_or_a_file_of_another_kind() {
    let sandbox = prepare(Sandbox::new(), &model());
    let export = format!("export m --backend cpu {QUICK}");
    sandbox.write("notes.pte", "Some words to calibrate on.");
    sandbox.write("text.npy", "Some words to evaluate on.");
    symlink("m/config.json", sandbox.path("link.pte")).unwrap();
    for file in [
        "m/model.safetensors",
        "m/config.json",
        "16a4w.toml",
        "link.pte",
        "notes.pte",
    ] {
        assert_spares(
            &sandbox,
            &format!("{export} --calibration notes.pte -o {file}"),
            file,
        );
    }
    for ending in [
        "report.json",
        "report.html",
        "rejected.report.json",
        "rejected.report.html",
    ] {
        let file = format!("x.{ending}");
        sandbox.write(&file, "{}");
        assert_spares(&sandbox, &format!("{export} -o x.pte"), &file);
        fs::remove_file(sandbox.path(file)).unwrap();
    }

    sandbox.write("x.cpu.pte", "somebody's");
    sandbox.ptero(&format!("{export} -o x.pte")).succeeds();
    assert_eq!(sandbox.read("x.cpu.pte"), b"somebody's");
    assert_spares(
        &sandbox,
        &format!("export m --soc SM8650 {QUICK} -o x.pte"),
        "x.cpu.pte",
    );

    let eval = "eval x.pte --against m --text text.npy --save-logits";
    for file in ["x.pte", "text.npy", "m/model.safetensors", "16a4w.toml"] {
        assert_spares(&sandbox, &format!("{eval} {file}"), file);
    }
}

#[test]
fn an_earlier_output_is_replaced_and_keeps_its_permissions() {
    let sandbox = prepare(Sandbox::new(), &model());
    sandbox.write("text.txt", "Some words to evaluate on.");
    let run = || {
        sandbox
            .ptero(&format!("export m --backend cpu {QUICK} -o x"))
            .succeeds();
        sandbox
            .ptero("eval x --against m --text text.txt --save-logits logits")
            .succeeds();
    };
    let files = ["x", "x.report.json", "x.report.html", "logits"].map(|it| sandbox.path(it));
    run();
    for file in &files {
        fs::set_permissions(file, Permissions::from_mode(0o600)).unwrap();
    }
    run();
    assert_eq!(sandbox.read_json("x.report.json")["cached"], true);
    for file in &files {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_default_name_is_taken_again_only_by_the_same_model() {
    let sandbox = prepare(Sandbox::new(), &model());
    let export = |run: &str| format!("export {run}/checkpoint-500 --backend cpu {QUICK}");
    for run in ["run1", "run2"] {
        model().write_hugging_face(&sandbox.path(run).join("checkpoint-500"));
    }
    let file = "checkpoint-500-cpu.pte";
    sandbox.ptero(&export("run1")).succeeds();
    assert_spares(&sandbox, &export("run2"), file);
    sandbox.ptero(&export("./run2/../run1")).succeeds();
    sandbox
        .ptero(&format!("{} -o {file}", export("run2")))
        .succeeds();
    assert_spares(&sandbox, &export("run1"), file);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn each_chip_has_its_own_dumps_and_only_a_programs_own_twin_goes() {
    let sandbox = prepare(Sandbox::with_sdk(), &model());
    let chips = format!("export m --soc SM8650,SM8750 --mode kv {QUICK} -o x.pte");
    sandbox
        .ptero(&format!("{chips} --dump-layers layers"))
        .succeeds();
    for chip in ["SM8650", "SM8750"] {
        assert!(
            sandbox
                .path(format!("layers/{chip}/head.emulator.npy"))
                .exists()
        );
    }

    // Another program's twin is ptero's too, but not this export's.
    sandbox.write("k.cpu.pte", sandbox.read("x-SM8650.cpu.pte"));
    assert_spares(
        &sandbox,
        &format!("export m --soc SM8650 {QUICK} -o k.pte"),
        "k.cpu.pte",
    );
    for name in ["k", "x-SM8650"] {
        sandbox
            .ptero(&format!("export m --backend cpu {QUICK} -o {name}.pte"))
            .succeeds();
        assert_eq!(
            sandbox.path(format!("{name}.cpu.pte")).exists(),
            name == "k"
        );
    }
}
