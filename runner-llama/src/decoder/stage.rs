//! One method of the model, with the buffers of its inputs and outputs.

use std::iter::{repeat, repeat_n};
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use ptero_runtime::{Backend, Hints, Method, ScalarType};

use super::block::Block;
use super::contract::Contract;
use super::mask::Mask;
use super::picture_rows::PictureRows;
use super::signature::{Input, Signature};
use super::state::{State, ring_len};
use crate::role::ShortRope;
use crate::{Error, Logits, StateKind};

/// Far below any attention score, yet finite when added to one in 16-bit floats.
const FLOAT_HIDE: f32 = -16384.0;

/// For integer logits whose scale neither the file nor its delegate states: 64 nats in all.
const ASSUMED_RANGE: f32 = 64.0;

#[derive(Debug)]
pub(super) struct Stage {
    pub signature: Signature,
    method: Method,
    /// A part for each input, which is empty for a piece of state.
    inputs: Block,
    outputs: Block,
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
        let compiled = method.output_quantization(signature.logits_output);
        let compiled = compiled.filter(|it| it.scale > 0.0);
        let (scale, zero_point) = (compiled.map(|it| (it.scale, it.zero_point)))
            .or(contract.logits_encoding)
            .unwrap_or((
                ASSUMED_RANGE / 256f32.powi(signature.logits.size() as i32),
                0,
            ));
        Ok(Self {
            signature: signature.clone(),
            method,
            inputs: Block::new(backend, signature.input_bytes())?,
            outputs: Block::new(backend, signature.output_bytes())?,
            scale,
            zero_point,
            codes: Vec::new(),
            floats: Vec::new(),
        })
    }

    /// The code that stands for zero in each piece of state. Only a fixed tensor needs it.
    pub fn zero_codes(&self) -> Result<Vec<i64>, Error> {
        let mut codes = vec![0; self.signature.pieces.len()];
        for (index, input) in self.signature.inputs.iter().enumerate() {
            let &Input::State(piece) = input else {
                continue;
            };
            let own = self.signature.pieces[piece];
            let is_float = matches!(own.scalar, ScalarType::F16 | ScalarType::F32);
            if own.kind == StateKind::Fixed && !is_float {
                let unknown = || Error::Contract {
                    method: self.signature.name.clone(),
                    problem: format!("no delegate says which code is zero in {:?}", own.role),
                };
                let encoding = self.method.input_quantization(index).ok_or_else(unknown)?;
                codes[piece] = encoding.zero_point.into();
            }
        }
        Ok(codes)
    }

    /// Runs `tokens`, which follow those of `state`, and pads them to the method's width if that
    /// is fixed.
    pub fn run(
        &mut self,
        tokens: &[u32],
        state: &State,
        pictures: &mut PictureRows,
        rope: Option<ShortRope>,
        wanted: Range<usize>,
    ) -> Result<(), Error> {
        let cached = state.len();
        let inputs = self.signature.inputs.iter().zip(self.inputs.parts_mut());
        for (index, (&input, bytes)) in inputs.enumerate() {
            match input {
                Input::Tokens(scalar) => {
                    let ids = tokens.iter().map(|&id| pictures.token(id));
                    write_indices(bytes, scalar, ids.chain(repeat(0)));
                }
                Input::PictureRows { scalar, .. } => {
                    pictures.write(bytes, scalar, self.method.input_quantization(index), tokens)?;
                }
                Input::Positions(scalar) => {
                    let row = |position| rope.map_or(position, |it| it.row(position));
                    write_indices(bytes, scalar, (cached as u32..).map(row));
                }
                Input::Valid(scalar) => {
                    write_indices(bytes, scalar, repeat_n(1, tokens.len()).chain(repeat(0)));
                }
                Input::LastToken(scalar) => {
                    write_indices(bytes, scalar, repeat(tokens.len() as u32 - 1));
                }
                Input::Mask {
                    scalar,
                    slots,
                    ring,
                    window,
                } => {
                    let mask = Mask {
                        width: self.signature.width,
                        slots,
                        cached,
                        ring: ring_len(ring),
                        window: window.unwrap_or(usize::MAX),
                    };
                    write_mask(bytes, scalar, mask);
                }
                Input::State(_) => {}
            }
        }
        let wanted = match self.returns_last_row() {
            true => 0..wanted.len(),
            false => wanted,
        };
        let hints = Hints::default()
            .with_valid_rows(tokens.len())
            .with_wanted_rows(wanted)
            .with_no_state(self.signature.own_cache.is_none());
        let mut call = self.method.bind();
        for (index, &input) in self.signature.inputs.iter().enumerate() {
            let bytes = match input {
                Input::State(piece) => state.input(piece),
                _ => self.inputs.part(index),
            };
            let count = tokens.len();
            match (self.signature.own_cache.filter(|it| it.is_dynamic), input) {
                (Some(_), Input::Tokens(scalar)) => {
                    call.set_shaped_input(index, &[1, count], &bytes[..count * scalar.size()])?;
                }
                (Some(own), Input::Positions(scalar)) if own.takes_each_position => {
                    call.set_shaped_input(index, &[count], &bytes[..count * scalar.size()])?;
                }
                (Some(_), Input::Positions(scalar)) => {
                    call.set_input(index, &bytes[..scalar.size()])?
                }
                _ => call.set_input(index, bytes)?,
            }
        }
        for (index, bytes) in self.outputs.parts_mut().enumerate() {
            call.set_output(index, bytes)?;
        }
        Ok(call.run(&hints)?)
    }

    /// What the last call returned for each piece of state.
    pub fn new_state(&self) -> impl Iterator<Item = &[u8]> {
        let outputs = self.outputs.parts().enumerate();
        let pieces = outputs.filter(|&(index, _)| index != self.signature.logits_output);
        pieces.map(|(_, bytes)| bytes)
    }

    fn returns_last_row(&self) -> bool {
        self.signature
            .own_cache
            .is_some_and(|it| it.returns_last_row)
    }

    pub fn logits(&mut self, row: usize) -> Logits<'_> {
        let row = if self.returns_last_row() { 0 } else { row };
        let len = self.signature.vocab * self.signature.logits.size();
        let bytes = &self.outputs.part(self.signature.logits_output)[row * len..][..len];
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

    /// Clears a cache that the method keeps itself, unless new tokens will replace it. Clearing
    /// would touch memory that a short text never needs.
    pub fn reset(&mut self) {
        if self.signature.own_cache.is_some_and(|it| !it.can_cut) {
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
