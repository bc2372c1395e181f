//! One method of the model, with the buffers of its inputs and outputs.

use std::iter::repeat;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use ptero_runtime::{Backend, Hints, Method, ScalarType};

use super::block::Block;
use super::contract::{Contract, Signature};
use super::mask::Mask;
use crate::role::ShortRope;
use crate::{Error, Logits, Role};

/// Far below any attention score, yet finite when added to one in 16-bit floats.
const FLOAT_HIDE: f32 = -16384.0;

/// For integer logits whose scale neither the file nor its delegate states: 64 nats in all.
const ASSUMED_RANGE: f32 = 64.0;

#[derive(Debug)]
pub(super) struct Stage {
    pub signature: Signature,
    method: Method,
    /// Tokens, masks and positions.
    inputs: Block,
    /// Logits, then the new keys and values.
    outputs: Block,
    vocab: usize,
    scale: f32,
    zero_point: i32,
    /// One row of 8-bit or half-precision logits, widened.
    codes: Vec<u16>,
    floats: Vec<f32>,
}

impl Stage {
    pub fn new(
        method: Method,
        signature: &Signature,
        contract: &Contract,
        backend: Option<&dyn Backend>,
    ) -> Result<Self, Error> {
        let width = signature.width;
        let inputs = signature.own_inputs().map(|(.., bytes)| bytes);
        let outputs = [width * contract.vocab * signature.logits.size()]
            .into_iter()
            .chain(contract.caches.iter().map(|cache| cache.bytes(width)));
        let compiled = method.output_quantization(0).filter(|it| it.scale > 0.0);
        let (scale, zero_point) = (compiled.map(|it| (it.scale, it.zero_point)))
            .or(contract.logits_encoding)
            .unwrap_or((
                ASSUMED_RANGE / 256f32.powi(signature.logits.size() as i32),
                0,
            ));
        Ok(Self {
            signature: signature.clone(),
            method,
            inputs: Block::new(backend, inputs)?,
            outputs: Block::new(backend, outputs)?,
            vocab: contract.vocab,
            scale,
            zero_point,
            codes: Vec::new(),
            floats: Vec::new(),
        })
    }

    /// Runs `tokens`, which follow `cached` earlier ones, and pads them to the method's width.
    pub fn run<'a>(
        &mut self,
        tokens: &[u32],
        cached: usize,
        rope: Option<ShortRope>,
        mut caches: impl Iterator<Item = &'a [u8]>,
        wanted: Range<usize>,
    ) -> Result<(), Error> {
        let Signature { width, slots, .. } = self.signature;
        for ((role, scalar, _), bytes) in self.signature.own_inputs().zip(self.inputs.parts_mut()) {
            match role {
                Role::Mask { window } => {
                    let window = window.unwrap_or(usize::MAX);
                    let mask = Mask {
                        width,
                        slots,
                        cached,
                        window,
                    };
                    write_mask(bytes, scalar, mask);
                }
                Role::Positions => {
                    let row = |position| rope.map_or(position, |it| it.row(position));
                    write_indices(bytes, scalar, (cached as u32..).map(row));
                }
                _ => write_indices(bytes, scalar, tokens.iter().copied().chain(repeat(0))),
            }
        }
        let hints = Hints::default()
            .with_valid_rows(tokens.len())
            .with_wanted_rows(wanted);
        let mut call = self.method.bind();
        let mut own = self.inputs.parts();
        for (index, (role, _)) in self.signature.inputs.iter().enumerate() {
            let bytes = if role.is_cache() {
                caches.next()
            } else {
                own.next()
            };
            call.set_input(index, bytes.expect("the contract has checked the roles"))?;
        }
        for (index, bytes) in self.outputs.parts_mut().enumerate() {
            call.set_output(index, bytes)?;
        }
        Ok(call.run(&hints)?)
    }

    /// The keys, then the values, of the last call's tokens.
    pub fn new_entries(&self) -> impl Iterator<Item = &[u8]> {
        self.outputs.parts().skip(1)
    }

    pub fn logits(&mut self, row: usize) -> Logits<'_> {
        let len = self.vocab * self.signature.logits.size();
        let bytes = &self.outputs.part(0)[row * len..][..len];
        let codes = match self.signature.logits {
            ScalarType::F32 => return Logits::Float(cast_slice(bytes)),
            ScalarType::F16 => {
                self.floats.clear();
                (self.floats).extend(cast_slice::<_, f16>(bytes).iter().map(|it| it.to_f32()));
                return Logits::Float(&self.floats);
            }
            ScalarType::U8 => {
                self.codes.clear();
                self.codes.extend(bytes.iter().copied().map(u16::from));
                &self.codes[..]
            }
            _ => cast_slice(bytes),
        };
        Logits::Codes {
            codes,
            scale: self.scale,
            zero_point: self.zero_point,
        }
    }

    /// Clears a cache that the method keeps itself.
    pub fn reset(&mut self) {
        if self.signature.mask_rank == 0 {
            self.method.reset();
        }
    }
}

fn write_indices(bytes: &mut [u8], scalar: ScalarType, values: impl Iterator<Item = u32>) {
    for (bytes, value) in bytes.chunks_exact_mut(scalar.size()).zip(values) {
        bytes.copy_from_slice(&u64::from(value).to_le_bytes()[..scalar.size()]);
    }
}

/// An integer mask's highest code stands for zero, and its lowest for -255.
fn write_mask(bytes: &mut [u8], scalar: ScalarType, mask: Mask) {
    match scalar {
        ScalarType::U8 => mask.write(bytes, u8::MAX, 0),
        ScalarType::U16 => mask.write(cast_slice_mut(bytes), u16::MAX, 0),
        ScalarType::F16 => mask.write(cast_slice_mut(bytes), f16::ZERO, f16::from_f32(FLOAT_HIDE)),
        _ => mask.write(cast_slice_mut(bytes), 0.0, FLOAT_HIDE),
    }
}
