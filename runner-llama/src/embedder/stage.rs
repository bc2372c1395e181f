//! One method of an encoder, with the buffers of its inputs and its output.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use half::f16;
use ptero_runtime::ScalarType::{self, F16, F32, I32, I64, U8, U16};
use ptero_runtime::{Backend, Hints, Method, Quantization};

use super::EncoderBatch;
use super::signature::{Signature, misfit};
use crate::decoder::Block;
use crate::{Error, Role};

/// Hides a token from a mask of floats, and stays finite in 16 bits when a score is added.
const FLOAT_HIDE: f32 = -16384.0;

#[derive(Debug)]
pub(super) struct Stage {
    /// The tokens in one call.
    pub len: usize,
    /// Before the buffers, so that delegates let go of them before they are freed.
    method: Method,
    roles: Vec<(Role, ScalarType)>,
    inputs: Block,
    output: Block,
    hidden: Hidden,
}

/// How the output's elements stand for real numbers.
#[derive(Clone, Copy, Debug)]
enum Hidden {
    Codes(Quantization),
    Half,
    Float,
}

impl Stage {
    /// The buffers come from `backend`, so that the NPU can share them.
    pub fn new(
        method: Method,
        signature: &Signature,
        backend: Option<&dyn Backend>,
    ) -> Result<Self, Error> {
        let meta = method.meta();
        let mut roles = Vec::new();
        let mut input_bytes = Vec::new();
        for (index, (&role, info)) in signature.inputs.iter().zip(&meta.inputs).enumerate() {
            let scalar = method.input_type(index).unwrap_or(info.scalar_type);
            let is_known = match role {
                Role::Mask { .. } => matches!(scalar, U8 | U16 | F16 | F32),
                _ => matches!(scalar, I32 | I64),
            };
            if !is_known {
                let problem = format!("its input {role:?} holds {scalar}");
                return Err(misfit(&signature.name, problem));
            }
            roles.push((role, scalar));
            input_bytes.push(info.element_count() * scalar.size());
        }
        let declared = &meta.outputs[0];
        let scalar = method.output_type(0).unwrap_or(declared.scalar_type);
        let hidden = match (scalar, method.output_quantization(0)) {
            (U16, Some(encoding)) => Hidden::Codes(encoding),
            (F16, _) => Hidden::Half,
            (F32, _) => Hidden::Float,
            _ => {
                let problem = format!("its output holds {scalar}, with no known encoding");
                return Err(misfit(&signature.name, problem));
            }
        };
        Ok(Self {
            len: signature.len,
            inputs: Block::new(backend, input_bytes)?,
            output: Block::new(backend, [declared.element_count() * scalar.size()])?,
            roles,
            hidden,
            method,
        })
    }

    pub fn run(&mut self, batch: EncoderBatch) -> Result<(), Error> {
        for (&(role, scalar), bytes) in self.roles.iter().zip(self.inputs.parts_mut()) {
            match role {
                Role::Mask { window } => write_mask(bytes, scalar, batch, window),
                _ => write_indices(bytes, scalar, &batch.indices(role).unwrap_or_default()),
            }
        }
        let mut call = self.method.bind();
        for (index, bytes) in self.inputs.parts().enumerate() {
            call.set_input(index, bytes)?;
        }
        for (index, bytes) in self.output.parts_mut().enumerate() {
            call.set_output(index, bytes)?;
        }
        let tokens = batch.rows().last().map_or(0, |rows| rows.end);
        Ok(call.run(&Hints::default().with_valid_rows(tokens))?)
    }

    /// These rows of the last call's output, as real numbers.
    pub fn rows(&self, rows: Range<usize>) -> Vec<f32> {
        let all = self.output.part(0);
        let row_bytes = all.len() / self.len;
        let bytes = &all[rows.start * row_bytes..rows.end * row_bytes];
        match self.hidden {
            Hidden::Codes(Quantization { scale, zero_point }) => {
                let real = |&code: &u16| (f32::from(code) - zero_point as f32) * scale;
                cast_slice(bytes).iter().map(real).collect()
            }
            Hidden::Half => (cast_slice::<_, f16>(bytes).iter().map(|it| it.to_f32())).collect(),
            Hidden::Float => cast_slice(bytes).to_vec(),
        }
    }
}

fn write_indices(bytes: &mut [u8], scalar: ScalarType, values: &[i32]) {
    match scalar {
        I64 => write(
            bytes,
            &Vec::from_iter(values.iter().map(|&it| i64::from(it))),
        ),
        _ => write(bytes, values),
    }
}

/// An integer mask's highest code stands for zero.
fn write_mask(bytes: &mut [u8], scalar: ScalarType, batch: EncoderBatch, window: Option<usize>) {
    let half_hide = f16::from_f32(FLOAT_HIDE);
    match scalar {
        U8 => write(bytes, &batch.mask(window, u8::MAX, 0)),
        U16 => write(bytes, &batch.mask(window, u16::MAX, 0)),
        F16 => write(bytes, &batch.mask(window, f16::ZERO, half_hide)),
        _ => write(bytes, &batch.mask(window, 0.0, FLOAT_HIDE)),
    }
}

fn write<T: Pod>(bytes: &mut [u8], values: &[T]) {
    bytes.copy_from_slice(cast_slice(values));
}
