//! The text that is compiled in. `corpus/README.md` describes its files.

use ptero_datasets::Sample;
use ptero_tokenizer::Message;

const KINDS: [&str; 6] = [
    include_str!("../../corpus/reference.txt"),
    include_str!("../../corpus/conversations.txt"),
    include_str!("../../corpus/code.txt"),
    include_str!("../../corpus/everyday.txt"),
    include_str!("../../corpus/numbers.txt"),
    include_str!("../../corpus/tool-calls.txt"),
];
const HELD_OUT: &str = include_str!("../../corpus/held-out.txt");
const HELD_OUT_KINDS: [(&str, &str); 3] = [
    ("code", include_str!("../../corpus/held-out-code.txt")),
    ("numbers", include_str!("../../corpus/held-out-numbers.txt")),
    (
        "tool_calls",
        include_str!("../../corpus/held-out-tool-calls.txt"),
    ),
];
const SCRIPTS: &str = include_str!("../../corpus/scripts.txt");
const HELD_OUT_SCRIPTS: &str = include_str!("../../corpus/held-out-scripts.txt");
const PROMPTS: &str = include_str!("../../corpus/prompts.txt");

const SEPARATOR: &str = "=====";
/// Mistral's templates take only nine letters or digits.
const CALL_ID: &str = "a1b2c3d4e";

/// The built-in text in one script.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScriptText {
    /// Such as `cyrillic` or `japanese`. `latin` has the languages other than English.
    pub name: &'static str,
    /// Short samples to calibrate on.
    pub calibration: Vec<Sample>,
    /// Others, for the quality check alone.
    pub held_out: Vec<Sample>,
}

/// The default calibration text in English, ordered so that any prefix is a fair mix of its kinds.
pub fn builtin_samples() -> Vec<Sample> {
    // Each kind is spread evenly from 0 to 1, and starts early so that a short prefix has them all.
    const LATEST_START: f32 = 0.06;
    let mut placed = Vec::new();
    for samples in KINDS.map(parse) {
        let count = samples.len() as f32;
        let start = (0.3 / count).min(LATEST_START);
        // The kinds with few samples would otherwise have most of them beyond the usual budget.
        let step = (1.0 / count).min(2.0 * LATEST_START);
        let places = (0..).map(|index| start + index as f32 * step);
        placed.extend(places.zip(samples));
    }
    placed.sort_by(|(a, _), (b, _)| a.total_cmp(b));
    placed.into_iter().map(|(_, sample)| sample).collect()
}

/// Text of the same mix for the quality check. Calibration must never see it.
pub fn held_out_samples() -> Vec<Sample> {
    parse(HELD_OUT)
}

/// Held-out code, numbers and tool calls, each under its name in the report.
pub fn held_out_kinds() -> Vec<(&'static str, Vec<Sample>)> {
    Vec::from(HELD_OUT_KINDS.map(|(name, file)| (name, parse(file))))
}

/// The text in languages other than English.
pub fn builtin_scripts() -> Vec<ScriptText> {
    let both = sections(SCRIPTS).zip(sections(HELD_OUT_SCRIPTS));
    both.map(|((name, calibration), (_, held_out))| ScriptText {
        name,
        calibration,
        held_out,
    })
    .collect()
}

/// Short and varied messages from a user, for the model to answer itself.
pub fn builtin_prompts() -> Vec<&'static str> {
    PROMPTS.lines().collect()
}

fn sections(file: &'static str) -> impl Iterator<Item = (&'static str, Vec<Sample>)> {
    let sample = |line: &str| match line.split_once('\t') {
        Some((question, answer)) => {
            Sample::chat(vec![Message::user(question), Message::assistant(answer)])
        }
        None => Sample::Text(line.into()),
    };
    file.split("# ").filter_map(move |section| {
        let mut lines = section.lines();
        Some((lines.next()?, lines.map(sample).collect()))
    })
}

fn parse(file: &str) -> Vec<Sample> {
    let lines: Vec<&str> = file.lines().collect();
    lines.split(|&line| line == SEPARATOR).map(sample).collect()
}

fn sample(lines: &[&str]) -> Sample {
    let messages = lines.chunk_by(|_, next| role(next).is_none());
    let messages = messages.map(|lines| Some(message(role(lines[0])?, lines[1..].join("\n"))));
    messages
        .collect::<Option<_>>()
        .map_or_else(|| Sample::Text(lines.join("\n")), Sample::chat)
}

fn message(role: &str, text: String) -> Message {
    match role {
        "call" => {
            let (name, arguments) = text.split_once(' ').expect("a name and arguments");
            let arguments = serde_json::from_str(arguments).expect("JSON");
            Message::assistant("").with_tool_call(CALL_ID, name, arguments)
        }
        "tool" => Message::tool(CALL_ID, text),
        _ => Message::new(role, text),
    }
}

fn role(line: &str) -> Option<&str> {
    line.strip_prefix('@')
        .filter(|role| matches!(*role, "system" | "user" | "assistant" | "call" | "tool"))
}
