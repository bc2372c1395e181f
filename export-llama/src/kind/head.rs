//! Cuts a large head into pieces that each get their own format, and ties the embedding to it.

use ptero_checkpoint::ModelConfig;
use ptero_exir::WeightFormat;
use ptero_pipeline::{Context, Error, Network, Quantization, Tailored};
use ptero_quantizer::decoder::split_head;
use ptero_quantizer::{Monitor, Override};

use crate::decoder::names;

/// With fewer rows for each column, the head is a small part of a model.
const LEAST_TALLNESS: usize = 8;
const ALIGNMENT: usize = 64;
const PIECES: usize = 8;
const SPECIAL_ROWS: usize = 512;

/// The rows before which the head is cut, or `None` if it stays as the decoder has it.
pub(super) fn cuts(recipe: &Quantization, config: &ModelConfig) -> Option<Vec<usize>> {
    let rows = config.vocab_size;
    let is_free = recipe.head_format() == WeightFormat::PerChannel { bits: 8 }
        && !recipe.sets_weights_of(names::HEAD);
    if !is_free || rows < LEAST_TALLNESS * config.dim.max(ALIGNMENT) {
        return None;
    } else if !recipe.head_competes() {
        return recipe.shares_table().then(Vec::new);
    }
    let even = (1..PIECES).map(|piece| rows * piece / PIECES);
    // Most of a text is made of the first few tokens, so the first piece is halved again and again.
    let first = [8, 4, 2].map(|part| rows / PIECES / part).into_iter();
    let all = first
        .chain(even)
        .chain([rows - SPECIAL_ROWS.min(rows / 16)]);
    let mut cuts = Vec::from_iter(all.map(|row| row - row % ALIGNMENT));
    cuts.retain(|&row| row > 0);
    cuts.dedup();
    Some(cuts)
}

/// The network with its head in pieces, and the formats that those may take.
pub(super) fn split(
    context: Context,
    network: &Network,
    cuts: &[usize],
    recipe: &Quantization,
    monitor: &mut dyn Monitor,
) -> Result<Tailored, Error> {
    let graph = network.graph();
    let whole = graph.find(names::HEAD).expect("a decoder has a head");
    let (split, head) = split_head(graph, whole, cuts, recipe.shares_table(), monitor)?;
    let mut overrides = head.overrides();
    // The last piece has the special tokens, which are numbered last and are not rare.
    let fixed = |piece: &String| Override::weights(piece, recipe.head_format());
    overrides.extend(head.pieces.last().map(fixed));
    let split = network.with_graph(context.log.pass("split_head", split)?)?;
    let mut tailored = Tailored::new(split, overrides);
    tailored.is_tied = head.is_tied();
    tailored.head_pieces = head.pieces;
    Ok(tailored)
}
