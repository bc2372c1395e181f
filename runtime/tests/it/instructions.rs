//! Instructions outside delegates, on programs that ExecuTorch's exporter does not write.

use ptero_runtime::ScalarType::{F32, I64, U8};
use ptero_runtime::schema::{Allocation, Instruction, Storage, Tensor, Value};
use ptero_runtime::{Method, OwnedTensor};

use crate::assert_fails;
use crate::plans::{kernel, planned, program, unplanned};

#[test]
fn state_lasts_between_calls_until_it_is_reset() {
    let program = program(|plan, initial| {
        let [blank, sum] = [16, 32].map(|offset| planned(plan, U8, &[4], offset));
        let allocation = Allocation {
            arena: 0,
            offset: 0,
        };
        let given = plan.add_value(Tensor::new(
            U8,
            [4],
            Storage::Mutable {
                allocation,
                initial,
            },
        ));
        let (one, no) = (plan.add_value(1_i64), plan.add_value(false));
        plan.outputs = vec![blank, given];
        for state in [blank, given] {
            kernel(plan, "aten::add.Scalar_out", &[state, one, one, sum, sum]);
            kernel(plan, "aten::copy_", &[state, sum, no, state]);
        }
    });
    let mut method = Method::load(&program, "forward", &[]).unwrap();
    let step = |method: &mut Method| -> Vec<u8> {
        method
            .run(&[])
            .unwrap()
            .iter()
            .flat_map(OwnedTensor::bytes)
            .copied()
            .collect()
    };
    assert_eq!(step(&mut method), [1, 1, 1, 1, 2, 3, 4, 5]);
    assert_eq!(step(&mut method), [2, 2, 2, 2, 3, 4, 5, 6]);
    method.reset();
    assert_eq!(step(&mut method), [1, 1, 1, 1, 2, 3, 4, 5]);
}

#[test]
fn a_loop_counts_with_numbers_and_an_endless_one_is_stopped() {
    // do { count += 1 } while (count != limit)
    let program = program(|plan, _| {
        let [limit, count, one] = [0_i64, 0, 1].map(|int| plan.add_value(int));
        let (done, spare) = (plan.add_value(false), unplanned(plan, F32, &[1]));
        (plan.inputs, plan.outputs) = (vec![limit], vec![count]);
        kernel(plan, "executorch_prim::add.Scalar", &[count, one, count]);
        kernel(plan, "executorch_prim::eq.Scalar", &[count, limit, done]);
        plan.instructions.push(Instruction::JumpFalse {
            condition: done,
            destination: 0,
        });
        plan.instructions.push(Instruction::Free { value: spare });
    });
    let mut method = Method::load(&program, "forward", &[]).unwrap();
    let mut count_to = |limit: i64| method.run(&[OwnedTensor::new([], &[limit])?]);
    assert_fails(
        count_to(-1),
        "instruction 2 (jump): it loops over 65536 times",
    );
    assert_eq!(count_to(10).unwrap()[0].as_slice::<i64>().unwrap(), [10]);
}

#[test]
fn integer_comparisons_give_what_rust_gives() {
    let program = program(|plan, _| {
        let (a, b) = (plan.add_value(0_i64), plan.add_value(0_i64));
        plan.inputs = vec![a, b];
        for name in ["eq", "lt", "le", "gt", "ge"] {
            let result = plan.add_value(false);
            plan.outputs.push(result);
            kernel(
                plan,
                &format!("executorch_prim::{name}.Scalar"),
                &[a, b, result],
            );
        }
    });
    let mut method = Method::load(&program, "forward", &[]).unwrap();
    for (a, b) in [(1, 2), (2, 2), (i64::MAX, i64::MAX - 1)] {
        let outputs = method
            .run(&[a, b].map(|int| OwnedTensor::new([], &[int]).unwrap()))
            .unwrap();
        let results: Vec<_> = outputs.iter().map(|output| output.bytes() == [1]).collect();
        assert_eq!(results, [a == b, a < b, a <= b, a > b, a >= b]);
    }
}

#[test]
fn integers_are_multiplied() {
    let program = program(|plan, _| {
        let [a, b, product] = [-6_i64, 7, 0].map(|int| plan.add_value(int));
        plan.outputs = vec![product];
        kernel(plan, "executorch_prim::mul.Scalar", &[a, b, product]);
    });
    let outputs = Method::load(&program, "forward", &[]).unwrap().run(&[]);
    assert_eq!(outputs.unwrap()[0].as_slice::<i64>().unwrap(), [-42]);
}

#[test]
fn a_token_outside_the_table_is_an_error() {
    let program = program(|plan, data| {
        let table = plan.add_value(Tensor::new(U8, [2, 2], Storage::Constant(data)));
        let (ids, out) = (unplanned(plan, I64, &[1]), unplanned(plan, U8, &[1, 2]));
        (plan.inputs, plan.outputs) = (vec![ids], vec![out]);
        kernel(plan, "aten::embedding.out", &[table, ids, out, out]);
    });
    let mut method = Method::load(&program, "forward", &[]).unwrap();
    let mut look_up = |id: i64| method.run(&[OwnedTensor::new([1], &[id])?]);
    assert_eq!(look_up(1).unwrap()[0].bytes(), [3, 4]);
    assert_fails(
        look_up(2),
        "(aten::embedding.out): index 2 is out of range for a table of 2 rows",
    );
    assert_fails(look_up(-1), "index -1 is out of range");
}

#[test]
fn an_operator_cannot_write_over_its_input_or_a_constant() {
    for (expected, overlap) in [("shares memory", true), ("writes to a constant", false)] {
        let program = program(|plan, data| {
            let (x, y) = (planned(plan, U8, &[4], 0), planned(plan, U8, &[4], 2));
            let out = if overlap {
                y
            } else {
                plan.add_value(Tensor::new(U8, [4], Storage::Constant(data)))
            };
            kernel(plan, "aten::neg.out", &[x, out, out]);
        });
        assert_fails(
            Method::load(&program, "forward", &[]).unwrap().run(&[]),
            expected,
        );
    }
}

#[test]
fn what_cannot_be_loaded_is_named_with_the_way_forward() {
    let unknown = program(|plan, _| {
        kernel(plan, "aten::convolution.out", &[]);
        kernel(plan, "aten::add.out", &[]);
        kernel(plan, "aten::_log_softmax.out", &[]);
    });
    let expected = "aten::_log_softmax.out, aten::convolution.out; run this file with ExecuTorch";
    assert_fails(Method::load(&unknown, "forward", &[]), expected);

    let external = program(|plan, _| {
        plan.values.push(Value::Tensor(Tensor::new(
            F32,
            [2],
            Storage::External("w".into()),
        )));
    });
    assert_fails(
        Method::load(&external, "forward", &[]),
        "such as `w`, are kept in a separate .ptd file",
    );
}
