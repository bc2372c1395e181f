//! The tiny models of `backend-xnnpack/tests/oracle/export_llama.py`.

use crate::support::sandbox::Sandbox;
use crate::support::{required_path, tokenizer_of_512};

fn export(name: &str) -> Vec<u8> {
    std::fs::read(required_path("PTERO_TEST_EXPORTS").join(name)).unwrap()
}

#[test]
#[ignore = "needs PTERO_TEST_EXPORTS"]
fn a_data_file_is_found_by_its_name_or_given() {
    let sandbox = Sandbox::new();
    sandbox.write("m.pte", export("qlora_ptd.pte"));
    sandbox.write("weights.ptd", export("qlora_ptd.ptd"));
    sandbox.write("tokenizer.json", tokenizer_of_512());
    let run = "run m.pte --prompt-ids 1,17 --max-new-tokens 4 --temperature 0 --json";
    sandbox.run(run).fails(1, &["separate .ptd file", "--data"]);
    sandbox
        .run(&format!("{run} --data m.pte"))
        .fails(1, &["no .ptd file"]);
    assert_eq!(
        sandbox.run("inspect m.pte --json").json()["needs_data_file"],
        true
    );
    sandbox.run("doctor m.pte --data weights.ptd").succeeds();
    let upstream = "--model_path m.pte --tokenizer_path tokenizer.json --prompt hi --seq_len 9";
    sandbox
        .run(&format!("{upstream} --data_paths weights.ptd"))
        .succeeds();

    let given = sandbox.run(&format!("{run} --data weights.ptd")).json();
    sandbox.write("m.ptd", export("qlora_ptd.ptd"));
    assert_eq!(sandbox.run(run).json()["token_ids"], given["token_ids"]);
}

#[test]
#[ignore = "needs PTERO_TEST_EXPORTS"]
fn a_rewind_changes_no_logit() {
    for name in ["qwen2_biases.pte", "int8_static.pte"] {
        let path = required_path("PTERO_TEST_EXPORTS").join(name);
        let mut model = ptero_runner_llama::Model::open(path).unwrap();
        let decoder = model.decoder_mut();
        let expected = decoder.feed(&[1, 2, 3, 4]).unwrap().to_vec();
        decoder.reset();
        decoder.feed(&[1, 2, 9, 9, 9, 9]).unwrap();
        assert_eq!(decoder.rewind(2), 2);
        assert_eq!(decoder.feed(&[3, 4]).unwrap().to_vec(), expected, "{name}");
    }
}
