//! Deciding what goes in which segment.

use std::collections::HashMap;

use super::{ProgramBuilder, padded};
use crate::{DataId, Payload, Storage, Value, checksum};

/// Enough for any SIMD load, and a multiple of every cache line.
pub(super) const SEGMENT_ALIGNMENT: u64 = 128;

/// Constants come first, then initial states, blobs, named data and the record of checksums.
pub(super) struct Segments {
    /// Every segment but the record of checksums, which is only known once these are written.
    pub payloads: Vec<Payload>,
    pub constants: PackedTensors,
    pub initial_states: Option<PackedTensors>,
    pub blobs: HashMap<DataId, u32>,
    pub named: Vec<(String, u32)>,
}

/// Tensors that share a segment.
pub(super) struct PackedTensors {
    pub segment: u32,
    /// Starts with the placeholder that stands for "no data".
    pub offsets: Vec<u64>,
    pub indices: HashMap<DataId, u32>,
}

impl Segments {
    pub fn new(builder: &ProgramBuilder) -> Self {
        let values = builder.methods.iter().flat_map(|method| &method.values);
        let (mut constants, mut states) = (Vec::new(), Vec::new());
        for tensor in values.filter_map(Value::as_tensor) {
            match tensor.storage {
                Storage::Constant(id) => constants.push(id),
                Storage::Mutable { initial, .. } => states.push(initial),
                _ => {}
            }
        }
        let mut payloads = Vec::new();
        let mut add = |payload: Payload| {
            payloads.push(payload);
            payloads.len() as u32 - 1
        };
        let constants = pack(&constants, &builder.data, &mut add);
        let initial_states = (!states.is_empty()).then(|| pack(&states, &builder.data, &mut add));
        let mut blobs = HashMap::new();
        for delegate in builder.methods.iter().flat_map(|method| &method.delegates) {
            blobs
                .entry(delegate.blob)
                .or_insert_with(|| add(builder.data[delegate.blob.0].clone()));
        }
        let mut named: Vec<_> = (builder.named_data.iter())
            .filter(|(key, _)| *key != checksum::KEY)
            .map(|(key, payload)| (key.clone(), add(payload.clone())))
            .collect();
        named.push((checksum::KEY.into(), payloads.len() as u32));
        Self {
            payloads,
            constants,
            initial_states,
            blobs,
            named,
        }
    }

    /// The offset and length of every segment.
    pub fn extents(&self) -> impl Iterator<Item = (u64, u64)> {
        let lens = self.payloads.iter().map(Payload::len);
        lens.chain([checksum::record_len(self.payloads.len() + 1)])
            .scan(0, |next, len| {
                let offset = *next;
                *next += padded(len);
                Some((offset, len))
            })
    }

    pub fn total_len(&self) -> u64 {
        self.extents()
            .last()
            .map_or(0, |(offset, len)| offset + len)
    }
}

fn pack(ids: &[DataId], data: &[Payload], add: &mut dyn FnMut(Payload) -> u32) -> PackedTensors {
    let (mut offsets, mut indices) = (vec![0], HashMap::new());
    let (mut segment, mut len) = (Payload::default(), 0);
    for &id in ids {
        if indices.contains_key(&id) {
            continue;
        }
        let offset = padded(len);
        segment = segment
            .chain(vec![0; (offset - len) as usize])
            .chain(data[id.0].clone());
        len = offset + data[id.0].len();
        indices.insert(id, offsets.len() as u32);
        offsets.push(offset);
    }
    PackedTensors {
        segment: add(segment),
        offsets,
        indices,
    }
}
