//! Compares an exported file with its float model on a text.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ptero_datasets::{Purpose, Source};
use ptero_problem::{option, option_set, problem, text};
use ptero_runner_llama::{Decoder, Model};
use ptero_tokenizer::SpecialTokens;

use crate::checkpoint::{ModelSource, SourceOptions};
use crate::decoder::Checkpoint;
use crate::divergence::Tally;
use crate::float_model::{Head, States};
use crate::language::Language;
use crate::listener::{data_set_events, downloads};
use crate::scratch::Scratch;
use crate::window::Window;
use crate::{Error, Evaluation, Event, FloatModel, Listener};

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
pub fn evaluate(
    model: &mut Model,
    against: &Path,
    text: &Path,
    options: &EvalOptions,
    listener: Listener,
) -> Result<Evaluation, Error> {
    listener(Event::Stage("reading the float model"));
    let source = ModelSource::resolve(against, &options.source, &downloads(listener))?;
    let (vocabulary, own) = (source.config().vocab_size, model.decoder().vocab_size());
    if vocabulary != own {
        return Err(Error::Mismatch(problem!(
            "the file has a vocabulary of {own} and ", source.name(), " has {vocabulary}";
            "give ", option("against"), " the model that the file was exported from"
        )));
    }
    let tokenizer = match model.tokenizer() {
        Some(tokenizer) => tokenizer.clone(),
        None => Language::of(&source)?.tokenizer,
    };
    tokenizer.check_fits(vocabulary)?;
    let tokens = (options.window.unwrap_or(USUAL_WINDOW)).saturating_mul(options.windows);
    let text = Source::open(text, &options.source.hub, Purpose::Evaluation)?;
    if matches!(text, Source::DataSet(_)) {
        listener(Event::Note(&text!("the text is {text}")));
    }
    let text = text.joined_text(tokens, &data_set_events(listener))?;
    let ids = tokenizer.encode(&text, SpecialTokens::Recognize)?;
    let windows = cut(&ids, model.decoder().context_len(), options, listener)?;
    let shape = [windows.len(), windows[0].len(), vocabulary];
    let saving = options.save_logits.as_deref();
    let mut saved = saving
        .map(|path| LogitsFile::create(path, shape, listener))
        .transpose()?;
    let float = FloatModel::new(&Checkpoint::open(&source, &downloads(listener))?);

    listener(Event::Stage("comparing the models"));
    let (mut tally, head, start, mut finished) =
        (Tally::default(), float.head()?, Instant::now(), 0);
    // The float model runs ahead, by a group of windows.
    let (mut float_time, mut ahead) = (Duration::ZERO, 0);
    for group in windows.chunks(TOKENS_AT_ONCE.div_ceil(shape[1])) {
        let before = Instant::now();
        let states = float.states(group)?;
        (float_time, ahead) = (float_time + before.elapsed(), ahead + group.len());
        for (window, states) in group.iter().zip(states) {
            compare(
                model.decoder_mut(),
                window,
                &head,
                &states,
                &mut tally,
                |logits| {
                    saved.iter_mut().for_each(|file| file.append(logits));
                },
            )?;
            finished += 1;
            let left_after = |spent: Duration, count: usize| {
                spent.mul_f64((windows.len() - count) as f64 / count as f64)
            };
            let left = left_after(float_time, ahead)
                + left_after(start.elapsed().saturating_sub(float_time), finished);
            listener(Event::Progress {
                done: finished as f64 / windows.len() as f64,
                left,
                is_measured: true,
            });
        }
    }
    saved.map(LogitsFile::finish).transpose()?;
    Ok(tally.evaluation())
}

/// Feeds each text of `window` to `decoder`, and adds every position to `tally`.
pub(crate) fn compare(
    decoder: &mut Decoder,
    window: &Window,
    head: &Head,
    states: &States,
    tally: &mut Tally,
    mut keep: impl FnMut(&[f32]),
) -> Result<(), Error> {
    let mut expected = head.rows(states, 0);
    for text in &window.texts {
        decoder.reset();
        decoder.feed_each(text, |index, logits| {
            let (expected, actual) = (expected.next().expect("a row a token"), logits.to_vec());
            tally.add(&expected, &actual, text.get(index + 1).copied());
            keep(&actual);
        })?;
    }
    Ok(())
}

fn cut(
    ids: &[u32],
    context: usize,
    options: &EvalOptions,
    listener: Listener,
) -> Result<Vec<Window>, Error> {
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
    let windows = ids
        .chunks_exact(length.min(ids.len()))
        .take(options.windows);
    let windows: Vec<Window> = windows.map(Window::of).collect();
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

/// A NumPy file that appears under its name once it is whole.
struct LogitsFile {
    path: PathBuf,
    scratch: Scratch,
    /// After an error nothing more is written.
    writer: std::io::Result<BufWriter<File>>,
}

impl LogitsFile {
    const ASIDE: &str = "logits.npy";

    fn create(path: &Path, shape: [usize; 3], listener: Listener) -> Result<Self, Error> {
        let scratch = Scratch::beside(path, listener)?;
        let file =
            File::create(scratch.path().join(Self::ASIDE)).map_err(Error::io("write", path))?;
        let mut new = Self {
            path: path.to_owned(),
            scratch,
            writer: Ok(BufWriter::new(file)),
        };
        new.write(&crate::npy::header(&shape));
        Ok(new)
    }

    fn append(&mut self, logits: &[f32]) {
        self.write(bytemuck::cast_slice(logits));
    }

    fn write(&mut self, bytes: &[u8]) {
        if let Ok(Err(error)) = self.writer.as_mut().map(|writer| writer.write_all(bytes)) {
            self.writer = Err(error);
        }
    }

    fn finish(self) -> Result<(), Error> {
        self.writer
            .and_then(|mut writer| writer.flush())
            .and_then(|()| fs::rename(self.scratch.path().join(Self::ASIDE), &self.path))
            .map_err(Error::io("write", &self.path))
    }
}
