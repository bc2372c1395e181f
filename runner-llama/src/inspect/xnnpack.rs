//! What a program's XNNPACK delegates hold, taken together. A language model has hundreds.

use std::collections::{BTreeMap, BTreeSet};

use ptero_runtime::Program;
use serde::Serialize;

use super::data::describe_xnnpack;
use super::delegates;

/// The XNNPACK delegates of a file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct XnnpackInfo {
    /// How many weights the linear layers have in each format, such as `int4 in groups of 32`.
    pub weights: BTreeMap<String, u64>,
    /// The nodes and types that they need and ptero lacks.
    pub missing_operators: BTreeSet<String>,
}

impl XnnpackInfo {
    /// `None` if there are no such delegates. Those that cannot be read go to `problems`.
    pub(super) fn of(program: &Program, problems: &mut BTreeSet<String>) -> Option<Self> {
        let mut found: Option<Self> = None;
        for described in delegates(program).filter_map(|it| describe_xnnpack(program, it)) {
            let info = found.get_or_insert_default();
            let Ok(description) = described.map_err(|error| problems.insert(error.to_string()))
            else {
                continue;
            };
            info.missing_operators.extend(description.missing_operators);
            for (format, count) in description.weights {
                let total = info.weights.entry(format.to_string()).or_default();
                *total = total.saturating_add(count);
            }
        }
        found
    }
}
