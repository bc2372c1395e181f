//! A backend that does no work, so that what is left is the runner's.

use ptero_runtime::{Backend, BackendError, Call, Delegate, DelegateRequest, Quantization};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::layout::{BACKEND_ID, Layout};

const SCALE: f32 = 64.0 / 65535.0;

/// Always gives the same logits.
#[derive(Clone)]
pub struct Idle {
    logits: Vec<u16>,
    inputs: usize,
    written: bool,
}

impl Idle {
    /// The token of rank `n` has a probability in proportion to `n` to the power of `-steepness`.
    pub fn new(layout: &Layout, steepness: f32) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let code = |rank| {
            let nats = steepness * (rank as f32).ln() + rng.random::<f32>() * 0.1;
            (60_000.0 - nats / SCALE) as u16
        };
        let mut logits: Vec<_> = (1..=layout.vocab).map(code).collect();
        logits.shuffle(&mut rng);
        let inputs = 2 + layout.masks() + layout.caches(1).len();
        Self {
            logits,
            inputs,
            written: false,
        }
    }
}

impl Backend for Idle {
    fn id(&self) -> &str {
        BACKEND_ID
    }

    fn init(&self, _: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        Ok(Box::new(self.clone()))
    }
}

impl Delegate for Idle {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        let (_, mut outputs) = call.arguments.split(self.inputs)?;
        if !std::mem::replace(&mut self.written, true) {
            let row = bytemuck::cast_slice(&self.logits);
            let rows = outputs.get_mut(0).unwrap().chunks_exact_mut(row.len());
            rows.for_each(|to| to.copy_from_slice(row));
        }
        Ok(())
    }

    fn quantization(&self, _: usize) -> Option<Quantization> {
        Some(Quantization {
            scale: SCALE,
            zero_point: 32768,
        })
    }
}
