//! `tokenize`: the ids of a text.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use ptero_runner_llama::Model;
use ptero_runner_llama::cli::{console, example};
use ptero_tokenizer::{Pretrained, SpecialTokens};
use serde_json::json;

const MAX_INPUT_BYTES: u64 = 256 << 20;

/// Print the token ids of the text on stdin, with no BOS added
#[derive(clap::Args, Clone, Debug)]
#[command(after_help = example("tokenize model.pte < prompt.txt"))]
pub struct Args {
    /// A .pte file that holds its tokenizer
    #[arg(required_unless_present = "tokenizer", conflicts_with = "tokenizer")]
    file: Option<PathBuf>,
    /// A model's folder, a tokenizer.json, a tiktoken or SentencePiece tokenizer.model, or a tokenizer.bin
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Read special-token text, such as <|im_end|>, as that token
    #[arg(long)]
    raw: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = args.file.or(args.tokenizer).unwrap_or_default();
    let tokenizer = match path.extension().is_some_and(|it| it == "pte") {
        true => Model::read_tokenizer(&path)?,
        false => Pretrained::find(&path, None)?.tokenizer,
    };
    let special = match args.raw {
        true => SpecialTokens::Recognize,
        false => SpecialTokens::AsText,
    };
    let ids = tokenizer.encode(&read_stdin()?, special)?;
    if args.json {
        console::print_json(&json!({ "token_ids": ids }))?;
    } else {
        // The form that `run --prompt-ids` takes.
        console::print(ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",") + "\n")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Every character counts here, so line ends and byte order marks stay as they are.
fn read_stdin() -> anyhow::Result<String> {
    let bytes = match ptero_files::read_from(std::io::stdin(), MAX_INPUT_BYTES) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => {
            let mebibytes = MAX_INPUT_BYTES >> 20;
            bail!("stdin has more than {mebibytes} MiB; split the text")
        }
        outcome => outcome.context("cannot read stdin")?,
    };
    String::from_utf8(bytes).map_err(|error| {
        let offset = error.utf8_error().valid_up_to();
        anyhow::anyhow!("stdin is not UTF-8 at byte {offset}; convert it, as with `iconv -t UTF-8`")
    })
}
