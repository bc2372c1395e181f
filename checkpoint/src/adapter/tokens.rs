//! PEFT's trainable tokens: single rows of the embedding table or the head that an adapter replaces.

use std::collections::{BTreeMap, BTreeSet};

use ptero_exir::{Constant, Element, Tensor, TensorType};
use ptero_problem::problem;
use serde_json::Value;

use super::Merger;
use crate::Error;
use crate::json::JsonObject;
use crate::names::{EMBEDDING, HEAD};

pub(super) const KEY: &str = "trainable_token_indices";
/// In spite of its name, this tensor holds the rows themselves.
const ROWS: &str = "trainable_tokens_delta";

/// The ids of the trained tokens, for [`EMBEDDING`] and for [`HEAD`].
#[derive(Clone, Debug, Default)]
pub(super) struct TrainableTokens(BTreeMap<&'static str, Vec<u32>>);

impl TrainableTokens {
    pub fn read(json: &JsonObject) -> Result<Self, Error> {
        let listed: BTreeMap<String, Vec<u32>> = match json.value(KEY) {
            Some(Value::Array(_)) => [("embed_tokens".into(), json.require(KEY)?)].into(),
            _ => json.get(KEY)?.unwrap_or_default(),
        };
        let mut tokens = BTreeMap::new();
        for (module, ids) in listed.into_iter().filter(|(_, ids)| !ids.is_empty()) {
            let name = match module.rsplit('.').next() {
                Some("embed_tokens") => EMBEDDING,
                Some("lm_head") => HEAD,
                _ => return Err(json.unsupported(format!("`{KEY}` for the module `{module}`"))),
            };
            tokens.insert(name, ids);
        }
        Ok(Self(tokens))
    }

    pub fn of(&self, name: &str) -> Option<&[u32]> {
        self.0.get(name).map(Vec::as_slice)
    }

    /// One more than the highest id.
    pub fn end(&self) -> usize {
        let highest = self.0.values().flatten().max();
        highest.map_or(0, |&id| (id as usize).saturating_add(1))
    }
}

pub(super) struct TrainedRows {
    ids: Vec<u32>,
    rows: Constant,
}

impl TrainedRows {
    pub fn write_into(self, table: &Constant) -> Constant {
        let columns = table.ty().shape[1];
        table.map(move |values| {
            for (&id, row) in self.ids.iter().zip(self.rows.load_real()?.chunks(columns)) {
                values[id as usize * columns..][..columns].copy_from_slice(row);
            }
            Ok(())
        })
    }
}

impl Merger {
    /// The rows that the adapter has for the tensor `name`. A tied head shares those of the table.
    pub(super) fn trained_rows(
        &self,
        name: &str,
        shape: &[usize],
    ) -> Result<Option<TrainedRows>, Error> {
        let tokens = &self.settings.tokens;
        let shared = (name == HEAD && self.shares_weight).then_some(EMBEDDING);
        let sources = || [name].into_iter().chain(shared);
        let (Some(ids), &[rows, columns]) = (sources().find_map(|it| tokens.of(it)), shape) else {
            return Ok(None);
        };
        if let Some(id) = ids.iter().find(|&&id| id as usize >= rows) {
            let reason = format!("has {rows} tokens, and `{KEY}` lists the token {id}");
            return Err(self.tensors.mismatch(reason));
        }
        let mut stored = sources().map(|it| it.replace("weight", ROWS));
        let stored = stored.find(|it| self.tensors.peek(it).is_some());
        let stored = stored.ok_or_else(|| {
            self.tensors
                .mismatch(format!("has no `{ROWS}`, which `{KEY}` calls for"))
        })?;
        Ok(Some(TrainedRows {
            rows: self.tensors.take_float(&stored, &[ids.len(), columns])?,
            ids: ids.into(),
        }))
    }

    /// The base's table with `rows` rows, of which each new one is to be written by `trained`.
    pub(super) fn resize(
        &self,
        name: &str,
        table: &Constant,
        rows: usize,
        trained: &TrainedRows,
    ) -> Result<Constant, Error> {
        let ids: BTreeSet<_> = trained.ids.iter().map(|&id| id as usize).collect();
        if let Some(id) = (table.ty().shape[0]..rows).find(|id| !ids.contains(id)) {
            return Err(Error::bad_config(
                &self.tensors.path,
                problem!(
                    "it has no row of `{name}` for the new token {id}";
                    "save it again with `save_embedding_layers=True`"
                ),
            ));
        }
        let shape = vec![rows, table.ty().shape[1]];
        let table = table.clone();
        Ok(Constant::lazy(
            TensorType::new(Element::F32, shape.clone()),
            move || {
                let mut values = table.load_real()?;
                values.resize(shape.iter().product(), 0.0);
                Tensor::from_f32(shape.clone(), values)
            },
        ))
    }
}
