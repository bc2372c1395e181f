//! Streams an answer: `cargo run --release -p ptero-runner-llama --example stream -- FILE PROMPT`.

use std::io::{Write, stdout};
use std::ops::ControlFlow;

use ptero_runner_llama::{Generation, Model, Prompt};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, file, prompt] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: stream FILE PROMPT".into());
    };
    let mut model = Model::open(file)?;
    model.generate(
        Prompt::User(prompt),
        &Generation::default(),
        |token| match write!(stdout(), "{}", token.text).and_then(|()| stdout().flush()) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        },
    )?;
    Ok(writeln!(stdout())?)
}
