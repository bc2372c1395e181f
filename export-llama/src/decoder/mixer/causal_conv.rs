//! A projection, then a causal depthwise convolution: `y[t] = Σ w[j] · u[t - reach + j]`.
//!
//! Its state is the last `reach` rows of `u`. It is spelled as slices, products and sums, since the
//! NPU's own depthwise convolution has weights of 8 bits.

use ptero_checkpoint::Linear;
use ptero_exir::BinaryOp::{Add, Mul};
use ptero_exir::{Builder, Constant, Element, NodeId, Op, Tensor, TensorType};
use ptero_pipeline::Dim::Fixed;
use ptero_pipeline::{Calibrated, Error, Layout, Part};
use ptero_runner_llama::Role;

use super::bounded::Bounded;
use super::{State, Update};
use crate::decoder::call::Call;

#[derive(Debug)]
pub(super) struct CausalConv {
    /// The scope of its nodes within the mixer's.
    name: &'static str,
    /// For each row of the window, oldest first, a factor for each channel.
    taps: Vec<Constant>,
    role: Role,
}

impl CausalConv {
    /// `kernel` has the shape `[channels, 1, taps]`.
    ///
    /// Moves the size of each channel's taps into its row of `projection`, which `u` is proportional
    /// to. One encoding of `u` then suits the channels as they count in the result.
    pub fn new(name: &'static str, role: Role, kernel: &Constant, projection: &mut Linear) -> Self {
        let channels = kernel.ty().shape[0];
        let count = kernel.ty().shape[2];
        let size = |taps: &[f32]| taps.iter().fold(0.0, |most: f32, it| most.max(it.abs()));
        for rows in [&mut projection.weight]
            .into_iter()
            .chain(&mut projection.bias)
        {
            let kernel = kernel.clone();
            *rows = rows.map(move |values| {
                let rows = values.chunks_exact_mut(values.len() / channels);
                for (row, size) in rows.zip(kernel.load_real()?.chunks_exact(count).map(size)) {
                    row.iter_mut().for_each(|value| *value *= size);
                }
                Ok(())
            });
        }
        let tap = |index: usize| {
            let kernel = kernel.clone();
            let share = move |taps: &[f32]| taps[index] / size(taps).max(f32::MIN_POSITIVE);
            Constant::lazy(TensorType::new(Element::F32, [channels]), move || {
                let shares = kernel.load_real()?.chunks_exact(count).map(share).collect();
                Tensor::from_f32([channels], shares)
            })
        };
        let taps = (0..count).map(tap).collect();
        Self { name, taps, role }
    }

    /// `mixer` is the scope of the mixer's nodes.
    pub fn state(&self, mixer: &str) -> State {
        let reach = self.taps.len() - 1;
        let channels = self.taps[0].ty().shape[0];
        State {
            name: format!("{mixer}.{}_rows", self.name),
            role: self.role,
            dims: [1, 1, reach, channels].map(Fixed).into(),
        }
    }

    /// `u` has the shape `[1, tokens, channels]`.
    pub fn forward(
        &self,
        g: &mut Builder,
        layout: &mut Layout,
        u: NodeId,
        call: &Call,
    ) -> Result<(NodeId, Update), Error> {
        let mut inputs = vec![
            u,
            call.state(self.role),
            call.last_token(),
            call.causal_mask(),
        ];
        for (index, tap) in self.taps.iter().enumerate() {
            inputs.push(g.constant(&format!("{}_tap{index}", self.name), tap.clone())?);
        }
        let outputs = layout.part(g, self.name, Window, &inputs)?;
        Ok((outputs[0], Update::fixed(self.role, outputs[1])))
    }
}

/// From `u`, the state, the last token, the mask and the taps to `y` and the next state.
#[derive(Debug)]
struct Window;

impl Part for Window {
    fn build(
        &self,
        g: &mut Builder,
        inputs: &[NodeId],
        calibrated: Calibrated,
    ) -> Result<Vec<NodeId>, ptero_exir::Error> {
        let (&[u, state, last, mask], taps) = inputs.split_first_chunk().expect("four inputs");
        let reach = taps.len() - 1;
        let tokens = g.shape(u)[1];
        let channels = g.shape(u)[2];
        let earlier = g.reshape("earlier", state, &[1, reach, channels])?;
        let all = g.concat("all", &[earlier, u], 1)?;
        let seen_counts = Bounded::like(g, u).seen_counts(mask)?;
        let step = |g: &mut Builder, name: &str, op, operands: [NodeId; 2]| {
            g.apply_as(name, Op::Binary(op), &operands, calibrated(name))
        };

        let mut sum = None;
        let mut kept = Vec::new();
        for (index, &tap) in taps.iter().enumerate() {
            let mut rows = u;
            if index < reach {
                rows = g.slice(&format!("rows{index}"), all, 1, index..index + tokens)?;
                if let Some(counts) = seen_counts {
                    let is_own = Bounded::like(g, u).reaches_back(counts, reach - index)?;
                    rows = g.mul(&format!("own_rows{index}"), rows, is_own)?;
                }
            }
            // The last token's window, less its oldest row, is the start of the next token's.
            if index > 0 {
                let table = g.reshape(&format!("table{index}"), rows, &[tokens, channels])?;
                kept.push(g.apply(&format!("kept{index}"), Op::Gather, &[table, last])?);
            }
            let term = step(g, &format!("term{index}"), Mul, [rows, tap])?;
            sum = Some(match sum {
                Some(before) => step(g, &format!("sum{index}"), Add, [term, before])?,
                None => term,
            });
        }
        let next = g.concat("next", &kept, 2)?;
        Ok(vec![sum.expect("a convolution has taps"), next])
    }
}
