//! Runs an encoder on token ids: the calls, and then the head.

use std::ops::ControlFlow;

use ptero_problem::problem;
use ptero_runtime::{Backend, Method, Profiler, Program};

use super::signature::Signature;
use super::stage::Stage;
use super::{EncoderBatch, EncoderConfig, EncoderHead, EncoderInput};
use crate::{BackendKind, Error, Manifest};

/// Texts share a call up to this many tokens. A longer call reads each weight for more tokens,
/// but its attention grows with the square.
const PACKED_TOKENS: usize = 256;
/// On a CPU, more than this outgrows the caches and saves no time on the weights.
const PACKED_TOKENS_ON_CPU: usize = 128;

/// How far a long piece of work is, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Those that are done.
    pub done: usize,
    /// All of them.
    pub total: usize,
}

#[derive(Debug)]
pub(crate) struct Encoder {
    /// Shortest first.
    stages: Vec<Stage>,
    head: EncoderHead,
    causal: bool,
    /// The tokens up to which texts share a call.
    capacity: usize,
}

impl Encoder {
    pub fn load(
        program: &Program,
        manifest: &Manifest,
        config: &EncoderConfig,
        backends: &[&dyn Backend],
        profiler: Option<Profiler>,
    ) -> Result<Self, Error> {
        let signatures = Signature::all(program, manifest, config)?;
        let head = read_head(program, config)?;
        let mut options = ptero_runtime::LoadOptions::default();
        options.profiler = profiler;
        let mut stages = Vec::new();
        for signature in &signatures {
            let method = Method::load_with(program, &signature.name, backends, &options)?;
            let delegate = (program.method(&signature.name)).and_then(|it| it.delegates.first());
            let backend = delegate.and_then(|it| backends.iter().find(|own| own.id() == it.id));
            stages.push(Stage::new(method, signature, backend.copied())?);
        }
        let packed = stages.iter().rfind(|it| it.len <= PACKED_TOKENS);
        let mut capacity = packed.unwrap_or(&stages[0]).len;
        if BackendKind::of(program) == BackendKind::Cpu {
            capacity = capacity.min(PACKED_TOKENS_ON_CPU);
        }
        Ok(Self {
            capacity,
            stages,
            head,
            causal: config.causal,
        })
    }

    /// The head's result for each input, none of which is empty or longer than the model takes.
    pub fn run(
        &mut self,
        inputs: &[EncoderInput],
        mut on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Vec<Vec<f32>>, Error> {
        let lengths = Vec::from_iter(inputs.iter().map(|input| input.ids.len()));
        let mut progress = Progress {
            done: 0,
            total: lengths.iter().sum(),
        };
        let mut results = vec![Vec::new(); inputs.len()];
        for call in EncoderBatch::pack(&lengths, self.capacity) {
            if on_progress(progress).is_break() {
                return Err(Error::Cancelled);
            }
            let texts = Vec::from_iter(call.iter().map(|&index| &inputs[index]));
            let tokens: usize = call.iter().map(|&index| lengths[index]).sum();
            let shortest = self.stages.partition_point(|stage| stage.len < tokens);
            let stage = &mut self.stages[shortest];
            let batch = EncoderBatch {
                texts: &texts,
                len: stage.len,
                causal: self.causal,
            };
            stage.run(batch)?;
            for (&index, rows) in call.iter().zip(batch.rows()) {
                results[index] = self.head.apply(&stage.rows(rows), inputs[index].unpooled);
            }
            progress.done += tokens;
        }
        if !results.iter().flatten().all(|value| value.is_finite()) {
            return Err(Error::WrongModel(problem!(
                "the model gave a result that is no finite number";
                "export it again with an integer recipe, such as 16a8w"
            )));
        }
        Ok(results)
    }
}

pub(super) fn read_head(program: &Program, config: &EncoderConfig) -> Result<EncoderHead, Error> {
    EncoderHead::new(config, |step| {
        let bytes = program.named_data(&EncoderConfig::weights_key(step));
        let (values, _) = bytes.as_deref().unwrap_or_default().as_chunks();
        values.iter().copied().map(f32::from_le_bytes).collect()
    })
}
