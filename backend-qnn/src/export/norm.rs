//! RMS norms and layer norms, in QNN's operators.

use std::ffi::CStr;

use ptero_exir::NodeId;

use super::lower::{Call, Lowering};
use crate::Result;
use crate::api::builder::Param;

impl Lowering<'_, '_> {
    /// The compiler can mix up the rows of a norm over heads, unless they lie on one axis.
    pub(super) fn norm(&mut self, id: NodeId, kind: &'static CStr, epsilon: f32) -> Result<Call> {
        let node = &self.graph[id];
        let shape = &node.ty.shape;
        let over = |call: Call, axis: usize| {
            call.with(c"epsilon", Param::F32(epsilon))
                .with(c"axes", Param::list([axis]))
        };
        if shape.len() < 4 {
            return Ok(over(self.on_inputs(kind, id)?, shape.len() - 1));
        }
        let width = shape[shape.len() - 1];
        let rows = [1, node.ty.element_count() as usize / width, width];
        let mut operands = vec![self.reshaped(id, node.inputs[0], &rows)?];
        for &parameter in &node.inputs[1..] {
            operands.push(self.value(parameter)?);
        }
        let call = over(Call::new(kind, &operands), 2);
        let normed = self.step(id, "norm", call, node.ty.element, &rows)?;
        Ok(Call::new(c"Reshape", &[normed]))
    }
}
