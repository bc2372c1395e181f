//! The table of ATen operators. Each file has the rows of one family.

mod activations;
mod arithmetic;
mod convolution;
mod creation;
mod indexing;
mod movement;
mod norms;
mod pooling;
mod products;
mod recurrent;
mod reductions;
mod resizing;
mod views;

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::emit::{Emitter, Tensor};
use crate::error::Result;
use crate::import::call::Call;
pub use views::View;

/// How an operator is imported, in all its overloads.
#[derive(Clone, Copy)]
pub enum Rule {
    /// It gives a new tensor. Any further results are not computed.
    One(fn(&mut Emitter, &Call) -> Result<Tensor>),
    Several(fn(&mut Emitter, &Call) -> Result<Vec<Tensor>>),
    /// It gives its operand itself if the type and the strides stay.
    Convert(fn(&mut Emitter, &Call) -> Result<Tensor>),
    /// It gives its operand in the shape of the result, as a view if the strides allow.
    Reshape,
    /// Each result is a view of the operand, which these steps lead to.
    View(fn(&Call) -> Result<Vec<Vec<View>>>),
}

/// The names of an operator, with spaces between them, and their rule.
type Row = (&'static str, Rule);

const TABLE: [&[Row]; 13] = [
    activations::ROWS,
    arithmetic::ROWS,
    convolution::ROWS,
    creation::ROWS,
    indexing::ROWS,
    movement::ROWS,
    norms::ROWS,
    pooling::ROWS,
    products::ROWS,
    recurrent::ROWS,
    reductions::ROWS,
    resizing::ROWS,
    views::ROWS,
];

/// A row of the table, as one node uses it.
#[derive(Clone, Copy)]
pub struct Operator {
    pub name: &'static str,
    pub rule: Rule,
    pub is_in_place: bool,
    /// Whether it copies what would be a view.
    pub is_copy: bool,
}

fn rules() -> impl Iterator<Item = (&'static str, Rule)> {
    let rows = TABLE.into_iter().flatten();
    rows.flat_map(|&(names, rule)| names.split(' ').map(move |name| (name, rule)))
}

/// The names of the ATen operators that can be imported. Their forms that end in `_` or `_copy`
/// can too.
pub fn operator_names() -> impl Iterator<Item = &'static str> {
    rules().map(|(name, _)| name)
}

pub fn find(name: &str) -> Option<Operator> {
    static RULES: LazyLock<HashMap<&str, Rule>> = LazyLock::new(|| rules().collect());
    let row = |stem: Option<&str>, is_in_place, is_copy| {
        let (&name, &rule) = RULES.get_key_value(stem?)?;
        Some(Operator {
            name,
            rule,
            is_in_place,
            is_copy,
        })
    };
    // Such as `__iand__`.
    let augmented = name.strip_prefix("__i").map(|rest| format!("__{rest}"));
    let always_copies = matches!(name, "clone" | "_to_copy");
    let is_view = |it: &Operator| !matches!(it.rule, Rule::One(_) | Rule::Several(_));
    row(Some(name), false, always_copies)
        .or(row(name.strip_suffix('_'), true, false))
        .or(row(augmented.as_deref(), true, false))
        .or(row(name.strip_suffix("_copy"), false, true).filter(is_view))
}
