//! Finds each tensor that the decoder asks for in a checkpoint's files, whatever they call it and
//! however they lay it out.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use ptero_exir::Constant;
use sha2::{Digest, Sha256};

use super::config::{ConfigFile, Dialect};
use super::format::{StoredTensor, Tensors};
use super::names::{self, Naming};
use super::{Checkpoint, Error, ModelConfig, Weights};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Checks every name and shape against the configuration, and reads no weight.
pub(super) fn open(config: &ConfigFile, path: &Path, files: Tensors) -> Result<Checkpoint, Error> {
    let mut hasher = Sha256::new();
    hasher.update(format!("{:?} {:?}", config.model, config.dialect));
    for tensor in files.values() {
        tensor.fingerprint(&mut hasher)?;
    }
    let mut store = Store::new(config, path, files)?;
    let model = ModelConfig {
        tied_embeddings: store.tie_embeddings()?,
        ..config.model.clone()
    };
    let mut checkpoint = Checkpoint::load(model, &Weights::new(&|name, it| store.get(name, it)))?;
    store.refuse_leftovers()?;
    checkpoint.fingerprint = format!("{:.32x}", hasher.finalize());
    Ok(checkpoint)
}

/// The vocabulary's size, for a configuration that leaves it out.
pub(super) fn embedding_rows(path: &Path, tensors: &Tensors) -> Result<usize, Error> {
    let table = [&names::spell(names::META, EMBEDDING), EMBEDDING].map(|name| tensors.get(name));
    let rows = table.iter().find_map(|it| (*it)?.shape().first().copied());
    rows.ok_or_else(|| Error::unsupported(path, "a checkpoint with no embedding table"))
}

struct Store<'a> {
    config: &'a ConfigFile,
    path: &'a Path,
    tensors: Tensors,
    used: RefCell<BTreeSet<String>>,
    naming: Naming,
    /// Whether the two rows of each of RoPE's pairs lie side by side.
    interleaved: bool,
}

impl<'a> Store<'a> {
    fn new(config: &'a ConfigFile, path: &'a Path, tensors: Tensors) -> Result<Self, Error> {
        let has_meta_names = tensors.contains_key(&names::spell(names::META, EMBEDDING));
        let (naming, interleaved): (Naming, _) = match (has_meta_names, config.dialect) {
            (false, _) => (&[], false),
            (true, Dialect::Params { interleaved }) => (names::META, interleaved),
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
            used: RefCell::default(),
            naming,
            interleaved,
        })
    }

    /// Whether the head is the embedding table. A writer that drops shared tensors may keep either.
    fn tie_embeddings(&mut self) -> Result<bool, Error> {
        let both = [EMBEDDING, HEAD].map(|name| names::spell(self.naming, name));
        let may_tie =
            self.config.model.tied_embeddings || self.config.dialect != Dialect::Transformers;
        match both.each_ref().map(|name| self.tensors.get(name).cloned()) {
            [Some(table), Some(head)] => head.has_same_bytes(&table),
            [Some(kept), None] | [None, Some(kept)] if may_tie => {
                self.tensors.extend(both.map(|name| (name, kept.clone())));
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let constant = self.take(name, shape)?.lazy();
        let meets_rope = ["q_proj", "k_proj", "q_norm", "k_norm"].map(|it| name.contains(it));
        if self.interleaved && meets_rope.contains(&true) {
            let head_dim = self.config.model.head_dim;
            let evens_then_odds = (0..head_dim).step_by(2).chain((1..head_dim).step_by(2));
            return Ok(reorder_heads(&constant, evens_then_odds.collect()));
        }
        Ok(constant)
    }

    fn take(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor, Error> {
        let name = names::spell(self.naming, name);
        let missing = || self.mismatch(format!("has no tensor `{name}`"));
        let tensor = self.tensors.get(&name).ok_or_else(missing)?;
        tensor.float_type()?;
        if tensor.shape() != shape {
            return Err(self.mismatch(format!(
                "has `{name}` in the shape {:?}, where the configuration calls for {shape:?}",
                tensor.shape()
            )));
        }
        self.used.borrow_mut().insert(name);
        Ok(tensor)
    }

    fn refuse_leftovers(&self) -> Result<(), Error> {
        let used = self.used.borrow();
        let is_left = |name: &&String| !used.contains(*name) && !names::is_derived_buffer(name);
        let mut unused = self.tensors.keys().filter(is_left);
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

/// Gives row `i` of each head the values of its row `order[i]`.
fn reorder_heads(constant: &Constant, order: Vec<usize>) -> Constant {
    let columns = constant.ty().shape.get(1).copied().unwrap_or(1);
    constant.map(move |values| {
        for head in values.chunks_exact_mut(order.len() * columns) {
            let rows = order.iter().map(|row| &head[row * columns..][..columns]);
            head.copy_from_slice(&rows.collect::<Vec<_>>().concat());
        }
        Ok(())
    })
}
