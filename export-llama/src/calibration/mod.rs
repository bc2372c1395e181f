//! The tokens that an export calibrates on.

mod continuation;
pub(crate) mod pictures;
mod samples;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::PathBuf;

use ptero_datasets::{Purpose, Sample, Source, bytes_for};

use ptero_hub::Hub;
use ptero_pipeline::{CalibrationSummary, Event, Listener};
use ptero_problem::{problem, text};
use serde::Serialize;

use crate::error::Error;
use crate::events::data_set_events;
use crate::float::{Batch, pack};
use crate::language::Language;
use crate::text;
use continuation::Continuations;
pub(crate) use samples::{calibration_tokens, gradient_tokens};

/// Of the notes and of the foreign tokens that one source gives rise to, so many are shown.
const SHOWN: usize = 4;

/// What a model is calibrated on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Calibration {
    texts: Vec<Vec<u32>>,
    /// Beginnings for the model to continue itself.
    prompts: Vec<Vec<u32>>,
    /// The most tokens to use.
    limit: usize,
    #[serde(skip)]
    user_tokens: usize,
}

impl Calibration {
    /// Exactly these texts, with nothing added however short they are.
    pub fn from_tokens(texts: Vec<Vec<u32>>) -> Self {
        let limit = texts.iter().map(Vec::len).sum();
        Self {
            texts,
            prompts: Vec::new(),
            limit,
            user_tokens: limit,
        }
    }

    /// About `limit` tokens: those of `sources` first, then built-in ones. What may be a mistake
    /// goes to `warn`.
    pub(crate) fn gather(
        language: &Language,
        sources: &[PathBuf],
        hub: &Hub,
        limit: usize,
        listener: Listener,
        mut warn: impl FnMut(String),
    ) -> Result<Self, Error> {
        let note = |text: String| listener(Event::Note(&text.into()));
        let mut found = Self {
            limit,
            ..Self::from_tokens(Vec::new())
        };
        let mut names = Vec::new();
        let mut has_more = false;
        for source in sources {
            if found.len() >= limit {
                let name = source.display();
                warn(format!(
                    "{name} is not used, as {} fills the calibration",
                    names.join(" + ")
                ));
                continue;
            }
            let source = Source::open(source, hub, Purpose::Calibration)?;
            has_more = found.add(language, &source, listener, &mut warn)?;
            names.push(source.to_string());
        }
        found.user_tokens = found.len().min(limit);
        let name = names.join(" + ");
        if has_more || found.len() > limit {
            note(format!(
                "calibration uses the first {limit} tokens of {name}; a recipe file can raise \
                 calibration_tokens"
            ));
        } else if found.len() < limit && !names.is_empty() {
            note(format!(
                "{name} has {} tokens, so the built-in text tops it up to {limit}",
                found.len()
            ));
        }
        if found.len() < limit {
            for sample in text::builtin_samples() {
                if found.len() < limit {
                    found.texts.push(language.encode(&sample)?);
                }
            }
            let prompts = text::builtin_prompts()
                .into_iter()
                .map(|it| language.ask(it));
            found.prompts = prompts.collect::<Result<_, _>>()?;
        }
        Ok(found)
    }

    /// Adds samples up to the limit, and says whether any were left over.
    fn add(
        &mut self,
        language: &Language,
        source: &Source,
        listener: Listener,
        warn: &mut impl FnMut(String),
    ) -> Result<bool, Error> {
        let mut notes = BTreeSet::new();
        let mut foreign = Vec::new();
        let mut room = self.limit - self.len();
        let mut outcome = Ok(false);
        source.read(room, &data_set_events(listener), &mut |sample| {
            let mut note = |text| _ = notes.insert(text);
            let encode = || language.encode_start(&sample, bytes_for(room), &mut note);
            match (room > 0).then(encode).transpose() {
                Ok(Some(ids)) => {
                    find_foreign_tokens(language, &sample, &mut foreign);
                    room = room.saturating_sub(ids.len());
                    self.texts.push(ids);
                    ControlFlow::Continue(())
                }
                last => {
                    outcome = last.map(|_| true);
                    ControlFlow::Break(())
                }
            }
        })?;
        for note in notes.iter().take(SHOWN) {
            listener(Event::Note(&text!["{source}: {note}"]));
        }
        if !foreign.is_empty() {
            warn(format!(
                "{source} holds {}, which look like another model's special tokens and are plain \
                 text to this one; give conversations as JSONL messages instead",
                foreign.join(", ")
            ));
        }
        outcome
    }

    fn len(&self) -> usize {
        self.texts.iter().map(Vec::len).sum()
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<(), Error> {
        match self.texts.iter().flatten().max() {
            None => Err(Error::Option("the calibration text has no tokens".into())),
            Some(&id) if id as usize >= vocabulary => Err(Error::Option(problem!(
                "the calibration text has the token {id}, but the model has only {vocabulary}"
            ))),
            Some(_) => Ok(()),
        }
    }

    /// What the model should continue: questions and beginnings of texts in turn, as many as fit
    /// into `tokens` once each has grown by `growth`.
    fn beginnings(&self, tokens: usize, growth: usize) -> Vec<Vec<u32>> {
        const OPENING: usize = 16;
        let openings = self
            .texts
            .iter()
            .rev()
            .map(|text| &text[..text.len().min(OPENING)]);
        let mut room = tokens.min(self.limit - self.user_tokens);
        let both = self
            .prompts
            .iter()
            .zip(openings)
            .flat_map(|(a, b)| [a.as_slice(), b]);
        both.filter(|text| !text.is_empty())
            .map_while(|text| {
                room = room.checked_sub(text.len() + growth)?;
                Some(text.to_vec())
            })
            .collect()
    }

    /// Batches of one length.
    fn batches(
        &self,
        generated: &Continuations,
        context: usize,
        bos: Option<u32>,
    ) -> (Vec<Batch>, CalibrationSummary) {
        /// Longer batches gave no better weights, and their attention costs more.
        const LONGEST: usize = 256;
        let own_tokens: usize = generated.texts.iter().map(Vec::len).sum();
        let total = self.limit.min(self.len() + own_tokens);
        let length = LONGEST.min(context).min(total);

        // The model's own texts take the place of the last built-in ones.
        let mut room = total - own_tokens;
        let written = self.texts.iter().map(|text| {
            let kept = &text[..text.len().min(room)];
            room -= kept.len();
            kept
        });
        let texts = written.chain(generated.texts.iter().map(Vec::as_slice));
        let batches = pack(texts, length, total / length, bos);
        let tokens = batches.len() * length;
        let supplied = self.user_tokens.min(tokens);
        let summary = CalibrationSummary::new(tokens, supplied, generated.new_tokens);
        (batches, summary)
    }
}

fn find_foreign_tokens(language: &Language, sample: &Sample, found: &mut Vec<String>) {
    for token in text::special_token_lookalikes(&sample.plain_text()) {
        let is_new = found.len() < SHOWN && !found.iter().any(|it| it == token);
        if is_new && language.tokenizer.token_to_id(token).is_none() {
            found.push(token.into());
        }
    }
}
