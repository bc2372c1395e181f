//! Rewrites a calibrated float graph as a quantized one.

use ptero_exir::{Constant, Element, Graph, NodeId, Op, Tensor, TensorType};

use crate::observer::encoding_for;
use crate::{Error, Prepared, Width, coarse_sums, tied};

impl Prepared {
    /// The quantized graph. Its nodes keep their names, and its inputs and outputs are quantized
    /// too. An operand that the backend wants in another width gets a node `<user>.operand<N>`, and
    /// a `Linear` that loses much to [coarse sums](crate::Rules::has_coarse_sums) one `<name>.unbiased`.
    pub fn convert(&self) -> Result<Graph, Error> {
        let mut elements = vec![None; self.annotations.groups.len()];
        self.graph.rewrite(|builder, id, inputs| {
            let node = &self.graph[id];
            if let Some(tie) = &self.annotations.tied {
                let weights = tie.pieces.iter().map(|&it| self.graph[it].inputs[1]);
                let pieces = weights.map(|it| self.solved(it));
                if id == tie.table {
                    let table =
                        tied::table_of_codes(pieces.collect::<Result<_, _>>()?, &node.ty.shape);
                    return Ok(builder.constant(&node.name, table)?);
                } else if id == tie.rows {
                    let operands = [inputs[0], builder.graph()[inputs[0]].inputs[1]];
                    let pieces = pieces.collect::<Result<Vec<_>, _>>()?;
                    return tied::scale_rows(builder, &node.name, operands, &pieces);
                }
            }
            let Some(index) = self.annotations.group_of[id.index()] else {
                if !self.annotations.formats.contains_key(&id) {
                    return Ok(builder.copy(node, inputs)?);
                }
                return Ok(builder.constant(&node.name, self.solved(id)?)?);
            };
            let group = &self.annotations.groups[index];
            let element = match (elements[index], group.fixed) {
                (Some(element), _) => element,
                (None, Some(encoding)) => group.width.element(encoding),
                (None, None) => *elements[index].insert(self.observed_element(
                    id,
                    group.width,
                    group.symmetric,
                )?),
            };
            let ty = TensorType::new(element, node.ty.shape.clone());
            if let Some(constant) = node.constant() {
                return Ok(builder.constant(&node.name, rounded(constant.clone(), ty))?);
            }
            let mut inputs = inputs.to_vec();
            for (position, input) in inputs.iter_mut().enumerate() {
                if let Some(&(width, symmetric)) = self.annotations.conversions.get(&(id, position))
                {
                    let source = &self.graph[node.inputs[position]];
                    let element = self.observed_element(node.inputs[position], width, symmetric)?;
                    let name = format!("{}.operand{position}", node.name);
                    *input = match source.constant() {
                        Some(constant) => builder.constant(
                            &name,
                            rounded(
                                constant.clone(),
                                TensorType::new(element, source.ty.shape.clone()),
                            ),
                        )?,
                        None => builder.apply_as(&name, Op::Convert, &[*input], element)?,
                    };
                }
            }
            let mut quantized = node.clone();
            quantized.ty = ty;
            let copy = builder.copy(&quantized, &inputs)?;
            match self.output_sizes.get(&id) {
                Some(&size) => coarse_sums::unbiased(builder, copy, size),
                None => Ok(copy),
            }
        })
    }

    fn solved(&self, weight: NodeId) -> Result<Constant, Error> {
        let node = self.graph[weight].name.clone();
        (self.weights.get(&weight).cloned()).ok_or(Error::NotCalibrated { node })
    }

    fn observed_element(
        &self,
        id: NodeId,
        width: Width,
        symmetric: bool,
    ) -> Result<Element, Error> {
        let observed = self.annotations.group_of[id.index()]
            .and_then(|index| self.observers.range(index, width, symmetric));
        let (low, high) = observed.ok_or_else(|| Error::NotCalibrated {
            node: self.graph[id].name.clone(),
        })?;
        let group = self.annotations.group(id);
        let is_estimate = width == Width::U16 && group.is_some_and(|group| group.varies);
        let floor = group.map_or(f32::NEG_INFINITY, |group| group.floor);
        let headroom = if is_estimate { self.headroom } else { 1.0 };
        Ok(width.element(encoding_for(
            (floor.max(low * headroom), high * headroom),
            width,
            symmetric,
        )))
    }
}

fn rounded(constant: Constant, ty: TensorType) -> Constant {
    Constant::lazy(ty.clone(), move || {
        Tensor::from_real(ty.clone(), constant.load_real()?)
    })
}
