//! Tokenizes a text, then lays it out as a chat prompt.
//!
//! `cargo run -p ptero-tokenizer --example chat_prompt -- MODEL/tokenizer.json "Hello there"`

use std::path::Path;
use std::process::ExitCode;

use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer};

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [file, text] = arguments.as_slice() else {
        eprintln!("usage: chat_prompt TOKENIZER_FILE TEXT");
        return ExitCode::from(2);
    };
    match show(Path::new(file), text) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn show(file: &Path, text: &str) -> ptero_tokenizer::Result<()> {
    let tokenizer = Tokenizer::from_file(file)?;
    println!(
        "text ids: {:?}",
        tokenizer.encode(text, SpecialTokens::AsText)?
    );

    let beside = ChatConfig::from_dir(file.with_file_name("."))?;
    let Some(config) = beside.or_else(|| tokenizer.implied_chat_config()) else {
        println!("this tokenizer has no chat template");
        return Ok(());
    };
    let template = ChatTemplate::new(config)?;
    let ids = tokenizer.encode_chat(&template, &[Message::user(text)], &ChatOptions::default())?;
    println!("chat ids: {ids:?}\n{}", tokenizer.decode(&ids));
    Ok(())
}
