//! A backend whose logits are a digest of every key and value that a token's masks let it see.
//!
//! One misplaced byte of the cache, the masks or the positions changes them, and
//! [`expected_logits`] computes the same from the tokens alone.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use half::f16;
use ptero_runtime::{Backend, BackendError, Call, Delegate, DelegateRequest, ScalarType};

use super::layout::{BACKEND_ID, Layout};

/// A call of the delegate fails if it is given this token.
pub const POISON: u32 = 7;

/// The method's width, the valid rows, and the rows whose logits were wanted.
pub type Recorded = (usize, usize, std::ops::Range<usize>);

#[derive(Clone)]
pub struct Digest {
    layout: Layout,
    width: usize,
    calls: Arc<Mutex<Vec<Recorded>>>,
    /// The context of each call.
    pub contexts: Arc<Mutex<Vec<usize>>>,
}

impl Digest {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            width: 0,
            calls: Arc::default(),
            contexts: Arc::default(),
        }
    }

    pub fn take_calls(&self) -> Vec<Recorded> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Where each byte of the token in `slot` is: its tensor, and its offset in that.
fn places(layout: &Layout, slots: usize, slot: usize) -> Vec<(usize, usize)> {
    let (tensors, size, channels) = (
        layout.caches(1).len(),
        layout.cache.size(),
        layout.head_size,
    );
    let heads = if layout.per_head { 1 } else { layout.heads };
    let mut places = Vec::new();
    for tensor in 0..tensors {
        for (head, channel) in (0..heads * channels).map(|it| (it / channels, it % channels)) {
            let element = match tensor < tensors / 2 {
                true => (head * channels + channel) * slots + slot,
                false => (head * slots + slot) * channels + channel,
            };
            places.extend((0..size).map(|byte| (tensor, element * size + byte)));
        }
    }
    places
}

fn entry(layout: &Layout, token: u32, position: usize) -> Vec<u8> {
    let len = 2 * layout.layers * layout.heads * layout.head_size * layout.cache.size();
    let seed = hash((token, position)) | 1;
    (1..=len as u64)
        .map(|it| (seed.wrapping_mul(it) >> 56) as u8 | 1)
        .collect()
}

fn logits(layout: &Layout, seen_by_mask: &[Vec<&Vec<u8>>]) -> Vec<f32> {
    let digest = hash(seen_by_mask).to_le_bytes();
    (0..layout.vocab)
        .map(|token| digest[token].into())
        .collect()
}

/// The logits that follow each of `tokens`.
pub fn expected_logits(layout: &Layout, tokens: &[u32]) -> Vec<Vec<f32>> {
    let entries: Vec<_> = (tokens.iter().enumerate())
        .map(|(at, &token)| entry(layout, token, at))
        .collect();
    let after = |end: usize| {
        let windows = [end].into_iter().chain(layout.window);
        let seen = windows.map(|window| entries[end.saturating_sub(window)..end].iter().collect());
        logits(layout, &seen.collect::<Vec<_>>())
    };
    (1..=tokens.len()).map(after).collect()
}

fn number(bytes: &[u8], scalar: ScalarType, index: usize) -> f32 {
    let bytes = &bytes[index * scalar.size()..][..scalar.size()];
    match scalar {
        ScalarType::F32 => bytemuck::pod_read_unaligned(bytes),
        ScalarType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
        _ => bytes
            .iter()
            .rev()
            .fold(0.0, |sum, &byte| sum * 256.0 + f32::from(byte)),
    }
}

fn encode(value: f32, scalar: ScalarType) -> Vec<u8> {
    match scalar {
        ScalarType::F32 => value.to_le_bytes().into(),
        ScalarType::F16 => f16::from_f32(value).to_le_bytes().into(),
        _ => (value as u16).to_le_bytes()[..scalar.size()].into(),
    }
}

fn attends(mask: &[u8], scalar: ScalarType, index: usize) -> bool {
    let value = number(mask, scalar, index);
    let (open, hidden) = match scalar {
        ScalarType::U8 => (255.0, value == 0.0),
        ScalarType::U16 => (65535.0, value == 0.0),
        _ => (0.0, value.is_finite() && value < -1000.0),
    };
    assert!(hidden || value == open, "a mask holds {value}");
    !hidden
}

impl Backend for Digest {
    fn id(&self) -> &str {
        BACKEND_ID
    }

    fn init(&self, request: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        let width = request.arguments[0].shape[1];
        let context = *request.arguments[1].shape.last().unwrap();
        Ok(Box::new(Self {
            width,
            layout: Layout {
                context,
                ..self.layout
            },
            ..self.clone()
        }))
    }
}

impl Delegate for Digest {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        let (layout, width) = (&self.layout, self.width);
        let (slots, scalar) = (layout.context - width, layout.activations);
        let input_count = call.arguments.len() - 1 - layout.caches(1).len();
        let (inputs, mut outputs) = call.arguments.split(input_count)?;
        let inputs: Vec<_> = inputs.iter().collect();
        let (masks, rest) = inputs[1..].split_at(layout.masks());
        let valid = call.hints.valid_rows.unwrap();
        let wanted = call.hints.wanted_rows.clone().unwrap();
        self.calls
            .lock()
            .unwrap()
            .push((width, valid, wanted.clone()));

        self.contexts.lock().unwrap().push(layout.context);

        let position = |row| {
            rest.first()
                .map_or(row, |it| number(it, ScalarType::I32, row) as usize)
        };
        let cached = |slot| {
            places(layout, slots, slot)
                .into_iter()
                .map(|(it, at)| rest[1 + it][at])
        };
        let mut entries: Vec<Vec<u8>> = (0..slots).map(|slot| cached(slot).collect()).collect();
        let unused = entries[position(0)..].iter().flatten();
        assert!(
            unused.copied().all(|byte| byte == 0),
            "a free slot is not zero"
        );
        assert!(
            position(width - 1) < layout.context,
            "a position is past the RoPE table"
        );

        outputs.iter_mut().for_each(|output| output.fill(0xEE));
        for row in 0..valid {
            let token = number(inputs[0], layout.tokens, row) as u32;
            if token == POISON {
                return Err("the token is poisoned".into());
            }
            entries.push(entry(layout, token, position(row)));
            for ((tensor, at), &byte) in places(layout, width, row)
                .into_iter()
                .zip(&entries[slots + row])
            {
                outputs.get_mut(1 + tensor).unwrap()[at] = byte;
            }
        }
        for row in wanted {
            let seen = masks.iter().map(|mask| {
                let open = (0..layout.context)
                    .filter(|it| attends(mask, scalar, row * layout.context + it));
                open.map(|column| &entries[column]).collect()
            });
            let logits = logits(layout, &seen.collect::<Vec<_>>());
            let bytes: Vec<_> = logits
                .into_iter()
                .flat_map(|it| encode(it, scalar))
                .collect();
            outputs.get_mut(0).unwrap()[row * bytes.len()..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(())
    }
}
