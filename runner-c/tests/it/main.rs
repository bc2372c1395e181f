//! Compiles C programs against `ptero.h` and `libptero.so`, and runs them.

mod released;
#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/sighted.rs"]
mod sighted;
#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/toy.rs"]
mod toy;
#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/toy_encoder.rs"]
mod toy_encoder;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use toy::{ANSWER, Toy};
use toy_encoder::ToyEncoder;

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    output
}

/// The command that runs `source` on the toy model.
fn compile(source: &str, folder: &Path) -> Command {
    // Cargo leaves the library beside the test.
    let libraries = std::env::current_exe().unwrap().with_file_name("");
    let program = folder.join("program");
    succeed(
        Command::new("cc")
            .args([
                "-std=c99",
                "-Wall",
                "-Wextra",
                "-Wpedantic",
                "-Werror",
                "-pthread",
                "-I",
            ])
            .args([
                in_crate("include"),
                in_crate(source),
                libraries.join("libptero.so"),
            ])
            .arg("-o")
            .arg(&program),
    );
    let mut command = Command::new(program);
    command
        .env("LD_LIBRARY_PATH", libraries)
        .arg(Toy::default().write(folder));
    command
}

#[test]
fn the_example_holds_a_conversation() {
    let folder = tempfile::tempdir().unwrap();
    let output = succeed(compile("examples/chat.c", folder.path()).args(["Hi", "Hi"]));
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        format!("{ANSWER}\n").repeat(2)
    );
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("[cpu: 53 prompt tokens, 9 new")
    );
}

#[test]
fn the_library_keeps_the_headers_promises() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut compile("tests/it/contract.c", folder.path()));
}

#[test]
fn a_module_calls_a_method_on_tensors() {
    let folder = tempfile::tempdir().unwrap();
    succeed(&mut compile("tests/it/module.c", folder.path()));
}

#[test]
fn an_embedder_embeds_and_reranks() {
    let folder = tempfile::tempdir().unwrap();
    let files = [ToyEncoder::embedder(), ToyEncoder::reranker()].map(|it| it.write(folder.path()));
    succeed(compile("tests/it/embedder.c", folder.path()).args(files));
}

#[test]
fn a_reply_takes_pictures_as_files_or_as_pixels() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sighted.pte");
    sighted::builder(256).write_to_path(&path).unwrap();
    succeed(compile("tests/it/pictures.c", folder.path()).arg(path));
}

#[test]
fn selftest_tells_a_pass_from_a_failure_and_from_an_error() {
    use ptero_runner_llama::{Model, Probe};
    let folder = tempfile::tempdir().unwrap();
    let mut command = compile("tests/it/selftest.c", folder.path());
    let mut twin = Model::open(command.get_args().next().unwrap()).unwrap();
    let probe = Probe::record(twin.decoder_mut(), &[10], &[("forward", 1, 256)], 0.03).unwrap();
    for endless in [false, true] {
        let path = folder.path().join(format!("{endless}.pte"));
        let mut builder = Toy {
            endless,
            ..Toy::default()
        }
        .builder();
        builder.add_named_data(Probe::KEY, probe.to_bytes());
        builder.write_to_path(&path).unwrap();
        command.arg(path);
    }
    succeed(&mut command);
}

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file(in_crate("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(in_crate("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let path = in_crate("include/ptero.h");
    if std::env::var_os("PTERO_BLESS").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    let is_current = std::fs::read(path).unwrap() == generated;
    assert!(
        is_current,
        "run `PTERO_BLESS=1 cargo test -p ptero-runner-c`"
    );
}
