//! Records the twin's answers for the methods of a network that keeps no state.

use ptero_exir::{Data, Tensor};
use ptero_runner_llama::ProbeCall;
use ptero_runtime::OwnedTensor;

use crate::calls;
use crate::error::Error;
use crate::kind::Case;
use crate::network::Method;
use crate::twin::Twin;

/// A call of each of `methods` that has a case, which a device must meet with `min_cosine`.
pub(crate) fn record(
    twin: &Twin,
    methods: &[Method],
    cases: &[Case],
    min_cosine: f64,
) -> Result<Vec<ProbeCall>, Error> {
    let mut recorded = Vec::new();
    for Method { name, .. } in methods {
        let Some(case) = cases.iter().find(|case| case.method == *name) else {
            continue;
        };
        let method = twin.method(name)?;
        let inputs = case.calls.probe_inputs(method)?;
        let outputs = twin.call(name, std::slice::from_ref(&inputs))?.remove(0);
        let outputs = Vec::from_iter(outputs.into_iter().map(Tensor::into_real));
        let mut stored = Vec::new();
        for ((_, id), input) in method.inputs().zip(&inputs) {
            let ty = &method.graph()[id].ty;
            let shape = ty.shape.clone();
            stored.push(match calls::encoded(ty, input)?.into_data() {
                Data::U8(codes) => OwnedTensor::new(shape, &codes)?,
                Data::U16(codes) => OwnedTensor::new(shape, &codes)?,
                Data::I32(indices) => OwnedTensor::new(shape, &indices)?,
                Data::F32(values) => OwnedTensor::new(shape, &values)?,
                Data::Weight(_) => return Err(calls::weight_as_argument()),
            });
        }
        recorded.push(ProbeCall::new(name, stored, &outputs, min_cosine));
    }
    Ok(recorded)
}
