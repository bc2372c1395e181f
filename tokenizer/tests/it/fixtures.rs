//! Tiny tokenizers. Those of [`all`] have a token for each byte, then `ab`, `aa` and `aaaa`.

use base64::Engine;
use ptero_tokenizer::{Format, Tokenizer};
use serde_json::{Map, Value, json};

pub fn all() -> [(Format, Vec<u8>); 4] {
    [
        (
            Format::TokenizerJson,
            byte_level_json().to_string().into_bytes(),
        ),
        (Format::Tiktoken, tiktoken()),
        (Format::SentencePiece, sentencepiece(2, b"")),
        (Format::Llama2c, llama2c()),
    ]
}

pub fn load(json: &Value) -> ptero_tokenizer::Result<Tokenizer> {
    Tokenizer::from_bytes(json.to_string().as_bytes())
}

/// Byte `b` has id `b`. `<|im_start|>` is 260, `<|im_end|>` 261 and `<think>` 262.
pub fn byte_level_json() -> Value {
    let mut unprintable = '\u{100}'..;
    let bytes = (0..=255).map(|byte| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
        _ => unprintable.next().unwrap().to_string(),
    });
    let tokens = bytes.chain(["ab", "aa", "aaaa", "ĊĊ"].map(String::from));
    let vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    json!({
        "added_tokens": [
            added(260, "<|im_start|>", true),
            added(261, "<|im_end|>", true),
            added(262, "<think>", false),
        ],
        "normalizer": null,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["a b", "a a", "aa aa", "Ċ Ċ"]},
    })
}

pub fn wordpiece_json() -> Value {
    json!({
        "added_tokens": [added(0, "[UNK]", true), added(1, "[CLS]", true), added(2, "[SEP]", true)],
        "normalizer": {"type": "BertNormalizer"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]",
            "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "ab": 4, "##b": 5, ",": 6},
        },
    })
}

/// Its normalizer has one rule, which makes `a` of `A`.
pub fn unigram_json() -> Value {
    let mut units = [0_u32; 66];
    units[usize::from(b'A')] = u32::from(b'A') | 1 << 8 | 1 << 10;
    units[usize::from(b'A') ^ 1] = 1 << 31;
    let trie = units.map(u32::to_le_bytes).concat();
    let rules = [&(trie.len() as u32).to_le_bytes(), &trie[..], b"a\0"].concat();
    let rules = base64::prelude::BASE64_STANDARD.encode(rules);
    json!({
        "added_tokens": [added(0, "<unk>", true), added(1, "<s>", true)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": rules},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
        "model": {
            "type": "Unigram", "unk_id": 0,
            "vocab": [["<unk>", 0], ["<s>", 0], ["▁", -1], ["a", -2], ["aa", -3]],
        },
    })
}

fn added(id: u32, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

pub fn tiktoken() -> Vec<u8> {
    let tokens = (0..=255)
        .map(|byte| vec![byte])
        .chain(["ab", "aa", "aaaa"].map(Vec::from));
    let line = |(rank, token)| {
        format!(
            "{} {rank}\n",
            base64::prelude::BASE64_STANDARD.encode(token)
        )
    };
    tokens
        .enumerate()
        .map(line)
        .collect::<String>()
        .into_bytes()
}

/// Text, score and SentencePiece's number for the kind.
fn pieces() -> impl Iterator<Item = (String, f32, u8)> {
    let control =
        [("<unk>", 2), ("<s>", 3), ("</s>", 3)].map(|(text, kind)| (text.into(), 0.0, kind));
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 0.0, 6));
    let normal = ["ab", "aa", "aaaa", "▁", "a", "b"].into_iter().zip(0..);
    control
        .into_iter()
        .chain(bytes)
        .chain(normal.map(|(text, rank)| (text.into(), -(rank as f32), 1)))
}

pub fn sentencepiece(algorithm: u8, character_map: &[u8]) -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let mut model = Vec::new();
    for (text, score, kind) in pieces() {
        let piece = [
            &field(1, text.as_bytes())[..],
            &[0x15],
            &score.to_le_bytes(),
            &[0x18, kind],
        ];
        model.extend(field(1, &piece.concat()));
    }
    let (byte_fallback, keep_spaces) = ([0x98, 0x02, 1], [0x20, 0]);
    model.extend(field(2, &[&[0x18, algorithm][..], &byte_fallback].concat()));
    model.extend(field(
        3,
        &[
            &field(1, b"rule")[..],
            &field(2, character_map),
            &keep_spaces,
        ]
        .concat(),
    ));
    model
}

pub fn llama2c() -> Vec<u8> {
    let mut file = [pieces().count() as u32, 1, 2, 6]
        .map(u32::to_le_bytes)
        .concat();
    for (text, score, _) in pieces() {
        let text = text.replace('▁', " ");
        file.extend(
            [
                &score.to_le_bytes(),
                &(text.len() as u32).to_le_bytes(),
                text.as_bytes(),
            ]
            .concat(),
        );
    }
    file
}
