//! Files as people save them, and files that must be refused.

use std::fs;

use ptero_tokenizer::{ChatConfig, SpecialTokens, Tokenizer, limits};
use serde_json::json;

use crate::fixtures;
use crate::support::assert_fails;

#[test]
fn text_formats_may_have_a_bom_blank_lines_and_crlf() {
    let json = serde_json::to_string_pretty(&fixtures::byte_level_json()).unwrap();
    for text in [json, String::from_utf8(fixtures::tiktoken()).unwrap()] {
        for saved in [
            format!("\u{FEFF}{}", text.replace('\n', "\r\n")),
            format!("\n\n\n{text}"),
        ] {
            let tokenizer = Tokenizer::from_bytes(saved.as_bytes()).unwrap();
            assert_eq!(
                tokenizer.encode("ab", SpecialTokens::AsText).unwrap(),
                [256]
            );
        }
    }
}

#[test]
fn other_files_are_named() {
    let (model, bin, ranks) = (
        fixtures::sentencepiece(2, b""),
        fixtures::llama2c(),
        fixtures::tiktoken(),
    );
    let files: [(&[u8], &str); 13] = [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
            "Git LFS pointer",
        ),
        (b"\n<!DOCTYPE html><title>401</title>", "HTML page"),
        (b"{\0}\0", "UTF-16 with a byte order mark"),
        (b"", "not a tokenizer"),
        (b"Entry not found", "not a tokenizer"),
        (br#"{"hidden_size": 576}"#, "has no `model`"),
        (br#"{"model": {"vocab": {"a""#, "invalid tokenizer.json"),
        (&model[..model.len() / 2], "invalid SentencePiece model"),
        (&fixtures::sentencepiece(1, b""), "`UNIGRAM`"),
        (
            &fixtures::sentencepiece(2, b"map"),
            "normalization rule `rule`",
        ),
        (&bin[..bin.len() - 9], "264 of 265 pieces"),
        (&ranks[..70], "byte 0x0a has no token"),
        (&b"YQ== 0\n".repeat(100_256), "cl100k_base"),
    ];
    for (bytes, expected) in files {
        assert_fails(Tokenizer::from_bytes(bytes), expected);
    }
}

#[test]
fn what_cannot_be_reproduced_is_refused_by_name() {
    let split = |behavior, regex: &str| json!({"type": "Split", "behavior": behavior, "pattern": {"Regex": regex}});
    let changes = [
        ("/normalizer", json!({"type": "Nmt"}), "normalizer `Nmt`"),
        (
            "/normalizer",
            json!({"type": "Sequence", "normalizers": vec![json!({"type": "NFC"}); 17]}),
            "limit of 16",
        ),
        (
            "/pre_tokenizer",
            json!({"type": "UnicodeScripts"}),
            "pre-tokenizer `UnicodeScripts`",
        ),
        ("/pre_tokenizer", split("Dropped", " "), "Dropped"),
        (
            "/pre_tokenizer",
            split("Isolated", "("),
            "split pattern `(`",
        ),
        (
            "/pre_tokenizer",
            split("Isolated", &"a".repeat(5000)),
            "limit of 4096",
        ),
        (
            "/decoder",
            json!({"type": "WordPiece"}),
            "decoder `WordPiece`",
        ),
        (
            "/model",
            json!({"type": "Unigram", "vocab": [["a", -1.0]]}),
            "`ByteLevel` with the model `Unigram`",
        ),
        (
            "/model",
            json!({"type": "WordLevel", "vocab": {}}),
            "`WordLevel`",
        ),
        (
            "/normalizer",
            json!({"type": "Precompiled", "precompiled_charsmap": "/////w=="}),
            "cut short",
        ),
        (
            "/model",
            json!({"vocab": {}, "merges": [], "dropout": 0.1}),
            "`dropout`",
        ),
        (
            "/model",
            json!({"vocab": {}, "merges": [], "end_of_word_suffix": "</w>"}),
            "`end_of_word_suffix`",
        ),
        (
            "/model/merges/0",
            json!(["a", "z"]),
            "merge 0 needs a token",
        ),
        (
            "/model/vocab/ab",
            json!(4_000_000_000_u32),
            "id 4000000000 lies far beyond",
        ),
        ("/model/vocab/ab", json!(0), "id 0 is used twice"),
        (
            "/added_tokens/0/id",
            json!(300),
            "has id 300 where 260 is due",
        ),
        (
            "/added_tokens/0/content",
            json!("x".repeat(5000)),
            "limit of 4096",
        ),
    ];
    for (pointer, value, expected) in changes {
        let mut file = fixtures::byte_level_json();
        *file.pointer_mut(pointer).unwrap() = value;
        assert_fails(fixtures::load(&file), expected);
    }
}

#[test]
fn errors_name_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("modèle.bin");
    assert_fails(Tokenizer::from_file(&path), "cannot read");
    fs::write(&path, "<html>").unwrap();
    assert_fails(
        Tokenizer::from_file(&path),
        "modèle.bin: this is an HTML page",
    );
    fs::File::create(&path)
        .unwrap()
        .set_len(limits::FILE_BYTES as u64 + 1)
        .unwrap();
    assert_fails(
        Tokenizer::from_file(&path),
        "modèle.bin: the file's size in bytes is over",
    );
    assert_fails(ChatConfig::from_dir(folder.path().join("absent")), "absent");
}

#[test]
fn a_folder_gives_its_chat_format() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, content: &str| fs::write(folder.path().join(name), content).unwrap();
    let read = || ChatConfig::from_dir(folder.path());
    assert_eq!(read().unwrap(), None);

    let settings = json!({
        "bos_token": null,
        "eos_token": {"__type": "AddedToken", "content": "</s>"},
        "chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}],
    });
    write("tokenizer_config.json", &format!("\u{FEFF}{settings}"));
    let stored = serde_json::to_value(read().unwrap()).unwrap();
    assert_eq!(
        stored,
        json!({"template": "listed", "eos_token": "</s>", "tool_template": "tools"})
    );
    assert_eq!(read().unwrap(), serde_json::from_value(stored).unwrap());

    write("chat_template.jinja", "\u{FEFF}separate");
    assert_eq!(read().unwrap().unwrap().template, "separate");
    write("tokenizer_config.json", r#"{"eos_token": 2}"#);
    assert_fails(read(), "`eos_token` is not a token");
}
