//! Composites, as look-up tables.

use ptero_backend_cpu::Isa;
use ptero_exir::{Builder, Composite, Element, NodeId, Op, execute};

use crate::sketch::{Sketch, spanning};
use crate::twin::{Twin, backend, export};

fn blob_version(file: &[u8]) -> u8 {
    file[file.windows(8).position(|it| it == b"PTEROCPU").unwrap() + 8]
}

#[test]
fn a_table_gives_the_executors_very_codes() {
    for seed in 0..8 {
        let s = &mut Sketch::new(seed);
        let (from, to) = (s.any_codes(), s.any_codes());
        let inputs = vec![s.tensor(from, &[1, 7, 300])];
        let mut g = Builder::new("forward");
        let x = g.input("x", from, &[1, 7, 300]).unwrap();
        let y = g.composite("y", s.pick(&[Composite::Gelu, Composite::GeluTanh]), x, to);
        let graph = g.finish(&[y.unwrap()]).unwrap();
        let outputs = Twin::new(&graph).run(&backend(Isa::best(), 2), &inputs);
        assert!(outputs == execute(&graph, inputs).unwrap(), "{graph}");
    }
}

#[test]
fn a_file_states_the_lowest_version_that_has_its_operators() {
    let codes = spanning(8, -1.0, 1.0);
    let file = |last: &dyn Fn(&mut Builder, NodeId) -> NodeId| {
        let mut g = Builder::new("forward");
        let x = g.input("x", codes, &[4]).unwrap();
        let y = last(&mut g, x);
        export(&[g.finish(&[y]).unwrap()])
    };
    let plain = file(&|g, x| g.sigmoid("y", x).unwrap());
    let table = file(&|g, x| g.composite("y", Composite::Gelu, x, codes).unwrap());
    let quotient = file(&|g, x| g.div("y", x, x).unwrap());
    assert_eq!(
        [plain, table, quotient].map(|it| blob_version(&it)),
        [1, 2, 4]
    );
}

#[test]
fn attention_with_mapped_scores_gives_the_same_codes_fused_or_not() {
    for seed in 0..12 {
        let s = &mut Sketch::new(seed);
        let (tokens, slots) = (s.pick(&[1, 5, 29]), 30 + s.up_to(90));
        let unit = spanning(16, -1.0, 1.0);
        let mask_codes = spanning(16, -255.0, 0.0);
        let open = (0..tokens * slots).map(|at| if at % slots < 20 { 0.0 } else { -255.0 });
        let mask = ptero_exir::TensorType::new(mask_codes, [1, 1, tokens, slots]);
        let inputs = [
            s.tensor(unit, &[1, 4, tokens, 16]),
            s.tensor(spanning(8, -1.0, 1.0), &[1, 2, 16, slots]),
            s.tensor(spanning(8, -1.0, 1.0), &[1, 2, slots, 16]),
            ptero_exir::Tensor::from_real(mask, open.collect()).unwrap(),
        ];
        let run = |is_exposed: bool| {
            let mut g = Builder::new("forward");
            let [q, k, v, mask] = [0, 1, 2, 3].map(|index| {
                let ty = inputs[index].ty();
                g.input(&format!("in{index}"), ty.element, &ty.shape)
                    .unwrap()
            });
            let mut op = |name, op, inputs: &[NodeId], element: Element| match op {
                Some(op) => g.apply_as(name, op, inputs, element).unwrap(),
                None => g
                    .composite(name, Composite::Gelu, inputs[0], element)
                    .unwrap(),
            };
            let add = Op::Binary(ptero_exir::BinaryOp::Add);
            let scores = op("scores", Some(Op::MatMul), &[q, k], spanning(16, -8.0, 8.0));
            let mapped = op("mapped", None, &[scores], spanning(16, -1.0, 8.0));
            let sum = match seed % 4 {
                0 => scores,
                1 => mapped,
                _ => op("sum", Some(add), &[mapped, mask], spanning(16, -256.0, 8.0)),
            };
            let weights = op("weights", Some(Op::Softmax), &[sum], spanning(16, 0.0, 1.0));
            let mixed = op("mixed", Some(Op::MatMul), &[weights, v], unit);
            let graph = g
                .finish(&[mixed, sum][..1 + usize::from(is_exposed)])
                .unwrap();
            let graph = ptero_exir::passes::remove_dead_code(&graph).unwrap();
            Twin::new(&graph)
                .run(&backend(Isa::best(), 2), &inputs)
                .remove(0)
        };
        assert!(run(false) == run(true), "seed {seed}");
    }
}
