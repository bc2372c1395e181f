//! The tensors of a checkpoint or an adapter, and which of them have found a place in the model.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ptero_exir::{Constant, Element, Tensor, TensorType};
use ptero_weights::{StoredTensor, Tensors};
use sha2::{Digest, Sha256};

use crate::{Error, names};

/// Tensors are looked up by their [bare](names::bare) names.
pub(crate) struct TensorIndex {
    pub path: PathBuf,
    /// The configuration that the tensors must fit.
    config: PathBuf,
    tensors: Tensors,
    bare: fn(&str) -> String,
    used: RefCell<BTreeSet<String>>,
}

impl TensorIndex {
    pub fn new(path: &Path, config: &Path, stored: &Tensors) -> Result<Self, Error> {
        Self::with_names(path, config, stored, names::bare)
    }

    /// For a model that is no decoder, whose names `bare` strips.
    pub fn with_names(
        path: &Path,
        config: &Path,
        stored: &Tensors,
        bare: fn(&str) -> String,
    ) -> Result<Self, Error> {
        let mut tensors = Tensors::new();
        for (name, tensor) in stored {
            if let Some(other) = tensors.insert(bare(name), tensor.clone()) {
                let other = other.name();
                let feature = format!("two models in one file (`{other}` and `{name}`)");
                return Err(Error::unsupported(path, feature));
            }
        }
        Ok(Self {
            path: path.into(),
            config: config.into(),
            tensors,
            bare,
            used: RefCell::default(),
        })
    }

    /// Looks at a tensor without giving it a place.
    pub fn peek(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(&(self.bare)(name))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Whether any tensor belongs to `module`.
    pub fn has_module(&self, module: &str) -> bool {
        let prefix = (self.bare)(module) + ".";
        self.tensors.keys().any(|name| name.starts_with(&prefix))
    }

    pub fn insert(&mut self, name: &str, tensor: StoredTensor) {
        self.tensors.insert((self.bare)(name), tensor);
    }

    pub fn mark_used(&self, name: &str) {
        self.used.borrow_mut().insert((self.bare)(name));
    }

    pub fn mark_module_used(&self, module: &str) {
        let prefix = names::bare(module) + ".";
        let own = self.names().filter(|name| name.starts_with(&prefix));
        own.for_each(|name| self.mark_used(name));
    }

    pub fn take(&self, name: &str) -> Result<&StoredTensor, Error> {
        self.mark_used(name);
        self.peek(name)
            .ok_or_else(|| self.mismatch(format!("has no tensor `{name}`")))
    }

    pub fn take_float(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        let tensor = self.take(name)?;
        tensor.require_float()?;
        self.require_shape(tensor, shape)?;
        Ok(lazy(tensor))
    }

    pub fn require_shape(&self, tensor: &StoredTensor, shape: &[usize]) -> Result<(), Error> {
        if tensor.shape() == shape {
            return Ok(());
        }
        Err(self.mismatch(format!(
            "has `{}` in the shape {:?}, where the configuration calls for {shape:?}",
            tensor.name(),
            tensor.shape()
        )))
    }

    /// Every tensor must have been used, but for those of an image encoder if the model has one.
    pub fn refuse_leftovers(&self, has_vision: bool) -> Result<(), Error> {
        self.refuse_unused(|name| {
            names::is_derived_buffer(name)
                || names::is_draft_head(name)
                || has_vision && names::is_vision(name)
        })
    }

    /// Every tensor must have been used, unless its bare name `is_spare`.
    pub fn refuse_unused(&self, is_spare: impl Fn(&str) -> bool) -> Result<(), Error> {
        let used = self.used.borrow();
        let mut unused = self
            .tensors
            .iter()
            .filter(|(name, _)| !used.contains(*name) && !is_spare(name));
        let Some((_, first)) = unused.next() else {
            return Ok(());
        };
        let others = match unused.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Err(self.mismatch(format!(
            "has the tensor `{}`{others}, for which the configuration has no place",
            first.name()
        )))
    }

    pub fn fingerprint(&self, hasher: &mut Sha256) -> Result<(), Error> {
        for tensor in self.tensors.values() {
            hasher.update(tensor.fingerprint()?);
        }
        Ok(())
    }

    pub fn mismatch(&self, reason: String) -> Error {
        Error::Mismatch {
            weights: self.path.clone(),
            config: self.config.clone(),
            reason,
        }
    }
}

/// A constant that reads the tensor from its file at each load.
pub(crate) fn lazy(tensor: &StoredTensor) -> Constant {
    let tensor = tensor.clone();
    Constant::lazy(TensorType::new(Element::F32, tensor.shape()), move || {
        let values = tensor.read().map_err(ptero_exir::Error::external)?;
        Tensor::from_f32(tensor.shape(), values)
    })
}
