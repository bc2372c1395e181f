//! `ptero deploy`, against a stand-in adb that runs the device's commands in a real shell.

mod catalog;
mod chips;
mod maven;
mod phone;
mod qemu;

use std::fs;
use std::os::unix::fs::symlink;

use ptero_backend_qnn::{BACKEND_ID, SPEC_KEY, Soc, Spec};
use ptero_runtime::schema::{
    BackendDelegate, CompileSpec, ExecutionPlan, Instruction, ProgramBuilder,
};
use ptero_tests::{Binary, Family, Run, Sandbox, TinyModel, inputs};

use self::phone::Phone;
use crate::support::{EXPORT, joined, prepare, prompt};

const LIBRARIES: [&str; 4] = [
    "libQnnHtp.so",
    "libQnnSystem.so",
    "libQnnHtpV75Stub.so",
    "libQnnHtpV75Skel.so",
];

/// A phone, an SDK of release 2.40, and a file `m.pte` that claims to be compiled with it for `soc`.
fn phone_and_file(soc: &str) -> Phone {
    let phone = Phone::new(Sandbox::new());
    phone.write_sdk("2.40.0");
    let (mut builder, mut plan) = (ProgramBuilder::new(), ExecutionPlan::new("forward"));
    let binary = [
        &[0, 0, 0, 2, 0, 0, 0, 3][..],
        &[0; 32],
        b"v2.40.0.250724175447\0",
    ];
    let spec = CompileSpec {
        key: SPEC_KEY.into(),
        value: Spec::new(Soc::named(soc).unwrap()).to_bytes(),
    };
    plan.delegates.push(BackendDelegate {
        id: BACKEND_ID.into(),
        blob: builder.add_data(binary.concat()),
        compile_specs: vec![spec],
    });
    let args = Vec::new();
    plan.instructions
        .push(Instruction::DelegateCall { delegate: 0, args });
    builder
        .add_method(plan)
        .write_to_path(phone.sandbox.path("m.pte"))
        .unwrap();
    phone
}

#[track_caller]
fn assert_refused(phone: &Phone, options: &str, says: &[&str]) {
    phone
        .deploy(&format!("m.pte {options}"))
        .exits_with(1)
        .has_one_error(says);
    let pushed = phone.take_pushed();
    assert!(pushed.iter().all(|name| name == "ptero-run"), "{pushed:?}");
}

#[test]
fn exactly_the_devices_libraries_go_and_then_only_what_changed() {
    // The libraries are those of the phone's v75, not of the file's v73.
    let phone = phone_and_file("SM8550");
    let pushed = || {
        phone.deploy("m.pte --qnn-sdk sdk").succeeds();
        phone.take_pushed()
    };
    assert_eq!(pushed(), [&["ptero-run", "m.pte"][..], &LIBRARIES].concat());
    let htp = fs::read(phone.folder().join("lib/libQnnHtp.so")).unwrap();
    assert!(htp.starts_with(b"aarch64-android"));
    assert_eq!(pushed(), [""; 0]);

    // The same sizes, and other contents.
    phone.write_sdk("2.41.0");
    assert_eq!(pushed(), LIBRARIES);
    fs::write(phone.folder().join("models/m.pte"), "cut short").unwrap();
    assert_eq!(pushed(), ["m.pte"]);
}

#[test]
fn a_file_on_the_device_that_no_deploy_made_is_kept() {
    let phone = phone_and_file("SM8650");
    let theirs = phone.folder().join("lib/libQnnHtp.so");
    fs::create_dir_all(theirs.parent().unwrap()).unwrap();
    fs::write(&theirs, "their own").unwrap();
    assert_refused(&phone, "--qnn-sdk sdk", &["libQnnHtp.so", "--device-dir"]);
    assert_eq!(fs::read(&theirs).unwrap(), b"their own");

    // An equal file serves, and stays theirs.
    let ours = phone.sandbox.path("sdk/lib/aarch64-android/libQnnHtp.so");
    fs::copy(ours, &theirs).unwrap();
    phone.deploy("m.pte --qnn-sdk sdk").succeeds();
    phone.take_pushed();
    phone.write_sdk("2.41.0");
    assert_refused(&phone, "--qnn-sdk sdk", &["did not put there"]);
}

#[test]
fn a_question_is_added_only_where_there_is_nothing_to_answer() {
    let phone = phone_and_file("SM8650");
    for (options, is_added) in [
        ("--json", true),
        ("--messages chat.json", false),
        ("--messages=chat.json", false),
        ("--prompt-file p.txt", false),
        ("-p Hello", false),
    ] {
        let mut deploy = phone.deploy(&format!("m.pte --qnn-sdk sdk -- {options}"));
        let said = deploy.succeeds().stdout;
        assert_eq!(said.contains("--prompt=What"), is_added, "{options}");
    }
}

#[test]
fn prompts_and_paths_arrive_as_text() {
    let phone = phone_and_file("SM8650");
    let (file, text) = (
        "a 'b' $(c) \\ é.pte",
        "-n 'a' \"b\" $(echo c) `echo d` $HOME; * \\\n& é",
    );
    fs::rename(phone.sandbox.path("m.pte"), phone.sandbox.path(file)).unwrap();
    let mut deploy = phone.deploy("--qnn-sdk sdk --prompt");
    let said = deploy
        .args([text, file, "--", "--system", text])
        .succeeds()
        .stdout;

    let libraries = phone.folder().join("lib").display().to_string();
    let vendor = phone.sandbox.path("phone/vendor");
    let expected = [
        &format!("{libraries}:{}", vendor.display()),
        &libraries,
        &libraries,
        "run",
        &format!("models/{file}"),
        &format!("--prompt={text}"),
        "--system",
        text,
    ];
    assert_eq!(said.split_terminator('\0').collect::<Vec<_>>(), expected);
    assert!(phone.folder().join("models").join(file).is_file());
}

#[test]
fn a_file_that_cannot_run_is_refused_before_it_is_pushed() {
    let too_new = phone_and_file("SM8750");
    assert_refused(&too_new, "--qnn-sdk sdk", &["SM8750", "--soc SM8650"]);

    let phone = phone_and_file("SM8650");
    assert_refused(&phone, "", &["QAIRT", "--qnn-sdk"]);
    phone.sandbox.write("foreign", "#!/system/bin/none\n");
    assert_refused(
        &phone,
        "--qnn-sdk sdk --runner foreign",
        &["does not start", "cargo xtask build"],
    );
    phone.write_sdk("2.37.0");
    assert_refused(&phone, "--qnn-sdk sdk", &["2.40.0", "2.37.0"]);
    fs::remove_dir_all(phone.sandbox.path("sdk/lib/aarch64-android")).unwrap();
    assert_refused(&phone, "--qnn-sdk sdk", &["libQnnHtpV75Stub.so", "QAIRT"]);

    let mut bytes = phone.sandbox.read("m.pte");
    *bytes.last_mut().unwrap() ^= 1;
    phone.sandbox.write("m.pte", bytes);
    assert_refused(&phone, "--qnn-sdk sdk", &["damaged"]);
}

#[test]
fn each_trouble_with_the_device_is_named() {
    let phone = phone_and_file("SM8650");
    for (devices, options, says) in [
        ("", "", "USB debugging"),
        ("ONE\tdevice\nTWO\tdevice\n", "", "(ONE, TWO)"),
        ("ONE\tdevice\n", "--serial TWO", "there is ONE"),
        ("ONE\tunauthorized\n", "", "Allow USB debugging"),
        ("ONE\tno permissions (missing udev rules?)\n", "", "plugdev"),
        ("ONE\toffline\n", "", "`offline`"),
    ] {
        phone.set("devices", devices);
        assert_refused(&phone, options, &[says]);
    }
    phone.set("devices", "ONE\toffline\nTWO\tdevice\n");
    phone.set_tool("getprop", "echo Tensor");
    assert_refused(&phone, "--serial TWO --qnn-sdk sdk", &["Tensor", "--soc"]);
    let mut named = phone.deploy("m.pte --qnn-sdk sdk --soc SM8650");
    named.env("ANDROID_SERIAL", "TWO").succeeds();
    assert_eq!(phone.sandbox.read("phone/serial"), b"TWO\n");

    phone
        .deploy("m.pte")
        .env("PATH", "/none")
        .exits_with(1)
        .has_one_error(&["there is no adb"]);
}

#[test]
fn a_full_disk_is_named_and_keeps_no_half_file() {
    let phone = phone_and_file("SM8650");
    phone.set("does-not-fit", "m.pte");
    phone
        .deploy("m.pte --qnn-sdk sdk")
        .exits_with(1)
        .has_one_error(&["disk is full"]);
    assert!(!phone.folder().join("models/m.pte").exists());
    phone.take_pushed();

    phone.set_tool(
        "df",
        "echo Filesystem 1K-blocks Used Available; echo /dev/data 100 100 0",
    );
    assert_refused(&phone, "--qnn-sdk sdk", &["disk is full", "room for"]);
}

#[test]
fn a_run_that_is_killed_or_fails_does_not_pass_for_a_good_one() {
    let phone = phone_and_file("SM8650");
    let runner = |action| format!("#!/bin/sh\n[ $1 = --version ] || {action}\n");
    phone.sandbox.write("recorder", runner("exit 2"));
    phone.deploy("m.pte --qnn-sdk sdk").exits_with(2);
    phone.sandbox.write("recorder", runner("exit 137"));
    phone
        .deploy("m.pte --qnn-sdk sdk")
        .exits_with(1)
        .has_one_error(&["cut off"]);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_file_exported_for_the_attached_phone_answers_on_it() {
    let model = TinyModel::new(Family::SmolLm2);
    let phone = Phone::new(prepare(Sandbox::with_sdk(), &model));
    phone
        .ptero(&format!("{EXPORT} --soc auto --emulator -o m.pte"))
        .succeeds();
    assert_eq!(
        phone.ptero("inspect m.pte --json").succeeds().json()["soc"],
        "SM8650"
    );

    // The emulator plays the NPU: the phone's libraries are the real x86 ones.
    phone.write_sdk("2.51.0");
    let real = inputs::sdk().join("lib/x86_64-linux-clang");
    symlink(&real, phone.sandbox.path("phone/vendor")).unwrap();
    for name in &LIBRARIES[..2] {
        let library = phone.sandbox.path("sdk/lib/aarch64-android").join(name);
        fs::remove_file(&library)
            .and_then(|()| symlink(real.join(name), library))
            .unwrap();
    }
    let deploy = |file: &str, options: &str| {
        let mut command = phone.deploy(&format!(
            "{file} --qnn-sdk sdk -- --max-new-tokens 12 {options}"
        ));
        command
            .env("PTERO_RUNNER", Binary::Runner.path())
            .succeeds()
    };
    let ids = format!("--prompt-ids {}", joined(&prompt()));
    let expected = model.continuation(&prompt(), 12);

    let twin = deploy("m.cpu.pte", &ids);
    assert_eq!(
        twin.says(&["pass: on cpu", "tokens/s"]).stdout.trim(),
        model.text(&expected).trim()
    );
    assert_eq!(phone.take_pushed(), ["ptero-run", "m.cpu.pte"]);

    let npu = deploy("m.pte", &format!("{ids} --json"));
    assert_eq!(
        (npu.token_ids(), &npu.json()["backend"]),
        (expected, &"qnn-emulator".into())
    );
}

#[test]
fn a_failed_selftest_stops_before_the_prompt() {
    let phone = Phone::new(prepare(
        Sandbox::new(),
        &TinyModel::new(Family::Qwen25).layers(1),
    ));
    phone
        .ptero(&format!("{EXPORT} --backend cpu -o m.pte"))
        .succeeds();
    phone.sandbox.write(
        "recorder",
        "#!/bin/sh\necho $1\n[ $1 != selftest ] || exit 3\n",
    );
    let outcome = phone.deploy("m.pte").exits_with(3);
    assert_eq!(
        outcome.has_one_error(&["selftest", "--no-selftest"]).stdout,
        ""
    );
    assert_eq!(
        phone.deploy("m.pte --no-selftest").succeeds().stdout,
        "run\n"
    );
}
