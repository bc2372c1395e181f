//! Lets a device show that it answers as the twin did at export.

mod calls;
mod probe;

use std::fmt;
use std::path::Path;
use std::time::Instant;

use ptero_backend_qnn::{Sdk, Soc};
use ptero_runtime::Program;
use ptero_runtime::schema::Checksums;
use serde::Serialize;

use crate::{
    BackendKind, Decoder, Error, Finding, LoadOptions, Manifest, Model, Module, Severity, inspect,
};
pub use calls::{ProbeCall, cosine};
pub use probe::Probe;

/// What [`selftest`] found. It displays as a summary, and serializes as a record for a bug report.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Selftest {
    /// Whether the file is whole, and every method answers as the twin did.
    pub ok: bool,
    /// Why not.
    pub failures: Vec<String>,
    /// The KL divergence from the twin, in nats, of the method that is furthest from it. Absent if
    /// the file is damaged, and so was not run, or has no decoder.
    pub kl: Option<f64>,
    /// The share of all positions at which the twin's token is picked.
    pub top1: Option<f64>,
    /// The limit for `kl`, which the export chose.
    pub max_kl: Option<f64>,
    /// The lowest cosine with the twin's outputs, of the methods that keep no state.
    pub cosine: Option<f64>,
    /// What ran the file.
    pub backend: BackendKind,
    /// The result of each method.
    pub methods: Vec<MethodResult>,
    /// The model's name.
    pub model: String,
    /// Its recipe.
    pub recipe: Option<String>,
    /// The chip that the file was made for.
    pub soc: Option<String>,
    /// The release of Qualcomm's SDK that compiled it.
    pub sdk_version: Option<String>,
    /// This machine's chip, if it is a Snapdragon.
    pub chip: Option<String>,
    /// This machine's architecture and system.
    pub platform: String,
    /// The release of Qualcomm's libraries here, if the file needs them and they tell it.
    pub runtime_version: Option<String>,
    /// This release of ptero.
    pub ptero_version: String,
}

/// How one method did in a [`Selftest`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MethodResult {
    /// The method's name.
    pub name: String,
    /// What was measured.
    #[serde(flatten)]
    pub figures: Figures,
}

/// The figures of a [`MethodResult`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Figures {
    /// Of a decoder's method.
    Tokens {
        /// The mean KL divergence from the twin, in nats, over the twin's best tokens and the rest.
        kl: f64,
        /// The share of positions at which the twin's token is picked.
        top1: f64,
        /// The positions that were compared.
        positions: usize,
        /// The tokens in one call: 1 for decode.
        tokens_per_call: usize,
        /// The speed of those few calls, with every row of logits wanted. `bench` measures with care.
        tokens_per_s: f64,
    },
    /// Of a method that keeps no state.
    Call {
        /// The lowest cosine of an output with the twin's.
        cosine: f64,
        /// Its limit, which the export chose.
        min_cosine: f64,
        /// The time of loading the method and of one call.
        seconds: f64,
    },
}

/// Verifies a `.pte` file's checksums, loads it, and holds each of its methods against the answers
/// that the export stored in it. The model is released before this returns.
///
/// # Errors
/// A file that runs and answers wrongly, or fails its checksums, is no error, but a result that is
/// not [`ok`](Selftest::ok). [`Error::CannotRun`] with the check `probe` means that the file has
/// none. All other errors are those of [`Model::load`] and of running.
pub fn selftest(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Selftest, Error> {
    let program = inspect::open(path.as_ref())?;
    let Some(manifest) = Manifest::of(&program)?.filter(|_| has_probe(&program)) else {
        return Err(unusable(
            "the file has no probe, as it is from an older ptero or another exporter, or has no twin",
            "export the model again with `ptero export` and a recipe other than fp16",
        ));
    };
    let is_for_npu = inspect::delegates(&program).any(|it| it.id == ptero_backend_qnn::BACKEND_ID);
    let sdk = is_for_npu.then(|| Sdk::find(options.qnn_sdk.as_deref()).ok());
    let mut result = Selftest {
        ok: false,
        failures: Vec::new(),
        kl: None,
        top1: None,
        max_kl: None,
        cosine: None,
        backend: if is_for_npu {
            BackendKind::QNN_HERE
        } else {
            BackendKind::Cpu
        },
        methods: Vec::new(),
        model: manifest.model,
        recipe: manifest.recipe,
        soc: manifest.soc,
        sdk_version: manifest.sdk_version,
        chip: Soc::detect().map(|chip| chip.to_string()),
        platform: format!("{}-{}", std::env::consts::ARCH, std::env::consts::OS),
        runtime_version: sdk
            .flatten()
            .and_then(|sdk| Some(sdk.version()?.to_string())),
        ptero_version: env!("CARGO_PKG_VERSION").into(),
    };
    if let Checksums::Damaged(_) = program.verify_checksums() {
        let failure =
            "the file is damaged, as it does not match its checksums; download or copy it again";
        result.failures.push(failure.into());
    } else {
        if let Some(probe) = program.named_data(Probe::KEY) {
            result.run(&probe, Model::load(&path, options)?.decoder_mut())?;
        }
        if let Some(list) = program.named_data(ProbeCall::KEY) {
            let mut module = Module::load(&path, options)?;
            for call in ProbeCall::read(&program, &list).ok_or_else(damaged)? {
                result.call(&call.ok_or_else(damaged)?, &mut module)?;
            }
        }
    }
    result.ok = result.failures.is_empty();
    Ok(result)
}

/// Whether [`selftest`] has answers to compare in this file.
pub fn has_probe(program: &Program) -> bool {
    let keys = [Probe::KEY, ProbeCall::KEY];
    keys.iter().any(|key| program.named_data(key).is_some())
}

fn damaged() -> Error {
    unusable(
        "the file's probe is damaged",
        "download or export the file again",
    )
}

fn unusable(cause: &str, fix: &str) -> Error {
    let finding = Finding {
        severity: Severity::Error,
        check: "probe",
        cause: cause.into(),
        mend: fix.into(),
    };
    Error::CannotRun {
        findings: vec![finding],
    }
}

impl Selftest {
    /// The record as one line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a struct of strings and numbers always serializes")
    }

    fn call(&mut self, call: &ProbeCall, module: &mut Module) -> Result<(), Error> {
        let name = call.record.method.clone();
        let start = Instant::now();
        let outputs = module.call(&name, &call.inputs)?;
        let seconds = start.elapsed().as_secs_f64();
        let cosine = call.compare(&outputs);
        let min_cosine = call.record.min_cosine;
        if cosine < min_cosine {
            self.failures.push(format!(
                "{name} has a cosine of {cosine:.6} with the twin's answers, below the limit of {min_cosine}"
            ));
        }
        self.cosine = Some(self.cosine.map_or(cosine, |lowest| lowest.min(cosine)));
        let figures = Figures::Call {
            cosine,
            min_cosine,
            seconds,
        };
        self.methods.push(MethodResult { name, figures });
        Ok(())
    }

    fn run(&mut self, probe: &[u8], decoder: &mut Decoder) -> Result<(), Error> {
        let probe = Probe::from_bytes(probe, decoder.context_len(), decoder.vocab_size());
        let probe = probe.ok_or_else(damaged)?;
        let mut agreed = 0.0;
        for case in &probe.cases {
            let (mut answers, positions) = (case.answers.iter(), case.answers.len());
            let (mut kl, mut top1) = (0.0, 0.0);
            let time = probe.run(case, decoder, positions, |logits| {
                let (apart, agrees) = answers
                    .next()
                    .expect("an answer a position")
                    .compare(logits);
                (kl, top1) = (kl + apart, top1 + f64::from(agrees));
            })?;
            let (name, kl, limit) = (case.method.clone(), kl / positions as f64, probe.max_kl);
            if let Some(other) = decoder.last_method().filter(|&ran| ran != name) {
                self.failures.push(format!(
                    "{name} was not tested, as the runner took {other} in its place"
                ));
            }
            if kl > limit {
                self.failures.push(format!(
                    "{name} is KL {kl:.4} from the twin's answers, above the limit of {limit}"
                ));
            }
            agreed += top1;
            self.kl = Some(self.kl.map_or(kl, |worst| worst.max(kl)));
            let figures = Figures::Tokens {
                kl,
                top1: top1 / positions as f64,
                positions,
                tokens_per_call: case.width,
                tokens_per_s: (case.width * case.calls) as f64 / time.as_secs_f64().max(1e-9),
            };
            self.methods.push(MethodResult { name, figures });
        }
        let positions: usize = probe.cases.iter().map(|case| case.answers.len()).sum();
        self.top1 = Some(agreed / positions as f64);
        self.max_kl = Some(probe.max_kl);
        Ok(())
    }
}

impl fmt::Display for Selftest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Escaped, so that a file cannot send control codes to the terminal.
        for method in &self.methods {
            let name = method.name.escape_debug().to_string();
            match method.figures {
                Figures::Tokens {
                    kl,
                    top1,
                    tokens_per_s,
                    ..
                } => writeln!(
                    f,
                    "{name:22} KL {kl:.4}  top-1 {:5.1}%  {tokens_per_s:.1} tokens/s",
                    100.0 * top1
                )?,
                Figures::Call { cosine, .. } => writeln!(f, "{name:22} cosine {cosine:.6}")?,
            }
        }
        for failure in &self.failures {
            writeln!(
                f,
                "fail: {}",
                failure.escape_debug().to_string().replace("\\'", "'")
            )?;
        }
        if self.ok {
            let backend = self.backend;
            writeln!(
                f,
                "pass: on {backend}, every method answers as the model's CPU twin did at export"
            )?;
        }
        Ok(())
    }
}
