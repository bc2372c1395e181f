//! The tiny model that `tests/oracle/export_smolvlm_qnn.py` writes into the folder `smolvlm`.

use serde_json::Value;

use crate::support::required_path;
use crate::support::sandbox::Sandbox;

#[test]
#[ignore = "needs PTERO_TEST_EXPORTS and QNN_SDK_ROOT"]
fn the_three_files_of_smolvlm_give_the_answer_of_upstreams_runtime() {
    let sandbox = Sandbox::with_sdk();
    let folder = required_path("PTERO_TEST_EXPORTS").join("smolvlm");
    std::os::unix::fs::symlink(folder, sandbox.path().join("m")).unwrap();
    let expected: Value = serde_json::from_str(&sandbox.read("m/answer.json")).unwrap();
    let prompt_tokens = expected["prompt"].as_array().unwrap().len();
    let logprobs = expected["logprobs"].as_array().unwrap();

    let run = "run m/hybrid_llama_qnn.pte --tokenizer m/tokenizer.json --image m/picture.png";
    let flags = "-p What? --logprobs 0 --json --max-new-tokens";
    let answer = sandbox.run(&format!("{run} {flags} {}", logprobs.len()));
    let answer = answer.json();
    assert_eq!(answer["prompt_tokens"], prompt_tokens);
    assert_eq!(answer["token_ids"], expected["token_ids"]);
    for (ours, theirs) in answer["logprobs"].as_array().unwrap().iter().zip(logprobs) {
        let difference = ours["logprob"].as_f64().unwrap() - theirs.as_f64().unwrap();
        assert!(difference.abs() < 1e-3, "{ours} for {theirs}");
    }
}
