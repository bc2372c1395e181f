//! ExecuTorch writes a multimodal model as three programs: the decoder, the tokens' embeddings and
//! an encoder. Nothing but their fixed names ties them together.

use std::path::Path;

use ptero_picture::{Idefics3, Processor};
use ptero_problem::{Problem, problem};
use ptero_runtime::{MethodMeta, Program};
use ptero_tokenizer::Tokenizer;

use crate::decoder::{Contract, TOKEN_TABLE_METHODS};
use crate::doctor::{Diagnosis, Severity};
use crate::{Error, ImageEncoder, Manifest, inspect};

const TOKEN_TABLE_FILE: &str = "tok_embedding_qnn.pte";
const ENCODER_FILE: &str = "vision_encoder_qnn.pte";

/// The programs beside a decoder that takes embeddings.
pub(crate) struct Companions {
    pub token_table: Program,
    pub encoder: Option<(Program, ImageEncoder)>,
}

impl Companions {
    /// Opens them if the decoder needs them, and reports it if the model will take no pictures.
    pub fn find(
        contract: &Contract,
        decoder: &Path,
        tokenizer: Option<&Tokenizer>,
        diagnosis: &mut Diagnosis,
    ) -> Result<Option<Self>, Error> {
        if !contract.needs_token_table() {
            return Ok(None);
        }
        let table_path = decoder.with_file_name(TOKEN_TABLE_FILE);
        if !table_path.exists() {
            return Err(Error::WrongModel(problem!(
                "this is the decoder of one of ExecuTorch's multimodal models, and takes the \
                 embeddings of its tokens from {TOKEN_TABLE_FILE}";
                "copy that file beside it, and {ENCODER_FILE} for pictures"
            )));
        }
        let token_table = inspect::open_verified(&table_path)?;
        diagnosis.pass(format!(
            "this is the decoder of one of ExecuTorch's multimodal models, and {TOKEN_TABLE_FILE} \
             is beside it"
        ));
        let encoder = open_encoder(&decoder.with_file_name(ENCODER_FILE), tokenizer)?;
        let encoder = encoder.map_err(|why| {
            let problem = why.after("the model takes only text, as ");
            diagnosis.report_error(Severity::Warning, "pictures", problem);
        });
        Ok(Some(Self {
            token_table,
            encoder: encoder.ok(),
        }))
    }
}

/// A model's image encoder, with the program that holds it.
pub(crate) fn image_encoder<'a>(
    program: &'a Program,
    manifest: Option<&'a Manifest>,
    companions: Option<&'a Companions>,
) -> Option<(&'a Program, &'a ImageEncoder)> {
    match companions {
        Some(companions) => companions
            .encoder
            .as_ref()
            .map(|(program, it)| (program, it)),
        None => Some((program, manifest?.image_encoder()?)),
    }
}

/// The encoder, or why there is none that ptero can feed.
fn open_encoder(
    path: &Path,
    tokenizer: Option<&Tokenizer>,
) -> Result<Result<(Program, ImageEncoder), Problem>, Error> {
    if !path.exists() {
        return Ok(Err(problem!(
            "{ENCODER_FILE} is not beside it";
            "copy that file here"
        )));
    }
    let program = inspect::open_verified(path)?;
    let described = tokenizer.and_then(|tokenizer| describe_encoder(&program, tokenizer));
    Ok(described.map(|it| (program, it)).ok_or(problem!(
        "ptero runs only SmolVLM's encoder from these files, and knows it by its tokenizer";
        "give that tokenizer, or export the model with `ptero export`"
    )))
}

/// ExecuTorch resizes a picture straight to one tile.
fn describe_encoder(program: &Program, tokenizer: &Tokenizer) -> Option<ImageEncoder> {
    tokenizer.token_to_id("<fake_token_around_image>")?;
    let (side, rows) = encoder_sizes(program)?;
    let processor = Processor::Idefics3(Idefics3 {
        longest_edge: None,
        split: false,
        ..Idefics3::new(side, side, rows)
    });
    let token_id = tokenizer.token_to_id(processor.marker())?;
    Some(ImageEncoder::new("forward", side, token_id, processor))
}

/// The side of the picture and the number of rows, if `forward` takes the one to the other.
fn encoder_sizes(program: &Program) -> Option<(u32, u32)> {
    let meta = MethodMeta::new(program, "forward").ok()?;
    let ([input], [output]) = (&meta.inputs[..], &meta.outputs[..]) else {
        return None;
    };
    match (&input.shape[..], &output.shape[..]) {
        (&[1, 3, height, width], &[1, rows, _]) if height == width => {
            Some((width.try_into().ok()?, rows.try_into().ok()?))
        }
        _ => None,
    }
}

/// Says what a program is that was given in place of the decoder beside it.
pub(crate) fn refuse_companion(program: &Program, path: &Path) -> Result<(), Error> {
    let part = if program.method(TOKEN_TABLE_METHODS[0]).is_some() {
        "the tokens' embeddings"
    } else if path.ends_with(ENCODER_FILE) && encoder_sizes(program).is_some() {
        "the image encoder"
    } else {
        return Ok(());
    };
    Err(Error::WrongModel(problem!(
        "the file holds only {part} of one of ExecuTorch's multimodal models";
        "keep it in one folder with hybrid_llama_qnn.pte or kv_llama_qnn.pte, and run that file"
    )))
}
