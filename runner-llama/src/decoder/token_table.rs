//! The embeddings of tokens, for a decoder that takes no ids. ExecuTorch's multimodal models keep
//! them in a program of their own.

use ptero_runtime::{Backend, LoadOptions, Method, MethodMeta, OwnedTensor, Program};

use super::signature::MAX_CONTEXT;
use crate::Error;
use crate::module::convert;

/// The method for one token, and the one for a prompt, which only a hybrid export has.
pub(crate) const METHODS: [&str; 2] = ["tok_embedding_kv_forward", "tok_embedding_prefill_forward"];

#[derive(Debug)]
pub(crate) struct TokenTable {
    /// Each with the number of tokens that it takes, the narrowest first.
    methods: Vec<(usize, Method)>,
}

impl TokenTable {
    /// Loads the methods, which must give rows of `row_len` values.
    pub fn load(
        program: &Program,
        row_len: usize,
        backends: &[&dyn Backend],
        options: &LoadOptions,
    ) -> Result<Self, Error> {
        let count = 1 + usize::from(program.method(METHODS[1]).is_some());
        let mut methods = Vec::new();
        for name in &METHODS[..count] {
            let meta = MethodMeta::new(program, name)?;
            let tokens = meta.inputs.first().and_then(|it| it.shape.last());
            let width = tokens.map_or(1, |&it| it.clamp(1, MAX_CONTEXT));
            convert::check_shapes(&meta, &[1, width], &[1, width, row_len])?;
            methods.push((width, Method::load_with(program, name, backends, options)?));
        }
        Ok(Self { methods })
    }

    /// The row of each token, and then perhaps some of padding.
    pub(super) fn rows(&mut self, ids: &[u32]) -> Result<Vec<f32>, Error> {
        let index = if ids.len() > 1 {
            self.methods.len() - 1
        } else {
            0
        };
        let (width, method) = &mut self.methods[index];
        let mut rows = Vec::new();
        for chunk in ids.chunks(*width) {
            let mut padded: Vec<i64> = chunk.iter().map(|&id| id.into()).collect();
            padded.resize(*width, 0);
            let ids = OwnedTensor::new([1, *width], &padded)?;
            rows.extend(convert::run_to_floats(method, &ids)?);
        }
        Ok(rows)
    }
}
