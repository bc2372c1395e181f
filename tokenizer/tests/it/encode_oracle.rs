//! The same ids and text as Python's `tokenizers`, `tiktoken` and `sentencepiece`.

use std::path::{Path, PathBuf};

use ptero_tokenizer::{SpecialTokens, Tokenizer};
use serde_json::json;

use crate::support::{SPECIAL_TEXT, env_path, oracle, rng, text};

#[derive(serde::Deserialize)]
struct Expected {
    file: PathBuf,
    special: bool,
    ids: Vec<Vec<u32>>,
    decoded: Option<Vec<String>>,
}

fn check(suite: &str, path: &Path, count: usize, expected_runs: usize) {
    let mut rng = rng(1);
    let corpus: Vec<_> = (0..600).map(|_| text(&mut rng, 20, &[])).collect();
    let mut texts: Vec<_> = (0..count)
        .map(|_| text(&mut rng, 24, SPECIAL_TEXT))
        .collect();
    // Long words, which take the other two merge loops.
    for length in [200, 6000] {
        let letters = corpus
            .iter()
            .flat_map(|line| line.chars())
            .filter(char::is_ascii_alphabetic);
        texts.extend([
            letters.cycle().take(length).collect(),
            " ".repeat(length) + "a",
        ]);
    }

    let folder = tempfile::tempdir().unwrap();
    let request = json!({"suite": suite, "path": path, "folder": folder.path(), "corpus": corpus, "texts": texts});
    let runs: Vec<Expected> = oracle("encode.py", &request);
    assert_eq!(runs.len(), expected_runs);
    for runs in runs.chunk_by(|left, right| left.file == right.file) {
        let tokenizer = Tokenizer::from_file(&runs[0].file).unwrap();
        for run in runs {
            let special = if run.special {
                SpecialTokens::Recognize
            } else {
                SpecialTokens::AsText
            };
            for (index, text) in texts.iter().enumerate() {
                let ids = tokenizer.encode(text, special).unwrap();
                assert_eq!(ids, run.ids[index], "{:?}, {special:?}: {text:?}", run.file);
                if let Some(decoded) = &run.decoded {
                    assert_eq!(
                        tokenizer.decode(&ids),
                        decoded[index],
                        "{:?}: {text:?}",
                        run.file
                    );
                }
            }
        }
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn every_supported_option_matches_on_trained_tokenizers() {
    check("trained", Path::new(""), 300, 58);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_MODEL"]
fn smollm2_matches() {
    check(
        "json",
        &env_path("PTERO_TEST_MODEL").join("tokenizer.json"),
        2000,
        2,
    );
}

mod shared_data {
    use super::*;

    #[test]
    #[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_DATA"]
    fn llama_2_and_3_match() {
        check(
            "llama",
            &env_path("PTERO_TEST_DATA").join("tokenizers"),
            2000,
            5,
        );
    }
}
