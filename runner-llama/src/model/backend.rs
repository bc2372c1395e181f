//! The backends that a [`Model`](super::Model) runs on.

use std::fmt;

use ptero_backend_cpu::CpuBackend;
use ptero_backend_qnn::QnnBackend;
use ptero_runtime::{Backend, Program};

use super::LoadOptions;
use crate::doctor::{Diagnosis, Severity};
use crate::{Decoder, Error, inspect};

pub(crate) const BACKEND_IDS: [&str; 2] =
    [ptero_backend_qnn::BACKEND_ID, ptero_backend_cpu::BACKEND_ID];

/// What runs a model. The file alone decides it: a run never falls back to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub enum BackendKind {
    /// The Hexagon NPU.
    #[serde(rename = "qnn")]
    Npu,
    /// Qualcomm's x86 emulator of the NPU.
    #[serde(rename = "qnn-emulator")]
    Emulator,
    /// The CPU.
    #[serde(rename = "cpu")]
    Cpu,
}

impl BackendKind {
    /// What runs QNN delegates on this machine.
    pub(crate) const QNN_HERE: Self = if cfg!(target_arch = "x86_64") {
        Self::Emulator
    } else {
        Self::Npu
    };

    pub(super) fn of(program: &Program) -> Self {
        if inspect::delegates(program).any(|it| it.id == ptero_backend_qnn::BACKEND_ID) {
            Self::QNN_HERE
        } else {
            Self::Cpu
        }
    }

    /// Reports the options that this backend has no use for.
    pub(super) fn check_options(self, options: &LoadOptions, diagnosis: &mut Diagnosis) {
        let unused = [
            (
                "the thread count",
                options.threads.is_some() && self != Self::Cpu,
            ),
            (
                "the performance mode",
                options.performance.is_some() && self != Self::Npu,
            ),
            (
                "the QNN SDK",
                options.qnn_sdk.is_some() && self == Self::Cpu,
            ),
        ];
        for (option, _) in unused.into_iter().filter(|&(_, unused)| unused) {
            let cause = format!("{option} has no effect on the backend `{self}`");
            diagnosis.report(Severity::Warning, "options", cause, "leave it out");
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Npu => "qnn",
            Self::Emulator => "qnn-emulator",
            Self::Cpu => "cpu",
        })
    }
}

pub(super) fn load_decoder(program: &Program, options: &LoadOptions) -> Result<Decoder, Error> {
    let mut qnn = QnnBackend::new()
        .with_shared_buffers(options.shared_buffers)
        .with_performance(options.performance.unwrap_or_default());
    if let Some(sdk) = &options.qnn_sdk {
        qnn = qnn.with_sdk(sdk);
    }
    // A file for the NPU alone starts no threads.
    let cpu = inspect::delegates(program).any(|it| it.id == ptero_backend_cpu::BACKEND_ID);
    let threads = options.threads.map(usize::from);
    let cpu =
        cpu.then(|| CpuBackend::new(ptero_backend_cpu::Options::default().with_threads(threads)));
    let cpu = cpu
        .transpose()
        .map_err(|error| Error::Setting(error.to_string()))?;
    let mut backends: Vec<&dyn Backend> = vec![&qnn];
    backends.extend(cpu.iter().map(|cpu| cpu as &dyn Backend));
    let mut decoder = Decoder::load_profiled(program, &backends, options.profiler.clone())?;
    if let Some(bytes) = options.cache_bytes {
        decoder.set_prefix_budget(bytes);
    }
    Ok(decoder)
}
