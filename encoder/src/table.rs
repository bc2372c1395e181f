//! A table of embeddings whose columns all span the same range.
//!
//! A few of BERT's columns are many times wider than the others. One 8-bit encoding for the table as
//! it is would lose about 3% of each row, and this way it loses about 1%.

use std::sync::{Arc, OnceLock};

use ptero_exir::{Constant, Element, Error, Tensor, TensorType};

/// The table is `unit * half_spans + centres`.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    /// From -1 to 1 in each column.
    pub unit: Constant,
    pub half_spans: Constant,
    pub centres: Constant,
}

#[derive(Clone, Copy)]
struct Column {
    centre: f32,
    half_span: f32,
}

impl Table {
    /// `stored` has the shape `[rows, dim]`. It is not read here.
    pub fn of(stored: &Constant) -> Self {
        let dim = stored.ty().shape[1];
        let known: Arc<OnceLock<Vec<Column>>> = Arc::default();
        let by_column = |value: fn(&Column) -> f32| {
            let stored = stored.clone();
            let known = known.clone();
            Constant::lazy(TensorType::new(Element::F32, [dim]), move || {
                let columns = match known.get() {
                    Some(columns) => columns,
                    None => {
                        let values = stored.load_real()?;
                        known.get_or_init(|| columns(&values, dim))
                    }
                };
                Tensor::from_f32([dim], columns.iter().map(value).collect())
            })
        };
        let half_spans = by_column(|it| it.half_span);
        let centres = by_column(|it| it.centre);
        let unit = stored.map(move |values| {
            let columns = known.get_or_init(|| columns(values, dim));
            for row in values.chunks_exact_mut(dim) {
                for (value, column) in row.iter_mut().zip(columns) {
                    *value = (*value - column.centre) / column.half_span;
                }
            }
            Ok::<_, Error>(())
        });
        Self {
            unit,
            half_spans,
            centres,
        }
    }
}

fn columns(values: &[f32], dim: usize) -> Vec<Column> {
    let mut lows = vec![f32::INFINITY; dim];
    let mut highs = vec![f32::NEG_INFINITY; dim];
    for row in values.chunks_exact(dim) {
        for ((low, high), &value) in lows.iter_mut().zip(&mut highs).zip(row) {
            *low = low.min(value);
            *high = high.max(value);
        }
    }
    let column = |(low, high): (f32, f32)| Column {
        centre: low.midpoint(high),
        half_span: ((high - low) / 2.0).max(f32::MIN_POSITIVE),
    };
    lows.into_iter().zip(highs).map(column).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_give_the_table_back_even_with_a_constant_column() {
        let values = vec![9.0, 0.5, 3.0, -1.0, 0.25, 3.0, 4.0, 0.0, 3.0];
        let table = Table::of(&Constant::new(
            Tensor::from_f32([3, 3], values.clone()).unwrap(),
        ));
        let parts = [&table.centres, &table.half_spans, &table.unit];
        let [centres, half_spans, unit] = parts.map(|it| it.load_real().unwrap());
        assert_eq!(unit, [1.0, 1.0, 0.0, -1.0, 0.0, 0.0, 0.0, -1.0, 0.0]);
        let joined = (0..9).map(|at| unit[at] * half_spans[at % 3] + centres[at % 3]);
        assert_eq!(Vec::from_iter(joined), values);
    }
}
