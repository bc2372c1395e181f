//! The tiny models of `tests/oracle/export_llama.py`, which take minutes to export.

use ptero_runtime::{Method, Program};

use crate::models::assert_gives_upstreams_logits;
use crate::{backend, required};

#[test]
#[ignore = "needs PTERO_TEST_EXPORTS"]
fn biases_adapters_and_static_shapes_give_upstreams_logits() {
    for name in ["qwen2_biases", "qlora_ptd", "int8_static"] {
        assert_gives_upstreams_logits(&required("PTERO_TEST_EXPORTS"), name);
    }
}

#[test]
#[ignore = "needs PTERO_TEST_EXPORTS"]
fn a_data_file_that_is_missing_or_cut_short_is_named() {
    let folder = required("PTERO_TEST_EXPORTS");
    let program = Program::open(folder.join("qlora_ptd.pte")).unwrap();
    let error = Method::load(&program, "forward", &[&backend(1)]).unwrap_err();
    assert!(error.to_string().contains("separate .ptd file"), "{error}");

    let whole = std::fs::read(folder.join("qlora_ptd.ptd")).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    for len in (12..whole.len() - 256).step_by(997) {
        std::fs::write(&file, &whole[..len]).unwrap();
        let error = program.clone().with_data_file(&file).unwrap_err();
        assert!(error.to_string().contains("cut short"), "{error}");
    }
}
