//! Whether a file, a chip and Qualcomm's libraries go together.

mod catalog;
mod finding;
mod npu;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ptero_backend_qnn::Soc;
use ptero_problem::{Explain, option, text};
use ptero_runtime::schema::Checksums;
use ptero_runtime::{MethodMeta, Program};
use ptero_tokenizer::Tokenizer;

use crate::decoder::Contract;
use crate::inspect::{self, Size};
use crate::model::{self, BACKEND_IDS, Companions};
use crate::{Catalog, Error, Manifest, MethodRoles, embedder};
pub use finding::{Diagnosis, Finding, Severity};
use npu::Target;

/// What [`doctor`] checks a file against. The default is this machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DoctorOptions {
    /// The chip of a device that is not this machine.
    pub soc: Option<Soc>,
    /// More chips, on each of which the file must run too.
    pub other_socs: Vec<Soc>,
    /// Where Qualcomm's libraries are, if not in the usual places.
    pub qnn_sdk: Option<PathBuf>,
    /// The `.ptd` files with the weights, as in [`LoadOptions::data`](crate::LoadOptions::data).
    pub data: Vec<PathBuf>,
    /// A tokenizer file to check in place of the file's own.
    pub tokenizer: Option<PathBuf>,
}

/// Checks whether `file` can run, or without one whether the NPU's libraries are in order. Of a
/// [`Catalog`] it checks every hash, and the file that each chip gets.
///
/// This reads the whole file to verify its checksums. It loads none of QNN's libraries.
/// [`Model::load`](crate::Model::load) makes the same checks, but for the checksums.
pub fn doctor(file: Option<&Path>, options: &DoctorOptions) -> Diagnosis {
    if let Some(path) = file.filter(|path| Catalog::is_named_like_one(path)) {
        return catalog::check(path, options);
    }
    let mut diagnosis = Diagnosis::default();
    let chips: Vec<_> = options
        .soc
        .iter()
        .chain(&options.other_socs)
        .copied()
        .collect();
    let target = match chips.as_slice() {
        [] => Target::Here,
        chips => Target::Remote(chips),
    };
    let sdk = options.qnn_sdk.as_deref();
    let Some(path) = file else {
        npu::check(&mut diagnosis, &[], target, sdk);
        return diagnosis;
    };
    let program =
        match inspect::open(path).and_then(|it| inspect::with_data(it, path, &options.data)) {
            Ok(program) => program,
            Err(error) => {
                diagnosis.report_error(Severity::Error, "file", error);
                return diagnosis;
            }
        };
    check_checksums(&mut diagnosis, &program);
    if let Err(error) = Manifest::of(&program) {
        diagnosis.report_error(Severity::Error, "manifest", error);
    }
    check_program(&mut diagnosis, &program, target, sdk);
    if let Ok(Some(manifest)) = Manifest::of(&program)
        && let Some(config) = &manifest.encoder
    {
        match embedder::check(&program, &manifest, config) {
            Ok(_) => diagnosis.pass("the encoder's methods and tokenizer fit its manifest".into()),
            Err(error) => diagnosis.report_error(Severity::Error, "contract", error),
        }
        if options.tokenizer.is_some() {
            let cause = "a tokenizer file has no effect, as an encoder always takes its own";
            diagnosis.report(Severity::Warning, "options", cause, "leave it out");
        }
        return diagnosis;
    }
    let stated = Manifest::of(&program).ok().flatten().map(|it| it.methods);
    let is_decoder = |method: &MethodRoles| method.network == MethodRoles::DECODER;
    if stated.is_some_and(|methods| !methods.is_empty() && !methods.iter().any(is_decoder)) {
        return diagnosis;
    }
    if let Err(error) = model::refuse_companion(&program, path) {
        diagnosis.report_error(Severity::Note, "contract", error);
        return diagnosis;
    }
    match Contract::detect(&program) {
        Ok(contract) => {
            let tokenizer = check_tokenizer(&mut diagnosis, &program, &contract, options);
            let checked = check_pictures(
                &mut diagnosis,
                &program,
                &contract,
                path,
                tokenizer.as_ref(),
            );
            if let Err(error) = checked {
                diagnosis.report_error(Severity::Error, "pictures", error);
            }
        }
        // The runtime crate can still run it.
        Err(error) => diagnosis.report_error(Severity::Warning, "contract", error),
    }
    diagnosis
}

/// The checks that come before every load, but for those that loading makes by itself.
pub(crate) fn before_load(program: &Program, qnn_sdk: Option<&Path>) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    check_program(&mut diagnosis, program, Target::Loading, qnn_sdk);
    diagnosis
}

fn check_program(diagnosis: &mut Diagnosis, program: &Program, target: Target, sdk: Option<&Path>) {
    let mut planned_bytes = 0u64;
    let computing = program.methods().iter().filter(|plan| !plan.is_metadata());
    for plan in computing {
        let Ok(meta) = MethodMeta::new(program, &plan.name) else {
            continue;
        };
        planned_bytes = planned_bytes.saturating_add(meta.planned_bytes);
        for backend in meta.backends {
            if !BACKEND_IDS.contains(&backend.as_str()) {
                let method = meta.name.clone();
                let error = ptero_runtime::Error::MissingBackend { method, backend };
                diagnosis.report_error(Severity::Error, "backend", error);
            }
        }
        let mut missing = BTreeSet::from_iter(meta.unknown_operators);
        for described in plan
            .delegates
            .iter()
            .filter_map(|it| inspect::describe_xnnpack(program, it))
        {
            match described {
                Ok(description) => missing.extend(description.missing_operators),
                Err(error) => diagnosis.report_error(Severity::Error, "delegate", error),
            }
        }
        if !missing.is_empty() {
            let error = ptero_runtime::Error::UnknownOperators {
                method: meta.name,
                operators: missing.into_iter().collect(),
            };
            diagnosis.report_error(Severity::Error, "operators", error);
        }
    }
    let named_bytes = check_data(diagnosis, program);
    let mut binaries = Vec::new();
    let delegating = (program.methods().iter()).filter(|plan| !plan.delegates.is_empty());
    let has_several_graphs = delegating.count() > 1;
    for delegate in inspect::delegates(program) {
        match inspect::describe_qnn(program, delegate) {
            Some(Ok(mut description)) => {
                // ExecuTorch asks for sharing even where there is nothing to share with.
                description.spec.weight_sharing &= has_several_graphs;
                binaries.push(description);
            }
            Some(Err(error)) => diagnosis.report_error(Severity::Error, "delegate", error),
            None => {}
        }
    }
    let io_bytes = Contract::detect(program).map_or(0, |contract| contract.io_bytes());
    let working_bytes = io_bytes.saturating_add(planned_bytes);
    if !binaries.is_empty() {
        npu::check(diagnosis, &binaries, target, sdk);
        npu::check_mapped_bytes(diagnosis, &binaries, working_bytes);
    } else if diagnosis.is_ok() {
        diagnosis.pass("the file runs on any CPU, and needs none of Qualcomm's libraries".into());
    }
    let available = match target {
        Target::Remote(_) => None,
        _ => std::fs::read_to_string("/proc/meminfo").ok(),
    };
    check_memory(
        diagnosis,
        inspect::delegate_bytes(program).saturating_add(named_bytes),
        working_bytes,
        available.as_deref().and_then(available_memory),
    );
}

/// Checks that all weights that are named data are there, and gives their size.
fn check_data(diagnosis: &mut Diagnosis, program: &Program) -> u64 {
    let keys = inspect::data_keys(program);
    let total = keys.iter().try_fold(0_u64, |total, key| {
        program
            .required_data(key)
            .map(|bytes| total.saturating_add(bytes.len() as u64))
    });
    total.unwrap_or_else(|error| {
        diagnosis.report_error(Severity::Error, "data", error);
        0
    })
}

fn check_checksums(diagnosis: &mut Diagnosis, program: &Program) {
    match program.verify_checksums() {
        Checksums::Good => diagnosis.pass("the file matches its checksums".into()),
        Checksums::Absent => diagnosis.report(
            Severity::Note,
            "checksums",
            "the file has no checksums, so damage to its weights cannot be seen",
            "compare its hash with the one that its publisher gives",
        ),
        Checksums::Damaged(parts) => {
            let parts: Vec<_> = parts.iter().take(4).map(ToString::to_string).collect();
            diagnosis.report(
                Severity::Error,
                "checksums",
                format!("the file is damaged in {}", parts.join(" and ")),
                "download or copy it again",
            );
        }
    }
}

fn check_tokenizer(
    diagnosis: &mut Diagnosis,
    program: &Program,
    contract: &Contract,
    options: &DoctorOptions,
) -> Option<Tokenizer> {
    let tokenizer = model::load_tokenizer(program, options.tokenizer.as_deref(), contract.vocab);
    match &tokenizer {
        Ok(Some(_)) => diagnosis.pass(format!(
            "the tokenizer fits the vocabulary of {}",
            contract.vocab
        )),
        Ok(None) => diagnosis.report_error(Severity::Note, "tokenizer", Error::NoTokenizer),
        Err(error) => diagnosis.report_error(Severity::Error, "tokenizer", error.problem()),
    }
    let manifest = Manifest::of(program).ok().flatten();
    let template = manifest.and_then(|manifest| manifest.chat_template);
    if let Some(Err(error)) = template.map(ptero_tokenizer::ChatTemplate::new) {
        diagnosis.report_error(Severity::Error, "template", error);
    }
    tokenizer.ok().flatten()
}

/// Holds the image encoder, in the file or beside it, against the decoder.
fn check_pictures(
    diagnosis: &mut Diagnosis,
    program: &Program,
    contract: &Contract,
    path: &Path,
    tokenizer: Option<&Tokenizer>,
) -> Result<(), Error> {
    let manifest = Manifest::of(program).ok().flatten();
    let companions = Companions::find(contract, path, tokenizer, diagnosis)?;
    if let Some((program, stated)) =
        model::image_encoder(program, manifest.as_ref(), companions.as_ref())
    {
        stated.check(program, contract.picture_row_len())?;
        diagnosis.pass("the image encoder fits the decoder".into());
    }
    Ok(())
}

/// Linux's estimate of the memory to be had, swap included.
fn available_memory(meminfo: &str) -> Option<u64> {
    let field = |name: &str| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some((field("MemAvailable:")? + field("SwapFree:").unwrap_or(0)) * 1024)
}

/// Mapped weights can be paged in and out, and Android frees memory on demand, so a shortage is
/// certain only when the working memory alone does not fit.
fn check_memory(diagnosis: &mut Diagnosis, weights: u64, working: u64, available: Option<u64>) {
    let needed = weights.saturating_add(working);
    let need = format!("the model needs about {} of memory", Size(needed));
    let Some(available) = available else {
        return diagnosis.pass(need);
    };
    let fact = format!("{need}, and {} is free", Size(available));
    let fix = text![
        "close other programs, or export with a 4-bit recipe or a lower value of ",
        option("context")
    ];
    if working > available {
        diagnosis.report(Severity::Error, "memory", fact, fix);
    } else if needed > available {
        diagnosis.report(Severity::Warning, "memory", fact, fix);
    } else {
        diagnosis.pass(fact);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_of_memory_is_an_error_only_when_it_is_certain() {
        let available = available_memory("MemFree: 1 kB\nMemAvailable:  3 kB\nSwapFree: 1 kB\n");
        assert_eq!(available, Some(4096));
        let severity = |weights, working| {
            let mut diagnosis = Diagnosis::default();
            check_memory(&mut diagnosis, weights, working, available);
            diagnosis.findings.first().map(|finding| finding.severity)
        };
        assert_eq!(severity(4000, 96), None);
        assert_eq!(severity(4000, 97), Some(Severity::Warning));
        assert_eq!(severity(0, 4097), Some(Severity::Error));
    }
}
