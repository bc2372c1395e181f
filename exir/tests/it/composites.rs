//! Composites: their values, their text, and their way through passes.

use ptero_exir::{Builder, Composite, Element, Error, Graph, Op, Tensor, UnaryOp, execute, passes};

use crate::{graph, parse};

type Definition = fn(f64) -> f64;

/// Each composite with its text and its textbook definition.
const ALL: &[(Composite, &str, Definition)] = &[
    (Composite::Gelu, "gelu(x)", |x| x * normal_distribution(x)),
    (Composite::GeluTanh, "gelu_tanh(x)", |x| {
        let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
        x * (1.0 + inner.tanh()) / 2.0
    }),
    (
        Composite::SoftCap { cap: 30.0 },
        "soft_cap(x) cap=30.0",
        |x| 30.0 * (x / 30.0).tanh(),
    ),
];

/// The density's integral, by the midpoint rule.
fn normal_distribution(x: f64) -> f64 {
    if x.abs() > 9.0 {
        return f64::from(x > 0.0);
    }
    let step = x / 20_000.0;
    let density = |i: i32| (-((f64::from(i) + 0.5) * step).powi(2) / 2.0).exp();
    0.5 + (0..20_000).map(density).sum::<f64>() * step / std::f64::consts::TAU.sqrt()
}

fn applied(composite: Composite, count: usize) -> Graph {
    let mut builder = Builder::new("forward");
    let x = builder.input("x", Element::F32, &[count]).unwrap();
    let y = builder.composite("y", composite, x, Element::F32).unwrap();
    builder.finish(&[y]).unwrap()
}

#[test]
fn each_is_its_definition_from_tiny_to_huge_inputs() {
    let near = (-80..=80).map(|i| i as f32 / 9.7);
    let far = [1e-9, 30.0, 200.0, 6e4, 1e12, 3e38].into_iter();
    let inputs: Vec<f32> = near.chain(far.flat_map(|x| [x, -x])).collect();
    for &(composite, _, definition) in ALL {
        let x = Tensor::from_f32([inputs.len()], inputs.clone()).unwrap();
        let outputs = execute(&applied(composite, inputs.len()), vec![x]).unwrap();
        for (&x, &y) in inputs.iter().zip(outputs[0].to_real().iter()) {
            let expected = definition(x.into());
            let error = (f64::from(y) - expected).abs() / expected.abs().max(1.0);
            assert!(error < 5e-6, "{composite:?}({x}) is {y}, not {expected}");
        }
    }
}

#[test]
fn each_prints_on_one_line_and_parses_back() {
    for &(composite, call, _) in ALL {
        let source = format!(
            "graph forward {{\n  x = input : u16(1e-3, 9)[2]\n  y = {call} : u8(1e-1, 3)[2]\n  \
             z = {call} : u8(1e-1, 3)[2]\n  sum = add(y, z) : u8(1e-1, 3)[2]\n  return sum\n}}\n"
        );
        let graph = graph(&source);
        assert_eq!(graph.composite(graph.find("y").unwrap()), Some(composite));
        assert_eq!(graph.to_string(), source);
        assert_eq!(passes::simplify(&graph).unwrap().to_string(), source);
        for (from, to) in [("(x)", "(x, x)"), ("(x)", ""), ("9)[2]", "9)[3]")] {
            let result = parse(&source.replace(from, to));
            assert!(matches!(result, Err(Error::Parse { line: 3, .. })), "{to}");
        }
        let float = applied(composite, 2);
        let bare = passes::remove_float_converts(&float).unwrap();
        assert_eq!(bare.to_string(), float.to_string());
    }
}

#[test]
fn a_cap_must_be_positive() {
    for cap in ["0", "-1", "NaN", "inf"] {
        let source = format!(
            "graph g {{
 x = input : f32[1]
 y = soft_cap(x) cap={cap} : f32[1]"
        );
        assert!(parse(&source).unwrap_err().to_string().contains("positive"));
    }
}

#[test]
fn a_body_that_a_pass_changes_loses_its_name() {
    let graph = applied(Composite::Gelu, 2);
    let changed = graph.rewrite(|builder, id, inputs| {
        let mut node = graph[id].clone();
        if node.op == Op::Unary(UnaryOp::Sigmoid) {
            node.op = Op::Unary(UnaryOp::Relu);
        }
        builder.copy(&node, inputs)
    });
    let changed: Graph = changed.unwrap();
    assert_eq!(changed.composite(changed.outputs()[0]), None);
    assert!(changed.to_string().contains("relu("));
}
