//! Padding, in QNN's operators.

use ptero_exir::{NodeId, PadMode};

use super::lower::{Call, Lowering, slice};
use crate::Result;
use crate::api::builder::Param;
use crate::sys::data_type;

const CONSTANT_SCHEME: u32 = 0;
const REFLECT_SCHEME: u32 = 2;

impl Lowering<'_, '_> {
    pub(super) fn pad(&mut self, id: NodeId, mode: PadMode, widths: &[[usize; 2]]) -> Result<Call> {
        let scheme = match mode {
            PadMode::Zero => CONSTANT_SCHEME,
            PadMode::Reflect => REFLECT_SCHEME,
            PadMode::Edge => return self.repeat_edges(id, widths),
        };
        Ok(self
            .on_inputs(c"Pad", id)?
            .with(c"scheme", Param::U32(scheme))
            .with(
                c"pad_amount",
                Param::matrix(data_type::U32, 2, widths.concat()),
            ))
    }

    /// QNN's own scheme for this compiles, and gives wrong results in 16 bits and in fp16.
    fn repeat_edges(&mut self, id: NodeId, widths: &[[usize; 2]]) -> Result<Call> {
        let node = &self.graph[id];
        let element = node.ty.element;
        let mut x = self.value(node.inputs[0])?;
        let mut shape = self.graph[node.inputs[0]].ty.shape.clone();
        for (axis, &[before, after]) in widths.iter().enumerate().filter(|it| *it.1 != [0, 0]) {
            let size = std::mem::replace(&mut shape[axis], 1);
            let mut copies = |end: &str, index: usize, count: usize| {
                if count == 0 {
                    return Ok(Vec::new());
                }
                let edge = slice(x, &shape, axis, index..index + 1);
                let edge = self.step(id, &format!("{end}{axis}"), edge, element, &shape);
                edge.map(|edge| vec![edge; count])
            };
            let parts = [
                copies("first", 0, before)?,
                vec![x],
                copies("last", size - 1, after)?,
            ];
            let joined =
                Call::new(c"Concat", &parts.concat()).with(c"axis", Param::U32(axis as u32));
            shape[axis] = node.ty.shape[axis];
            x = self.step(id, &format!("axis{axis}"), joined, element, &shape)?;
        }
        Ok(Call::new(c"Reshape", &[x]))
    }
}
