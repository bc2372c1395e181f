//! Gemma 4 stores the embedding tables of all layers side by side, and their projections one below
//! the other. The decoder asks for each layer's own, so that the whole table is never in memory.

use std::ops::Range;

use ptero_exir::{Constant, Element, Tensor, TensorType};
use ptero_weights::StoredTensor;

/// The module of all tables. Inside a layer, it names that layer's table.
pub(crate) const TABLES: &str = "embed_tokens_per_layer";
/// The same for the projections of the token's embedding.
pub(crate) const PROJECTIONS: &str = "per_layer_model_projection";

/// The layer whose part of `module` the tensor `name` is, if it is one.
pub(crate) fn layer_of(name: &str, module: &str) -> Option<usize> {
    let (layer, rest) = name.strip_prefix("model.layers.")?.split_once('.')?;
    let is_part = rest.strip_suffix(".weight") == Some(module);
    layer.parse().ok().filter(|_| is_part)
}

/// These `columns` of the first `rows` of `tables`. A gather reads only the rows that it picks.
pub(crate) fn table(tables: &StoredTensor, rows: usize, columns: Range<usize>) -> Constant {
    let width = columns.len();
    let tables = tables.clone();
    let read_rows = move |picked: &[usize]| {
        let values = tables.read_rows(picked, columns.clone());
        values.map_err(ptero_exir::Error::external)
    };
    let read_some = read_rows.clone();
    let read_all = move || Tensor::from_f32([rows, width], read_rows(&Vec::from_iter(0..rows))?);
    let ty = TensorType::new(Element::F32, [rows, width]);
    Constant::lazy(ty, read_all).with_row_reader(read_some)
}
