//! What delegates are given, and the rules for the caller's buffers.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ptero_runtime::ScalarType::{F32, U8};
use ptero_runtime::schema::{ExecutionPlan, Storage, Tensor};
use ptero_runtime::{
    Backend, BackendError, Buffer, Call, Delegate, DelegateRequest, EventKind, Hints, LoadOptions,
    Method, MethodMeta, OwnedTensor, Profiler, Program, Quantization, ScalarType, TensorInfo,
};

use crate::assert_fails;
use crate::plans::{delegate, kernel, planned, program, unplanned};

/// Its delegates take one input of four bytes, and write it plus 1 to each output.
#[derive(Clone, Default)]
pub struct Increment(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    arguments: Vec<Vec<TensorInfo>>,
    allocations: Vec<usize>,
    last_call: Option<(Hints, Option<usize>)>,
    last_input_address: usize,
}

impl Backend for Increment {
    fn id(&self) -> &str {
        "Increment"
    }

    fn init(&self, request: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        self.0
            .lock()
            .unwrap()
            .arguments
            .push(request.arguments.to_vec());
        Ok(Box::new(self.clone()))
    }

    fn allocate(&self, len: usize) -> Result<Buffer, BackendError> {
        self.0.lock().unwrap().allocations.push(len);
        Ok(Buffer::from_memory(vec![0; len]))
    }
}

impl Delegate for Increment {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        let (inputs, mut outputs) = call.arguments.split(1)?;
        let input = inputs
            .get(0)
            .and_then(|input| input.get(..4))
            .ok_or("the input is short")?;
        for output in outputs.iter_mut() {
            output
                .iter_mut()
                .zip(input)
                .for_each(|(result, byte)| *result = byte.wrapping_add(1));
        }
        let mut seen = self.0.lock().unwrap();
        seen.last_call = Some((call.hints.clone(), call.logits_argument));
        seen.last_input_address = input.as_ptr().addr();
        if let Some(mut log) = call.operator_log {
            log.record("first", Duration::from_nanos(5));
            log.record("second", Duration::from_nanos(7));
        }
        Ok(())
    }

    fn scalar_type(&self, _: usize) -> Option<ScalarType> {
        Some(U8)
    }

    fn quantization(&self, argument: usize) -> Option<Quantization> {
        (argument == 2).then_some(Quantization {
            scale: 0.5,
            zero_point: 3,
        })
    }
}

/// Two shards with a copy between them, declared as `f32` in the way of old files. The method's
/// outputs are in the opposite order to the last delegate's.
pub fn sharded() -> Program {
    program(|plan, blob| {
        let [x, logits, cache] = [(); 3].map(|()| unplanned(plan, F32, &[4]));
        let [hidden, copy] = [0, 16].map(|offset| planned(plan, F32, &[4], offset));
        (plan.inputs, plan.outputs) = (vec![x], vec![logits, cache]);
        delegate(plan, "Increment", blob, &[x, hidden]);
        kernel(plan, "llama::fallback.out", &[hidden, copy, copy]);
        delegate(plan, "Increment", blob, &[copy, cache, logits]);
    })
}

#[test]
fn a_call_works_in_short_buffers_passes_its_hints_and_allocates_nothing() {
    let backend = Increment::default();
    let mut method = Method::load(&sharded(), "forward", &[&backend]).unwrap();
    let hints = Hints::default().with_valid_rows(3).with_wanted_rows(2..2);
    let (input, mut logits, mut cache) = ([1, 2, 3, 4], [0; 4], [0; 4]);
    let used = allocation_counter::measure(|| {
        method
            .execute([&input[..]], [&mut logits[..], &mut cache], &hints)
            .unwrap();
    });
    assert_eq!(used.count_total, 0);
    assert_eq!([logits, cache], [[3, 4, 5, 6]; 2]);

    let seen = backend.0.lock().unwrap();
    assert_eq!(seen.last_call, Some((hints, Some(2))));
    assert_eq!(
        seen.arguments,
        [2, 3].map(|count| vec![TensorInfo::new(F32, [4]); count])
    );
    assert_eq!(seen.allocations, [32]);
}

#[test]
fn delegates_tell_the_true_types_and_encodings() {
    let mut method = Method::load(&sharded(), "forward", &[&Increment::default()]).unwrap();
    assert_eq!(
        method.output_quantization(0),
        Some(Quantization {
            scale: 0.5,
            zero_point: 3
        })
    );
    assert_eq!(
        [method.output_quantization(1), method.output_quantization(9)],
        [None; 2]
    );
    assert_eq!(
        (method.input_quantization(0), method.input_type(0)),
        (None, Some(U8))
    );

    let outputs = method
        .run(&[OwnedTensor::new([4], &[1_u8; 4]).unwrap()])
        .unwrap();
    assert_eq!(outputs[0].as_slice::<u8>().unwrap(), [3; 4]);
    assert_fails(outputs[0].as_slice::<f32>(), "u8[4] cannot be read as f32");
    assert_fails(
        method.run(&[OwnedTensor::new([1], &[1_f32]).unwrap()]),
        "must be u8[4], not f32[1]",
    );
}

#[test]
fn unplanned_buffers_are_used_in_place_and_planned_ones_are_copied() {
    for is_planned in [false, true] {
        let program = program(|plan, blob| {
            let [x, y] = [0, 16].map(|at| {
                if is_planned {
                    planned(plan, U8, &[4], at)
                } else {
                    unplanned(plan, U8, &[4])
                }
            });
            (plan.inputs, plan.outputs) = (vec![x], vec![y, x, y]);
            delegate(plan, "Increment", blob, &[x, y]);
        });
        let backend = Increment::default();
        let mut method = Method::load(&program, "forward", &[&backend]).unwrap();
        let (input, mut outputs) = ([5; 4], [[0; 4]; 3]);
        method
            .execute(
                [&input[..]],
                outputs.iter_mut().map(|o| &mut o[..]),
                &Hints::default(),
            )
            .unwrap();
        assert_eq!(outputs, [[6; 4], [5; 4], [6; 4]]);
        assert_eq!(
            backend.0.lock().unwrap().last_input_address == input.as_ptr().addr(),
            !is_planned
        );
        assert_eq!(
            method.execute([&input[..]], [], &Hints::default()).is_ok(),
            is_planned
        );
    }
}

#[test]
fn wrong_buffers_are_refused_and_none_is_kept_from_an_earlier_call() {
    let mut method = Method::load(&sharded(), "forward", &[&Increment::default()]).unwrap();
    let mut call = |inputs: &[&[u8]], outputs: usize| {
        let mut buffers = vec![[0; 4]; outputs];
        method.execute(
            inputs.iter().copied(),
            buffers.iter_mut().map(|b| &mut b[..]),
            &Hints::default(),
        )
    };
    call(&[&[0; 4]], 2).unwrap();
    assert_fails(call(&[], 2), "input 0 was not given");
    assert_fails(call(&[&[0; 4]], 1), "output 1 needs a buffer");
    assert_fails(call(&[&[0; 4]], 3), "it has 2 outputs");
    assert_fails(
        call(&[&[0; 17]], 2),
        "input 0 is f32[4] and takes 16 bytes, but its buffer has 17",
    );
    assert_fails(
        call(&[&[0; 3]], 2),
        "Increment failed in method `forward`: the input is short",
    );
}

#[test]
fn a_buffer_that_an_operator_touches_cannot_be_short() {
    let program = program(|plan, blob| {
        let [x, y, z] = [(); 3].map(|()| unplanned(plan, F32, &[4]));
        plan.inputs = vec![x];
        delegate(plan, "Increment", blob, &[x, y]);
        kernel(plan, "llama::fallback.out", &[x, z, z]);
    });
    let mut method = Method::load(&program, "forward", &[&Increment::default()]).unwrap();
    assert_fails(method.bind().set_input(0, &[0; 4]), "takes 16 bytes");
}

#[test]
fn a_delegate_cannot_write_to_what_is_read_only_or_shared() {
    let run = |arguments: fn(&mut ExecutionPlan, usize, usize) -> Vec<usize>| {
        let program = program(|plan, blob| {
            let input = unplanned(plan, U8, &[4]);
            let constant = plan.add_value(Tensor::new(U8, [4], Storage::Constant(blob)));
            plan.inputs = vec![input];
            let args = arguments(plan, input, constant);
            delegate(plan, "Increment", blob, &args);
        });
        Method::load(&program, "forward", &[&Increment::default()])?.execute(
            [&[0; 4][..]],
            [],
            &Hints::default(),
        )
    };
    fn at(plan: &mut ExecutionPlan, offsets: &[u64]) -> Vec<usize> {
        offsets
            .iter()
            .map(|&offset| planned(plan, U8, &[4], offset))
            .collect()
    }
    run(|plan, _, _| at(plan, &[4, 0, 8])).unwrap();
    assert_fails(
        run(|_, input, constant| vec![input, constant]),
        "output 0 is a constant or an input",
    );
    assert_fails(
        run(|_, input, constant| vec![constant, input]),
        "output 0 is a constant or an input",
    );
    assert_fails(run(|plan, _, _| at(plan, &[0, 3])), "shares memory");
    assert_fails(run(|plan, _, _| at(plan, &[3, 0])), "shares memory");
    assert_fails(run(|plan, _, _| at(plan, &[0, 8, 8])), "shares memory");
    assert_fails(
        run(|_, _, _| vec![]),
        "it has 1 inputs, but gets 0 arguments",
    );
    assert_fails(
        run(|plan, input, _| vec![input, plan.add_value("text")]),
        "is not a tensor",
    );
}

#[test]
fn the_profiler_records_methods_instructions_and_operators() {
    let profiler = Profiler::new();
    let options = LoadOptions::default().with_profiler(profiler.clone());
    let mut method =
        Method::load_with(&sharded(), "forward", &[&Increment::default()], &options).unwrap();
    method
        .run(&[OwnedTensor::new([4], &[0_u8; 4]).unwrap()])
        .unwrap();
    let events = profiler.take_events();
    assert_eq!(
        events
            .iter()
            .map(|e| (e.kind, e.name.as_str(), e.instruction))
            .collect::<Vec<_>>(),
        [
            (EventKind::Load, "forward", None),
            (EventKind::Operator, "first", Some(0)),
            (EventKind::Operator, "second", Some(0)),
            (EventKind::Delegate, "Increment", Some(0)),
            (EventKind::Kernel, "llama::fallback.out", Some(1)),
            (EventKind::Operator, "first", Some(2)),
            (EventKind::Operator, "second", Some(2)),
            (EventKind::Delegate, "Increment", Some(2)),
            (EventKind::Method, "forward", None),
        ]
    );
    assert_eq!(events[2].start, events[3].start + Duration::from_nanos(5));
    assert!(events[8].duration >= events[3].duration + events[7].duration);
    assert!(profiler.take_events().is_empty());
}

#[test]
fn a_method_outlives_its_program_moves_between_threads_and_releases_its_delegates() {
    let backend = Increment::default();
    let mut method = Method::load(&sharded(), "forward", &[&backend]).unwrap();
    assert_eq!(Arc::strong_count(&backend.0), 3);
    let run = move || method.run(&[OwnedTensor::new([4], &[0_u8; 4])?]);
    assert_eq!(
        std::thread::spawn(run).join().unwrap().unwrap()[0].bytes(),
        [2; 4]
    );
    assert_eq!(Arc::strong_count(&backend.0), 1);
}

#[test]
fn what_is_missing_is_listed_and_named_before_any_backend_starts() {
    let program = program(|plan, blob| {
        delegate(plan, "Increment", blob, &[]);
        delegate(plan, "VulkanBackend", blob, &[]);
        kernel(plan, "aten::topk.values", &[]);
    });
    let meta = MethodMeta::new(&program, "forward").unwrap();
    assert_eq!(meta.backends, ["Increment", "VulkanBackend"]);
    assert_eq!(meta.unknown_operators, ["aten::topk.values"]);

    let backend = Increment::default();
    let expected = "VulkanBackend, which ptero does not have; run this file with ExecuTorch";
    assert_fails(Method::load(&program, "forward", &[&backend]), expected);
    assert_fails(
        Method::load(&program, "forward", &[]),
        "needs the backend Increment",
    );
    assert_fails(
        Method::load(&program, "decode", &[]),
        "no method `decode`; it has: forward",
    );
    assert!(backend.0.lock().unwrap().arguments.is_empty());
}

#[test]
fn heap_buffers_are_aligned_and_zeroed() {
    for len in [0, 1, 1000] {
        let buffer = Buffer::zeroed(len).unwrap();
        assert_eq!(
            (buffer.as_ptr().addr() % 128, &*buffer),
            (0, &*vec![0; len])
        );
    }
    assert_fails(Buffer::zeroed(usize::MAX), "cannot allocate");
}
