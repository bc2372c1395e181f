//! A pass that makes the branches of a wide sum run one after the other. It changes no value.
//!
//! Where several projections read one large value, the compiler starts them all at once, and spills
//! what they give.

use std::collections::HashSet;

use ptero_exir::{Builder, Element, Encoding, Error, Graph, NodeId, Op};

/// Branches take turns once the value that they read takes more than this share of VTCM.
const VTCM_PER_INPUT: u64 = 8;

/// Lets each `Linear` that returns to an earlier one's input wait for the sum so far.
pub fn take_turns(graph: &Graph, vtcm_bytes: u64) -> Result<Graph, Error> {
    let mut projected = HashSet::new();
    let mut last_projected = None;
    let mut latest = None;
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let mut inputs = inputs.to_vec();
        if node.op == Op::Linear {
            let source = node.inputs[0];
            let ty = &graph[source].ty;
            let is_read_again = !projected.insert(source);
            let is_next_branch = last_projected.replace(source) != Some(source) && is_read_again;
            let is_large = ty.byte_size() > vtcm_bytes / VTCM_PER_INPUT;
            let sum = latest.filter(|&it| builder.shape(it) == ty.shape);
            if let Some(sum) = sum.filter(|_| is_next_branch && is_large) {
                let name = builder.graph()[sum].name.clone();
                let done = last_element(builder, &name, sum)?;
                inputs[0] = wait_for(builder, done, inputs[0])?;
            }
        }
        let copy = builder.copy(node, &inputs)?;
        if node.constant().is_none() {
            latest = Some(copy);
        }
        Ok(copy)
    })
}

/// A copy of the whole sum would take the room that waiting is to save.
fn last_element(builder: &mut Builder, name: &str, mut x: NodeId) -> Result<NodeId, Error> {
    let mut name = name.to_owned();
    let shape = builder.shape(x).to_vec();
    for (axis, size) in shape.into_iter().enumerate().filter(|it| it.1 > 1) {
        name += &format!(".last{axis}");
        x = builder.slice(&name, x, axis, size - 1..size)?;
    }
    Ok(x)
}

/// `x`, once `earlier` is done, if `x` has 16-bit codes.
pub(super) fn wait_for(builder: &mut Builder, earlier: NodeId, x: NodeId) -> Result<NodeId, Error> {
    let Element::U16(_) = builder.graph()[x].ty.element else {
        return Ok(x);
    };
    let name = builder.graph()[earlier].name.clone();
    add_nothing(builder, &name, earlier, x)
}

/// `x` of any shape, once the last element of `earlier` is done, if `x` has codes. The new nodes'
/// names begin with `name`.
pub(super) fn wait_for_end(
    builder: &mut Builder,
    name: &str,
    earlier: NodeId,
    x: NodeId,
) -> Result<NodeId, Error> {
    if builder.graph()[x].ty.element.encoding().is_none() {
        return Ok(x);
    }
    let last = last_element(builder, name, earlier)?;
    add_nothing(builder, name, last, x)
}

/// Adds `earlier` to `x`, which has codes, in steps so small that the sum is far below half a code.
fn add_nothing(
    builder: &mut Builder,
    name: &str,
    earlier: NodeId,
    x: NodeId,
) -> Result<NodeId, Error> {
    let vanishing = |it: Encoding, codes: f32| Encoding {
        scale: it.scale / (256.0 * codes),
        zero_point: 0,
    };
    let vanishing = match builder.graph()[x].ty.element {
        Element::U8(encoding) => Element::U8(vanishing(encoding, 256.0)),
        Element::U16(encoding) => Element::U16(vanishing(encoding, 65_536.0)),
        _ => unreachable!("the callers take only codes"),
    };
    let done = builder.apply_as(&format!("{name}.done"), Op::Convert, &[earlier], vanishing)?;
    builder.add(&format!("{name}.next"), x, done)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::sample::Sample;

    #[test]
    fn only_a_later_branch_of_a_large_value_waits_and_gives_the_same_codes() {
        let source = "graph forward {
          x = input : u16(1e-4, 32768)[1, 5, 8]
          up = constant : int8[4, 8]
          down = constant : int8[8, 4]
          gate = linear(x, up) : u16(1e-3, 32768)[1, 5, 4]
          first = linear(x, up) : u16(1e-3, 32768)[1, 5, 4]
          product = mul(gate, first) : u16(1e-3, 32768)[1, 5, 4]
          share = linear(product, down) : u16(1e-3, 32768)[1, 5, 8]
          second = linear(x, up) : u16(1e-3, 32768)[1, 5, 4]
          rest = linear(second, down) : u16(1e-3, 32768)[1, 5, 8]
          sum = add(share, rest) : u16(1e-3, 32768)[1, 5, 8]
          return sum
        }";
        let sample = Sample::parse(source, |id, at| ((at + id.index() as u64) as f32).sin());
        for (vtcm_bytes, expected) in [(640, "x"), (632, "share.last1.last2.next")] {
            let graph = take_turns(&sample.graph, vtcm_bytes).unwrap();
            let input = |name| &graph[graph[graph.find(name).unwrap()].inputs[0]].name;
            assert_eq!([input("first"), input("second")], ["x", expected]);
            assert_eq!(sample.output_of(&graph), sample.output_of(&sample.graph));
        }
    }
}
