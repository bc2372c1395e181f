//! Encoding and decoding, on tokenizers small enough to check by eye.

use ptero_tokenizer::SpecialTokens::{AsText, Recognize};
use ptero_tokenizer::{Format, Tokenizer};
use rand::Rng;
use serde_json::json;

use crate::fixtures;
use crate::support::{SPECIAL_TEXT, assert_fails, rng, text};

fn byte_level() -> Tokenizer {
    fixtures::load(&fixtures::byte_level_json()).unwrap()
}

#[test]
fn each_format_is_told_apart_and_merges_by_rank() {
    for (format, bytes) in fixtures::all() {
        let tokenizer = Tokenizer::from_bytes(&bytes).unwrap();
        assert_eq!(tokenizer.format(), format);
        let mut tokens = vec!["aaaa", "a", "ab"];
        if matches!(format, Format::SentencePiece | Format::Llama2c) {
            tokens.insert(0, " ");
        }
        let expected: Vec<_> = tokens
            .iter()
            .map(|token| tokenizer.token_to_id(token).unwrap())
            .collect();
        assert_eq!(
            tokenizer.encode("aaaaaab", AsText).unwrap(),
            expected,
            "{format}"
        );
    }
}

#[test]
fn decoding_undoes_encoding() {
    let mut rng = rng(3);
    for (format, bytes) in fixtures::all() {
        let tokenizer = Tokenizer::from_bytes(&bytes).unwrap();
        for _ in 0..200 {
            let text = text(&mut rng, 20, SPECIAL_TEXT).replace('▁', " ");
            let ids = tokenizer.encode(&text, AsText).unwrap();
            assert!(
                !ids.iter().any(|&id| tokenizer.is_special(id)),
                "{format}: {text:?}"
            );
            assert_eq!(tokenizer.decode(&ids), text, "{format}");
        }
    }
}

#[test]
fn special_tokens_are_recognised_only_on_request() {
    let tokenizer = byte_level();
    assert_eq!(
        tokenizer.encode("<|im_end|><think>", Recognize).unwrap(),
        [261, 262]
    );
    let spelled: Vec<_> = "<|im_end|>".bytes().map(u32::from).chain([262]).collect();
    assert_eq!(
        tokenizer.encode("<|im_end|><think>", AsText).unwrap(),
        spelled
    );
}

#[test]
fn a_megabyte_in_one_word_is_encoded() {
    const SIZE: usize = 1 << 20;
    let tokenizer = Tokenizer::from_bytes(&fixtures::tiktoken()).unwrap();
    assert!(tokenizer.encode(&"a".repeat(SIZE), AsText).unwrap() == vec![258; SIZE / 4]);
    assert!(byte_level().encode(&" ".repeat(SIZE), AsText).unwrap() == vec![32; SIZE]);
}

#[test]
fn the_stream_holds_back_half_a_character() {
    let mut decoder = byte_level().decoder();
    let parts: Vec<_> = "a🙂"
        .bytes()
        .map(|byte| decoder.push(byte.into()).to_owned())
        .collect();
    assert_eq!(parts, ["a", "", "", "", "🙂"]);
    assert_eq!(decoder.push(261), "");
    assert_eq!(decoder.push(u32::MAX), "");
    assert_eq!(decoder.push(0xE2), "");
    assert_eq!(decoder.finish(), "\u{FFFD}");
    assert_eq!(decoder.show_special(true).push(261), "<|im_end|>");
}

#[test]
fn the_stream_equals_lossy_decoding_and_keeps_its_buffer() {
    let mut rng = rng(4);
    let mut decoder = byte_level().decoder();
    let buffer = decoder.push(b'a'.into()).as_ptr();
    for _ in 0..2000 {
        let bytes: Vec<u8> = (0..rng.random_range(0..12))
            .map(|_| rng.random_range(0x70..=0xF8))
            .collect();
        let mut text = String::new();
        for &byte in &bytes {
            let part = decoder.push(byte.into());
            assert_eq!(part.as_ptr(), buffer);
            text += part;
        }
        assert_eq!(text + decoder.finish(), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn the_stream_keeps_the_space_that_continues_a_prompt() {
    let tokenizer = Tokenizer::from_bytes(&fixtures::llama2c()).unwrap();
    assert_eq!(
        tokenizer
            .decoder()
            .push(tokenizer.token_to_id(" ").unwrap()),
        " "
    );
}

#[test]
fn each_format_reports_its_bos_and_stop_tokens() {
    let expected = [
        (None, vec![261]),
        (Some(259), vec![260, 267, 268]),
        (Some(1), vec![2]),
        (Some(1), vec![2]),
    ];
    for ((format, bytes), expected) in fixtures::all().into_iter().zip(expected) {
        let tokenizer = Tokenizer::from_bytes(&bytes).unwrap();
        assert_eq!(
            (tokenizer.bos_id(), tokenizer.stop_ids()),
            expected,
            "{format}"
        );
    }
}

#[test]
fn a_post_processor_names_the_bos_but_does_not_add_it() {
    let mut file = fixtures::byte_level_json();
    file["post_processor"] = json!({"type": "Sequence", "processors": [{"type": "ByteLevel"}, {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "start"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"start": {"ids": [260]}},
    }]});
    let tokenizer = fixtures::load(&file).unwrap();
    assert_eq!((tokenizer.bos_id(), tokenizer.eos_id()), (Some(260), None));
    assert_eq!(tokenizer.encode("ab", Recognize).unwrap(), [256]);
}

#[test]
fn a_tokenizer_fits_only_a_model_of_about_its_size() {
    let tokenizer = byte_level();
    assert_eq!(tokenizer.vocab_size(), 263);
    tokenizer.check_fits(263).unwrap();
    tokenizer.check_fits(320).unwrap();
    assert_fails(
        tokenizer.check_fits(262),
        "263 tokens but the model has a vocabulary of 262",
    );
    assert_fails(
        tokenizer.check_fits(32_000),
        "use the tokenizer that came with the model",
    );
}

#[test]
fn a_pattern_that_backtracks_without_end_is_an_error() {
    let mut file = fixtures::byte_level_json();
    let split =
        json!({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": r"(a|a)*\1b"}});
    file["pre_tokenizer"] =
        json!({"type": "Sequence", "pretokenizers": [split, file["pre_tokenizer"]]});
    assert_fails(
        fixtures::load(&file)
            .unwrap()
            .encode(&"a".repeat(64), AsText),
        "split pattern failed",
    );
}
