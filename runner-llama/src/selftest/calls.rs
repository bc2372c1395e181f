//! The twin's answers for the methods that keep no state.

use ptero_runtime::schema::ProgramBuilder;
use ptero_runtime::{OwnedTensor, Program};
use serde::{Deserialize, Serialize};

use crate::module::reals;
use crate::tensor_from_bytes;

/// The elements of an output that are compared, if it has as many.
const COMPARED: usize = 2048;
/// A prime step reaches every row and every channel, whatever the shape.
const STEP: u64 = 2_654_435_761;
const MAX_BYTES: usize = 16 << 20;

/// One call of a method that keeps no state, with what the twin answered.
/// [`selftest`](crate::selftest()) repeats it.
#[derive(Debug)]
pub struct ProbeCall {
    pub(super) record: Record,
    pub(super) inputs: Vec<OwnedTensor>,
}

/// It is stored as JSON, and readers skip keys that they do not know.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub method: String,
    pub min_cosine: f64,
    /// The type and shape of each input, whose elements are named data of their own.
    inputs: Vec<(String, Vec<usize>)>,
    /// Some elements of each output.
    outputs: Vec<Vec<f32>>,
}

impl ProbeCall {
    /// The key of the named data that lists a file's calls.
    pub const KEY: &str = "ptero.probe.calls";

    /// `outputs` are the twin's real values for `inputs`. A device passes if the cosine of each of
    /// its own with them is at least `min_cosine`.
    pub fn new(
        method: &str,
        inputs: Vec<OwnedTensor>,
        outputs: &[Vec<f32>],
        min_cosine: f64,
    ) -> Self {
        let describe = |input: &OwnedTensor| {
            let info = input.info();
            (info.scalar_type.to_string(), info.shape.clone())
        };
        let record = Record {
            method: method.into(),
            min_cosine,
            inputs: inputs.iter().map(describe).collect(),
            outputs: outputs.iter().map(|it| excerpt(it)).collect(),
        };
        Self { record, inputs }
    }

    /// Stores all the `calls` of a program.
    pub fn store(calls: &[&Self], program: &mut ProgramBuilder) {
        if calls.is_empty() {
            return;
        }
        for (call, stored) in calls.iter().enumerate() {
            for (index, input) in stored.inputs.iter().enumerate() {
                program.add_named_data(input_key(call, index), input.bytes().to_vec());
            }
        }
        let records = Vec::from_iter(calls.iter().map(|call| &call.record));
        let json = serde_json::to_vec(&records).expect("strings and numbers always serialize");
        program.add_named_data(Self::KEY, json);
    }

    /// Reads each call that `list`, the data under [`Self::KEY`], names. A damaged one is `None`.
    pub(super) fn read<'a>(
        program: &'a Program,
        list: &[u8],
    ) -> Option<impl Iterator<Item = Option<Self>> + use<'a>> {
        let list = Some(list).filter(|list| list.len() <= MAX_BYTES)?;
        let records: Vec<Record> = serde_json::from_slice(list).ok()?;
        let has_calls = !records.is_empty();
        let calls = records.into_iter().enumerate().map(|(call, record)| {
            let mut inputs = Vec::new();
            for (index, (type_name, shape)) in record.inputs.iter().enumerate() {
                let bytes = program.named_data(&input_key(call, index))?;
                inputs.push(tensor_from_bytes(type_name, shape, &bytes).ok()?);
            }
            Some(Self { record, inputs })
        });
        has_calls.then_some(calls)
    }

    /// The lowest cosine of one of `outputs` with the twin's.
    pub(super) fn compare(&self, outputs: &[OwnedTensor]) -> f64 {
        let expected = &self.record.outputs;
        if outputs.len() != expected.len() {
            return -1.0;
        }
        let pairs = expected.iter().zip(outputs);
        let cosines = pairs.map(|(expected, output)| cosine(expected, &excerpt(&reals(output))));
        cosines.fold(1.0, f64::min)
    }
}

fn input_key(call: usize, index: usize) -> String {
    format!("{}.{call}.{index}", ProbeCall::KEY)
}

fn excerpt(values: &[f32]) -> Vec<f32> {
    if values.len() <= COMPARED {
        return values.to_vec();
    }
    let position = |index| (index * STEP % values.len() as u64) as usize;
    Vec::from_iter((0..COMPARED as u64).map(|index| values[position(index)]))
}

/// The cosine of the angle between two vectors. Two of zeros agree. If one holds what is no number,
/// or their lengths differ, they are as far apart as can be.
pub fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        let pairs = a.iter().zip(b);
        pairs.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
    };
    let lengths = (dot(a, a) * dot(b, b)).sqrt();
    if !lengths.is_finite() || a.len() != b.len() {
        -1.0
    } else if lengths == 0.0 {
        f64::from(a == b)
    } else {
        (dot(a, b) / lengths).clamp(-1.0, 1.0)
    }
}
