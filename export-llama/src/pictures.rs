//! Questions about pictures, and the float model's answers to them.

use ptero_checkpoint::VisionConfig;
use ptero_exir::Tensor;
use ptero_pipeline::{Budget, Network};
use ptero_problem::problem;
use ptero_runner_llama::{Logits, Role};
use ptero_vision::Encoded;

use crate::error::Error;
use crate::float::{FloatCache, FloatModel, Place};
use crate::language::Language;
use crate::model::Model;

/// Each step of an answer reads all the float weights.
pub(crate) const ANSWER_STEPS: Budget = Budget {
    weight_reads: 2e10,
    least: 12,
};

/// Conversations about pictures. In their tokens, the id `vocabulary + i` stands for row `i`.
pub(crate) struct Conversations {
    pub all: Vec<Conversation>,
    pub rows: PictureRows,
}

/// The rows of some pictures, one after the other.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct PictureRows {
    pub values: Vec<f32>,
    /// The id of the first.
    first_id: u32,
    token_id: u32,
}

pub(crate) struct Conversation {
    pub question: &'static str,
    /// The prompt, and then the answer.
    pub tokens: Vec<u32>,
    pub answer_start: usize,
    /// Whether the last token is the one that ended the answer.
    pub is_stopped: bool,
}

/// The prompt for `question` about a picture that is laid out as `text` and has so many `rows`.
pub(crate) fn prompt(
    language: &Language,
    vision: &VisionConfig,
    question: &str,
    text: &str,
    rows: usize,
) -> Result<Vec<u32>, Error> {
    let marker = vision.processor.marker();
    let tokens = language.ask_about_picture(question, marker, text)?;
    let token_id = vision.token_id;
    if tokens.iter().filter(|&&id| id == token_id).count() != rows {
        return Err(Error::Mismatch(problem!(
            "the tokenizer does not turn `{marker}` into the model's `image_token_id`, {token_id}";
            "check that the tokenizer belongs to this model"
        )));
    }
    Ok(tokens)
}

impl Conversations {
    /// Asks each of `questions` about the next of `pictures`, from the first again after the last.
    pub fn ask(
        model: &Model,
        pictures: &[Encoded],
        questions: impl Iterator<Item = &'static str>,
    ) -> Result<Self, Error> {
        let config = &model.checkpoint.config;
        let vision = config.vision.as_ref().expect("a model with pictures");
        let mut rows = PictureRows {
            values: Vec::new(),
            first_id: config.vocab_size as u32,
            token_id: vision.token_id,
        };
        let mut ids = Vec::new();
        for picture in pictures {
            let first = rows.first_id + (rows.values.len() / config.dim) as u32;
            ids.push(first..first + (picture.rows.len() / config.dim) as u32);
            rows.values.extend(&picture.rows);
        }
        let mut all = Vec::new();
        for (question, (picture, mut ids)) in questions.zip(pictures.iter().zip(ids).cycle()) {
            let mut tokens = prompt(&model.language, vision, question, &picture.text, ids.len())?;
            for token in tokens.iter_mut().filter(|it| **it == vision.token_id) {
                *token = ids.next().expect("a row for each place");
            }
            all.push(Conversation {
                question,
                answer_start: tokens.len(),
                tokens,
                is_stopped: false,
            });
        }
        Ok(Self { all, rows })
    }

    /// Adds up to `steps` of the float model's likeliest tokens to each conversation, within the
    /// context. `each` gets the conversation's index, and the logits that a token was picked from.
    pub fn answer(
        &mut self,
        model: &Model,
        steps: usize,
        mut each: impl FnMut(usize, Vec<f32>),
    ) -> Result<(), Error> {
        let checkpoint = model
            .checkpoint
            .with_picture_rows(self.rows.values.clone())?;
        let float = FloatModel::new(&checkpoint);
        let head = float.head()?;
        let longest = self.all.iter().map(|it| it.tokens.len()).max();
        let mut cache = FloatCache::new(&float, longest.unwrap_or(0) + steps)?;
        for step in 0..steps {
            let is_open =
                |it: &Conversation| !it.is_stopped && it.tokens.len() < model.lengths.context;
            let open = Vec::from_iter((0..self.all.len()).filter(|&it| is_open(&self.all[it])));
            if open.is_empty() {
                break;
            }
            let mut tokens = Vec::new();
            let mut places = Vec::new();
            let mut last_rows = Vec::new();
            for &index in &open {
                let own = &self.all[index].tokens;
                let known = if step == 0 { 0 } else { own.len() - 1 };
                tokens.extend(&own[known..]);
                places.extend(Place::of_text(index, known..own.len()));
                last_rows.push(tokens.len() - 1);
            }
            let states = cache.extend(&tokens, &places)?.select(&last_rows);
            for (&index, logits) in open.iter().zip(head.rows(&states, 0..open.len())) {
                let token = Logits::Float(&logits).argmax();
                self.all[index].tokens.push(token);
                self.all[index].is_stopped = model.language.stop_ids.contains(&token);
                each(index, logits);
            }
        }
        Ok(())
    }
}

impl PictureRows {
    /// Whether `id` stands for one of the rows.
    pub fn has(&self, id: u32) -> bool {
        !self.values.is_empty() && id >= self.first_id
    }

    /// `tokens` with the ids under which `decoder` now holds the rows.
    pub fn lend(
        &self,
        decoder: &mut ptero_runner_llama::Decoder,
        tokens: &[u32],
    ) -> Result<Vec<u32>, ptero_runner_llama::Error> {
        if self.values.is_empty() {
            return Ok(tokens.to_vec());
        }
        let first = decoder.add_picture_rows(&self.values)?.start;
        let renumber = |&id: &u32| match self.has(id) {
            true => first + (id - self.first_id),
            false => id,
        };
        Ok(tokens.iter().map(renumber).collect())
    }

    /// Changes `inputs`, which were made for `tokens` as if all were text, to hold the rows.
    pub fn put_into(
        &self,
        network: &Network,
        inputs: &mut [Tensor],
        tokens: &[u32],
    ) -> Result<(), ptero_exir::Error> {
        for (input, (role, _)) in inputs.iter_mut().zip(network.inputs()) {
            let shape = input.shape().to_vec();
            if role == Role::Tokens {
                let token = |&id: &u32| if self.has(id) { self.token_id } else { id } as i32;
                *input = Tensor::from_i32(shape, tokens.iter().map(token).collect())?;
            } else if role == Role::PictureRows {
                let dim = shape[2];
                let mut values = vec![0.0; tokens.len() * dim];
                let places = values.chunks_exact_mut(dim).zip(tokens);
                for (row, id) in places.filter(|(_, id)| self.has(**id)) {
                    row.copy_from_slice(&self.values[(id - self.first_id) as usize * dim..][..dim]);
                }
                *input = Tensor::from_f32(shape, values)?;
            }
        }
        Ok(())
    }
}
