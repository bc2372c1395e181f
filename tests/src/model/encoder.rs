//! A tiny BERT with random weights, as an embedding model or as a reranker.

use std::fs;
use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::{Dtype, Weight, Weights, write_safetensors};

const SPECIAL: [&str; 4] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"];
const LAYERS: usize = 2;
const HIDDEN_DIM: usize = 128;

/// A BERT whose tokens are single letters and digits. The same text always has the same result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TinyEncoder {
    /// Takes the mean and normalizes it. It has the prompts `query` and `document`.
    Embedder,
    /// Gives the sigmoid of one score.
    Reranker,
}

impl TinyEncoder {
    /// The numbers in an embedding.
    pub const DIM: usize = 64;
    /// The most tokens of a text or a pair.
    pub const MAX_TOKENS: usize = 96;

    /// Writes the model's files into a new `folder`.
    pub fn write(self, folder: &Path) {
        let tokens = tokens();
        let mut config = json!({
            "model_type": "bert", "architectures": ["BertModel"], "hidden_act": "gelu",
            "hidden_size": Self::DIM, "intermediate_size": HIDDEN_DIM,
            "num_hidden_layers": LAYERS, "num_attention_heads": 2,
            "vocab_size": tokens.len(), "max_position_embeddings": Self::MAX_TOKENS,
        });
        match self {
            Self::Embedder => {
                Self::write_modules(folder, "mean", Self::MAX_TOKENS);
                let prompts = json!({"prompts": {"query": "q: ", "document": "d: "}});
                write_json(folder, "config_sentence_transformers.json", &prompts);
            }
            Self::Reranker => {
                config["architectures"] = json!(["BertForSequenceClassification"]);
                config["id2label"] = json!({"0": "LABEL_0"});
            }
        }
        write_json(folder, "config.json", &config);
        write_json(folder, "tokenizer.json", &tokenizer(&tokens));
        write_safetensors(
            &folder.join("model.safetensors"),
            &weights(tokens.len()),
            Dtype::F32,
        );
    }

    /// Makes the model in `folder`, which may be a decoder, an embedding model that normalizes.
    pub fn write_modules(folder: &Path, pooling: &str, max_tokens: usize) {
        let module = |path, class| json!({"path": path, "type": format!("sentence_transformers.models.{class}")});
        let modules = [
            module("", "Transformer"),
            module("1_Pooling", "Pooling"),
            module("2_Normalize", "Normalize"),
        ];
        write_json(folder, "modules.json", &json!(modules));
        write_json(
            folder,
            "1_Pooling/config.json",
            &json!({"pooling_mode": pooling}),
        );
        write_json(
            folder,
            "sentence_bert_config.json",
            &json!({"max_seq_length": max_tokens}),
        );
    }
}

fn write_json(folder: &Path, name: &str, value: &Value) {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{value:#}")).unwrap();
}

fn tokens() -> Vec<String> {
    let characters = || ('a'..='z').chain('0'..='9');
    let mut tokens = Vec::from(SPECIAL.map(String::from));
    tokens.extend(characters().chain(".,:?".chars()).map(String::from));
    tokens.extend(characters().map(|it| format!("##{it}")));
    tokens
}

fn tokenizer(tokens: &[String]) -> Value {
    let vocabulary = Map::from_iter(tokens.iter().cloned().zip((0..).map(|id: u32| id.into())));
    let added = |(id, content)| {
        json!({
            "id": id, "content": content, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(SPECIAL.into_iter().enumerate().map(added)),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "strip_accents": null, "lowercase": true,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocabulary,
        },
    })
}

fn weights(vocab_size: usize) -> Weights {
    const DIM: usize = TinyEncoder::DIM;
    let mut linears = vec![
        ("pooler.dense".to_owned(), [DIM, DIM]),
        ("classifier".into(), [1, DIM]),
    ];
    let mut norms = vec!["embeddings.LayerNorm".to_owned()];
    for layer in 0..LAYERS {
        let name = |module| format!("encoder.layer.{layer}.{module}");
        let square = [
            "attention.self.query",
            "attention.self.key",
            "attention.self.value",
            "attention.output.dense",
        ];
        linears.extend(square.map(|module| (name(module), [DIM, DIM])));
        linears.push((name("intermediate.dense"), [HIDDEN_DIM, DIM]));
        linears.push((name("output.dense"), [DIM, HIDDEN_DIM]));
        norms.extend(["attention.output.LayerNorm", "output.LayerNorm"].map(name));
    }
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut weights = Weights::new();
    let mut add = |name: String, shape: &[usize], centre: f32, spread: f32| {
        let count = shape.iter().product();
        let values = (0..count).map(|_| centre + random.random_range(-spread..spread));
        weights.insert(
            name,
            Weight {
                shape: shape.into(),
                values: values.collect(),
            },
        );
    };
    let tables = [
        ("word", vocab_size, 1.0),
        ("position", TinyEncoder::MAX_TOKENS, 0.3),
        ("token_type", 2, 0.3),
    ];
    for (table, rows, spread) in tables {
        add(
            format!("embeddings.{table}_embeddings.weight"),
            &[rows, DIM],
            0.0,
            spread,
        );
    }
    for (module, shape) in linears {
        add(
            format!("{module}.weight"),
            &shape,
            0.0,
            1.5 / (shape[1] as f32).sqrt(),
        );
        add(format!("{module}.bias"), &shape[..1], 0.0, 0.1);
    }
    for module in norms {
        add(format!("{module}.weight"), &[DIM], 1.0, 0.3);
        add(format!("{module}.bias"), &[DIM], 0.0, 0.1);
    }
    weights
}
