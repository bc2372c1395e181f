//! The small files of an embedding model, one after another with a zero byte between them.

use std::fs;

use ptero_checkpoint::{EncoderSource, ModelFiles, SourceOptions};

use crate::accepted;

/// Each file with a valid content.
const FILES: [(&str, &str); 7] = [
    (
        "modules.json",
        r#"[{"type": "sentence_transformers.Transformer"},
            {"type": "sentence_transformers.Pooling", "path": "1"},
            {"type": "sentence_transformers.Dense", "path": "2"}]"#,
    ),
    (
        "config.json",
        r#"{"model_type": "roberta", "hidden_size": 4, "num_hidden_layers": 1, "pad_token_id": 1,
            "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}"#,
    ),
    ("sentence_bert_config.json", r#"{"max_seq_length": 16}"#),
    (
        "config_sentence_transformers.json",
        r#"{"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 2}"#,
    ),
    ("1/config.json", r#"{"pooling_mode": ["cls", "mean"]}"#),
    ("2/config.json", r#"{"in_features": 8, "out_features": 1}"#),
    ("tokenizer.json", "{}"),
];

/// Whether the files describe a model.
pub fn run(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    for ((name, _), content) in FILES.iter().zip(input.split(|&byte| byte == 0)) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let options = SourceOptions::default();
    let files = ModelFiles::locate(folder.path(), &options.hub).unwrap();
    accepted(EncoderSource::read(files, &options, &|_, _, _| {})).is_some()
}

/// A RoBERTa with a linear layer, and the same with a decoder as its body.
pub fn seeds() -> Vec<Vec<u8>> {
    let files = FILES.map(|(_, content)| content).join("\0");
    vec![files.replace("roberta", "qwen3").into(), files.into()]
}
