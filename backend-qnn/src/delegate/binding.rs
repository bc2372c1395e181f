//! Decides which of a delegate's arguments goes to which tensor of its graph.
//!
//! ExecuTorch spells this in the tensors' names: `input_<N>_…` takes the arguments in the order of
//! N, `output_…` takes the rest in the binary's order, and `…mutbuf_<M>_…` is state that takes none.

use std::collections::HashMap;

use crate::api::GraphInfo;

#[derive(Debug, PartialEq)]
pub struct Binding {
    /// For each argument, the number of its tensor in the graph.
    pub arguments: Vec<usize>,
    pub input_count: usize,
    /// For each buffer that the delegate owns, the tensors that use it.
    pub owned: Vec<Vec<usize>>,
}

impl Binding {
    /// `foreign` is for a binary from another tool, whose names follow no convention.
    pub fn of(graph: &GraphInfo, foreign: bool) -> Result<Self, String> {
        let [inputs, outputs] = [&graph.inputs, &graph.outputs].map(|tensors| {
            tensors
                .iter()
                .map(|tensor| &*tensor.name)
                .collect::<Vec<_>>()
        });
        Self::of_names(&inputs, &outputs, foreign)
    }

    fn of_names(inputs: &[&str], outputs: &[&str], foreign: bool) -> Result<Self, String> {
        let mut owned: Vec<Vec<usize>> = Vec::new();
        let mut state_buffers = HashMap::new();
        let (mut numbered_inputs, mut output_arguments) = (Vec::new(), Vec::new());
        for (index, name) in inputs.iter().chain(outputs).enumerate() {
            if let Some(state) = number_after(name, "mutbuf_") {
                let buffer = *state_buffers.entry(state).or_insert_with(|| {
                    owned.push(Vec::new());
                    owned.len() - 1
                });
                owned[buffer].push(index);
            } else if index < inputs.len() {
                let position = if foreign {
                    Some(0)
                } else {
                    number_after(name, "_")
                };
                numbered_inputs.push((
                    position.ok_or_else(|| format!("input `{name}` has no number"))?,
                    index,
                ));
            } else if foreign || name.contains("output_") {
                output_arguments.push(index);
            } else {
                // An intermediate tensor that the exporter was asked to dump.
                owned.push(vec![index]);
            }
        }
        numbered_inputs.sort_unstable();
        let arguments = numbered_inputs
            .iter()
            .map(|(_, index)| *index)
            .chain(output_arguments)
            .collect();
        Ok(Self {
            arguments,
            input_count: numbered_inputs.len(),
            owned,
        })
    }
}

fn number_after(name: &str, marker: &str) -> Option<u64> {
    name.split_once(marker)?
        .1
        .split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_sort_by_number_and_outputs_keep_their_order() {
        let binding = Binding::of_names(
            &["input_10_k@0", "input_2_x@0"],
            &["output_z@0", "output_a@0"],
            false,
        );
        assert_eq!(
            binding,
            Ok(Binding {
                arguments: vec![1, 0, 2, 3],
                input_count: 2,
                owned: vec![]
            })
        );
    }

    #[test]
    fn state_and_dumps_take_no_argument() {
        let inputs = ["input_1_mutbuf_7_k@0", "input_0_x@0"];
        let binding = Binding::of_names(
            &inputs,
            &["aten_add@0", "output_mutbuf_7_put@0", "output_y@0"],
            false,
        );
        assert_eq!(
            binding,
            Ok(Binding {
                arguments: vec![1, 4],
                input_count: 1,
                owned: vec![vec![0, 3], vec![2]]
            })
        );
    }

    #[test]
    fn only_a_foreign_binary_may_have_plain_names() {
        let bind = |foreign| Binding::of_names(&["b_9", "image"], &["scores"], foreign);
        assert_eq!(
            bind(true),
            Ok(Binding {
                arguments: vec![0, 1, 2],
                input_count: 2,
                owned: vec![]
            })
        );
        assert_eq!(bind(false), Err("input `image` has no number".into()));
    }
}
