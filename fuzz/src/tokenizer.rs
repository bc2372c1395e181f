//! A tokenizer file of any format: loading it, then encoding and decoding with it.

use base64::prelude::{BASE64_STANDARD, Engine};
use ptero_tokenizer::{SpecialTokens, Tokenizer};
use serde_json::{Value, json};

use crate::accepted;

const TEXT: &str = " ab aab's <s>  12 é\u{301}\n\n🙂<end> ba";

/// Whether the input is a tokenizer.
pub fn run(input: &[u8]) -> bool {
    let Some(tokenizer) = accepted(Tokenizer::from_bytes(input)) else {
        return false;
    };
    for special in [SpecialTokens::Recognize, SpecialTokens::AsText] {
        let mut ids = accepted(tokenizer.encode(TEXT, special)).unwrap_or_default();
        ids.extend(tokenizer.stop_ids().into_iter().chain(tokenizer.bos_id()));
        assert!(ids.iter().all(|&id| (id as usize) < tokenizer.vocab_size()));
        tokenizer.decode(&ids);
    }
    if let Some(input) = accepted(tokenizer.encode_input(TEXT, Some(TEXT), Some(16))) {
        assert!(input.ids.len() <= 16 && input.ids.len() == input.type_ids.len());
    }
    true
}

/// Four kinds of `tokenizer.json`, and one file of each other format.
pub fn seeds() -> Vec<Vec<u8>> {
    let added = json!([{"id": 6, "content": "<end>", "special": true, "lstrip": true, "normalized": false}]);
    let byte_level = json!({
        "added_tokens": added,
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Digits", "individual_digits": true},
            {"type": "Split", "pattern": {"Regex": r"(?i:'s)| ?\p{L}+|\s+(?!\S)|\s+"}, "behavior": "Isolated", "invert": false},
            {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
        ]},
        "decoder": {"type": "ByteLevel"},
        "model": {
            "type": "BPE", "ignore_merges": true, "merges": ["a b", "Ġ ab"],
            "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4, "1": 5},
        },
    });
    let mut metaspace = json!({
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {
            "type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
            "vocab": {"<unk>": 0, "a": 1, "b": 2, "▁": 3, "ab": 4, "<unused>": 5, "<end>": 6},
            "merges": [["a", "b"]],
        },
    });
    for byte in 0..=255 {
        metaspace["model"]["vocab"][format!("<0x{byte:02X}>")] = (7 + byte).into();
    }
    let mut seeds = vec![tiktoken(), sentencepiece(), llama2c()];
    seeds.extend(
        [byte_level, metaspace, wordpiece(), unigram()].map(|json| json.to_string().into_bytes()),
    );
    seeds
}

fn wordpiece() -> Value {
    let token = |name, type_id| json!({"SpecialToken": {"id": name, "type_id": type_id}});
    let text = |name, type_id| json!({"Sequence": {"id": name, "type_id": type_id}});
    json!({
        "normalizer": {"type": "BertNormalizer", "strip_accents": null, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text("A", 0), token("[SEP]", 0)],
            "pair": [text("A", 0), token("[SEP]", 0), text("B", 1), token("[SEP]", 1)],
            "special_tokens": {"[SEP]": {"ids": [1]}},
        },
        "decoder": {"type": "WordPiece", "cleanup": true},
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "max_input_chars_per_word": 9,
            "continuing_subword_prefix": "##",
            "vocab": {"[UNK]": 0, "[SEP]": 1, "a": 2, "##a": 3, "##b": 4, "e": 5},
        },
    })
}

fn unigram() -> Value {
    // A trie whose one key, `1`, becomes `b`.
    let mut units = [0_u32; 50];
    units[usize::from(b'1')] = u32::from(b'1') | 1 << 8 | 1 << 10;
    units[usize::from(b'1') ^ 1] = 1 << 31;
    let trie = units.map(u32::to_le_bytes).concat();
    let rules = [&(trie.len() as u32).to_le_bytes(), &trie[..], b"b\0"].concat();
    json!({
        "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(rules)},
            {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        ]},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["<s>", 1]},
        "model": {
            "type": "Unigram", "unk_id": 0,
            "vocab": [["<unk>", 0], ["<s>", 0], ["▁", -1], ["a", -2], ["b", -2], ["▁ab", -3.5]],
        },
    })
}

fn tiktoken() -> Vec<u8> {
    let tokens = (0..=255).map(|byte| vec![byte]).chain([b"ab".to_vec()]);
    let line = |(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token));
    tokens.enumerate().map(line).collect::<String>().into()
}

/// Each piece's text, and SentencePiece's number for its kind.
fn pieces() -> impl Iterator<Item = (String, u8)> {
    let control = [("<unk>", 2), ("<s>", 3), ("</s>", 3)].map(|(text, kind)| (text.into(), kind));
    let bytes = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6));
    let normal = ["ab", "▁ab", "▁", "a", "b"].map(|text| (text.into(), 1));
    control.into_iter().chain(bytes).chain(normal)
}

fn sentencepiece() -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let piece = |(text, kind): (String, u8)| {
        let score_and_kind = vec![0x15, 0, 0, 0x80, 0xBF, 0x18, kind];
        field(1, &[field(1, text.as_bytes()), score_and_kind].concat())
    };
    let (bpe_with_byte_fallback, keep_spaces) = ([0x18, 2, 0x98, 0x02, 1], [0x20, 0]);
    let settings = [field(2, &bpe_with_byte_fallback), field(3, &keep_spaces)];
    pieces().map(piece).chain(settings).flatten().collect()
}

fn llama2c() -> Vec<u8> {
    let header = [pieces().count() as u32, 1, 2, 6].map(u32::to_le_bytes);
    let piece = |(text, _): (String, u8)| {
        let text = text.replace('▁', " ");
        [&[0; 4], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
    };
    let pieces = pieces().flat_map(piece);
    header.concat().into_iter().chain(pieces).collect()
}
