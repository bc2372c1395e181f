//! Embeddings and pictures as an app gets them: from Python, and through OpenAI's own client.

use std::process::Command;

use ptero_tests::{Family, Run, Sandbox, TinyEncoder, TinyModel, inputs};

use crate::support::{Server, installed_package};
use crate::toys::{self, toy};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const EXAMPLE: &str = "python/examples/notes.py";

fn python(sandbox: &Sandbox, script: &str) -> Command {
    let mut python = sandbox.command(inputs::python());
    python.arg(format!("{ROOT}/{script}"));
    python
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn openais_client_embeds_reranks_and_shows_a_picture() {
    let sandbox = Sandbox::new();
    toys::write(&sandbox);
    let server = Server::start(&sandbox, "embedder.cpu.pte reranker.cpu.pte vlm.cpu.pte");
    let mut client = python(&sandbox, "tests/tests/oracle/openai_search.py");
    client.env("OPENAI_BASE_URL", &server.url);
    client.env("OPENAI_API_KEY", "none").succeeds();
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_WHEEL"]
fn the_package_embeds_and_sees_and_its_example_answers_from_notes() {
    let sandbox = Sandbox::new();
    toys::write(&sandbox);
    let packages = installed_package(&sandbox);
    let mut check = python(&sandbox, "python/tests/check_search.py");
    check.env("PYTHONPATH", &packages).succeeds();

    std::fs::create_dir_all(sandbox.path("notes/home")).unwrap();
    sandbox.write("notes/zoo.txt", "A fuzzy zebra.\r\n\r\nQuick oxen.");
    sandbox.write("notes/home/health.md", "\u{FEFF}The dentist is on Tuesday.");
    let chat_model = toy::Toy::default().write(&sandbox.path(""));
    let mut example = python(&sandbox, EXAMPLE);
    example
        .env("PYTHONPATH", &packages)
        .arg("embedder.cpu.pte")
        .arg(chat_model);
    let outcome = example.args(["notes", "When is the dentist?"]).succeeds();
    assert_eq!(outcome.stdout.trim(), toy::ANSWER);
    let best = outcome.stderr.lines().next().unwrap();
    assert!(best.ends_with("notes/home/health.md"), "{outcome}");

    TinyModel::new(Family::Qwen3).write_hugging_face(&sandbox.path("chat"));
    TinyEncoder::Embedder.write(&sandbox.path("embedder"));
    for model in ["chat --context 256 -o chat.pte", "embedder -o embedder.pte"] {
        (sandbox.ptero(&format!("export {model} --backend cpu --effort quick"))).succeeds();
    }
    let mut example = python(&sandbox, EXAMPLE);
    example.env("PYTHONPATH", &packages);
    // Random weights know no meaning, but a text is near itself under another prompt.
    let outcome = example
        .args(["embedder.pte", "chat.pte", "notes", "Quick oxen."])
        .succeeds();
    let (cosine, rest) = outcome.stderr.split_once(' ').unwrap();
    assert!(cosine.parse::<f64>().unwrap() > 0.95, "{outcome}");
    assert!(rest.starts_with("notes/zoo.txt"), "{outcome}");
    assert!(!outcome.stdout.trim().is_empty());

    let source = std::fs::read_to_string(format!("{ROOT}/{EXAMPLE}")).unwrap();
    assert!(source.lines().count() < 60);
}
