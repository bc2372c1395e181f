//! Each snippet runs in a folder of its own, with the wheel and a server at hand.

use ptero_tests::{Family, Run, Sandbox, TinyModel, inputs};

use super::{sandbox_with_model, snippets};
use crate::support::{Server, installed_package};
use crate::toys;

const URL: &str = "http://127.0.0.1:8080/v1";
/// A folder of this name stands in for the hub's model.
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
#[ignore = "needs PTERO_TEST_PYTHON, PTERO_TEST_WHEEL and QNN_SDK_ROOT"]
fn every_python_snippet_runs() {
    let common = sandbox_with_model();
    let server = Server::start(&common, "model.cpu.pte embedder.cpu.pte");
    let packages = installed_package(&common);

    for snippet in snippets::with_released("python") {
        println!("{}:\n{}", snippet.page, snippet.code);
        let sandbox = Sandbox::with_sdk();
        TinyModel::new(Family::Qwen3).write_hugging_face(&sandbox.path(MODEL));
        sandbox.write("loaded.pte", common.read("model.cpu.pte"));
        sandbox.write("square.pte", common.read("square.pte"));
        if !snippet.code.contains("ptero.export(") {
            sandbox.write("model.cpu.pte", common.read("model.cpu.pte"));
        }
        toys::write(&sandbox);
        sandbox.write("context.py", include_str!("context.py"));
        sandbox.write("snippet.py", snippet.code.replace(URL, &server.url));
        let mut python = sandbox.command(inputs::python());
        python.env("PYTHONPATH", &packages);
        python.args(["context.py", "snippet.py"]).succeeds();
    }
}
