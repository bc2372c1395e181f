//! Models that embed texts, or score pairs of them.

mod batch;
mod config;
mod encoder;
mod head;
mod input;
mod kind;
mod prepare;
mod request;
mod results;
mod signature;
mod stage;

use std::ops::ControlFlow;
use std::path::Path;

use ptero_runtime::Program;
use ptero_tokenizer::Tokenizer;

use crate::model::{self, Backends};
use crate::{BackendKind, Error, Finding, LoadOptions, Manifest, ManifestError, inspect};
pub use batch::EncoderBatch;
pub use config::{DenseActivation, EncoderConfig, EncoderStep, EncoderTask, Pooling};
use encoder::Encoder;
pub use encoder::Progress;
pub use head::EncoderHead;
pub use input::EncoderInput;
pub(crate) use kind::refuse_encoder;
use prepare::Preparer;
pub use request::{EmbedInput, EmbedOptions, EmbedRequest, RerankRequest};
pub use results::{Embeddings, Ranked, Ranking, Reading};
use signature::Signature;

/// A model that turns texts into vectors, or one that scores documents for a query.
///
/// ```no_run
/// use ptero_runner_llama::{EmbedOptions, Embedder};
///
/// let mut embedder = Embedder::open("embedder.cpu.pte")?;
/// let found = embedder.embed(&["A cat sleeps.", "Rain is due."], &EmbedOptions::default())?;
/// println!("{:?}", found.embeddings[0]);
/// # Ok::<(), ptero_runner_llama::Error>(())
/// ```
///
/// Short texts share a call, and each call takes the shortest method that holds it. So many texts
/// at once are faster than one at a time.
#[derive(Debug)]
pub struct Embedder {
    pub(crate) encoder: Encoder,
    preparer: Preparer,
    manifest: Manifest,
    backend: BackendKind,
    findings: Vec<Finding>,
}

impl Embedder {
    /// Loads a `.pte` file with the default options.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load(path, &LoadOptions::default())
    }

    /// Checks a `.pte` file against this machine, and loads it on the backend that it was made for.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self, Error> {
        let path = path.as_ref();
        let program = inspect::with_data(inspect::open_verified(path)?, path, &options.data)?;
        let manifest = Manifest::of(&program)?;
        let config = manifest.as_ref().and_then(|it| it.encoder.clone());
        let Some((manifest, config)) = manifest.zip(config) else {
            return Err(kind::no_encoder(&program));
        };
        let backend = BackendKind::of(&program);
        let point_to_twin = |cause| backend.point_to_twin(cause, path, Some(&manifest));
        let mut diagnosis = backend.check(&program, options).map_err(point_to_twin)?;
        options.report_decoder_options(&mut diagnosis, "an embedding model or a reranker");
        let tokenizer = check(&program, &manifest, &config)?;
        let backends = Backends::start_loading(&program, options)?;
        let profiler = options.profiler.clone();
        let encoder = Encoder::load(&program, &manifest, &config, &backends.list(), profiler);
        let encoder = encoder.map_err(point_to_twin)?;
        backends.report_warnings(&mut diagnosis);
        Ok(Self {
            encoder,
            preparer: Preparer {
                config,
                tokenizer,
                vocab: manifest.vocab_size as usize,
            },
            manifest,
            backend,
            findings: diagnosis.findings,
        })
    }

    /// What the model is for, its longest text, its dimensions and its prompts.
    pub fn config(&self) -> &EncoderConfig {
        &self.preparer.config
    }

    /// The file's description of itself.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.preparer.tokenizer
    }

    /// What runs the model.
    pub fn backend(&self) -> BackendKind {
        self.backend
    }

    /// The warnings and notes of the checks before loading.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// What the bindings tell of a loaded model: `task`, `backend`, `max_tokens`, `dimensions`,
    /// `prompts` and `warnings`.
    pub fn describe(&self) -> serde_json::Value {
        let config = self.config();
        let warnings = (self.findings.iter()).filter(|it| it.severity > crate::Severity::Note);
        serde_json::json!({
            "task": config.task,
            "backend": self.backend,
            "max_tokens": config.max_tokens,
            "dimensions": config.dimensions(),
            "prompts": config.prompts,
            "warnings": Vec::from_iter(warnings.map(ToString::to_string)),
        })
    }

    /// An embedding for each text.
    pub fn embed(
        &mut self,
        texts: &[impl AsRef<str>],
        options: &EmbedOptions,
    ) -> Result<Embeddings, Error> {
        let request = EmbedRequest {
            inputs: (texts.iter().map(|it| EmbedInput::Text(it.as_ref().into()))).collect(),
            options: options.clone(),
        };
        request.run(self, |_| ControlFlow::Continue(()))
    }

    /// Scores each document for `query`, and puts the best first.
    pub fn rerank(
        &mut self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &EmbedOptions,
    ) -> Result<Ranking, Error> {
        let request = RerankRequest {
            query: query.into(),
            documents: documents.iter().map(|it| it.as_ref().into()).collect(),
            top_n: None,
            options: options.clone(),
        };
        request.run(self, |_| ControlFlow::Continue(()))
    }

    fn require(&self, task: EncoderTask, work: &str) -> Result<(), Error> {
        match self.config().task {
            own if own == task => Ok(()),
            own => Err(own.cannot(work, &self.manifest)),
        }
    }
}

impl EmbedRequest {
    /// Embeds the inputs. `on_progress` is told before each call of the model, and a break from it
    /// gives [`Error::Cancelled`].
    pub fn run(
        &self,
        embedder: &mut Embedder,
        on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Embeddings, Error> {
        embedder.require(EncoderTask::Embed, "embed a text")?;
        let (inputs, notes) = embedder.preparer.embed(self)?;
        let mut embeddings = embedder.encoder.run(&inputs, on_progress)?;
        let config = embedder.config();
        let dimensions = (self.options.dimensions).map_or(config.dimensions(), usize::from);
        let normalizes = match config.normalizes() {
            true => dimensions < config.full_dimensions(),
            false => self.options.normalize == Some(true),
        };
        for embedding in &mut embeddings {
            embedding.truncate(dimensions);
            if normalizes {
                head::normalize(embedding);
            }
        }
        let mut reading = Reading::of(&inputs, config.max_tokens);
        reading.notes.extend(notes);
        Ok(Embeddings {
            embeddings,
            reading,
        })
    }
}

impl RerankRequest {
    /// Scores the documents. `on_progress` is as for [`EmbedRequest::run`].
    pub fn run(
        &self,
        embedder: &mut Embedder,
        on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Ranking, Error> {
        embedder.require(EncoderTask::Rerank, "rerank documents")?;
        let inputs = embedder.preparer.rerank(self)?;
        let scores = embedder.encoder.run(&inputs, on_progress)?;
        let scores = scores.into_iter().flatten().enumerate();
        let mut results = Vec::from_iter(scores.map(|(index, score)| Ranked { index, score }));
        results.sort_by(|a, b| b.score.total_cmp(&a.score));
        results.truncate(self.top_n.map_or(usize::MAX, usize::from));
        Ok(Ranking {
            results,
            reading: Reading::of(&inputs, embedder.config().max_tokens),
        })
    }
}

/// Holds the manifest against the file with no backend, and gives the tokenizer.
pub(crate) fn check(
    program: &Program,
    manifest: &Manifest,
    config: &EncoderConfig,
) -> Result<Tokenizer, Error> {
    Signature::all(program, manifest, config)?;
    encoder::read_head(program, config)?;
    let damaged = |how: &str| Error::from(ManifestError::Damaged(how.into()));
    if config.task == EncoderTask::Rerank && config.full_dimensions() != 1 {
        return Err(damaged("its reranker gives more than one score"));
    }
    if config.dimensions() == 0 {
        return Err(damaged("its embeddings are empty"));
    }
    let tokenizer = model::load_tokenizer(program, None, manifest.vocab_size as usize)?;
    tokenizer.ok_or_else(|| damaged("its encoder has no tokenizer"))
}

/// Whether `path` is a readable file with an encoder. Loading reports what is wrong with any other.
#[cfg(feature = "cli")]
pub(crate) fn is_encoder(path: &Path) -> bool {
    let manifest = inspect::open(path).and_then(|program| Ok(Manifest::of(&program)?));
    manifest.is_ok_and(|it| it.is_some_and(|it| it.encoder.is_some()))
}
