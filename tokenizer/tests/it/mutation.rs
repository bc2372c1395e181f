//! Damaged files give an error or a tokenizer that works; they never panic.

use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::fixtures;
use crate::support::{SPECIAL_TEXT, builtin, rng, text};

fn mutate(rng: &mut impl Rng, original: &[u8]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    // The settings lie at the two ends of a file, with the bulk of the tokens between.
    let near = rng.random_range(0..bytes.len().min(700));
    let at = *[
        near,
        bytes.len() - 1 - near,
        rng.random_range(0..bytes.len()),
    ]
    .choose(rng)
    .unwrap();
    let end = (at + rng.random_range(1..12)).min(bytes.len());
    let from = rng.random_range(0..=bytes.len() - (end - at));
    match rng.random_range(0..6) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.random(),
        2 => bytes[at] ^= 1 << rng.random_range(0..8),
        3 => bytes[at..end].fill(0xFF),
        4 => drop(bytes.drain(at..end)),
        _ => bytes.copy_within(from..from + end - at, at),
    }
    bytes
}

/// Calls `works` on mutants of `original`, some of which must work and some fail.
fn check_mutants(original: &[u8], mut works: impl FnMut(&[u8]) -> bool) {
    const MUTANTS: usize = 400;
    let mut rng = rng(6);
    let working = (0..MUTANTS)
        .filter(|_| works(&mutate(&mut rng, original)))
        .count();
    assert!(
        (1..MUTANTS).contains(&working),
        "{working} of {MUTANTS} mutants work"
    );
}

#[test]
fn tokenizer_files() {
    let mut rng = rng(7);
    let encoders = [fixtures::wordpiece_json(), fixtures::unigram_json()];
    let encoders = encoders.map(|it| it.to_string().into_bytes());
    for bytes in fixtures::all().map(|it| it.1).into_iter().chain(encoders) {
        check_mutants(&bytes, |mutant| {
            let Ok(tokenizer) = Tokenizer::from_bytes(mutant) else {
                return false;
            };
            let ids = tokenizer
                .encode(&text(&mut rng, 30, SPECIAL_TEXT), SpecialTokens::Recognize)
                .unwrap();
            assert!(
                ids.iter()
                    .chain(&tokenizer.stop_ids())
                    .all(|&id| tokenizer.token_bytes(id).is_some())
            );
            tokenizer.decode(&ids);
            true
        });
    }
}

#[test]
fn chat_configs() {
    let config = br#"{"eos_token": {"content": "</s>"}, "chat_template": [{"name": "default", "template": "x"}]}"#;
    check_mutants(config, |mutant| {
        ChatConfig::from_bytes(mutant, None).is_ok()
    });
}

#[test]
fn chat_templates() {
    let messages = [
        Message::system("s"),
        Message::user("é"),
        Message::assistant("<think>a</think>b"),
    ];
    for name in ["llama3", "qwen3"] {
        check_mutants(builtin(name).config().template.as_bytes(), |mutant| {
            let template = ChatTemplate::new(ChatConfig::new(String::from_utf8_lossy(mutant)));
            template
                .and_then(|template| template.render(&messages, &ChatOptions::default()))
                .is_ok()
        });
    }
}
