//! Calls a method of a program with tensors.

use ptero_exir::{Data, Element, Graph, Tensor, TensorType};
use ptero_problem::problem;
use ptero_runtime::{Backend, Method, OwnedTensor, Program};

use crate::error::Error;

/// The bytes of each input or output of one call.
pub(crate) type Arguments = Vec<Vec<u8>>;

/// `inputs` as the method of `graph` takes them. Real values become its codes.
pub(crate) fn encode(graph: &Graph, inputs: &[Tensor]) -> Result<Arguments, Error> {
    let mut arguments = Vec::new();
    for (&id, input) in graph.inputs().iter().zip(inputs) {
        arguments.push(match encoded(&graph[id].ty, input)?.into_data() {
            Data::U8(codes) => codes,
            Data::U16(codes) => bytemuck::cast_slice(&codes).to_vec(),
            Data::I32(indices) => bytemuck::cast_slice(&indices).to_vec(),
            Data::F32(values) => bytemuck::cast_slice(&values).to_vec(),
            Data::Weight(_) => return Err(weight_as_argument()),
        });
    }
    Ok(arguments)
}

/// `input` in the type `ty`.
pub(crate) fn encoded(ty: &TensorType, input: &Tensor) -> Result<Tensor, Error> {
    Ok(match input.ty() == ty {
        true => input.clone(),
        false => Tensor::from_real(ty.clone(), input.to_real().into_owned())?,
    })
}

/// The outputs of the method of `graph`, from their bytes.
pub(crate) fn decode(graph: &Graph, outputs: Arguments) -> Result<Vec<Tensor>, Error> {
    let mut tensors = Vec::new();
    for (&id, bytes) in graph.outputs().iter().zip(outputs) {
        let ty = &graph[id].ty;
        let data = match ty.element {
            Element::U8(_) => Data::U8(bytes),
            Element::U16(_) => Data::U16(bytemuck::pod_collect_to_vec(&bytes)),
            Element::I32 => Data::I32(bytemuck::pod_collect_to_vec(&bytes)),
            Element::F32 => Data::F32(bytemuck::pod_collect_to_vec(&bytes)),
            Element::Weight(_) => return Err(weight_as_argument()),
        };
        tensors.push(Tensor::new(ty.clone(), data)?);
    }
    Ok(tensors)
}

pub(crate) fn weight_as_argument() -> Error {
    Error::Mismatch(problem!("a method cannot take or give a quantized weight"))
}

/// Loads the method `name`, and makes each of `calls`.
pub(crate) fn run(
    program: &Program,
    backends: &[&dyn Backend],
    name: &str,
    calls: Vec<Arguments>,
) -> Result<Vec<Arguments>, Error> {
    let mut method = Method::load(program, name, backends)?;
    let mut results = Vec::new();
    for arguments in calls {
        let inputs = method.meta().inputs.iter().zip(arguments);
        let inputs = inputs.map(|(info, bytes)| OwnedTensor::from_bytes(info.clone(), &bytes));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let outputs = method.run(&inputs)?;
        results.push(outputs.iter().map(|it| it.bytes().to_vec()).collect());
    }
    Ok(results)
}
