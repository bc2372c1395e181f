//! Checks drafts for several growing texts in one pass over the float weights.

use super::FloatModel;
use super::batch::Place;
use super::cache::FloatCache;
use super::states::States;
use crate::error::Error;

/// A text as far as it is certain, and the tokens that may follow it.
pub(crate) struct Draft<'a> {
    /// The text's number.
    pub text: usize,
    /// It has grown since the text's last draft.
    pub certain: &'a [u32],
    pub tokens: Vec<u32>,
}

pub(crate) struct DraftChecker {
    caches: Caches,
    /// The tokens that each text's cache holds.
    held: Vec<Vec<u32>>,
}

enum Caches {
    /// The texts lie side by side, and the mask hides what was wrong of a draft.
    Shared(Box<FloatCache>),
    /// Fixed state holds one text and forgets nothing, so each draft runs on a copy.
    Separate(Vec<FloatCache>),
}

impl DraftChecker {
    /// For `count` texts of up to `length` tokens.
    pub fn new(model: &FloatModel, count: usize, length: usize) -> Result<Self, Error> {
        let cache = FloatCache::new(model, length)?;
        let caches = match model.checkpoint.config.has_fixed_state() {
            true => Caches::Separate(vec![cache; count]),
            false => Caches::Shared(Box::new(cache)),
        };
        let held = vec![Vec::new(); count];
        Ok(Self { caches, held })
    }

    /// For each draft in turn, the states of the last certain token and of the draft's own. A text
    /// that is left out has ended.
    pub fn check(&mut self, drafts: &[Draft]) -> Result<States, Error> {
        let mut runs = Vec::new();
        let mut wanted = Vec::new();
        let mut rows = 0;
        for draft in drafts {
            let held = &mut self.held[draft.text];
            let pairs = held.iter().zip(&draft.certain[..draft.certain.len() - 1]);
            let known = pairs.take_while(|(a, b)| a == b).count();
            *held = draft.certain.to_vec();
            if let Caches::Shared(cache) = &mut self.caches {
                cache.forget(draft.text, known);
                held.extend(&draft.tokens);
            }
            let tokens = [&draft.certain[known..], &draft.tokens].concat();
            rows += tokens.len();
            wanted.extend(rows - draft.tokens.len() - 1..rows);
            let places = Place::of_text(draft.text, known..known + tokens.len());
            runs.push((tokens, places));
        }
        let states = match &mut self.caches {
            Caches::Shared(cache) => {
                let (tokens, places): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
                cache.extend(&tokens.concat(), &places.concat())?
            }
            Caches::Separate(caches) => check_separately(caches, drafts, &runs)?,
        };
        Ok(states.select(&wanted))
    }
}

/// Runs each text twice: with its draft for the states, and without it for the cache that stays.
fn check_separately(
    caches: &mut [FloatCache],
    drafts: &[Draft],
    runs: &[(Vec<u32>, Vec<Place>)],
) -> Result<States, Error> {
    let mut copies = Vec::new();
    let mut calls = Vec::new();
    for (draft, (tokens, places)) in drafts.iter().zip(runs) {
        for count in [tokens.len(), tokens.len() - draft.tokens.len()] {
            copies.push(caches[draft.text].clone());
            calls.push((&tokens[..count], &places[..count]));
        }
    }
    let states = FloatCache::extend_each(&mut copies, &calls)?;
    for (draft, certain) in drafts.iter().zip(copies.into_iter().skip(1).step_by(2)) {
        caches[draft.text] = certain;
    }
    Ok(States::joined(states.into_iter().step_by(2)))
}
