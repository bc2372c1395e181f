//! Between the caller's numbers and those that a method takes and gives.

use bytemuck::{bytes_of, pod_read_unaligned as read};
use half::{bf16, f16};
use ptero_runtime::ScalarType::{
    self, BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64,
};
use ptero_runtime::{Method, MethodMeta, OwnedTensor, Quantization, TensorInfo};

use crate::Error;

const TYPES: [ScalarType; 13] = [
    F32, F64, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8, Bool,
];

/// Makes a tensor from little-endian elements and the name of their type, such as `f32` or `bool`.
pub fn tensor_from_bytes(
    type_name: &str,
    shape: &[usize],
    bytes: &[u8],
) -> Result<OwnedTensor, Error> {
    let Some(scalar_type) = TYPES.into_iter().find(|it| it.to_string() == type_name) else {
        let names = TYPES.map(|it| it.to_string()).join(", ");
        return Err(Error::Setting(format!(
            "a tensor cannot hold `{type_name}`; use one of {names}"
        )));
    };
    OwnedTensor::from_bytes(TensorInfo::new(scalar_type, shape), bytes).map_err(|error| match error
    {
        ptero_runtime::Error::Tensor(problem) => Error::Setting(problem),
        error => error.into(),
    })
}

/// An element. Every integer is exact in `whole`, which a fraction does not have.
#[derive(Clone, Copy)]
struct Number {
    real: f64,
    whole: Option<i128>,
}

impl Number {
    fn real(real: f64) -> Self {
        let whole = (real.fract() == 0.0).then_some(real as i128);
        Self { real, whole }
    }

    fn whole(whole: impl Into<i128>) -> Self {
        let whole = whole.into();
        Self {
            real: whole as f64,
            whole: Some(whole),
        }
    }
}

/// The tensor's type is one of [`TYPES`].
fn numbers(tensor: &OwnedTensor) -> impl Iterator<Item = Number> {
    let scalar_type = tensor.info().scalar_type;
    tensor
        .bytes()
        .chunks_exact(scalar_type.size())
        .map(move |bytes| match scalar_type {
            F64 => Number::real(read(bytes)),
            F32 => Number::real(read::<f32>(bytes).into()),
            F16 => Number::real(read::<f16>(bytes).into()),
            BF16 => Number::real(read::<bf16>(bytes).into()),
            I64 => Number::whole(read::<i64>(bytes)),
            I32 => Number::whole(read::<i32>(bytes)),
            I16 => Number::whole(read::<i16>(bytes)),
            I8 => Number::whole(read::<i8>(bytes)),
            U64 => Number::whole(read::<u64>(bytes)),
            U32 => Number::whole(read::<u32>(bytes)),
            U16 => Number::whole(read::<u16>(bytes)),
            _ => Number::whole(bytes[0]),
        })
}

/// The elements as floats, or none if they are no floats, integers or booleans.
pub fn reals(tensor: &OwnedTensor) -> Vec<f32> {
    match TYPES.contains(&tensor.info().scalar_type) {
        true => numbers(tensor).map(|it| it.real as f32).collect(),
        false => Vec::new(),
    }
}

/// The least and the greatest value of a type that is not a float.
fn range(scalar_type: ScalarType) -> Option<(i128, i128)> {
    let count = 1_i128 << (8 * scalar_type.size().min(8));
    match scalar_type {
        Bool => Some((0, 1)),
        U8 | U16 | U32 | U64 => Some((0, count - 1)),
        I8 | I16 | I32 | I64 => Some((-count / 2, count / 2 - 1)),
        _ => None,
    }
}

/// Gives the tensor the type that a method takes, or says what is wrong with it.
pub(super) fn input(
    given: &OwnedTensor,
    wanted: ScalarType,
    quantization: Option<Quantization>,
) -> Result<OwnedTensor, String> {
    let info = TensorInfo::new(wanted, &given.info().shape[..]);
    let given_type = given.info().scalar_type;
    let tensor = |bytes: &[u8]| {
        OwnedTensor::from_bytes(info, bytes).map_err(|error| format!("is too large: {error}"))
    };
    if given_type == wanted {
        return tensor(given.bytes());
    }
    if !TYPES.contains(&wanted) || !TYPES.contains(&given_type) {
        return Err(format!("must be {wanted}, not {given_type}"));
    }
    let mut bytes = Vec::new();
    for Number { real, whole } in numbers(given) {
        let misfit = || format!("must be {wanted}, which cannot hold {real}");
        let Some((least, greatest)) = range(wanted) else {
            let is_finite = push_float(&mut bytes, wanted, real);
            if real.is_finite() && !is_finite {
                return Err(misfit());
            }
            continue;
        };
        let code = match quantization {
            Some(_) if real.is_nan() => None,
            Some(Quantization { scale, zero_point }) => {
                // The same arithmetic as PyTorch's `quantize_per_tensor`.
                let steps = (real as f32 * (1.0 / scale)).round_ties_even() as i64;
                Some((i128::from(steps) + i128::from(zero_point)).clamp(least, greatest))
            }
            None => whole.filter(|whole| (least..=greatest).contains(whole)),
        };
        bytes.extend(&code.ok_or_else(misfit)?.to_le_bytes()[..wanted.size()]);
    }
    tensor(&bytes)
}

/// Appends `real` as a float of this type, and says whether that is finite.
fn push_float(bytes: &mut Vec<u8>, scalar_type: ScalarType, real: f64) -> bool {
    macro_rules! push {
        ($float:expr) => {{
            let float = $float;
            bytes.extend(bytes_of(&float));
            float.is_finite()
        }};
    }
    match scalar_type {
        F16 => push!(f16::from_f64(real)),
        BF16 => push!(bf16::from_f64(real)),
        F32 => push!(real as f32),
        _ => push!(real),
    }
}

/// Turns codes and 16-bit floats into `f32`.
pub(super) fn output(
    tensor: OwnedTensor,
    quantization: Option<Quantization>,
) -> Result<OwnedTensor, Error> {
    let scalar_type = tensor.info().scalar_type;
    let floats: Vec<f32> = match quantization.filter(|_| range(scalar_type).is_some()) {
        Some(Quantization { scale, zero_point }) => {
            let real = |code: Number| (code.real - f64::from(zero_point)) as f32 * scale;
            numbers(&tensor).map(real).collect()
        }
        None if matches!(scalar_type, F16 | BF16) => {
            numbers(&tensor).map(|it| it.real as f32).collect()
        }
        None => return Ok(tensor),
    };
    Ok(OwnedTensor::new(&tensor.info().shape[..], &floats)?)
}

/// Refuses a method unless it has one input and one output, of these shapes.
pub(crate) fn check_shapes(
    meta: &MethodMeta,
    takes: &[usize],
    gives: &[usize],
) -> Result<(), Error> {
    match (&meta.inputs[..], &meta.outputs[..]) {
        ([input], [output]) if input.shape == takes && output.shape == gives => Ok(()),
        _ => Err(Error::Contract {
            method: meta.name.clone(),
            problem: format!("it must take {takes:?} and give {gives:?}"),
        }),
    }
}

/// Runs a method that has passed [`check_shapes`], and gives its output as real numbers.
pub(crate) fn run_to_floats(method: &mut Method, given: &OwnedTensor) -> Result<Vec<f32>, Error> {
    let declared = method.meta().inputs[0].scalar_type;
    let scalar_type = method.input_type(0).unwrap_or(declared);
    let converted = input(given, scalar_type, method.input_quantization(0));
    let converted = converted.map_err(|why| Error::Contract {
        method: method.meta().name.clone(),
        problem: format!("its input {why}"),
    })?;
    let result = method.run(&[converted])?.swap_remove(0);
    let floats = output(result, method.output_quantization(0))?;
    Ok(floats.as_slice()?.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn doubles(values: &[f64]) -> OwnedTensor {
        OwnedTensor::new([values.len()], values).unwrap()
    }

    #[test]
    fn floats_become_codes_and_come_back() {
        let encoding = Some(Quantization {
            scale: 0.5,
            zero_point: 10,
        });
        let codes = input(&doubles(&[0.0, 1.3, -9.0, 1e9]), U8, encoding).unwrap();
        assert_eq!(codes.bytes(), [10, 13, 0, 255]);
        assert_eq!(input(&codes, U8, encoding).unwrap().bytes(), codes.bytes());
        let floats = output(codes, encoding).unwrap();
        assert_eq!(floats.as_slice::<f32>().unwrap(), [0.0, 1.5, -5.0, 122.5]);
    }

    #[test]
    fn a_value_that_would_be_lost_is_refused() {
        let ids = input(&doubles(&[-3.0, 70_000.0]), I32, None).unwrap();
        assert_eq!(ids.as_slice::<i32>().unwrap(), [-3, 70_000]);
        let cases = [
            (0.5, I64),
            (f64::NAN, I64),
            (f64::INFINITY, I64),
            (128.0, I8),
            (-1.0, U16),
            (2.0, Bool),
            (1e5, F16),
        ];
        for (value, wanted) in cases {
            let message = input(&doubles(&[value]), wanted, None).unwrap_err();
            assert_eq!(
                message,
                format!("must be {wanted}, which cannot hold {value}")
            );
        }
    }
}
