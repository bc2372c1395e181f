//! Operators on single elements and on pairs of them.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Context;
use super::walk::{Walk, strides};
use crate::code::{Code, Encoding, to_f32};
use crate::simd::Cpu;
use crate::simd::lanes::{self, Term};

/// Up to this many output steps for an input step, `f32` sums stay within a quarter of a code.
const F32_SAFE_FACTOR: f64 = 16.0;

#[derive(Clone, Copy, Debug)]
enum Formula {
    Add([Term<f32>; 2]),
    AddF64([Term<f64>; 2]),
    Multiply([Encoding; 2], f32),
    Divide([Encoding; 2], f32),
}

/// An addition, subtraction, multiplication or division of two equally long runs of codes.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    formula: Formula,
    to: Encoding,
}

impl Combine {
    /// `a + sign * b`
    pub fn add(a: Encoding, b: Encoding, sign: f64, to: Encoding) -> Self {
        let terms = [(a, 1.0), (b, sign)].map(|(encoding, sign)| Term {
            encoding,
            factor: sign * to.per_step(encoding.scale),
        });
        let formula = if terms.iter().all(|t| t.factor.abs() <= F32_SAFE_FACTOR) {
            Formula::Add(terms.map(|Term { encoding, factor }| Term {
                encoding,
                factor: factor as f32,
            }))
        } else {
            Formula::AddF64(terms)
        };
        Combine { formula, to }
    }

    pub fn multiply(a: Encoding, b: Encoding, to: Encoding) -> Self {
        let factor = to_f32(to.per_step(f64::from(a.scale) * f64::from(b.scale)));
        let formula = Formula::Multiply([a, b], factor);
        Combine { formula, to }
    }

    pub fn divide(a: Encoding, b: Encoding, to: Encoding) -> Self {
        let factor = to_f32(to.per_step(f64::from(a.scale) / f64::from(b.scale)));
        let formula = Formula::Divide([a, b], factor);
        Combine { formula, to }
    }

    /// The terms and the result's encoding, if this is an addition in `f32`.
    pub fn as_addition(&self) -> Option<([Term<f32>; 2], Encoding)> {
        match self.formula {
            Formula::Add(terms) => Some((terms, self.to)),
            Formula::AddF64(_) | Formula::Multiply(..) | Formula::Divide(..) => None,
        }
    }

    #[inline]
    pub fn apply(&self, cpu: Cpu, a: &[u16], b: &[u16], out: &mut [u16]) {
        match self.formula {
            Formula::Add(terms) => lanes::add(cpu, a, b, terms, self.to, out),
            Formula::AddF64(terms) => lanes::add_f64(cpu, a, b, terms, self.to, out),
            Formula::Divide(from, factor) => lanes::divide(cpu, a, b, from, factor, self.to, out),
            Formula::Multiply(from, factor) => {
                lanes::multiply(cpu, a, b, from, factor, self.to, out)
            }
        }
    }
}

/// A [`Combine`] with broadcasting.
#[derive(Debug)]
pub struct Binary {
    combine: Combine,
    walk: Walk<2>,
}

impl Binary {
    pub fn new(combine: Combine, operands: [&[usize]; 2], shape: &[usize]) -> Self {
        let strides = operands.map(|operand| {
            let own = operand.iter().zip(strides(operand));
            let own = own.map(|(&size, stride)| if size == 1 { 0 } else { stride });
            std::iter::repeat_n(0, shape.len() - operand.len())
                .chain(own)
                .collect()
        });
        let walk = Walk::new(shape, strides);
        Binary { combine, walk }
    }

    pub fn run(
        &self,
        context: &mut Context,
        [a, b]: [&[u16]; 2],
        out: &mut [u16],
        span: Range<usize>,
    ) {
        /// A repeated operand is spelled out this many codes at a time.
        const REPEATS: usize = 256;
        let cpu = context.cpu;
        let [a_stride, b_stride] = self.walk.run_strides();
        context.pieces(out, span, 1, |first, out, _| {
            self.walk.runs(first, out.len(), |run, [i, j]| {
                if a_stride == b_stride {
                    return self.combine.apply(cpu, &a[i..], &b[j..], &mut out[run]);
                }
                let repeated = [if a_stride == 0 { a[i] } else { b[j] }; REPEATS];
                for (part, out) in out[run].chunks_mut(REPEATS).enumerate() {
                    let (a, b) = match a_stride {
                        0 => (&repeated[..], &b[j + part * REPEATS..]),
                        _ => (&a[i + part * REPEATS..], &repeated[..]),
                    };
                    self.combine.apply(cpu, a, b, out);
                }
            });
        });
    }
}

/// The logistic function.
#[derive(Debug)]
pub struct Sigmoid {
    pub from: Encoding,
    pub to: Encoding,
}

impl Sigmoid {
    pub fn run(&self, context: &mut Context, input: &[u16], out: &mut [u16], span: Range<usize>) {
        let from = Term {
            encoding: self.from,
            factor: to_f32(f64::from(self.from.scale) * std::f64::consts::LOG2_E),
        };
        let (cpu, one) = (context.cpu, to_f32(self.to.per_step(1.0)));
        context.pieces(out, span, 1, |first, out, _| {
            lanes::sigmoid(cpu, &input[first..], from, one, self.to, out);
        });
    }
}

/// Any function of one code, as a table with an entry for each.
pub fn look_up(
    context: &mut Context,
    [input, table]: [&[u16]; 2],
    out: &mut [u16],
    span: Range<usize>,
) {
    context.pieces(out, span, 1, |first, out, _| {
        let pairs = out.iter_mut().zip(&input[first..]);
        // No code lies outside a whole table, so that loop checks none.
        match table.first_chunk::<{ 1 << 16 }>() {
            Some(whole) => pairs.for_each(|(out, &code)| *out = whole[usize::from(code)]),
            None => pairs.for_each(|(out, &code)| *out = table[usize::from(code)]),
        }
    });
}

/// How numbers are stored on one side of a [`Convert`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    F32,
    U8(Encoding),
    U16(Encoding),
}

impl Storage {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        match self {
            Storage::F32 => 4,
            Storage::U8(_) => 1,
            Storage::U16(_) => 2,
        }
    }
}

/// A change of storage or encoding. With `rectify`, negative codes first become zero.
#[derive(Debug)]
pub struct Convert {
    pub from: Storage,
    pub to: Storage,
    pub rectify: bool,
}

impl Convert {
    pub fn run(&self, context: &mut Context, input: &[u8], out: &mut [u8], span: Range<usize>) {
        match self.to {
            Storage::U8(to) => self.to_codes::<u8>(context, input, to, out, span),
            Storage::U16(to) => self.to_codes::<u16>(context, input, to, cast_slice_mut(out), span),
            Storage::F32 => self.to_reals(context, input, cast_slice_mut(out), span),
        }
    }

    fn to_reals(&self, context: &mut Context, input: &[u8], out: &mut [f32], span: Range<usize>) {
        let cpu = context.cpu;
        context.pieces(out, span, 1, |first, out, _| match self.from {
            Storage::F32 => out.copy_from_slice(&cast_slice(input)[first..][..out.len()]),
            Storage::U8(from) => lanes::dequantize(cpu, &input[first..], from, out),
            Storage::U16(from) => {
                lanes::dequantize::<u16>(cpu, &cast_slice(input)[first..], from, out)
            }
        });
    }

    fn to_codes<T: Code>(
        &self,
        context: &mut Context,
        input: &[u8],
        to: Encoding,
        out: &mut [T],
        span: Range<usize>,
    ) {
        let cpu = context.cpu;
        let floor = |from: Encoding| if self.rectify { from.zero } else { 0 };
        let term = |encoding: Encoding| Term {
            encoding,
            factor: to_f32(to.per_step(encoding.scale)),
        };
        context.pieces(out, span, 1, |first, out, _| match self.from {
            Storage::F32 => lanes::quantize(cpu, &cast_slice(input)[first..], to, out),
            Storage::U8(from) => {
                lanes::requantize(cpu, &input[first..], floor(from), term(from), to, out)
            }
            Storage::U16(from) => {
                let input: &[u16] = &cast_slice(input)[first..];
                lanes::requantize(cpu, input, floor(from), term(from), to, out);
            }
        });
    }
}
