//! Measures loading and encoding on one thread, and prints the result as JSON.
//!
//! `cargo run --release -p ptero-tokenizer --example encode_speed -- TOKENIZER_FILE TEXT_FILE`
//!
//! `cargo xtask bench tokenizer` runs it beside the `tokenizers` library.

use std::error::Error;
use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use ptero_tokenizer::{SpecialTokens, Tokenizer};

const RUNS: usize = 5;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [tokenizer, text] = arguments.as_slice() else {
        eprintln!("usage: encode_speed TOKENIZER_FILE TEXT_FILE");
        return ExitCode::from(2);
    };
    match measure(tokenizer, text) {
        Ok(report) => {
            println!("{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn measure(tokenizer: &str, text: &str) -> Result<serde_json::Value, Box<dyn Error>> {
    let text =
        std::fs::read_to_string(text).map_err(|error| format!("cannot read {text}: {error}"))?;
    let (tokenizer, load_seconds) = best_of(|| Tokenizer::from_file(tokenizer));
    let tokenizer = tokenizer?;
    let (ids, seconds) = best_of(|| tokenizer.encode(&text, SpecialTokens::Recognize));
    let tokens = ids?.len();
    Ok(serde_json::json!({
        "bytes": text.len(),
        "tokens": tokens,
        "seconds": seconds,
        "tokens_per_s": tokens as f64 / seconds,
        "load_seconds": load_seconds,
    }))
}

/// Returns the result of `job`, and its shortest time in seconds.
fn best_of<T>(job: impl Fn() -> T) -> (T, f64) {
    let timed = || {
        let start = Instant::now();
        (black_box(job()), start.elapsed().as_secs_f64())
    };
    (1..RUNS).fold(timed(), |(_, best), _| {
        let (result, seconds) = timed();
        (result, best.min(seconds))
    })
}
