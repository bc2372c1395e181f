//! The backends that a [`Model`](super::Model) runs on.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use ptero_backend_cpu::CpuBackend;
use ptero_backend_qnn::{QnnBackend, diagnostics};
use ptero_backend_xnnpack::XnnpackBackend;
use ptero_runtime::{Backend, Program};

use super::pictures::Encoder;
use super::{Companions, LoadOptions, image_encoder};
use crate::decoder::TokenTable;
use crate::doctor::{self, Diagnosis, Severity};
use crate::{Decoder, Error, Manifest, inspect};

pub(crate) const BACKEND_IDS: [&str; 3] = [
    ptero_backend_qnn::BACKEND_ID,
    ptero_backend_cpu::BACKEND_ID,
    ptero_backend_xnnpack::BACKEND_ID,
];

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
    /// The CPU: a twin, or a file that ExecuTorch made for XNNPACK.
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

    pub(crate) fn of(program: &Program) -> Self {
        if inspect::delegates(program).any(|it| it.id == ptero_backend_qnn::BACKEND_ID) {
            Self::QNN_HERE
        } else {
            Self::Cpu
        }
    }

    /// The checks before a load. Their errors end it, and the rest is given to the caller.
    pub(crate) fn check(
        self,
        program: &Program,
        options: &LoadOptions,
    ) -> Result<Diagnosis, Error> {
        let mut diagnosis = doctor::before_load(program, options.qnn_sdk.as_deref());
        if !diagnosis.is_ok() {
            let mut findings = diagnosis.findings;
            findings.retain(|finding| finding.severity == Severity::Error);
            return Err(Error::CannotRun { findings });
        }
        self.check_options(program, options, &mut diagnosis);
        Ok(diagnosis)
    }

    /// Adds to the failure of the NPU's file at `path` where its twin should be.
    pub(crate) fn point_to_twin(
        self,
        cause: Error,
        path: &Path,
        manifest: Option<&Manifest>,
    ) -> Error {
        let twin = manifest.and_then(|manifest| Path::new(manifest.twin.as_ref()?).file_name());
        match twin.filter(|_| self != Self::Cpu) {
            Some(name) => Error::TryTwin {
                cause: Box::new(cause),
                twin: path.with_file_name(name),
            },
            None => cause,
        }
    }

    /// Reports the options that this backend has no use for.
    fn check_options(self, program: &Program, options: &LoadOptions, diagnosis: &mut Diagnosis) {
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
        if !options.data.is_empty() && !inspect::needs_data_file(program) {
            let cause = "a .ptd file has no effect, as the program holds all of its weights";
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

/// The backends that a program needs. One for the NPU alone starts no threads.
pub(crate) struct Backends {
    backends: Vec<Box<dyn Backend>>,
    /// The NPU's warnings while the program loads. Later ones go to [`diagnostics::warn`].
    early_warnings: Arc<Mutex<Option<Vec<String>>>>,
}

impl Backends {
    pub fn start(program: &Program, options: &LoadOptions) -> Result<Self, Error> {
        let early_warnings = Arc::new(Mutex::new(None::<Vec<_>>));
        let heard = early_warnings.clone();
        let warn = move |warning: &str| match heard.lock().as_deref_mut() {
            Ok(Some(early)) => early.push(warning.to_owned()),
            _ => diagnostics::warn(warning),
        };
        let mut qnn = QnnBackend::new()
            .with_warnings(warn)
            .with_shared_buffers(options.shared_buffers)
            .with_performance(options.performance.unwrap_or_default());
        if let Some(sdk) = &options.qnn_sdk {
            qnn = qnn.with_sdk(sdk);
        }
        let mut backends: Vec<Box<dyn Backend>> = vec![Box::new(qnn)];
        let needs = |id| inspect::delegates(program).any(|it| it.id == id);
        let threads = options.threads.map(usize::from);
        let cpu = ptero_backend_cpu::Options::default().with_threads(threads);
        if needs(ptero_backend_cpu::BACKEND_ID) {
            let twin = CpuBackend::new(cpu).map_err(|error| Error::Setting(error.to_string()))?;
            backends.push(Box::new(twin));
        }
        // A file without delegates has no other threads for its operators.
        if needs(ptero_backend_xnnpack::BACKEND_ID) || inspect::delegates(program).next().is_none()
        {
            let xnnpack =
                XnnpackBackend::new(cpu).map_err(|error| Error::Setting(error.to_string()))?;
            backends.push(Box::new(xnnpack));
        }
        Ok(Self {
            backends,
            early_warnings,
        })
    }

    pub fn list(&self) -> Vec<&dyn Backend> {
        self.backends.iter().map(AsRef::as_ref).collect()
    }

    /// Like [`Self::start`], but warnings are held back for [`Self::report_warnings`].
    pub fn start_loading(program: &Program, options: &LoadOptions) -> Result<Self, Error> {
        let backends = Self::start(program, options)?;
        backends.replace_warnings(Some(Vec::new()));
        Ok(backends)
    }

    /// Ends the loading, and makes findings of its warnings.
    pub fn report_warnings(self, diagnosis: &mut Diagnosis) {
        for warning in self.replace_warnings(None) {
            let fix = "run `doctor` on the device to check its libraries";
            diagnosis.report(Severity::Warning, "npu", warning, fix);
        }
    }

    fn replace_warnings(&self, new: Option<Vec<String>>) -> Vec<String> {
        let early = self.early_warnings.lock();
        let mut early = early.unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *early, new).unwrap_or_default()
    }
}

/// A load that failed has no findings, and its warnings may explain why.
impl Drop for Backends {
    fn drop(&mut self) {
        for warning in self.replace_warnings(None) {
            diagnostics::warn(&warning);
        }
    }
}

/// The decoder, and the image encoder if the manifest states one or there is one beside the file.
pub(super) fn load_networks(
    program: &Program,
    manifest: Option<&Manifest>,
    companions: Option<&Companions>,
    options: &LoadOptions,
    diagnosis: &mut Diagnosis,
) -> Result<(Decoder, Option<Encoder>), Error> {
    let started = Backends::start_loading(program, options)?;
    let backends = started.list();
    let mut decoder = Decoder::load_profiled(program, &backends, options.profiler.clone())?;
    if let Some(bytes) = options.cache_bytes {
        decoder.set_prefix_budget(bytes);
    }
    let mut method_options = ptero_runtime::LoadOptions::default();
    method_options.profiler.clone_from(&options.profiler);
    let row_len = decoder.picture_row_len().unwrap_or(0);
    if let Some(companions) = companions {
        let table = TokenTable::load(&companions.token_table, row_len, &backends, &method_options)?;
        decoder.set_token_table(table);
    }
    let load = |(program, it)| Encoder::load(program, it, row_len, &backends, &method_options);
    let encoder = image_encoder(program, manifest, companions)
        .map(load)
        .transpose()?;
    started.report_warnings(diagnosis);
    Ok((decoder, encoder))
}
