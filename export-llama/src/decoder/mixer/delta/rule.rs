//! The gated delta rule: at each token, `S ← αS`, `S ← S + kᵀ β (v - kS)` and `o = qS`.
//!
//! A call is cut into chunks. Within one, let `D[i, j]` be the product of `α` after token `j` up to
//! token `i`, and `p[i]` that of all up to `i`. With the lower triangles of the square matrices:
//!
//! - `E = βV - βp * KS`
//! - `X = (I + β K Kᵀ * D)⁻¹`, without the diagonal of `K Kᵀ`
//! - `O = p * QS + (Q Kᵀ * D) X E`
//! - `S ← p[last] * S + (D[last] * K)ᵀ X E`
//!
//! Queries and keys have the length 1, so all factors of `E` stay within ±1. Each head's values come
//! with a [gain](super::gains) that keeps the rest within [`STATE`].
//!
//! The NPU rounds every product of two 16-bit matrices down. That error would add up over the
//! tokens of `XE`, so `X` joins the other factors first.

use ptero_exir::BinaryOp::{Add, Sub};
use ptero_exir::{Builder, Encoding, Error, NodeId, PadMode};
use ptero_pipeline::{Calibrated, Part};

use crate::decoder::mixer::bounded::{Bounded, negative, positive, signed};

/// Longer chunks lose precision in the inverse, and shorter ones round the state more often.
const CHUNK: usize = 32;

const UNIT: Encoding = signed(1.0);
const SHARE: Encoding = positive(1.0);
/// Of `S` and `E`.
pub(super) const STATE: Encoding = signed(1.0);
/// Of `KS` and `O`.
pub(super) const READ: Encoding = signed(2.0);
/// The two terms of the next state lie between its codes. With the state's own steps, a slow decay
/// or a small update would be rounded away at every token.
const DECAYED: Encoding = signed(1.061_803);
const ADDED: Encoding = signed(1.141_421);

/// The inputs of a [`Rule`].
#[derive(Clone, Copy)]
pub(super) struct Operands<T> {
    /// `[1, tokens, key heads, key size]`, like the keys.
    pub queries: T,
    pub keys: T,
    /// `βV` with its gain, as `[1, tokens, heads, value size]`.
    pub written: T,
    /// `[1, tokens, heads]`, like the loss.
    pub beta: T,
    /// `α - 1`.
    pub loss: T,
    /// `[1, heads, key size, value size]`. It is empty at the start of a text.
    pub state: T,
    /// `[heads, value size + 1]`: what is added to the output, after a channel of zeros joins it.
    pub floor: T,
    pub last_token: T,
    pub mask: T,
}

impl<T: Copy> Operands<T> {
    pub fn list(self) -> [T; 9] {
        [
            self.queries,
            self.keys,
            self.written,
            self.beta,
            self.loss,
            self.state,
            self.floor,
            self.last_token,
            self.mask,
        ]
    }

    fn of(list: &[T]) -> Self {
        Self {
            queries: list[0],
            keys: list[1],
            written: list[2],
            beta: list[3],
            loss: list[4],
            state: list[5],
            floor: list[6],
            last_token: list[7],
            mask: list[8],
        }
    }
}

/// From its [`Operands`] to the output, as `[1, tokens, heads, value size + 1]`, and the next state.
#[derive(Debug)]
pub(super) struct Rule;

impl Part for Rule {
    fn build(
        &self,
        g: &mut Builder,
        inputs: &[NodeId],
        _: Calibrated,
    ) -> Result<Vec<NodeId>, Error> {
        let operands = Operands::of(inputs);
        let b = &mut Bounded::like(g, operands.keys);
        let tokens = b.g.shape(operands.written)[1];
        let heads = b.g.shape(operands.written)[2];
        let size = CHUNK.min(tokens.next_power_of_two());
        let chunking = Chunking {
            tokens,
            heads,
            size,
            count: tokens.div_ceil(size),
        };
        let chunks = Chunks::prepare(b, chunking, operands)?;

        let mut state = operands.state;
        if let [0, rest @ ..] = b.g.shape(state) {
            let shape = [&[1], rest].concat();
            state = b.constant("zeros", &shape, STATE, |_| 0.0)?;
        }
        let mut outputs = Vec::new();
        for index in 0..chunking.count {
            let own = index * heads..(index + 1) * heads;
            let step = b.scoped(&format!("chunk{index}"), |b| chunks.step(b, own, state))?;
            outputs.push(step.output);
            let name = match index + 1 == chunking.count {
                true => "next".into(),
                false => format!("chunk{index}.state"),
            };
            state = b.add(&name, step.decayed, step.added, STATE)?;
        }
        let joined = chunking.join(b, &outputs)?;
        let widths = [[0, 0], [0, 0], [0, 0], [0, 1]];
        let widened = b.g.pad("widened", PadMode::Zero, joined, &widths)?;
        let output = b.add("output", widened, operands.floor, READ)?;
        Ok(vec![output, state])
    }
}

/// How a call's tokens are cut. Cut values have the shape `[1, count · heads, size, width]`.
#[derive(Clone, Copy)]
struct Chunking {
    tokens: usize,
    heads: usize,
    size: usize,
    count: usize,
}

impl Chunking {
    /// Cuts `x[1, tokens, its heads, width]`. Each of its heads serves as many as it takes.
    fn cut(self, b: &mut Bounded, name: &str, mut x: NodeId) -> Result<NodeId, Error> {
        let repeats = self.heads / b.g.shape(x)[2];
        let width = b.g.shape(x)[3];
        let lacking = self.count * self.size - self.tokens;
        b.g.scoped(name, |g| {
            if repeats > 1 {
                x = g.concat("repeated", &vec![x; repeats], 3)?;
            }
            if lacking > 0 {
                let widths = [[0, 0], [0, lacking], [0, 0], [0, 0]];
                x = g.pad("padded", PadMode::Zero, x, &widths)?;
            }
            if self.size > 1 {
                x = g.reshape("split", x, &[self.count, self.size, self.heads, width])?;
                x = g.transpose("by_head", x, &[0, 2, 1, 3])?;
            }
            g.reshape("cut", x, &[1, self.count * self.heads, self.size, width])
        })
    }

    /// From each chunk's `[1, heads, size, width]` to `[1, tokens, heads, width]`.
    fn join(self, b: &mut Bounded, chunks: &[NodeId]) -> Result<NodeId, Error> {
        let all = match chunks {
            &[only] => only,
            _ => b.g.concat("joined", chunks, 2)?,
        };
        let by_token = b.g.transpose("by_token", all, &[0, 2, 1, 3])?;
        b.slice("unpadded", by_token, 1, 0..self.tokens)
    }

    /// The square matrix that is 1 where `is_set(row, column)`, and 0 elsewhere.
    fn pattern(
        self,
        b: &mut Bounded,
        name: &str,
        is_set: impl Fn(usize, usize) -> bool + Send + Sync + 'static,
    ) -> Result<NodeId, Error> {
        let size = self.size;
        let value = move |index| f32::from(is_set(index / size, index % size));
        b.sized_constant(name, size, &[1, 1, size, size], UNIT, value)
    }

    /// `D` in the lower triangle, and 1 elsewhere. Each step doubles the run of rows that is multiplied.
    fn decays(self, b: &mut Bounded, loss: NodeId) -> Result<NodeId, Error> {
        let later = self.pattern(b, "later", |row, column| row > column)?;
        let losses = b.mul("losses", loss, later, negative(1.0))?;
        let mut products = b.with_number("products", losses, Add, 1.0, SHARE)?;
        for run in self.runs() {
            products = b.scoped(&format!("run{run}"), |b| {
                let done = b.slice("done", products, 2, 0..run)?;
                let own = b.slice("own", products, 2, run..self.size)?;
                let before = b.slice("before", products, 2, 0..self.size - run)?;
                let longer = b.mul("longer", own, before, SHARE)?;
                b.g.concat("products", &[done, longer], 2)
            })?;
        }
        Ok(products)
    }

    /// `(I + A)⁻¹`, where `A` is `system` below its diagonal. Each step doubles the blocks on the
    /// diagonal that are inverted. A series in powers of `A` would overflow for nearly equal keys.
    fn inverse(self, b: &mut Bounded, system: NodeId) -> Result<NodeId, Error> {
        let mut inverse = self.pattern(b, "identity", |row, column| row == column)?;
        for block in self.runs() {
            inverse = b.scoped(&format!("block{block}"), |b| {
                let is_lower_left =
                    move |row, column| row / block % 2 == 1 && row / block == column / block + 1;
                let quarters = self.pattern(b, "quarters", is_lower_left)?;
                let mut coupling = b.mul("coupling", system, quarters, UNIT)?;
                if block > 1 {
                    coupling = b.matmul("left", inverse, coupling, UNIT)?;
                    coupling = b.matmul("right", coupling, inverse, UNIT)?;
                }
                b.sub("inverse", inverse, coupling, UNIT)
            })?;
        }
        Ok(inverse)
    }

    /// The powers of two below the size of a chunk.
    fn runs(self) -> impl Iterator<Item = usize> {
        (0..self.size.ilog2()).map(|power| 1 << power)
    }
}

/// All that does not depend on the state, for every chunk at once.
struct Chunks {
    size: usize,
    /// The rows of `Q`, then those of `K`.
    readers: NodeId,
    /// `p`, then `βp`.
    read_factors: NodeId,
    written: NodeId,
    /// `(Q Kᵀ * D) X`.
    scores: NodeId,
    /// `(D[last] * K)ᵀ X`.
    writers: NodeId,
    /// `p[last]`.
    kept: NodeId,
}

/// A chunk's output, and the two terms of the state after it.
struct Step {
    output: NodeId,
    decayed: NodeId,
    added: NodeId,
}

impl Chunks {
    fn prepare(b: &mut Bounded, cuts: Chunking, of: Operands<NodeId>) -> Result<Self, Error> {
        let Chunking { tokens, size, .. } = cuts;
        let per_head = [1, tokens, cuts.heads, 1];
        let mut loss = of.loss;
        if let Some(counts) = b.seen_counts(of.mask)? {
            // The first token of a text loses all of the state.
            let continues = b.reaches_back(counts, 1)?;
            let alpha = b.with_number("own_alpha", loss, Add, 1.0, SHARE)?;
            let alpha = b.mul("continued_alpha", alpha, continues, SHARE)?;
            loss = b.with_number("continued_loss", alpha, Sub, 1.0, negative(1.0))?;
        }
        loss = b.g.reshape("loss", loss, &per_head)?;
        // Padding has neither a loss nor a key, and so leaves the state as it is.
        let keys = if tokens > 1 {
            let valid = b.valid_rows(of.last_token, tokens)?;
            loss = b.mul("valid_loss", loss, valid, negative(1.0))?;
            b.mul("keys", of.keys, valid, UNIT)?
        } else {
            b.convert("keys", of.keys, UNIT)?
        };
        let queries = b.convert("queries", of.queries, UNIT)?;
        let beta = b.g.reshape("beta", of.beta, &per_head)?;
        let queries = cuts.cut(b, "queries", queries)?;
        let keys = cuts.cut(b, "keys", keys)?;
        let beta = cuts.cut(b, "beta", beta)?;
        let loss = cuts.cut(b, "loss", loss)?;

        let readers = b.g.concat("readers", &[queries, keys], 2)?;
        let mut writers = b.g.transpose("key_columns", keys, &[0, 1, 3, 2])?;
        let pairs = b.matmul("pairs", readers, writers, UNIT)?;
        let first_loss = b.slice("first_loss", loss, 2, 0..1)?;
        let mut prefixes = b.with_number("first_alpha", first_loss, Add, 1.0, SHARE)?;
        let mut scores = b.slice("query_pairs", pairs, 2, 0..size)?;
        if size > 1 {
            let decays = cuts.decays(b, loss)?;
            let after_first = b.slice("after_first", decays, 3, 0..1)?;
            prefixes = b.mul("prefixes", after_first, prefixes, SHARE)?;
            let until_last = b.slice("until_last", decays, 2, size - 1..size)?;
            writers = b.mul("writers", writers, until_last, UNIT)?;

            let seen = cuts.pattern(b, "seen", |row, column| row >= column)?;
            let decays = b.mul("decays", decays, seen, SHARE)?;
            scores = b.mul("scores", scores, decays, UNIT)?;
            let key_pairs = b.slice("key_pairs", pairs, 2, size..2 * size)?;
            let overlaps = b.mul("overlaps", key_pairs, decays, UNIT)?;
            let system = b.mul("system", overlaps, beta, UNIT)?;
            let inverse = cuts.inverse(b, system)?;
            scores = b.matmul("solved_scores", scores, inverse, UNIT)?;
            writers = b.matmul("solved_writers", writers, inverse, UNIT)?;
        }
        let erasing = b.mul("erasing", prefixes, beta, SHARE)?;
        Ok(Self {
            size,
            readers,
            read_factors: b.g.concat("read_factors", &[prefixes, erasing], 2)?,
            written: cuts.cut(b, "written", of.written)?,
            scores,
            writers,
            kept: b.slice("kept", prefixes, 2, size - 1..size)?,
        })
    }

    /// The chunk that has the range `own` of the second axis.
    fn step(
        &self,
        b: &mut Bounded,
        own: std::ops::Range<usize>,
        state: NodeId,
    ) -> Result<Step, Error> {
        let size = self.size;
        let mut take = |name, all| b.slice(name, all, 1, own.clone());
        let readers = take("readers", self.readers)?;
        let read_factors = take("read_factors", self.read_factors)?;
        let written = take("written", self.written)?;
        let scores = take("scores", self.scores)?;
        let writers = take("writers", self.writers)?;
        let kept = take("kept", self.kept)?;

        let read = b.matmul("read", readers, state, READ)?;
        let read = b.mul("decayed_read", read, read_factors, READ)?;
        let recalled = b.slice("recalled", read, 2, 0..size)?;
        let erased = b.slice("erased", read, 2, size..2 * size)?;
        let errors = b.sub("errors", written, erased, STATE)?;
        // A product over one token has nothing to sum.
        let mut over_tokens = |name, factors, to| match size {
            1 => b.mul(name, factors, errors, to),
            _ => b.matmul(name, factors, errors, to),
        };
        let within = over_tokens("within", scores, READ)?;
        let added = over_tokens("added", writers, ADDED)?;
        Ok(Step {
            output: b.add("output", recalled, within, READ)?,
            decayed: b.mul("decayed", state, kept, DECAYED)?,
            added,
        })
    }
}
