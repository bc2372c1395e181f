//! The tokens that an export calibrates on.

mod continuation;
pub(crate) mod pictures;
mod samples;
mod scripts;
mod supplied;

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
pub(crate) use scripts::Script;

/// Of the notes and of the foreign tokens that one source gives rise to, so many are shown.
const SHOWN: usize = 4;

/// What a model is calibrated on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Calibration {
    texts: Vec<Vec<u32>>,
    /// Built-in text in other languages, which takes its share of the limit.
    languages: Vec<Vec<u32>>,
    /// A few tokens of every script and kind of text, on top of the limit.
    cover: Vec<Vec<u32>>,
    /// What a text of `languages` or `cover` starts anew with, when it is cut.
    opening: Vec<u32>,
    /// The part of the user's text that the quality check gets instead.
    pub(crate) held_out: Vec<Vec<u32>>,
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
            languages: Vec::new(),
            cover: Vec::new(),
            opening: Vec::new(),
            held_out: Vec::new(),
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
        found.cut_at_limit();
        found.held_out = supplied::hold_out(&mut found.texts, language.bos_id);
        found.add_builtin(language)?;
        Ok(found)
    }

    fn cut_at_limit(&mut self) {
        let mut room = self.limit;
        for text in &mut self.texts {
            text.truncate(room);
            room -= text.len();
        }
    }

    /// Fills what the user's text leaves of the limit, and covers what it may leave out.
    fn add_builtin(&mut self, language: &Language) -> Result<(), Error> {
        /// The first built-in samples have one of each kind among them.
        const KINDS: usize = 8;
        const ENDING: usize = 32;
        let scripts = Script::all(language)?;
        let samples = text::builtin_samples();
        self.opening = language.opening()?;
        self.cover = scripts.iter().map(Script::cover).collect();
        if self.user_tokens > 0 {
            for sample in &samples[..KINDS] {
                let ids = language.encode(sample)?;
                let ending = &ids[ids.len().saturating_sub(ENDING)..];
                let anew = language.bos_id.iter().chain(ending);
                self.cover.push(anew.copied().collect());
            }
        }
        self.languages = scripts::mix(&scripts, self.limit.saturating_sub(self.len()));
        for sample in &samples {
            if self.len() < self.limit {
                self.texts.push(language.encode(sample)?);
            }
        }
        if self.user_tokens < self.limit {
            let prompts = text::builtin_prompts().into_iter();
            let prompts = prompts.map(|it| language.ask(it));
            self.prompts = prompts.collect::<Result<_, _>>()?;
        }
        Ok(())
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
        count(&self.texts)
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<(), Error> {
        let texts = [&self.texts, &self.languages, &self.cover, &self.held_out];
        match texts.into_iter().flatten().flatten().max() {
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

    fn batches(&self, generated: &Continuations, context: usize, bos: Option<u32>) -> Batches {
        /// Longer batches gave no better weights, and their attention costs more.
        const LONGEST: usize = 256;
        let own_tokens = count(&generated.texts);
        let language_tokens = count(&self.languages);
        let total = self.limit.min(self.len() + language_tokens + own_tokens);
        let length = LONGEST.min(context).min(total);
        let languages = self.languages.iter().map(Vec::as_slice);
        let languages = pack(languages, length, language_tokens / length, &self.opening);
        // A text that crosses into the next batch gains the opening there.
        let room = length.saturating_sub(self.opening.len()).max(1);
        let cover = self.cover.iter().map(Vec::as_slice).cycle();
        let cover = pack(
            cover,
            length,
            count(&self.cover).div_ceil(room),
            &self.opening,
        );

        // The model's own texts take the place of the last built-in ones.
        let mut room = (total - languages.len() * length).saturating_sub(own_tokens);
        let written = self.texts.iter().map(|text| {
            let kept = &text[..text.len().min(room)];
            room -= kept.len();
            kept
        });
        let texts = written.chain(generated.texts.iter().map(Vec::as_slice));
        let general = pack(
            texts,
            length,
            total / length - languages.len(),
            bos.as_slice(),
        );

        let tokens = (general.len() + languages.len()) * length;
        let supplied = self.user_tokens.min(tokens);
        let mut summary = CalibrationSummary::new(tokens, supplied, generated.new_tokens);
        summary.held_out = count(&self.held_out);
        summary.cover = cover.len() * length;
        Batches {
            mixed: fair_mix(general, languages),
            cover,
            summary,
        }
    }
}

/// Batches of one length.
struct Batches {
    /// Any first few come from all over the text, with the other languages' share.
    mixed: Vec<Batch>,
    cover: Vec<Batch>,
    summary: CalibrationSummary,
}

fn count(texts: &[Vec<u32>]) -> usize {
    texts.iter().map(Vec::len).sum()
}

/// `languages` are a fair mix in their own order already.
fn fair_mix(general: Vec<Batch>, languages: Vec<Batch>) -> Vec<Batch> {
    let mut general = Vec::from_iter(general.into_iter().enumerate());
    general.sort_by_key(|(index, _)| index.reverse_bits());
    let general = Vec::from_iter(general.into_iter().map(|(_, batch)| batch));
    let mut placed = Vec::new();
    for batches in [general, languages] {
        let step = 1.0 / batches.len() as f64;
        let places = (0..).map(|index| (f64::from(index) + 0.5) * step);
        placed.extend(places.zip(batches));
    }
    placed.sort_by(|a, b| a.0.total_cmp(&b.0));
    placed.into_iter().map(|(_, batch)| batch).collect()
}

fn find_foreign_tokens(language: &Language, sample: &Sample, found: &mut Vec<String>) {
    for token in text::special_token_lookalikes(&sample.plain_text()) {
        let is_new = found.len() < SHOWN && !found.iter().any(|it| it == token);
        if is_new && language.tokenizer.token_to_id(token).is_none() {
            found.push(token.into());
        }
    }
}
