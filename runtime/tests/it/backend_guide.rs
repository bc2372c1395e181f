//! The backend of `docs/contributing/backend.md`: it maps bytes through a table.

use ptero_runtime::schema::{
    BackendDelegate, ExecutionPlan, Instruction, ProgramBuilder, Storage, Tensor,
};
use ptero_runtime::{
    Backend, BackendError, Bytes, Call, Delegate, DelegateRequest, Method, OwnedTensor, Program,
    ScalarType,
};

struct LookupBackend;

impl Backend for LookupBackend {
    fn id(&self) -> &str {
        "LookupBackend"
    }

    fn init(&self, request: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        if request.blob.len() != 256 {
            return Err("the table must have 256 entries; export the model again".into());
        }
        Ok(Box::new(Lookup {
            table: request.blob.clone(),
        }))
    }
}

struct Lookup {
    table: Bytes,
}

impl Delegate for Lookup {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        let (inputs, mut outputs) = call.arguments.split(1)?;
        let (Some(input), Some(output)) = (inputs.get(0), outputs.get_mut(0)) else {
            return Err("a lookup has one input and one output".into());
        };
        if input.len() != output.len() {
            return Err("the input and the output differ in length".into());
        }
        for (result, &code) in output.iter_mut().zip(input) {
            *result = self.table[usize::from(code)];
        }
        Ok(())
    }
}

fn export(table: Vec<u8>) -> Result<Program, BackendError> {
    let mut builder = ProgramBuilder::new();
    let blob = builder.add_data(table);
    let mut plan = ExecutionPlan::new("forward");
    let x = plan.add_value(Tensor::new(ScalarType::U8, [3], Storage::Unplanned));
    let y = plan.add_value(Tensor::new(ScalarType::U8, [3], Storage::Unplanned));
    (plan.inputs, plan.outputs) = (vec![x], vec![y]);
    let id = "LookupBackend".into();
    plan.delegates.push(BackendDelegate {
        id,
        blob,
        compile_specs: vec![],
    });
    plan.instructions.push(Instruction::DelegateCall {
        delegate: 0,
        args: vec![x, y],
    });
    Ok(Program::from_bytes(builder.add_method(plan).to_vec()?)?)
}

#[test]
fn the_backend_runs() -> Result<(), BackendError> {
    let program = export((0..=255).rev().collect())?;
    let mut method = Method::load(&program, "forward", &[&LookupBackend])?;
    let outputs = method.run(&[OwnedTensor::new([3], &[0_u8, 1, 200])?])?;
    assert_eq!(outputs[0].as_slice::<u8>()?, [255, 254, 55]);
    Ok(())
}

#[test]
fn its_error_names_the_method_and_the_backend() {
    let loaded = Method::load(&export(vec![0]).unwrap(), "forward", &[&LookupBackend]);
    crate::assert_fails(
        loaded,
        "LookupBackend failed in method `forward`: the table must",
    );
}

#[test]
fn the_guide_quotes_this_file() {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../docs/contributing/backend.md"
    );
    let (guide, source) = (
        std::fs::read_to_string(path).unwrap(),
        squeeze(include_str!("backend_guide.rs")),
    );
    let blocks: Vec<_> = guide
        .split("```rust")
        .skip(1)
        .filter_map(|rest| rest.split("```").next())
        .collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        assert!(
            source.contains(&squeeze(block)),
            "the guide has code that is not tested:{block}"
        );
    }
}
