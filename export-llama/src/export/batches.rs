//! The graph's inputs for each window of calibration text.

use ptero_exir::{Graph, Tensor};
use ptero_runner_llama::Role;

use crate::window::{HIDDEN_IN_CODES, Window};
use crate::{Error, decoder};

pub(super) struct Batches {
    /// Any first few of them come from all over the text and the context.
    pub all: Vec<Vec<Tensor>>,
    window_tokens: usize,
}

impl Batches {
    pub fn of(windows: &[Window], context: usize, graph: &Graph) -> Result<Self, Error> {
        let mut order: Vec<usize> = (0..windows.len()).collect();
        order.sort_by_key(|index| index.reverse_bits());
        let batch = |(rank, index): (usize, usize)| {
            let mut inputs = windows[index].inputs(graph, HIDDEN_IN_CODES)?;
            for (input, &id) in inputs.iter_mut().zip(graph.inputs()) {
                if decoder::input_role(graph, id) == Role::Positions {
                    let positions = positions(&windows[index], rank, context);
                    *input = Tensor::from_i32(input.shape().to_vec(), positions)?;
                }
            }
            Ok(inputs)
        };
        Ok(Self {
            all: (order.into_iter().enumerate().map(batch)).collect::<Result<_, Error>>()?,
            window_tokens: windows[0].len(),
        })
    }

    /// Batches with about so many tokens, for the passes that need only rough statistics.
    pub fn few(&self, tokens: usize) -> &[Vec<Tensor>] {
        &self.all[..tokens.div_ceil(self.window_tokens).min(self.all.len())]
    }
}

/// Every text starts at position 0, where a model may keep massive activations. In every third
/// window it then leaps ahead a few times, up to the end of the context: RoPE turns slow channels by
/// position, and scores must be seen at every distance that attention will meet.
fn positions(window: &Window, rank: usize, context: usize) -> Vec<i32> {
    const LEAPING_EVERY: usize = 3;
    const LEAPS: usize = 4;
    /// Tokens without neighbours would take themselves for first ones.
    const OPENING: usize = 16;
    const GOLDEN_RATIO: f64 = 0.618;
    let (tokens, phase) = (
        window.len(),
        ((rank / LEAPING_EVERY) as f64 * GOLDEN_RATIO).fract(),
    );
    let position = |(in_window, in_text): (usize, usize)| {
        if !rank.is_multiple_of(LEAPING_EVERY) || in_text < OPENING.min(tokens.div_ceil(2 * LEAPS))
        {
            return in_text as i32;
        }
        let share = (((in_window + 1) * LEAPS).div_ceil(tokens) as f64 - phase) / LEAPS as f64;
        (in_window + ((context - tokens) as f64 * share) as usize) as i32
    };
    let in_texts = window.texts.iter().flat_map(|text| 0..text.len());
    in_texts.enumerate().map(position).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_start_at_zero_keep_their_order_and_reach_the_end_of_the_context() {
        for (context, tokens) in [(4096, 512), (513, 512), (512, 512), (64, 3), (1000, 7)] {
            let window = Window::of(&vec![0; tokens]);
            for rank in 0..9 {
                let found = positions(&window, rank, context);
                assert!(found[0] == 0 && found.is_sorted_by(|a, b| a < b));
                let last = found[tokens - 1] as usize;
                assert!(last < context && (rank > 0 || last == context - 1));
            }
        }
        let mut window = Window::of(&[0; 40]);
        window.texts.push(vec![0; 200]);
        assert_eq!(positions(&window, 0, 4096)[39..42], [1003, 0, 1]);
    }
}
