//! Compares an exported file with its float model on a text.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ptero_checkpoint::{ModelSource, SourceOptions};
use ptero_datasets::{Purpose, Source};
use ptero_pipeline::{Evaluation, Event, Listener, Measure, Tally, npy};
use ptero_problem::{option, option_set, problem, text};
use ptero_runner_llama::{Decoder, Model};
use ptero_tokenizer::{SpecialTokens, Tokenizer};

use crate::check::visit;
use crate::decoder::Checkpoint;
use crate::error::Error;
use crate::events::{data_set_events, downloads};
use crate::float::{Batch, FloatModel};
use crate::language::Language;

const USUAL_WINDOW: usize = 512;
/// Tokens that go through the float model together.
const TOKENS_AT_ONCE: usize = 4096;

/// Choices for [`evaluate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Where the float model's files are.
    pub source: SourceOptions,
    /// The tokens in a window. The default is 512, or the file's context if that is less.
    pub window: Option<usize>,
    /// The most windows.
    pub windows: usize,
    /// A NumPy file for the quantized logits, as `f32[windows, window, vocabulary]`.
    pub save_logits: Option<PathBuf>,
}

impl Default for EvalOptions {
    fn default() -> Self {
        Self {
            source: SourceOptions::default(),
            window: None,
            windows: 8,
            save_logits: None,
        }
    }
}

/// Tokenizes `text`, a file or a [data set](ptero_datasets::check_source), with no template,
/// cuts it into windows, and compares `model` at every position with the float model `against`,
/// which is a Hugging Face id, a folder or a checkpoint.
///
/// Each window is one text, as `transformers` would run it. If the model starts a text with a BOS
/// token, so does each window.
pub fn evaluate(
    model: &mut Model,
    against: &Path,
    text: &Path,
    options: &EvalOptions,
    listener: Listener,
) -> Result<Evaluation, Error> {
    if let Some(path) = &options.save_logits {
        npy::check_replaceable(path, "save_logits", &[against, text])?;
    }
    listener(Event::Stage("reading the float model"));
    let source = ModelSource::resolve(against, &options.source, &downloads(listener))?;
    let vocabulary = source.config().vocab_size;
    let own = model.decoder().vocab_size();
    if vocabulary != own {
        return Err(Error::Mismatch(problem!(
            "the file has a vocabulary of {own} and ", source.name(), " has {vocabulary}";
            "give ", option("against"), " the model that the file was exported from"
        )));
    }
    let (tokenizer, bos) = tokenizer_and_bos(model, &source)?;
    tokenizer.check_fits(vocabulary)?;
    let tokens = (options.window.unwrap_or(USUAL_WINDOW)).saturating_mul(options.windows);
    let text = Source::open(text, &options.source.hub, Purpose::Evaluation)?;
    if matches!(text, Source::DataSet(_)) {
        listener(Event::Note(&text!("the text is {text}")));
    }
    let text = text.joined_text(tokens, &data_set_events(listener))?;
    let ids = tokenizer.encode(&text, SpecialTokens::Recognize)?;
    let windows = cut(&ids, bos, model.decoder().context_len(), options, listener)?;
    let shape = [windows.len(), windows[0].len(), vocabulary];
    let create = |path| npy::Writer::create(path, &shape, listener);
    let mut saved = options.save_logits.as_deref().map(create).transpose()?;
    let float = FloatModel::new(&Checkpoint::open(&source, &downloads(listener))?);

    listener(Event::Stage("comparing the models"));
    let decoder = model.decoder_mut();
    decoder.assume_len(windows[0].len());
    let keep = |logits: &[f32]| saved.iter_mut().for_each(|file| file.append(logits));
    let tally = compare(decoder, &float, &windows, keep, listener);
    decoder.assume_len(0);
    let tally = tally?;
    saved.map(npy::Writer::finish).transpose()?;
    Ok(tally.evaluation())
}

/// The file's own where it describes itself, and else the float model's.
fn tokenizer_and_bos(
    model: &Model,
    source: &ModelSource,
) -> Result<(Tokenizer, Option<u32>), Error> {
    if let Some((tokenizer, manifest)) = model.tokenizer().zip(model.manifest()) {
        return Ok((tokenizer.clone(), manifest.bos_id));
    }
    let language = Language::of(source)?;
    let tokenizer = model.tokenizer().cloned().unwrap_or(language.tokenizer);
    Ok((tokenizer, language.bos_id))
}

/// Hands `keep` the logits that `decoder` gives at each position of each window.
fn compare(
    decoder: &mut Decoder,
    float: &FloatModel,
    windows: &[Batch],
    mut keep: impl FnMut(&[f32]),
    listener: Listener,
) -> Result<Tally, Error> {
    let length = windows[0].len();
    let head = float.head()?;
    let start = Instant::now();
    let mut tally = Tally::new(Measure::Kl);
    let mut finished = 0;
    // The float model runs ahead, by a group of windows.
    let mut float_time = Duration::ZERO;
    let mut ahead = 0;
    for group in windows.chunks(TOKENS_AT_ONCE.div_ceil(length)) {
        let before = Instant::now();
        let states = float.states(group)?;
        float_time += before.elapsed();
        ahead += group.len();
        for (window, states) in group.iter().zip(states) {
            let text = window.texts.concat();
            let mut expected = head.rows(&states, 0..length);
            visit(decoder, &text, 0..length, |position, actual| {
                let expected = expected.next().expect("a row a token");
                tally.add(&expected, &actual, text.get(position + 1).copied());
                keep(&actual);
            })?;
            finished += 1;
            let left_after = |spent: Duration, count: usize| {
                spent.mul_f64((windows.len() - count) as f64 / count as f64)
            };
            let own_time = start.elapsed().saturating_sub(float_time);
            listener(Event::Progress {
                done: finished as f64 / windows.len() as f64,
                left: left_after(float_time, ahead) + left_after(own_time, finished),
                is_measured: true,
            });
        }
    }
    Ok(tally)
}

/// Windows of one length, each of which starts with `bos`, if there is one.
fn cut(
    ids: &[u32],
    bos: Option<u32>,
    context: usize,
    options: &EvalOptions,
    listener: Listener,
) -> Result<Vec<Batch>, Error> {
    let bos = bos.as_slice();
    let ids = ids.strip_prefix(bos).unwrap_or(ids);
    let length = options.window.unwrap_or(USUAL_WINDOW.min(context));
    if length < 2 || options.windows == 0 {
        return Err(Error::Option(problem!(
            option("window"),
            " must be at least 2, and ",
            option("windows"),
            " at least 1"
        )));
    } else if length > context {
        return Err(Error::Mismatch(problem!(
            "a window of {length} tokens is longer than the file's context";
            "give ", option_set("window", context), " or less"
        )));
    } else if ids.len() < 2 {
        return Err(Error::Mismatch(
            problem!("the text has fewer than two tokens"; "give a longer one"),
        ));
    }
    let pieces = ids.chunks_exact((length - bos.len()).min(ids.len()));
    let windows = pieces.map(|piece| Batch::of(&[bos, piece].concat()));
    let windows = Vec::from_iter(windows.take(options.windows));
    if (windows.len(), windows[0].len())
        != (options.windows, options.window.unwrap_or(USUAL_WINDOW))
    {
        listener(Event::Note(&format!(
            "the text has {} tokens and the file a context of {context}, so the figures are for {} x {} tokens",
            ids.len(),
            windows.len(),
            windows[0].len()
        ).into()));
    }
    Ok(windows)
}
