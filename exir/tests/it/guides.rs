//! The examples of `docs/contributing`.

use ptero_exir::{Builder, Element, Error, Graph, NodeId, Op, Tensor, UnaryOp, execute, passes};

/// `relu(relu(x))` is `relu(x)`.
pub fn merge_relus(graph: &Graph) -> Result<Graph, Error> {
    let relu = Op::Unary(UnaryOp::Relu);
    let merged = graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        if node.op == relu {
            let inner = builder.graph()[inputs[0]].clone();
            // On codes the inner node also rounds, so it has to stay.
            if inner.op == relu && inner.ty.element == Element::F32 {
                return builder.copy(node, &inner.inputs);
            }
        }
        builder.copy(node, inputs)
    })?;
    passes::remove_dead_code(&merged)
}

/// `x * sigmoid(x)`
fn silu(builder: &mut Builder, name: &str, x: NodeId) -> Result<NodeId, Error> {
    builder.scoped(name, |builder| {
        let gate = builder.sigmoid("gate", x)?;
        builder.mul("out", x, gate)
    })
}

#[test]
fn a_composed_operator_runs() -> Result<(), Error> {
    let mut builder = Builder::new("forward");
    let x = builder.input("x", Element::F32, &[1])?;
    let y = silu(&mut builder, "activation", x)?;
    let outputs = execute(
        &builder.finish(&[y])?,
        vec![Tensor::from_f32([1], vec![2.0])?],
    )?;
    assert!((outputs[0].to_real()[0] - 1.761_594).abs() < 1e-6);
    Ok(())
}
