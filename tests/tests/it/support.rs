use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use ptero_tests::{Run, Sandbox, TinyModel, inputs};
use serde_json::Value;

/// Longer than one prefill call, and no multiple of it.
pub fn prompt() -> Vec<u32> {
    (0..41).map(|it| (it * it + 7) % 317).collect()
}

pub fn number(report: &Value, pointer: &str) -> f64 {
    let found = report.pointer(pointer).and_then(Value::as_f64);
    found.unwrap_or_else(|| panic!("no {pointer} in {report:#}"))
}

pub fn joined(ids: &[u32]) -> String {
    ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// Writes `NAME.toml`: the built-in recipe with less calibration, which is all that a tiny model
/// needs.
pub fn write_quick_recipe(sandbox: &Sandbox, name: &str) {
    let text = sandbox.ptero(&format!("recipe {name}")).succeeds().stdout;
    let shorten = |line| match line {
        _ if str::starts_with(line, "calibration_tokens") => "calibration_tokens = 512",
        line => line,
    };
    let lines: Vec<_> = text.lines().map(shorten).collect();
    sandbox.write(&format!("{name}.toml"), lines.join("\n") + "\n");
}

/// Puts `model` in the folder `m`, and a quick 4-bit recipe in `16a4w.toml`.
pub fn prepare(sandbox: Sandbox, model: &TinyModel) -> Sandbox {
    model.write_hugging_face(&sandbox.path("m"));
    write_quick_recipe(&sandbox, "16a4w");
    sandbox
}

/// The start of an export of what [`prepare`] wrote.
pub const EXPORT: &str = "export m --recipe 16a4w.toml --context 64";

/// Checks that greedy decoding of `file` follows the model's rule.
#[track_caller]
pub fn assert_answers(sandbox: &Sandbox, file: &str, model: &TinyModel) {
    let arguments = format!(
        "run {file} --prompt-ids {} --max-new-tokens 12 --json",
        joined(&prompt())
    );
    let answer = sandbox.ptero_run(&arguments).succeeds().token_ids();
    assert_eq!(answer, model.continuation(&prompt(), 12), "{file}");
}

/// The ids of `text`, with its special tokens.
pub fn tokenize(sandbox: &Sandbox, tokenizer: &str, text: &str) -> Vec<u32> {
    sandbox.write("stdin.txt", text);
    let mut command = sandbox.ptero(&format!("tokenize --tokenizer {tokenizer} --raw --json"));
    let stdin = std::fs::File::open(sandbox.path("stdin.txt")).unwrap();
    command.stdin(stdin).succeeds().token_ids()
}

/// Makes the Python environment `fresh`, which holds the wheel and nothing else.
pub fn install_wheel(sandbox: &Sandbox) {
    let python = |arguments: &str| {
        let mut command = sandbox.command(inputs::python());
        command.args(arguments.split(' '));
        command
    };
    python("-m venv --without-pip fresh").succeeds();
    let mut install = python("-m pip --python fresh/bin/python install --no-index");
    install.arg(inputs::wheel()).succeeds();
}

/// Returns the folder of the package, which is apart from the oracles'.
pub fn installed_package(sandbox: &Sandbox) -> String {
    install_wheel(sandbox);
    let mut ask = sandbox.command(sandbox.path("fresh/bin/python"));
    ask.args([
        "-c",
        "import site; print(site.getsitepackages()[0], end='')",
    ]);
    ask.succeeds().stdout
}

/// `ptero serve` on a free port of loopback, until this is dropped.
pub struct Server {
    child: Child,
    /// It ends in `/v1`.
    pub url: String,
}

impl Server {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        let mut serve = sandbox.ptero(&format!("serve --port 0 {arguments}"));
        let mut child = serve.stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let url = url.expect("the server starts").unwrap();
        Self { child, url }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
