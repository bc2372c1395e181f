//! The text that is compiled in. `corpus/README.md` describes its files.

use ptero_datasets::Sample;
use ptero_tokenizer::Message;

const KINDS: [&str; 5] = [
    include_str!("../../corpus/reference.txt"),
    include_str!("../../corpus/conversations.txt"),
    include_str!("../../corpus/code.txt"),
    include_str!("../../corpus/everyday.txt"),
    include_str!("../../corpus/languages.txt"),
];
const HELD_OUT: &str = include_str!("../../corpus/held-out.txt");
const PROMPTS: &str = include_str!("../../corpus/prompts.txt");

const SEPARATOR: &str = "=====";

/// The default calibration text, ordered so that any prefix is a fair mix of its kinds.
pub fn builtin_samples() -> Vec<Sample> {
    // Each kind is spread evenly from 0 to 1, and starts early so that a short prefix has them all.
    let mut placed = Vec::new();
    for samples in KINDS.map(parse) {
        let count = samples.len() as f32;
        placed.extend(
            samples
                .into_iter()
                .enumerate()
                .map(|(index, sample)| ((index as f32 + 0.3) / count, sample)),
        );
    }
    placed.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    placed.into_iter().map(|(_, sample)| sample).collect()
}

/// Text of the same mix for the quality check. Calibration must never see it.
pub fn held_out_samples() -> Vec<Sample> {
    parse(HELD_OUT)
}

/// Short and varied messages from a user, for the model to answer itself.
pub fn builtin_prompts() -> Vec<&'static str> {
    PROMPTS.lines().collect()
}

fn parse(file: &str) -> Vec<Sample> {
    let lines: Vec<&str> = file.lines().collect();
    lines.split(|&line| line == SEPARATOR).map(sample).collect()
}

fn sample(lines: &[&str]) -> Sample {
    let messages = lines.chunk_by(|_, next| role(next).is_none());
    let messages = messages.map(|lines| Some(Message::new(role(lines[0])?, lines[1..].join("\n"))));
    messages
        .collect::<Option<_>>()
        .map_or_else(|| Sample::Text(lines.join("\n")), Sample::chat)
}

fn role(line: &str) -> Option<&str> {
    line.strip_prefix('@')
        .filter(|role| matches!(*role, "system" | "user" | "assistant"))
}
