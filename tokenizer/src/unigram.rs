//! The unigram language model, as in XLM-RoBERTa and T5: of all the ways to cut a word into pieces,
//! the one with the highest sum of scores wins.

use crate::Result;
use crate::bpe::Fallback;
use crate::merge::NONE;
use crate::vocabulary::Vocabulary;

/// How far below the worst piece a character with no piece scores.
const UNKNOWN_PENALTY: f64 = 10.0;

pub(crate) struct Unigram {
    /// By id.
    scores: Vec<f64>,
    unknown_score: f64,
    longest_piece: usize,
    pub fallback: Fallback,
}

/// The last piece of the best way to one byte of a word.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    score: f64,
    /// 0 while no way is known.
    length: u32,
    /// [`NONE`] for a character with no piece.
    id: u32,
}

impl Unigram {
    pub fn new(vocabulary: &Vocabulary, scores: Vec<f64>, fallback: Fallback) -> Result<Self> {
        Ok(Self {
            unknown_score: scores.iter().copied().fold(f64::INFINITY, f64::min) - UNKNOWN_PENALTY,
            longest_piece: vocabulary.longest_piece()?,
            scores,
            fallback,
        })
    }

    /// Appends the ids of `word` to `ids`. `steps` is scratch space.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        word: &str,
        steps: &mut Vec<Step>,
        ids: &mut Vec<u32>,
    ) {
        self.search(vocabulary, word, steps);
        // The best way is known from its end, so the ids come last first.
        let first = ids.len();
        let mut end = word.len();
        let mut next_is_unknown = false;
        while end > 0 {
            let Step { length, id, .. } = steps[end];
            let start = end - length as usize;
            if id == NONE {
                let emitted = ids.len();
                let character = &word.as_bytes()[start..end];
                self.fallback
                    .emit(character, next_is_unknown, |id| ids.push(id));
                ids[emitted..].reverse();
            } else {
                ids.push(id);
            }
            next_is_unknown = id == NONE;
            end = start;
        }
        ids[first..].reverse();
    }

    /// Viterbi's search. Of two ways with one score, that with the longer last piece stays.
    fn search(&self, vocabulary: &Vocabulary, word: &str, steps: &mut Vec<Step>) {
        let unreached = Step {
            score: 0.0,
            length: 0,
            id: NONE,
        };
        steps.clear();
        steps.resize(word.len() + 1, unreached);
        for (start, first) in word.char_indices() {
            let before = steps[start].score;
            let mut offer = |length: usize, id, own: f64| {
                let score = before + own;
                let best = &mut steps[start + length];
                if best.length == 0 || score > best.score {
                    *best = Step {
                        score,
                        length: length as u32,
                        id,
                    };
                }
            };
            let rest = &word[start..];
            let mut has_own_piece = false;
            let lengths = rest.char_indices().map(|(at, it)| at + it.len_utf8());
            for length in lengths.take_while(|&length| length <= self.longest_piece) {
                if let Some(id) = vocabulary.ordinary_id(&rest.as_bytes()[..length]) {
                    offer(length, id, self.scores[id as usize]);
                    has_own_piece |= length == first.len_utf8();
                }
            }
            if !has_own_piece {
                offer(first.len_utf8(), NONE, self.unknown_score);
            }
        }
    }
}
