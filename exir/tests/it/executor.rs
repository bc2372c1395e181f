use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use proptest::prelude::*;
use ptero_exir::{
    Builder, Constant, Data, Element, Encoding, Graph, Tensor, TensorType, evaluate, execute,
    execute_batch, execute_observed, text,
};

use crate::random::Random;
use crate::{graph, reference, seeded};

/// Compares every node with the reference, on the values that the executor gave its inputs.
fn check_every_node(graph: &Graph, inputs: Vec<Tensor>) {
    let mut values = HashMap::new();
    let outputs = execute_observed(graph, vec![inputs], &mut |id, _, value| {
        let node = &graph[id];
        if !node.inputs.is_empty() {
            let inputs: Vec<&Tensor> = node.inputs.iter().map(|input| &values[input]).collect();
            reference::assert_matches(node, &inputs, value);
            assert_eq!(&evaluate(node, &inputs)?, value);
        }
        assert!(values.insert(id, value.clone()).is_none());
        Ok(())
    });
    assert!(
        outputs.unwrap()[0]
            .iter()
            .eq(graph.outputs().iter().map(|id| &values[id]))
    );
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn random_graphs_match_the_reference(seed: u64) {
        let mut random = Random::new(seed);
        let graph = random.graph();
        check_every_node(&graph, random.inputs(&graph));
    }

    #[test]
    fn a_batch_equals_separate_runs(seed: u64) {
        let mut random = Random::new(seed);
        let graph = random.graph();
        let batch = vec![random.inputs(&graph), random.inputs(&graph)];
        let separate: Vec<_> = batch.iter().map(|inputs| execute(&graph, inputs.clone()).unwrap()).collect();
        prop_assert_eq!(execute_batch(&graph, batch).unwrap(), separate);
    }
}

#[test]
fn random_graphs_have_every_operator() {
    let mut random = Random::new(0);
    let mut names = BTreeSet::new();
    for _ in 0..100 {
        let graph = random.graph();
        names.extend(
            graph
                .nodes()
                .filter(|(_, node)| node.ty.element_count() > 0)
                .map(|(_, node)| node.op.name()),
        );
    }
    assert_eq!(names.len(), 34, "{names:?}");
}

#[test]
fn tensors_that_are_split_between_threads_match_the_reference() {
    let source = "graph large {
        a = input : f32[3, 150, 3]
        b = input : f32[1, 3, 151]
        mask = input : f32[150, 1]
        scale = constant : f32[151]
        weight = constant : lpbq3[301, 3]
        scores = matmul(a, b) : f32[3, 150, 151]
        masked = add(scores, mask) : f32[3, 150, 151]
        probabilities = softmax(masked) : f32[3, 150, 151]
        normed = rms_norm(scores, scale) epsilon=1e-5 : f32[3, 150, 151]
        gate = sigmoid(normed) : f32[3, 150, 151]
        gated = mul(gate, normed) : f32[3, 150, 151]
        codes = convert(gated) : u16(1e-4, 30000)[3, 150, 151]
        rows = transpose(codes) permutation=[1, 0, 2] : u16(1e-4, 30000)[150, 3, 151]
        columns = transpose(codes) permutation=[0, 2, 1] : u16(1e-4, 30000)[3, 151, 150]
        real = convert(columns) : f32[3, 151, 150]
        projected = linear(a, weight) : f32[3, 150, 301]
        return real
    }";
    let mut random = Random::new(0);
    let graph = text::parse(source, &mut |_, ty| Ok(Constant::new(random.tensor(ty))))
        .unwrap()
        .remove(0);
    check_every_node(&graph, random.inputs(&graph));
}

#[test]
fn exponentials_are_accurate_and_never_denormal() {
    let graph = graph(
        "graph g {
        x = input : f32[4001]
        gate = sigmoid(x) : f32[4001]
        probabilities = softmax(x) : f32[4001]
        return gate, probabilities
    }",
    );
    let x: Vec<f32> = (0..4001).map(|i| 100.0 - i as f32 * 0.09).collect();
    let outputs = execute(&graph, vec![Tensor::from_f32([4001], x.clone()).unwrap()]).unwrap();
    for (&x, &gate) in x.iter().zip(outputs[0].to_real().iter()) {
        let expected = if x < -60.0 {
            0.0
        } else {
            1.0 / (1.0 + f64::from(-x).exp())
        };
        assert!(
            (f64::from(gate) - expected).abs() <= 4e-7 * expected,
            "sigmoid({x}) is {gate}"
        );
    }
    assert!(outputs[1].to_real().iter().all(|&p| p == 0.0 || p > 1e-30));
    assert_eq!(outputs[1].to_real()[4000], 0.0);
}

#[test]
fn the_exponential_covers_the_range_of_floats() {
    let graph = graph("graph g {\n x = input : f32[400]\n y = exp(x) : f32[400]\n return y\n}");
    let x: Vec<f32> = (-200..200).map(|i| i as f32 * 0.77).collect();
    let outputs = execute(&graph, vec![Tensor::from_f32([400], x.clone()).unwrap()]).unwrap();
    for (&x, &y) in x.iter().zip(outputs[0].to_real().iter()) {
        let expected = f64::from(x).exp() as f32;
        let is_close = (y - expected).abs() <= 5e-7 * expected + f32::MIN_POSITIVE;
        assert!(y == expected || is_close, "exp({x}) is {y}");
    }
}

#[test]
fn a_layer_norm_ignores_a_large_offset() {
    let graph = graph(
        "graph g {
        x = constant values=[1000000, 1000001, 1000001] : f32[3]
        weight = constant values=[1, 1, 1] : f32[3]
        bias = constant values=[0, 0, 0] : f32[3]
        y = layer_norm(x, weight, bias) epsilon=0 : f32[3]
        return y
    }",
    );
    let y = execute(&graph, Vec::new()).unwrap().remove(0).into_real();
    assert!((y[0] + 2_f32.sqrt()).abs() < 1e-6, "{y:?}");
}

#[test]
fn rounding_goes_to_even_and_saturates() {
    let ty = TensorType::new(
        Element::U8(Encoding {
            scale: 2.0,
            zero_point: 11,
        }),
        [7],
    );
    let tensor = Tensor::from_real(
        ty,
        vec![1.0, 3.0, -1.0, -1e30, f32::INFINITY, 488.0, f32::NAN],
    )
    .unwrap();
    assert_eq!(tensor.data(), &Data::U8(vec![11, 13, 11, 0, 255, 255, 0]));
}

#[test]
fn a_constant_is_loaded_once_for_a_batch_and_only_if_read() {
    let loads = Arc::new(AtomicUsize::new(0));
    let counter = loads.clone();
    let constant = Constant::lazy(TensorType::new(Element::F32, [1]), move || {
        counter.fetch_add(1, Ordering::Relaxed);
        Tensor::from_f32([1], vec![2.0])
    });
    let mut builder = Builder::new("g");
    builder.constant("unused", constant.clone()).unwrap();
    let two = builder.constant("two", constant).unwrap();
    let x = builder.input("x", Element::F32, &[1]).unwrap();
    let sum = builder.add("sum", x, two).unwrap();
    let product = builder.mul("product", two, sum).unwrap();
    let graph = builder.finish(&[product, product, x]).unwrap();

    let scalar = |x| Tensor::from_f32([1], vec![x]).unwrap();
    let outputs = execute_batch(&graph, vec![vec![scalar(1.0)], vec![scalar(3.0)]]).unwrap();
    assert_eq!(
        outputs,
        [[6.0, 6.0, 1.0].map(scalar), [10.0, 10.0, 3.0].map(scalar)]
    );
    assert_eq!(loads.load(Ordering::Relaxed), 1);
}

#[test]
fn bad_inputs_are_named() {
    let graph = graph(
        "graph g {
        ids = input : i32[1]
        table = constant values=[1, 2] : f32[2, 1]
        rows = gather(table, ids) : f32[1, 1]
        return rows
    }",
    );
    let error = |inputs| execute(&graph, inputs).unwrap_err().to_string();
    let id = |id| vec![Tensor::from_i32([1], vec![id]).unwrap()];
    let float = Tensor::from_f32([1], vec![0.0]).unwrap();
    assert_eq!(
        error(id(2)),
        "node `rows`: index 2 is outside a table of 2 rows"
    );
    assert_eq!(
        error(id(-1)),
        "node `rows`: index -1 is outside a table of 2 rows"
    );
    assert_eq!(error(vec![]), "`g` takes 1 inputs, and got 0");
    assert_eq!(
        error(vec![float.clone()]),
        "input `ids` must be i32[1], and is f32[1]"
    );
    let wrong = evaluate(&graph[graph.outputs()[0]], &[&float]).unwrap_err();
    assert_eq!(
        wrong.to_string(),
        "node `rows`: gather(f32[1]): the number of inputs or their ranks are wrong"
    );
}
