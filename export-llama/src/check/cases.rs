//! A decoder's calls on Qualcomm's emulator.
//!
//! A call takes seconds, so the twin fills the cache and the emulator makes only the last calls.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::ops::Range;
use std::path::PathBuf;

use ptero_exir::{Data, Tensor, TensorType};
use ptero_pipeline::{
    Budget, Calls, Case, Context, Emulation, Emulator, Error, Network, Report, Rows,
};
use ptero_problem::problem;
use ptero_runner_llama::{Decoder, Role};
use ptero_runtime::{Backend, Program};
use serde::{Deserialize, Serialize};

use super::answers::{self, Answer};
use crate::decoder::Shape;
use crate::float::{HIDDEN_IN_CODES, Place, elements_per_slot, inputs, set_positions, slot_axis};
use crate::model::Model;
use crate::pictures::PictureRows;

/// The weights that the emulator may read for one method.
const WEIGHT_READS: f64 = 1e8;
/// Whoever asks for a file for the emulator is prepared to wait this many times as long.
const PATIENCE: f64 = 6.0;
const MOST_WIDE_CALLS: usize = 4;
/// One position can be far off by chance, so no method fails on fewer than these.
const LEAST_POSITIONS: usize = 16;
/// The logits that one case keeps of each model, unless that is under twice the least positions.
const KEPT_LOGITS: usize = 1 << 23;

/// The calls of one case.
pub(super) struct Plan<'a> {
    model: &'a Model,
    method: String,
    shape: Shape,
    /// The first `cached` of them are in the file `cache`, and the method gets the rest.
    pub tokens: Vec<u32>,
    pub cached: usize,
    cache: PathBuf,
    /// The method gets only so many, if they leave no doubt.
    first_look: usize,
    /// The number of last positions whose logits are compared.
    kept: usize,
    /// The float model's answer, if `tokens` are that.
    answer: Option<Answer>,
    /// The rows that some of `tokens` stand for.
    pictures: PictureRows,
}

impl<'a> Plan<'a> {
    /// Each method at the end of its context, which `text` fills. The method that reads a prompt
    /// also starts one, where most of the cache is masked: `text`, or with no twin the `answer`.
    pub fn all(
        model: &'a Model,
        context: Context,
        text: &[u32],
        answer: Option<Answer>,
    ) -> Result<Vec<Self>, Error> {
        if context.plan.npu().is_none() {
            return Ok(Vec::new());
        }
        let folder = context.folder("caches")?;
        let most_kept = (KEPT_LOGITS / model.checkpoint.config.vocab_size).max(2 * LEAST_POSITIONS);
        let plan = |(method, shape): &(String, Shape), tokens: &[u32], cached, first_look| Self {
            model,
            method: method.clone(),
            shape: *shape,
            tokens: tokens.to_vec(),
            cached,
            cache: folder.join(format!("{method}-{cached}")),
            first_look,
            kept: most_kept.min(tokens.len() - cached),
            answer: None,
            pictures: PictureRows::default(),
        };
        let methods = model.lengths.shapes();
        let mut plans = Vec::new();
        for method in &methods {
            // Fixed state takes all of a call or nothing, so the context's last token, which has
            // no slot, goes through a call of its own.
            let spares_last = method.1.tokens > 1 && model.checkpoint.config.has_fixed_state();
            let length = method.1.context() - usize::from(spares_last);
            let [first, all] = new_tokens(method.1, context);
            plans.push(plan(method, &text[..length], length - all, first));
        }
        let method = &prompt_reader(model);
        plans.push(match answer {
            Some(answer) => {
                let mut plan = plan(method, &answer.tokens, 0, answer.tokens.len());
                plan.kept = answer.tokens.len();
                plan.answer = Some(answer);
                plan
            }
            None => {
                let [first, all] = new_tokens(method.1, context);
                let all = LEAST_POSITIONS.next_multiple_of(method.1.tokens).min(all);
                plan(method, &text[..all], 0, all.min(first))
            }
        });
        Ok(plans)
    }

    /// The method that reads a prompt, on the tokens that `text` gives for a length. Those after the
    /// last of `pictures` are compared.
    pub fn with_picture(
        model: &'a Model,
        context: Context,
        pictures: &PictureRows,
        text: impl FnOnce(usize) -> Vec<u32>,
    ) -> Result<Self, Error> {
        let (method, shape) = prompt_reader(model);
        let calls = (2 * LEAST_POSITIONS).div_ceil(shape.tokens);
        let tokens = text(calls.min(shape.context() / shape.tokens) * shape.tokens);
        let plan = Self {
            model,
            method,
            shape,
            cached: 0,
            cache: context.folder("caches")?.join("picture"),
            first_look: tokens.len(),
            kept: tokens
                .iter()
                .rev()
                .take_while(|&&id| !pictures.has(id))
                .count(),
            tokens,
            answer: None,
            pictures: pictures.clone(),
        };
        plan.save_cache(|_| Ok(()))?;
        Ok(plan)
    }

    pub fn compared(&self) -> Range<usize> {
        self.tokens.len() - self.kept..self.tokens.len()
    }

    pub fn save_cache(
        &self,
        write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<(), Error> {
        let fill = |file| {
            let mut file = BufWriter::new(file);
            write(&mut file).and_then(|()| file.flush())
        };
        let saved = File::create(&self.cache).and_then(fill);
        saved.map_err(Error::io("write", &self.cache))
    }

    /// `float` and `twin` are the logits of the compared positions.
    pub fn into_case(self, float: Rows, twin: Rows) -> Case<'a> {
        Case {
            method: self.method.clone(),
            position: Some(self.cached),
            float,
            twin,
            labels: self.tokens[self.compared().start + 1..].to_vec(),
            calls: Box::new(self),
        }
    }

    /// The logits of the compared positions among the first `count` new tokens.
    fn emulate(&self, count: usize, emulator: &Emulator) -> Result<Rows, Error> {
        let logits = emulator.run(DecoderCalls {
            method: emulator.method().into(),
            width: self.shape.tokens,
            tokens: self.tokens[..self.cached + count].to_vec(),
            cached: self.cached,
            cache: self.cache.clone(),
            first_kept: self.compared().start,
            text_length: self.tokens.len(),
            pictures: self.pictures.clone(),
        })?;
        let rows = logits.chunks_exact(self.model.checkpoint.config.vocab_size);
        Ok(rows.map(<[f32]>::to_vec).collect())
    }
}

/// Makes `decoder` hold exactly the first `len` tokens of `text`. As far as it has tokens before
/// that point, they are the text's. A rewind may keep fewer, and those are fed again.
pub(super) fn hold(decoder: &mut Decoder, text: &[u32], len: usize) -> Result<(), Error> {
    let kept = decoder.rewind(len);
    if kept < len {
        decoder.feed(&text[kept..len])?;
    }
    Ok(())
}

/// The widest method, at its shortest length.
fn prompt_reader(model: &Model) -> (String, Shape) {
    let methods = model.lengths.shapes().into_iter();
    let widest_shortest = methods.min_by_key(|(_, it)| (usize::MAX - it.tokens, it.past));
    widest_shortest.expect("a method")
}

/// The tokens that a method gets at first, and those that it gets if it seems to fail.
fn new_tokens(shape: Shape, context: Context) -> [usize; 2] {
    let patience = if context.options.emulator {
        PATIENCE
    } else {
        1.0
    };
    let budget = Budget {
        weight_reads: WEIGHT_READS * patience,
        least: 1,
    };
    let enough = LEAST_POSITIONS.div_ceil(shape.tokens);
    let room = (shape.context() / 4 / shape.tokens).max(1);
    let affordable = context
        .plan
        .size()
        .affordable(budget, enough.max(MOST_WIDE_CALLS));
    let first = affordable.min(room);
    [first, first.max(enough).min(room)].map(|calls| calls * shape.tokens)
}

impl Calls for Plan<'_> {
    fn run(&self, emulator: &Emulator) -> Result<Rows, Error> {
        self.emulate(self.first_look, emulator)
    }

    fn run_all(&self, emulator: &Emulator) -> Result<Option<Rows>, Error> {
        let all = self.tokens.len() - self.cached;
        (self.first_look < all)
            .then(|| self.emulate(all, emulator))
            .transpose()
    }

    fn first_inputs(&self, method: &Network) -> Result<Vec<Tensor>, Error> {
        let new = self.cached..self.cached + self.shape.tokens;
        let mut places = Place::of_text(0, 0..self.cached);
        places.resize(self.shape.past, Place::NOWHERE);
        places.extend(Place::of_text(0, new.clone()));

        let saved = fs::read(&self.cache).map_err(Error::io("read", &self.cache))?;
        let mut saved = &saved[..];
        let mut caches = Vec::new();
        // Nothing is saved at the start of a text, where all state is zeros.
        let is_saved = |role: Role| role.is_cache() || role.state().is_some() && self.cached > 0;
        for (_, input) in method.inputs().filter(|&(role, _)| is_saved(role)) {
            let ty = &method.graph()[input].ty;
            let Some(elements) = elements_per_slot(method, input) else {
                let fixed = saved.split_off(..ty.byte_size() as usize);
                caches.push(codes(ty, fixed.expect("the twin's state").to_vec())?);
                continue;
            };
            let slot = elements * ty.element.byte_size() as usize;
            let slots = ty.shape[slot_axis(method, input).expect("a cache has slots")];
            let mut bytes = vec![0; ty.byte_size() as usize];
            for row in bytes.chunks_exact_mut(slots * slot) {
                let used = saved
                    .split_off(..self.cached.min(slots) * slot)
                    .expect("the twin's cache");
                row[..used.len()].copy_from_slice(used);
            }
            caches.push(codes(ty, bytes)?);
        }
        let tokens = &self.tokens[new.clone()];
        let mut inputs = inputs(method, tokens, &places, caches, HIDDEN_IN_CODES)?;
        self.pictures.put_into(method, &mut inputs, tokens)?;
        if method
            .short_rope()
            .is_some_and(|it| it.covers(self.tokens.len()))
        {
            set_positions(method, &mut inputs, &[new.collect()])?;
        }
        Ok(inputs)
    }

    fn report(&self, rows: &Rows, report: &mut Report) {
        if let Some(answer) = &self.answer {
            report.add_sample(answers::from_rows(&self.model.language, answer, rows));
        }
    }
}

/// A tensor of 8-bit or 16-bit codes.
fn codes(ty: &TensorType, bytes: Vec<u8>) -> Result<Tensor, ptero_exir::Error> {
    let data = match ty.element.byte_size() {
        1 => Data::U8(bytes),
        _ => Data::U16(bytemuck::pod_collect_to_vec(&bytes)),
    };
    Tensor::new(ty.clone(), data)
}

/// Tokens for one method on the emulator, which ptero's runner feeds.
#[derive(Serialize, Deserialize)]
pub(crate) struct DecoderCalls {
    method: String,
    /// The tokens in one call.
    width: usize,
    /// The first `cached` of them are in the file `cache`.
    tokens: Vec<u32>,
    cached: usize,
    cache: PathBuf,
    /// The first position whose logits are wanted.
    first_kept: usize,
    /// The length of the text that the cache was computed for, which matters to LongRoPE.
    text_length: usize,
    pictures: PictureRows,
}

impl Emulation for DecoderCalls {
    fn run(&self, program: &Program, backends: &[&dyn Backend]) -> Result<Vec<f32>, Error> {
        let mut decoder = Decoder::load(program, backends)?;
        decoder.assume_len(self.text_length);
        let tokens = self.pictures.lend(&mut decoder, &self.tokens)?;
        let (cached, new) = tokens.split_at(self.cached);
        let read = |file| decoder.read_cache(cached, &mut BufReader::new(file));
        let loaded = File::open(&self.cache).and_then(read);
        loaded.map_err(Error::io("read", &self.cache))?;
        let mut logits = Vec::new();
        for call in new.chunks(self.width) {
            let start = decoder.tokens().len();
            decoder.feed_each(call, |index, row| {
                if start + index >= self.first_kept {
                    row.append_to(&mut logits);
                }
            })?;
            let is_wrong = |taken: &&str| start == self.cached && *taken != self.method;
            if let Some(other) = decoder.last_method().filter(is_wrong) {
                return Err(Error::Mismatch(problem!(
                    "the runner took {other} in its place"
                )));
            }
        }
        Ok(logits)
    }
}
