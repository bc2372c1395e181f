//! The numbers of tokens that an encoder's methods take.

use ptero_checkpoint::EncoderSource;
use ptero_pipeline::{Error, Log, Method, Methods, Options};
use ptero_problem::{option, problem, text};

use crate::body::Body;

/// The shorter methods of a file, unless the user lists others.
const USUAL: [usize; 5] = [32, 128, 256, 512, 1024];
/// Attention costs the square of the length, in a call and in its mask.
const USUAL_LONGEST: usize = 2048;
const LONGEST: usize = 8192;
/// Room for the special tokens of a pair, and some text.
const SHORTEST: usize = 8;
const MOST_METHODS: usize = 8;
/// Longer calls would only make calibration and the check slower.
const MOST_SAMPLE_TOKENS: usize = 512;

/// The lengths of the methods in each program, in rising order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lengths {
    npu: Vec<usize>,
    /// Those of the NPU among them.
    twin: Vec<usize>,
}

impl Lengths {
    /// The lengths that the user `asked` for, or else those that suit the model and the chip.
    pub fn of(
        asked: &[usize],
        source: &EncoderSource,
        options: &Options,
        log: &Log,
    ) -> Result<Self, Error> {
        let mut npu = sorted(asked.to_vec());
        let own = source.sentence().max_tokens.unwrap_or(USUAL_LONGEST);
        let most = source.max_positions().map_or(LONGEST, |it| it.min(LONGEST));
        let longest = npu.last().copied().unwrap_or(Self::usual_longest(source));
        if let Some(&wrong) = npu
            .iter()
            .chain([&longest])
            .find(|it| !(SHORTEST..=most).contains(it))
        {
            return Err(Error::Option(problem!(
                "this model cannot have a length of {wrong} tokens";
                "give ", option("context"), " lengths from {SHORTEST} to {most}"
            )));
        } else if npu.len() > MOST_METHODS {
            return Err(Error::Option(problem!(
                option("context"),
                " takes at most {MOST_METHODS} lengths"
            )));
        }
        let shorter = || USUAL.into_iter().filter(|&it| it < longest);
        if npu.is_empty() {
            // Where methods share no weights, each is another copy of them.
            let shares =
                !options.emulator && options.soc.is_some_and(|it| it.supports_weight_sharing());
            npu.extend(shorter().take(if shares { USUAL.len() } else { 1 }));
            npu.push(longest);
            if longest < own {
                log.note(text![
                    "the model takes {own} tokens, and this file will take {longest}; ",
                    option("context"),
                    " allows up to {most}"
                ]);
            }
        } else if longest > own {
            log.warn(format!(
                "the model's files limit a text to {own} tokens, so it may embed longer ones poorly"
            ));
        }
        let twin = sorted(shorter().chain(npu.iter().copied()).collect());
        Ok(Self { npu, twin })
    }

    /// The most tokens of a text, unless the user asks for another length.
    pub fn usual_longest(source: &EncoderSource) -> usize {
        let own = source.sentence().max_tokens;
        own.map_or(USUAL_LONGEST, |it| it.min(USUAL_LONGEST))
    }

    /// The most tokens of a text.
    pub fn longest(&self) -> usize {
        self.npu[self.npu.len() - 1]
    }

    /// The methods of `body` in each program.
    pub fn methods(&self, body: &dyn Body) -> Methods {
        let method =
            |&tokens: &usize| Method::new(&method_name(tokens), body.sizes(tokens), tokens);
        let mut methods = Methods::everywhere(self.twin.iter().map(method).collect());
        methods.npu = self.npu.iter().map(method).collect();
        methods
    }

    /// Those of the NPU's program, or of the twin's.
    pub(crate) fn in_program(&self, is_for_npu: bool) -> &[usize] {
        if is_for_npu { &self.npu } else { &self.twin }
    }

    /// The length of the calls that calibration makes, and most of the check.
    pub(crate) fn for_samples(&self) -> usize {
        self.longest().min(MOST_SAMPLE_TOKENS)
    }
}

pub(crate) fn method_name(tokens: usize) -> String {
    format!("encode_{tokens}")
}

fn sorted(mut lengths: Vec<usize>) -> Vec<usize> {
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}
