//! From texts to an encoder's inputs of many lengths, and from those to its calls.

use ptero_exir::{Tensor, execute};
use ptero_pipeline::mask::HIDDEN_EXACTLY;
use ptero_pipeline::{Error, Network, Role, Rows};
use ptero_runner_llama::{EncoderBatch, EncoderHead, EncoderInput, EncoderTask};

use crate::model::Model;

/// The tokens of successive samples, from one word to as many as fit. Every second text is the only
/// one in its script, so it is never cut to a few words.
const LENGTHS: [usize; 14] = [1, 64, 64, 48, usize::MAX, 80, 6, 56, 128, 40, 2, 72, 24, 96];
/// Few tokens are longer, so a text of this many bytes for each fills its sample.
const BYTES_PER_TOKEN: usize = 8;
const QUERY_BYTES: usize = 60;
/// The tokens that a pair gets for its query.
const QUERY_TOKENS: usize = 12;

/// The texts of an export. In the built-in lists, English and other scripts come in turns.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Texts {
    /// The user's own, which are calibrated on first, at their own lengths.
    pub supplied: Vec<String>,
    /// Those that top the calibration up. There is at least one.
    pub builtin: Vec<String>,
    /// Those of the quality check. There is at least one.
    pub held_out: Vec<String>,
}

impl Model {
    /// The float model's embedding of `text` after `prompt`, or its score for that and a `second`.
    pub fn compute(
        &self,
        prompt: &str,
        text: &str,
        second: Option<&str>,
    ) -> Result<Vec<f32>, Error> {
        let input =
            EncoderInput::from_text(&self.config, &self.language.tokenizer, prompt, text, second)?;
        let call = Call {
            len: input.ids.len(),
            texts: vec![input],
            causal: self.config.causal,
        };
        let network = self.body.network(call.len)?;
        let outputs = execute(network.graph(), call.inputs(&network, HIDDEN_EXACTLY)?)?;
        Ok(call.results(&self.head()?, &outputs[0].to_real()).remove(0))
    }

    /// The start of `text` as the sample `index`, which decides its prompt and its query. It has
    /// about `wanted` tokens of text, and at most `room` in all.
    fn input(
        &self,
        text: &str,
        index: usize,
        wanted: usize,
        room: usize,
    ) -> Result<EncoderInput, Error> {
        let prompts = &self.config.prompts;
        let prompt = prompts.values().nth(index % (prompts.len() + 1));
        // A long prompt would fill a short call.
        let prompt = prompt
            .filter(|it| it.len() < room * 2)
            .map_or("", String::as_str);
        let encode = |first, second, max_tokens| {
            let mut config = self.config.clone();
            config.max_tokens = max_tokens;
            EncoderInput::from_text(&config, &self.language.tokenizer, prompt, first, second)
        };
        let length = |extra: usize| wanted.saturating_add(extra).min(room);
        Ok(match self.config.task {
            EncoderTask::Embed => {
                let fixed = encode("", None, room)?.ids.len();
                encode(text, None, length(fixed))?
            }
            EncoderTask::Rerank => {
                // A query from the start is in the passage, and one from the end seldom is.
                let query = match index % 3 {
                    0 => &text[text.ceil_char_boundary(text.len().saturating_sub(QUERY_BYTES))..],
                    _ => &text[..text.floor_char_boundary(QUERY_BYTES)],
                };
                let fixed = encode("", Some(""), room)?.ids.len();
                encode(query, Some(text), length(fixed + QUERY_TOKENS))?
            }
        })
    }

    /// A sample that starts with `texts[index]`, and goes on with the next ones if that is too short.
    pub(crate) fn sample(
        &self,
        texts: &[String],
        index: usize,
        wanted: usize,
        room: usize,
    ) -> Result<EncoderInput, Error> {
        let bytes = wanted.min(room) * BYTES_PER_TOKEN;
        let mut joined = String::new();
        for text in texts.iter().cycle().skip(index % texts.len()) {
            if joined.len() >= bytes {
                break;
            }
            joined.extend([text, "\n"]);
        }
        self.input(joined.trim_end(), index, wanted, room)
    }

    /// Samples of many lengths up to `room`, with about so many `tokens` in all.
    pub(crate) fn varied(
        &self,
        texts: &[String],
        tokens: usize,
        room: usize,
    ) -> Result<Vec<EncoderInput>, Error> {
        let samples = LENGTHS.into_iter().cycle().enumerate();
        up_to(
            tokens,
            samples.map(|(index, wanted)| self.sample(texts, index, wanted, room)),
        )
    }

    /// The first of `texts`, up to about so many `tokens`. One that exceeds `room` gives several.
    pub(crate) fn whole(
        &self,
        texts: &[String],
        tokens: usize,
        room: usize,
    ) -> Result<Vec<EncoderInput>, Error> {
        let pieces = texts
            .iter()
            .flat_map(|text| pieces(text, room * BYTES_PER_TOKEN / 2));
        up_to(
            tokens,
            pieces
                .enumerate()
                .map(|(index, text)| self.input(text, index, room, room)),
        )
    }
}

fn pieces(mut text: &str, bytes: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let piece;
        (piece, text) = text.split_at(text.ceil_char_boundary(bytes));
        (!piece.is_empty()).then_some(piece)
    })
}

fn up_to(
    tokens: usize,
    samples: impl Iterator<Item = Result<EncoderInput, Error>>,
) -> Result<Vec<EncoderInput>, Error> {
    let mut taken = Vec::new();
    let mut count = 0;
    for sample in samples {
        if count >= tokens {
            break;
        }
        let sample = sample?;
        // A tokenizer that adds nothing may also drop all of a text.
        count += sample.ids.len().max(1);
        taken.extend(Some(sample).filter(|it| !it.ids.is_empty()));
    }
    Ok(taken)
}

/// The texts of one call.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub texts: Vec<EncoderInput>,
    /// The tokens that its method takes.
    pub len: usize,
    pub causal: bool,
}

impl Call {
    /// Few calls that hold all of `samples`, each of which has at most `len` tokens.
    pub fn packed(samples: &[EncoderInput], len: usize, causal: bool) -> Vec<Self> {
        let lengths = Vec::from_iter(samples.iter().map(|it| it.ids.len()));
        let call = |indices: Vec<usize>| Self {
            texts: indices.into_iter().map(|at| samples[at].clone()).collect(),
            len,
            causal,
        };
        EncoderBatch::pack(&lengths, len)
            .into_iter()
            .map(call)
            .collect()
    }

    /// The result of each text, from the `rows` of the whole call.
    pub fn results(&self, head: &EncoderHead, mut rows: &[f32]) -> Rows {
        let dim = rows.len() / self.len;
        let mut results = Rows::new();
        for text in &self.texts {
            let own;
            (own, rows) = rows.split_at(text.ids.len() * dim);
            results.push(head.apply(own, text.unpooled));
        }
        results
    }

    /// The inputs of `network`, in which a mask has `hidden` for a token that is not seen.
    pub fn inputs(&self, network: &Network, hidden: f32) -> Result<Vec<Tensor>, Error> {
        let texts = Vec::from_iter(&self.texts);
        let batch = EncoderBatch {
            texts: &texts,
            len: self.len,
            causal: self.causal,
        };
        let input = |(role, _)| match role {
            Role::Mask { window } => {
                Tensor::from_f32([1, 1, self.len, self.len], batch.mask(window, 0.0, hidden))
            }
            _ => Tensor::from_i32([1, self.len], batch.indices(role).unwrap_or_default()),
        };
        Ok(network.inputs().map(input).collect::<Result<_, _>>()?)
    }
}
