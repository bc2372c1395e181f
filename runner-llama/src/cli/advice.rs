//! Spells the libraries' advice as flags.
//!
//! A library knows no command line, so it writes "the option `max_kl`" or "the option
//! `soc=SM8650`". Every error, warning and note passes through here on its way to the terminal.

const OPTION: &str = "the option `";

/// Advice whose flag does not follow from an option's name.
const PHRASES: [(&str, &str); 8] = [
    ("the option `config`", "--params"),
    ("the option `output`", "-o"),
    (
        "Run `ptero sdk install`",
        "Run `ptero sdk install --accept-qnn-license`",
    ),
    (
        "prompt as token ids",
        "prompt as token ids with --prompt-ids",
    ),
    ("with more shards", "with more --shards"),
    ("with a longer context", "with a larger --context"),
    ("with a shorter context", "with a shorter --context"),
    ("ExecuTorch's `", "ExecuTorch's `--"),
];

pub(super) fn with_flags(text: &str) -> String {
    let spell = |text: String, (phrase, flag): &(&str, &str)| text.replace(phrase, flag);
    let text = PHRASES.iter().fold(text.to_owned(), spell);
    let mut parts = text.split(OPTION);
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |done, part| match part.split_once('`') {
        Some((name, rest)) => done + "--" + &name.replace('_', "-").replace('=', " ") + rest,
        None => done + OPTION + part,
    })
}
