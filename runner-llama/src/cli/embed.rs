//! `embed` and `rerank`.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ptero_runtime::OwnedTensor;
use serde::Serialize;

use super::args::BackendArgs;
use super::output::{self, Kind};
use super::texts::TextArgs;
use super::{Failure, console};
use crate::{
    BackendKind, EmbedInput, EmbedOptions, EmbedRequest, Embedder, Error, Progress, Reading,
    RerankRequest, npy,
};

/// Work that ends sooner shows no bar.
const BAR_DELAY: Duration = Duration::from_millis(500);
/// The characters of a document that are shown beside its score.
const SHOWN_CHARS: usize = 100;

/// The arguments of `embed`.
#[derive(Args, Clone, Debug)]
pub struct Embed {
    /// An embedding model, a .pte file
    pub(super) file: PathBuf,
    #[command(flatten)]
    common: CommonArgs,
    /// Keep only the first N numbers of each embedding
    #[arg(long, value_name = "N")]
    dimensions: Option<NonZeroUsize>,
    /// Scale each embedding to length 1, if the model does not
    #[arg(long)]
    normalize: bool,
    /// Write a NumPy array with a row for each text, in place of a list on each line of stdout
    #[arg(short, long, value_name = "X.npy")]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub(super) backend: BackendArgs,
}

/// The arguments of `rerank`.
#[derive(Args, Clone, Debug)]
pub struct Rerank {
    /// A reranker, a .pte file
    pub(super) file: PathBuf,
    /// What is searched for
    #[arg(long, value_name = "TEXT")]
    query: String,
    #[command(flatten)]
    common: CommonArgs,
    /// Show only the N best texts
    #[arg(long, value_name = "N")]
    top_n: Option<NonZeroUsize>,
    #[command(flatten)]
    pub(super) backend: BackendArgs,
}

#[derive(Args, Clone, Debug)]
struct CommonArgs {
    #[command(flatten)]
    texts: TextArgs,
    /// Put this prompt of the model's first, such as query; `inspect` lists them
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// Put this text first, such as "query: "
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name")]
    prompt: Option<String>,
    /// Cut off the end of a text that is too long, and say so [default: refuse it]
    #[arg(long)]
    truncate: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Embed {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        let text_file = self.common.texts.text_file.as_deref();
        self.backend
            .check_trace([text_file, self.output.as_deref()])?;
        if let Some(path) = &self.output {
            let inputs = text_file.into_iter().chain([self.file.as_path()]);
            output::check("--output", path, Kind::Array, inputs)?;
        }
        self.backend.with_embedder(&self.file, |embedder| {
            let (texts, origins) = self.common.texts.read()?;
            let request = EmbedRequest {
                inputs: texts.into_iter().map(EmbedInput::Text).collect(),
                options: EmbedOptions {
                    dimensions: self.dimensions,
                    normalize: self.normalize.then_some(true),
                    ..self.common.options()
                },
            };
            let found = request.run(embedder, progress_bar());
            let found = found.map_err(|error| origins.explain(error))?;
            show_notes(&found.reading);
            if let Some(path) = &self.output {
                write_array(path, &found.embeddings)?;
            }
            match (self.common.json, &self.output) {
                (true, _) => print_json(&found, embedder),
                (false, None) => found.embeddings.iter().try_for_each(console::print_json),
                (false, Some(_)) => Ok(()),
            }
        })
    }
}

impl Rerank {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        (self.backend).check_trace([self.common.texts.text_file.as_deref()])?;
        self.backend.with_embedder(&self.file, |embedder| {
            let (documents, origins) = self.common.texts.read()?;
            let request = RerankRequest {
                query: self.query.clone(),
                documents,
                top_n: self.top_n,
                options: self.common.options(),
            };
            let ranking = request.run(embedder, progress_bar());
            let ranking = ranking.map_err(|error| origins.explain(error))?;
            show_notes(&ranking.reading);
            if self.common.json {
                return print_json(&ranking, embedder);
            }
            ranking.results.iter().try_for_each(|ranked| {
                let start = request.documents[ranked.index].chars().take(SHOWN_CHARS);
                let start = String::from_iter(start).replace(char::is_whitespace, " ");
                console::print(format_args!(
                    "{:.4}\t{}\t{start}\n",
                    ranked.score, ranked.index
                ))
            })
        })
    }
}

impl CommonArgs {
    fn options(&self) -> EmbedOptions {
        EmbedOptions {
            prompt_name: self.prompt_name.clone(),
            prompt: self.prompt.clone(),
            truncate: self.truncate,
            ..EmbedOptions::default()
        }
    }
}

/// Draws only on a terminal, and goes when it is dropped.
fn progress_bar() -> impl FnMut(Progress) -> ControlFlow<()> {
    let template = "{wide_bar} {human_pos}/{human_len} tokens, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    move |progress| {
        if bar.elapsed() > BAR_DELAY {
            bar.set_length(progress.total as u64);
            bar.set_position(progress.done as u64);
        }
        ControlFlow::Continue(())
    }
}

fn show_notes(reading: &Reading) {
    reading.notes.iter().for_each(console::note);
}

fn print_json(result: &impl Serialize, embedder: &Embedder) -> Result<(), Failure> {
    #[derive(Serialize)]
    struct Printed<'a, T> {
        #[serde(flatten)]
        result: &'a T,
        backend: BackendKind,
    }
    let backend = embedder.backend();
    console::print_json(&Printed { result, backend })
}

fn write_array(path: &Path, rows: &[Vec<f32>]) -> Result<(), Failure> {
    let shape = [rows.len(), rows.first().map_or(0, Vec::len)];
    let array = OwnedTensor::new(shape, &rows.concat()).map_err(Error::from)?;
    output::write(path, &npy::encode(&array).expect("NumPy has f32"))
}
