//! Matches a checkpoint's tensors to the roles that the configuration calls for.

use std::path::Path;

use ptero_exir::{Constant, Element, Tensor, TensorType};
use sha2::{Digest, Sha256};

use super::config::{ConfigFile, Dialect};
use super::format::{StoredTensor, Tensors};
use super::names::{self, Names};
use super::{Error, ModelConfig};

/// A decoder's weights, as `f32` constants that are read from the file at each load.
///
/// Every shape has been checked against the configuration. Query and key rows are in the order of
/// `transformers`, where RoPE pairs element `i` of a head with element `i + head_dim / 2`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The configuration, with `tied_embeddings` as the weights show it.
    pub config: ModelConfig,
    /// `[vocab_size, dim]`.
    pub embedding: Constant,
    /// The layers, first to last.
    pub layers: Vec<Layer>,
    /// `[dim]`.
    pub final_norm: Constant,
    /// `[vocab_size, dim]`. With tied embeddings, a clone of `embedding`.
    pub head: Constant,
    /// 32 hex digits for cache keys, from the configuration, the files' sizes and times, and a
    /// sample of each tensor. Not a checksum: a copy of the files may have another fingerprint.
    pub fingerprint: String,
}

/// The weights of one layer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// `[dim]`.
    pub attention_norm: Constant,
    /// From `dim` to `heads * head_dim`.
    pub query: Linear,
    /// From `dim` to `kv_heads * head_dim`.
    pub key: Linear,
    /// From `dim` to `kv_heads * head_dim`.
    pub value: Linear,
    /// From `heads * head_dim` to `dim`.
    pub output: Linear,
    /// `[head_dim]`, if the model has `qk_norm`.
    pub query_norm: Option<Constant>,
    /// `[head_dim]`, if the model has `qk_norm`.
    pub key_norm: Option<Constant>,
    /// `[dim]`.
    pub mlp_norm: Constant,
    /// From `dim` to `hidden_dim`. SiLU follows this one.
    pub gate: Linear,
    /// From `dim` to `hidden_dim`.
    pub up: Linear,
    /// From `hidden_dim` to `dim`.
    pub down: Linear,
}

/// The weights of a projection.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Constant,
    /// `[outputs]`.
    pub bias: Option<Constant>,
}

impl Checkpoint {
    pub(super) fn assemble(
        config: &ConfigFile,
        path: &Path,
        tensors: Tensors,
    ) -> Result<Self, Error> {
        let fingerprint = fingerprint(config, &tensors)?;
        let mut shelf = Shelf::new(config, path, tensors)?;
        let (embedding, head) = shelf.embedding_and_head()?;
        let model = &config.model;
        let layers = (0..model.layers)
            .map(|index| shelf.layer(index))
            .collect::<Result<_, _>>()?;
        let final_norm = shelf.norm(shelf.names.final_norm, model.dim)?;
        shelf.refuse_leftovers()?;
        Ok(Self {
            config: ModelConfig {
                tied_embeddings: head.is_none(),
                ..model.clone()
            },
            head: head.unwrap_or_else(|| embedding.clone()),
            embedding,
            layers,
            final_norm,
            fingerprint,
        })
    }
}

/// The vocabulary's size, for a configuration that leaves it out.
pub(super) fn embedding_rows(path: &Path, tensors: &Tensors) -> Result<usize, Error> {
    [names::META, names::TRANSFORMERS]
        .iter()
        .find_map(|names| {
            tensors
                .get(&format!("{}.weight", names.embedding))?
                .shape()
                .first()
                .copied()
        })
        .ok_or_else(|| Error::unsupported(path, "a checkpoint with no embedding table"))
}

fn fingerprint(config: &ConfigFile, tensors: &Tensors) -> Result<String, Error> {
    let mut hasher = Sha256::new();
    hasher.update(format!("{:?} {:?}", config.model, config.dialect));
    for tensor in tensors.values() {
        tensor.fingerprint(&mut hasher)?;
    }
    Ok(format!("{:.32x}", hasher.finalize()))
}

/// The tensors that have not been given a role yet.
struct Shelf<'a> {
    config: &'a ConfigFile,
    path: &'a Path,
    tensors: Tensors,
    names: &'static Names,
    interleaved: bool,
}

impl<'a> Shelf<'a> {
    fn new(config: &'a ConfigFile, path: &'a Path, tensors: Tensors) -> Result<Self, Error> {
        let has_meta_names = tensors
            .keys()
            .any(|name| name.starts_with(names::META.embedding));
        let (names, interleaved) = match (has_meta_names, config.dialect) {
            (false, _) => (&names::TRANSFORMERS, false),
            (true, Dialect::Params { interleaved }) => (&names::META, interleaved),
            (true, Dialect::Transformers) => {
                return Err(Error::BadConfig {
                    path: config.path.clone(),
                    reason: format!(
                        "{} has Meta's tensor names, and only its params.json can say how RoPE's rows are ordered; give that file instead",
                        path.display()
                    ),
                });
            }
        };
        Ok(Self {
            config,
            path,
            tensors,
            names,
            interleaved,
        })
    }

    /// The head is `None` where it is the embedding table.
    fn embedding_and_head(&mut self) -> Result<(Constant, Option<Constant>), Error> {
        let model = &self.config.model;
        let shape = [model.vocab_size, model.dim];
        let table = format!("{}.weight", self.names.embedding);
        let head = format!("{}.weight", self.names.head);
        let may_tie = model.tied_embeddings || self.config.dialect != Dialect::Transformers;
        // A writer that drops shared tensors may keep either name.
        for (kept, dropped) in [(&table, &head), (&head, &table)] {
            if may_tie && !self.tensors.contains_key(dropped) && self.tensors.contains_key(kept) {
                return Ok((lazy(self.take(kept, &shape)?), None));
            }
        }
        let (table, head) = (self.take(&table, &shape)?, self.take(&head, &shape)?);
        let own_head = (!head.has_same_bytes(&table)?).then(|| lazy(head));
        Ok((lazy(table), own_head))
    }

    fn layer(&mut self, index: usize) -> Result<Layer, Error> {
        let ModelConfig {
            dim,
            heads,
            kv_heads,
            head_dim,
            hidden_dim,
            qk_norm,
            biases,
            ..
        } = self.config.model;
        let names = self.names;
        let name = |module: &str| format!("{}.{index}.{module}", names.layers);
        let (query_dim, kv_dim) = (heads * head_dim, kv_heads * head_dim);
        let mut head_norm = |module| {
            qk_norm
                .then(|| self.norm(&name(module), head_dim))
                .transpose()
        };
        let mut layer = Layer {
            query_norm: head_norm(names.query_norm)?,
            key_norm: head_norm(names.key_norm)?,
            attention_norm: self.norm(&name(names.attention_norm), dim)?,
            query: self.linear(&name(names.query), [query_dim, dim], biases.qkv)?,
            key: self.linear(&name(names.key), [kv_dim, dim], biases.qkv)?,
            value: self.linear(&name(names.value), [kv_dim, dim], biases.qkv)?,
            output: self.linear(
                &name(names.output),
                [dim, query_dim],
                biases.attention_output,
            )?,
            mlp_norm: self.norm(&name(names.mlp_norm), dim)?,
            gate: self.linear(&name(names.gate), [hidden_dim, dim], biases.mlp)?,
            up: self.linear(&name(names.up), [hidden_dim, dim], biases.mlp)?,
            down: self.linear(&name(names.down), [dim, hidden_dim], biases.mlp)?,
        };
        if self.interleaved {
            let weights = [&mut layer.query.weight, &mut layer.key.weight];
            let vectors = [
                &mut layer.query.bias,
                &mut layer.key.bias,
                &mut layer.query_norm,
                &mut layer.key_norm,
            ];
            for constant in weights.into_iter().chain(vectors.into_iter().flatten()) {
                *constant = split_halves(constant, head_dim);
            }
        }
        Ok(layer)
    }

    fn linear(&mut self, module: &str, shape: [usize; 2], biased: bool) -> Result<Linear, Error> {
        let weight = lazy(self.take(&format!("{module}.weight"), &shape)?);
        let bias = biased.then(|| self.take(&format!("{module}.bias"), &shape[..1]));
        Ok(Linear {
            weight,
            bias: bias.transpose()?.map(lazy),
        })
    }

    fn norm(&mut self, module: &str, width: usize) -> Result<Constant, Error> {
        self.take(&format!("{module}.weight"), &[width]).map(lazy)
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<StoredTensor, Error> {
        let tensor = self
            .tensors
            .remove(name)
            .ok_or_else(|| self.mismatch(format!("has no tensor `{name}`")))?;
        tensor.float_type()?;
        if tensor.shape() != shape {
            return Err(self.mismatch(format!(
                "has `{name}` in the shape {:?}, where the configuration calls for {shape:?}",
                tensor.shape()
            )));
        }
        Ok(tensor)
    }

    fn refuse_leftovers(&self) -> Result<(), Error> {
        let mut unused = self
            .tensors
            .keys()
            .filter(|name| !names::is_derived_buffer(name));
        let Some(first) = unused.next() else {
            return Ok(());
        };
        let others = match unused.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Err(self.mismatch(format!(
            "has the tensor `{first}`{others}, for which the configuration has no place"
        )))
    }

    fn mismatch(&self, reason: String) -> Error {
        Error::Mismatch {
            weights: self.path.into(),
            config: self.config.path.clone(),
            reason,
        }
    }
}

fn lazy(tensor: StoredTensor) -> Constant {
    Constant::lazy(TensorType::new(Element::F32, tensor.shape()), move || {
        let values = tensor.read().map_err(ptero_exir::Error::external)?;
        Tensor::from_f32(tensor.shape(), values)
    })
}

/// Within each head, moves the even rows to the first half and the odd rows to the second.
fn split_halves(interleaved: &Constant, head_dim: usize) -> Constant {
    let columns = interleaved.ty().shape.get(1).copied().unwrap_or(1);
    interleaved.map(move |values| {
        for head in values.chunks_exact_mut(head_dim * columns) {
            for (from, row) in head.to_vec().chunks_exact(columns).enumerate() {
                let to = from / 2 + from % 2 * (head_dim / 2);
                head[to * columns..][..columns].copy_from_slice(row);
            }
        }
        Ok(())
    })
}
