//! Finds the nodes in which a huge number can only be a mask.

use std::collections::HashMap;

use crate::archive::schema::Graph;
use crate::emit::Masking;
use crate::operators::{self, Rule};

/// The operators with which models build a mask, and apply it.
const STEPS: [&str; 14] = [
    "add",
    "sub",
    "rsub",
    "mul",
    "where",
    "masked_fill",
    "index_put",
    "max",
    "maximum",
    "cat",
    "repeat",
    "copy",
    "pad",
    "constant_pad_nd",
];

/// What each node's result goes into, through nothing but such steps.
pub fn of_nodes(graph: &Graph) -> Vec<Masking> {
    let mut readers: HashMap<&str, Masking> = HashMap::new();
    let mut found = vec![Masking::None; graph.nodes.len()];
    for (node, own) in graph.nodes.iter().zip(&mut found).rev() {
        let Some(operator) = node.aten_name().and_then(operators::find) else {
            continue;
        };
        let changed = node.input_tensors().take(operator.is_in_place.into());
        let mut results = node.output_tensors().chain(changed);
        let reader = results.find_map(|name| readers.get(name).copied());
        let has_one_operand = node.input_tensors().count() == 1;
        let masking = match operator.name {
            "scaled_dot_product_attention" => {
                *own = Masking::Softmax;
                let mask = node.inputs.iter().filter(|input| input.name == "attn_mask");
                readers.extend(mask.flat_map(|it| it.arg.tensors()).map(|it| (it, *own)));
                continue;
            }
            "softmax" | "_softmax" | "_safe_softmax" | "log_softmax" | "_log_softmax" => {
                Masking::Softmax
            }
            "amax" | "argmax" | "max" if has_one_operand => Masking::Maximum,
            name if name.starts_with("max_pool") => Masking::Maximum,
            name if STEPS.contains(&name)
                || !matches!(operator.rule, Rule::One(_) | Rule::Several(_)) =>
            {
                *own = reader.unwrap_or(Masking::None);
                *own
            }
            _ => continue,
        };
        if masking != Masking::None {
            readers.extend(node.input_tensors().map(|name| (name, masking)));
        }
    }
    found
}
