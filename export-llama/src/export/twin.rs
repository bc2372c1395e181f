//! The program for the CPU, loaded so that it can be judged.

use ptero_backend_cpu::{CpuBackend, Options};
use ptero_exir::Graph;
use ptero_runner_llama::{Decoder, Probe};
use ptero_runtime::Program;
use ptero_runtime::schema::ProgramBuilder;

use super::journal::Journal;
use super::lengths::Lengths;
use super::{Model, program};
use crate::Error;
use crate::scratch::Scratch;

/// The twin gives the same codes on every CPU, so only the stored answers' rounding is allowed.
pub(super) const MAX_SELFTEST_KL: f64 = 1e-4;

pub(super) struct Twin {
    pub program: ProgramBuilder,
    pub decoder: Decoder,
}

/// The twin takes as many threads as the rest of an export.
pub(super) fn backend() -> Result<CpuBackend, ptero_exir::Error> {
    let options = Options::default().with_threads(rayon::current_num_threads());
    CpuBackend::new(options).map_err(ptero_exir::Error::external)
}

impl Twin {
    pub fn pack(
        model: &Model,
        graph: &Graph,
        lengths: Lengths,
        label: &str,
        scratch: &Scratch,
        journal: &Journal,
    ) -> Result<Self, Error> {
        let program = program::twin(model, graph, lengths, label, scratch, journal)?;
        let path = scratch.path().join("twin.pte");
        program.write_to_path(&path)?;
        let backend = backend()?;
        let decoder = Decoder::load(&Program::open(&path)?, &[&backend])?;
        // The file stays mapped, and its room is free once the decoder is dropped.
        std::fs::remove_file(&path).map_err(Error::io("remove", &path))?;
        Ok(Self { program, decoder })
    }

    /// The answers on `text` for a file with the methods of `lengths`.
    pub fn probe(&mut self, text: &[u32], lengths: Lengths, max_kl: f64) -> Result<Probe, Error> {
        let methods = lengths.methods();
        let sizes = methods
            .iter()
            .map(|(name, it)| (&name[..], it.tokens, it.past + it.tokens));
        Ok(Probe::record(
            &mut self.decoder,
            text,
            &sizes.collect::<Vec<_>>(),
            max_kl,
        )?)
    }
}
