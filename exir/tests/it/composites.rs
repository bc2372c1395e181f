//! Composites: their values, their text, and their bodies.

use ptero_exir::passes::expand_composites;
use ptero_exir::{Error, Op, Tensor, execute};

use crate::random::Random;
use crate::{graph, parse, reference};

/// Each composite in the text form.
const ALL: [&str; 4] = [
    "gelu(x)",
    "gelu_tanh(x)",
    "soft_cap(x) cap=30.0",
    "l2_norm(x) epsilon=0.001",
];

fn source(call: &str, from: &str, to: &str) -> String {
    format!("graph forward {{\n  x = input : {from}\n  y = {call} : {to}\n  return y\n}}\n")
}

#[test]
fn each_is_its_definition_from_tiny_to_huge_inputs() {
    let near = (-80..=80).map(|i| i as f32 / 9.7);
    let far = [1e-9, 30.0, 200.0, 6e4, 1e12, 3e38].into_iter();
    let inputs: Vec<f32> = near.chain(far.flat_map(|x| [x, -x])).collect();
    for call in ALL {
        let graph = graph(&source(call, "f32[1]", "f32[1]"));
        let node = &graph[graph.outputs()[0]];
        // A norm squares its input.
        let fits = |x: &&f32| node.op.is_elementwise() || x.abs() < 1e19;
        for &x in inputs.iter().filter(fits) {
            let x = Tensor::from_f32([1], vec![x]).unwrap();
            let y = execute(&graph, vec![x.clone()]).unwrap().remove(0);
            reference::assert_within(5e-6, node, &[&x], &y);
        }
    }
}

#[test]
fn each_is_one_node_that_prints_on_one_line_and_parses_back() {
    for call in ALL {
        let source = source(call, "u16(1e-3, 9)[2]", "u8(1e-1, 3)[2]");
        let graph = graph(&source);
        assert_eq!(graph.len(), 2);
        assert_eq!(graph.to_string(), source);
        for (from, to) in [("(x)", "(x, x)"), ("(x)", ""), ("9)[2]", "9)[3]")] {
            let result = parse(&source.replace(from, to));
            assert!(matches!(result, Err(Error::Parse { line: 3, .. })), "{to}");
        }
    }
}

#[test]
fn a_cap_must_be_positive() {
    for cap in ["0", "-1", "NaN", "inf"] {
        let source = source(&format!("soft_cap(x) cap={cap}"), "f32[1]", "f32[1]");
        assert!(parse(&source).unwrap_err().to_string().contains("positive"));
    }
}

#[test]
fn a_body_gives_the_same_values_under_the_same_name() {
    let types = ["f32[3, 5]", "u16(1e-4, 30000)[3, 5]"];
    for call in ALL {
        for [from, to] in [[0, 0], [0, 1], [1, 0], [1, 1]] {
            let whole = graph(&source(call, types[from], types[to]));
            let expanded = expand_composites(&whole, |_, _| Ok(true)).unwrap();
            assert!(
                expanded
                    .nodes()
                    .all(|it| !matches!(it.1.op, Op::Composite(_)))
            );
            assert_eq!(expanded[expanded.outputs()[0]].name, "y");
            let inputs = Random::new(0).inputs(&whole);
            let expected = execute(&whole, inputs.clone()).unwrap();
            assert_eq!(execute(&expanded, inputs).unwrap(), expected);
        }
    }
}
