//! Generated text, and the way to the Python oracles.

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::de::DeserializeOwned;

/// Pieces that sit on the edges of the split patterns and normalizers.
const FRAGMENTS: &[&str] = &[
    " ",
    " ",
    " ",
    "  ",
    "   ",
    "\n",
    "\n\n",
    "\r\n",
    "\r",
    "\t",
    "\u{A0}",
    "\u{85}",
    "\u{2028}",
    "\u{3000}",
    "\u{200B}",
    "\u{FEFF}",
    "\u{1C}",
    "\u{4}",
    "\0",
    "▁",
    "the",
    "The",
    "quick",
    "HELLO",
    "tokenizer",
    "a",
    "I",
    "aaaa",
    "'s",
    "'S",
    "'ſ",
    "'t",
    "'re",
    "'RE",
    "'ve",
    "'m",
    "'ll",
    "'Ll",
    "'d",
    "'",
    "’s",
    "0",
    "7",
    "42",
    "1234567",
    "3.14",
    "²",
    "Ⅷ",
    "٣٤",
    ".",
    ",",
    "...",
    "!?",
    "--",
    "==",
    "_",
    "(",
    "{\"",
    "\\",
    "<",
    "|>",
    "é",
    "e\u{301}",
    "\u{323}\u{307}",
    "Å",
    "ß",
    "İ",
    "한국어",
    "\u{1112}\u{1161}\u{11AB}",
    "日本語",
    "привет",
    "مرحبا",
    "हिन्दी",
    "🙂",
    "👨‍👩‍👧",
    "𝒜",
    "\u{FFFD}",
    "\u{F0000}",
    "<0x41>",
    "alone",
    "later",
    "<left>",
    "<right>",
];

pub const SPECIAL_TEXT: &[&str] = &[
    "<|im_start|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<s>",
    "</s>",
    "<think>",
    "<|eot_id|>",
    "<|begin_of_text|>",
    "<|python_tag|>",
    "<|reserved_special_token_247|>",
];

pub fn rng(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Text of up to `length` fragments, characters from all of Unicode, and `extra` strings.
pub fn text(rng: &mut impl Rng, length: usize, extra: &[&str]) -> String {
    let mut text = String::new();
    for _ in 0..rng.random_range(0..=length) {
        match rng.random_range(0..40) {
            0 => text.push(rng.random_range('\0'..'\u{3000}')),
            1 => text.push(rng.random_range('\0'..'\u{32000}')),
            2 => text.push(rng.random_range(' '..='~')),
            3 => {
                text += &FRAGMENTS
                    .choose(rng)
                    .unwrap()
                    .repeat(rng.random_range(2..20))
            }
            4 | 5 => text += extra.choose(rng).unwrap_or(&""),
            _ => text += FRAGMENTS.choose(rng).unwrap(),
        }
    }
    text
}

pub fn render(template: &str, messages: &[Message]) -> ptero_tokenizer::Result<String> {
    ChatTemplate::new(ChatConfig::new(template))?.render(messages, &ChatOptions::default())
}

pub fn builtin(name: &str) -> ChatTemplate {
    ChatTemplate::new(ChatConfig::builtin(name).unwrap().unwrap()).unwrap()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: ptero_tokenizer::Result<T>, expected: &str) {
    let message = result.expect_err(expected).to_string();
    assert!(
        message.contains(expected),
        "expected {expected:?} in: {message}"
    );
}

pub fn env_path(name: &str) -> PathBuf {
    std::env::var_os(name)
        .unwrap_or_else(|| panic!("set {name}, or run `cargo xtask test`"))
        .into()
}

/// Runs a script of `tests/oracle` on a JSON request.
pub fn oracle<T: DeserializeOwned>(script: &str, request: &serde_json::Value) -> T {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(request.to_string().as_bytes()).unwrap();
    input.rewind().unwrap();
    let output = Command::new(env_path("PTERO_TEST_PYTHON"))
        .arg(
            Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("tests/oracle")
                .join(script),
        )
        .env("TOKENIZERS_PARALLELISM", "false")
        .env("TZ", "UTC")
        .stdin(input)
        .output()
        .expect("PTERO_TEST_PYTHON should name a Python interpreter");
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}
