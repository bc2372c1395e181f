//! Finds each tensor that the decoder asks for in a checkpoint's files, whatever they call it and
//! however they lay it out.

use std::ops::Range;
use std::path::Path;

use ptero_exir::{Constant, Element, Tensor, TensorType};
use sha2::{Digest, Sha256};

use super::adapter::{Adapter, Merger};
use super::config::{ConfigFile, Dialect};
use super::format::Tensors;
use super::ledger::Ledger;
use super::names::{self, EMBEDDING, HEAD, Naming};
use super::{Checkpoint, Error, Family, ModelConfig, Weights, reorder_heads};

/// Checks every name and shape against the configuration, and reads no weight.
pub(super) fn open(
    config: &ConfigFile,
    path: &Path,
    tensors: &Tensors,
    adapter: Option<&Adapter>,
) -> Result<Checkpoint, Error> {
    let ledger = Ledger::new(path, &config.path, tensors)?;
    let (naming, interleaved) = layout(config, &ledger)?;
    let mut store = Store {
        config,
        ledger,
        merger: adapter.map(Adapter::merger).transpose()?,
        naming,
        interleaved,
    };
    let model = ModelConfig {
        tied_embeddings: store.tie_embeddings()?,
        ..config.model.clone()
    };
    let mut checkpoint = Checkpoint::load(model, &Weights::new(&|name, it| store.get(name, it)))?;

    let mut hasher = Sha256::new();
    hasher.update(format!(
        "{:?}",
        (&config.model, config.dialect, config.prequantized)
    ));
    hasher.update(format!("{:?}", adapter.map(|it| &it.settings)));
    let adapted = store.merger.as_ref().map(|it| &it.ledger);
    for ledger in [&store.ledger].into_iter().chain(adapted) {
        ledger.refuse_leftovers(config.has_vision)?;
        ledger.fingerprint(&mut hasher)?;
    }
    checkpoint.fingerprint = format!("{:.32x}", hasher.finalize());
    Ok(checkpoint)
}

/// The size of the vocabulary, if `tensors` has an embedding table.
pub(super) fn embedding_rows(tensors: &Tensors) -> Option<usize> {
    let known = [names::META, &[]].map(|naming| names::bare(&names::spell(naming, EMBEDDING)));
    let (_, table) = tensors
        .iter()
        .find(|(name, _)| known.contains(&names::bare(name)))?;
    table.shape().first().copied()
}

/// The naming, and whether the two rows of each of RoPE's pairs lie side by side.
fn layout(config: &ConfigFile, ledger: &Ledger) -> Result<(Naming, bool), Error> {
    let first_query = "model.layers.0.self_attn.q_proj.weight";
    let uses = |naming| ledger.peek(&names::spell(naming, first_query)).is_some();
    let (naming, maker) = match (uses(names::TORCHTUNE), uses(names::META)) {
        (true, _) => (names::TORCHTUNE, "torchtune"),
        (_, true) => (names::META, "Meta"),
        _ => return Ok((&[], false)),
    };
    match (config.dialect, config.model.family) {
        (Dialect::Params { interleaved }, _) => Ok((naming, interleaved)),
        // torchtune reorders the rows of some families as it loads them.
        (_, Family::Llama | Family::Mistral) if naming == names::TORCHTUNE => Ok((naming, true)),
        (_, Family::Qwen2 | Family::Qwen3 | Family::Phi3) if naming == names::TORCHTUNE => {
            Ok((naming, false))
        }
        _ => Err(Error::BadConfig {
            path: config.path.clone(),
            reason: format!(
                "{} has {maker}'s tensor names, and only its params.json can say how RoPE's rows are ordered; give that file instead",
                ledger.path.display()
            ),
        }),
    }
}

struct Store<'a> {
    config: &'a ConfigFile,
    ledger: Ledger,
    merger: Option<Merger<'a>>,
    naming: Naming,
    interleaved: bool,
}

impl Store<'_> {
    /// Whether the head is the embedding table. A writer that drops shared tensors may keep either.
    fn tie_embeddings(&mut self) -> Result<bool, Error> {
        let [table, head] = [EMBEDDING, HEAD].map(|name| names::spell(self.naming, name));
        let may_tie =
            self.config.model.tied_embeddings || self.config.dialect != Dialect::Transformers;
        let same = match [&table, &head].map(|name| self.ledger.peek(name).cloned()) {
            // Equal codes may have other scales.
            [Some(table), Some(head)] => !head.holds_codes() && head.has_same_bytes(&table)?,
            [Some(kept), None] | [None, Some(kept)] if may_tie => {
                self.ledger.insert(&table, kept.clone());
                self.ledger.insert(&head, kept);
                true
            }
            _ => false,
        };
        let tied = same && self.merger.as_ref().is_none_or(|it| it.keeps_tie(may_tie));
        if tied {
            self.ledger.mark_used(&head);
        }
        Ok(tied)
    }

    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let model = &self.config.model;
        for (fused, parts) in names::FUSED {
            let Some(index) = parts.iter().position(|part| name.contains(part)) else {
                continue;
            };
            let whole = name.replace(parts[index], fused);
            if self.ledger.peek(&whole).is_none() {
                continue;
            }
            let rows = |part: &&str| match *part {
                "self_attn.q_proj" => model.heads * model.head_dim,
                "self_attn.k_proj" | "self_attn.v_proj" => model.kv_heads * model.head_dim,
                _ => shape[0],
            };
            let start: usize = parts[..index].iter().map(rows).sum();
            let whole_shape = [&[parts.iter().map(rows).sum()], &shape[1..]].concat();
            return Ok(slice_rows(
                self.adapted(&whole, &whole_shape)?,
                start..start + shape[0],
            ));
        }
        self.adapted(name, shape)
    }

    fn adapted(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let Some(merger) = &self.merger else {
            return self.stored(name, shape);
        };
        self.ledger.mark_used(&names::spell(self.naming, name));
        merger.merge(name, shape, || self.stored(name, shape))
    }

    fn stored(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let spelled = names::spell(self.naming, name);
        let constant = match &self.config.prequantized {
            Some(format) => format.read_weight(&self.ledger, &spelled, shape)?,
            None => self.ledger.take_float(&spelled, shape)?,
        };
        let meets_rope = ["q_proj", "k_proj", "q_norm", "k_norm"].map(|it| name.contains(it));
        if self.interleaved && meets_rope.contains(&true) {
            let head_dim = self.config.model.head_dim;
            let evens_then_odds = (0..head_dim).step_by(2).chain((1..head_dim).step_by(2));
            return Ok(reorder_heads(&constant, evens_then_odds.collect()));
        }
        Ok(constant)
    }
}

fn slice_rows(whole: Constant, rows: Range<usize>) -> Constant {
    let shape = [&[rows.len()], &whole.ty().shape[1..]].concat();
    let columns: usize = shape[1..].iter().product();
    Constant::lazy(TensorType::new(Element::F32, shape.clone()), move || {
        let values = &whole.load_real()?[rows.start * columns..rows.end * columns];
        Tensor::from_f32(shape.clone(), values.to_vec())
    })
}
