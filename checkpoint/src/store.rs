//! Finds each tensor that the decoder asks for in a checkpoint's files, whatever they call it and
//! however they lay it out.

use std::fmt;
use std::path::Path;

use ptero_exir::Constant;
use ptero_problem::problem;
use ptero_weights::Tensors;
use sha2::{Digest, Sha256};

use crate::adapter::{Adapter, Merger};
use crate::config::{ConfigFile, Dialect};
use crate::names::{self, EMBEDDING, HEAD, Naming};
use crate::tensor_index::TensorIndex;
use crate::weights::{select_rows, slice_rows};
use crate::{Error, Family, ModelConfig, PerLayerEmbedding, per_layer, reorder_heads};

/// The size of the vocabulary, if `tensors` has an embedding table.
pub(crate) fn embedding_rows(tensors: &Tensors) -> Option<usize> {
    let known = [names::META, &[]].map(|naming| names::bare(&names::spell(naming, EMBEDDING)));
    let (_, table) = tensors
        .iter()
        .find(|(name, _)| known.contains(&names::bare(name)))?;
    table.shape().first().copied()
}

/// Whether the head may be the embedding table. Only a `config.json` says.
fn may_tie(config: &ConfigFile) -> bool {
    config.model.tied_embeddings || config.dialect != Dialect::Transformers
}

/// The naming, and whether the two rows of each of RoPE's pairs lie side by side.
fn layout(config: &ConfigFile, tensors: &TensorIndex) -> Result<(Naming, bool), Error> {
    let first_query = "model.layers.0.self_attn.q_proj.weight";
    let uses = |naming| tensors.peek(&names::spell(naming, first_query)).is_some();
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
        _ => Err(Error::bad_config(
            &config.path,
            problem!(
                tensors.path.display(),
                " has {maker}'s tensor names, and only its params.json can say how RoPE's rows are ordered";
                "give that file instead"
            ),
        )),
    }
}

/// A checkpoint's tensors, by the names of `transformers`.
///
/// Query and key rows are in the order of `transformers` too, where RoPE pairs element `i` of a head
/// with element `i + head_dim / 2`. Fused projections are split, and an adapter is merged.
/// Each layer has its own part of `embed_tokens_per_layer` and `per_layer_model_projection`.
pub struct WeightStore {
    config: ConfigFile,
    tensors: TensorIndex,
    merger: Option<Merger>,
    naming: Naming,
    interleaved: bool,
}

impl fmt::Debug for WeightStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightStore")
            .field("path", &self.tensors.path)
            .finish_non_exhaustive()
    }
}

impl WeightStore {
    pub(crate) fn new(
        config: &ConfigFile,
        path: &Path,
        tensors: &Tensors,
        adapter: Option<&Adapter>,
    ) -> Result<Self, Error> {
        let tensors = TensorIndex::new(path, &config.path, tensors)?;
        let (naming, interleaved) = layout(config, &tensors)?;
        let mut store = Self {
            config: config.clone(),
            tensors,
            merger: adapter.map(|it| it.merger(may_tie(config))).transpose()?,
            naming,
            interleaved,
        };
        store.config.model.tied_embeddings = store.tie_embeddings()?;
        store.skip_unread_caches();
        Ok(store)
    }

    /// The configuration, with `tied_embeddings` as the weights show it.
    pub fn config(&self) -> &ModelConfig {
        &self.config.model
    }

    /// Refuses a checkpoint with tensors that nobody has asked for, since the model would compute
    /// something else without them. Call it when the whole model is built.
    pub fn refuse_unused(&self) -> Result<(), Error> {
        self.indexes()
            .try_for_each(|tensors| tensors.refuse_leftovers(self.config.has_vision))
    }

    /// 32 hex digits for cache keys, from the configuration, the files' sizes and times, and a
    /// sample of each tensor. It is no checksum: a copy of the files may have another fingerprint.
    pub fn fingerprint(&self) -> Result<String, Error> {
        let config = &self.config;
        let adapter = self.merger.as_ref().map(|it| &it.settings);
        let settings = (&config.model, config.dialect, config.prequantized, adapter);
        let mut hasher = Sha256::new_with_prefix(format!("{settings:?}"));
        for tensors in self.indexes() {
            tensors.fingerprint(&mut hasher)?;
        }
        Ok(format!("{:.32x}", hasher.finalize()))
    }

    /// Whether the weights seem to include the adapter already.
    ///
    /// The projection of the weights onto the adapter's change is near 1 if they do. If they do not,
    /// it is near 0, within the noise that a change in a random direction would show.
    pub(crate) fn includes_adapter(&self) -> Result<bool, Error> {
        const MODULES: usize = 32;
        const DEVIATIONS: f64 = 5.0;
        let dot = |a: &[f32], b: &[f32]| -> f64 {
            a.iter().zip(b).map(|(&a, &b)| f64::from(a * b)).sum()
        };
        let mut along = 0.0;
        let mut squared_length = 0.0;
        let mut variance = 0.0;
        for name in self
            .merger
            .iter()
            .flat_map(Merger::adapted_projections)
            .take(MODULES)
        {
            let Some(stored) = self.tensors.peek(&names::spell(self.naming, &name)) else {
                continue;
            };
            let before = self.stored(&name, stored.shape())?.load_real();
            let after = self.adapted(&name, stored.shape())?.load_real();
            // A weight that cannot be read is reported when the model needs it.
            let (Ok(before), Ok(mut change)) = (before, after) else {
                continue;
            };
            change
                .iter_mut()
                .zip(&before)
                .for_each(|(it, old)| *it -= old);
            let own = dot(&change, &change);
            along += dot(&before, &change);
            squared_length += own;
            variance += own * dot(&before, &before) / before.len() as f64;
        }
        Ok(along > squared_length / 2.0 && along > DEVIATIONS * variance.sqrt())
    }

    fn indexes(&self) -> impl Iterator<Item = &TensorIndex> {
        let adapter = self.merger.as_ref().map(|it| &it.tensors);
        [&self.tensors].into_iter().chain(adapter)
    }

    /// Whether the head is the embedding table. A writer that drops shared tensors may keep either.
    fn tie_embeddings(&mut self) -> Result<bool, Error> {
        let [table, head] = [EMBEDDING, HEAD].map(|name| names::spell(self.naming, name));
        let same = match [&table, &head].map(|name| self.tensors.peek(name).cloned()) {
            // Equal codes may have other scales.
            [Some(table), Some(head)] => !head.holds_codes() && head.has_same_bytes(&table)?,
            [Some(kept), None] | [None, Some(kept)] if may_tie(&self.config) => {
                self.tensors.insert(&table, kept.clone());
                self.tensors.insert(&head, kept);
                true
            }
            _ => false,
        };
        let tied = same && self.merger.as_ref().is_none_or(|it| it.keeps_tie());
        if tied {
            self.tensors.mark_used(&head);
        }
        Ok(tied)
    }

    /// A layer that reads another's cache may still have weights for one, which nothing reads.
    fn skip_unread_caches(&self) {
        let layers = self.config.model.layers.iter().enumerate();
        for (index, _) in layers.filter(|(_, layer)| layer.cache_of.is_some()) {
            for module in ["k_proj", "v_proj", "k_norm"] {
                let module = format!("model.layers.{index}.self_attn.{module}");
                self.indexes().for_each(|it| it.mark_module_used(&module));
            }
        }
    }

    /// One layer's part of a tensor that holds [those of all layers](per_layer), if `name` is one.
    fn per_layer_part(&self, name: &str, shape: &[usize]) -> Result<Option<Constant>, Error> {
        let model = &self.config.model;
        let Some(PerLayerEmbedding { dim, rows }) = model.per_layer_embedding else {
            return Ok(None);
        };
        let all = model.layers.len() * dim;
        let part = |module| per_layer::layer_of(name, module).map(|it| it * dim..(it + 1) * dim);
        let whole = |module| format!("model.{module}.weight");
        if let Some(part) = part(per_layer::PROJECTIONS) {
            let projections = self.adapted(&whole(per_layer::PROJECTIONS), &[all, model.dim])?;
            return Ok(Some(slice_rows(projections, part)));
        }
        let Some(part) = part(per_layer::TABLES) else {
            return Ok(None);
        };
        let tables = self.tensors.take(&whole(per_layer::TABLES))?;
        tables.require_float()?;
        self.tensors.require_shape(tables, &[rows, all])?;
        Ok(Some(per_layer::table(tables, shape[0], part)))
    }

    /// The tensor `name`, which must have this shape. Its values are read at each load, as `f32`.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let model = &self.config.model;
        if model.family == Family::Lfm2 {
            return self.adapted(&names::spell(names::LFM2, name), shape);
        }
        if let Some(half) = self.query_or_gate(name, shape)? {
            return Ok(half);
        }
        if let Some(part) = self.per_layer_part(name, shape)? {
            return Ok(part);
        }
        for (fused, parts) in names::FUSED {
            let Some(index) = parts.iter().position(|part| name.contains(part)) else {
                continue;
            };
            let whole = name.replace(parts[index], fused);
            if self.tensors.peek(&whole).is_none() {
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

    /// With a gate on attention, `q_proj` holds each head's query and then that head's `gate_proj`.
    fn query_or_gate(&self, name: &str, shape: &[usize]) -> Result<Option<Constant>, Error> {
        const HALVES: [&str; 2] = ["self_attn.q_proj", "self_attn.gate_proj"];
        let model = &self.config.model;
        let half = HALVES.iter().position(|module| name.contains(module));
        let Some(half) = half.filter(|_| model.attention_gate) else {
            return Ok(None);
        };
        let whole_shape = [&[2 * shape[0]], &shape[1..]].concat();
        let whole = self.adapted(&name.replace(HALVES[half], HALVES[0]), &whole_shape)?;
        let rows = (0..whole_shape[0]).filter(|row| row / model.head_dim % 2 == half);
        Ok(Some(select_rows(whole, rows.collect())))
    }

    fn adapted(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let Some(merger) = &self.merger else {
            return self.stored(name, shape);
        };
        let spelled = names::spell(self.naming, name);
        self.tensors.mark_used(&spelled);
        let rows = self
            .tensors
            .peek(&spelled)
            .and_then(|it| it.shape().first().copied());
        merger.merge(name, shape, rows, |shape| self.stored(name, shape))
    }

    fn stored(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let spelled = names::spell(self.naming, name);
        let constant = match &self.config.prequantized {
            Some(format) => format.read_weight(&self.tensors, &spelled, shape)?,
            None => self.tensors.take_float(&spelled, shape)?,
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
