//! The checks of QNN binaries against a chip and against Qualcomm's libraries.

use std::path::Path;

use ptero_backend_qnn::{Description, Error, Sdk, SdkVersion, Soc};
use ptero_problem::{option, option_set, text};

use super::{Diagnosis, Severity};
use crate::BackendKind;
use crate::inspect::Size;

/// The machine that a file is checked for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Target<'a> {
    Here,
    /// This machine, just before the libraries are loaded. They have the last word on whether the
    /// NPU opens, and the backend explains a refusal.
    Loading,
    Remote(&'a [Soc]),
}

pub(super) fn check(
    diagnosis: &mut Diagnosis,
    binaries: &[Description],
    target: Target,
    sdk: Option<&Path>,
) {
    let remote = matches!(target, Target::Remote(_));
    let emulated = !remote && BackendKind::QNN_HERE == BackendKind::Emulator;
    let chip = match target {
        Target::Remote(_) => None,
        _ if emulated => None,
        _ => Soc::detect(),
    };
    if let Target::Remote(chips) = target {
        for &chip in chips {
            check_chip(diagnosis, binaries, chip);
        }
    } else if let Some(chip) = chip {
        check_chip(diagnosis, binaries, chip);
    } else if emulated {
        diagnosis.pass("this is an x86 machine, so QNN runs on Qualcomm's emulator".into());
        // The emulator refuses a small binary of this kind, and crashes on a real model's.
        if binaries.iter().any(|binary| binary.spec.weight_sharing) {
            diagnosis.report_error(Severity::Error, "emulator", Error::SharedWeightsOnEmulator);
        }
    } else {
        let cause = "this machine's chip is no Snapdragon that ptero knows";
        diagnosis.report(
            Severity::Note,
            "chip",
            cause,
            text!["give `doctor` ", option("soc")],
        );
    }
    if binaries.iter().any(|binary| binary.spec.operator_packages) {
        let error = Error::UnsupportedFile("custom QNN operator packages");
        diagnosis.report_error(Severity::Error, "delegate", error);
    }

    let compiler = binaries.iter().filter_map(|it| it.sdk_version).max();
    if let Target::Remote(chips) = target {
        for &chip in chips {
            note_device_libraries(diagnosis, chip, compiler);
        }
    }
    let has_dlc = binaries.iter().any(|binary| binary.is_dlc);
    if has_dlc {
        note_preparation(diagnosis);
    }
    // The libraries on another device need not be the ones here, unless the user says so.
    if remote && sdk.is_none() {
        return;
    }
    let sdk = match Sdk::find(sdk) {
        Ok(sdk) => sdk,
        Err(error) => return diagnosis.report_error(Severity::Error, "libraries", error),
    };
    check_version(diagnosis, &sdk, compiler);
    if has_dlc
        && target == Target::Here
        && let Err(error) = sdk.check_can_prepare()
    {
        diagnosis.report_error(Severity::Error, "libraries", error);
    }
    let chip = chip.or(binaries.first().map(|binary| binary.spec.soc));
    if target == Target::Here && !emulated {
        let Some(chip) = chip else {
            let cause = "without a chip or a file, the Stub and Skel cannot be checked";
            return diagnosis.report(Severity::Warning, "libraries", cause, "name a .pte file");
        };
        for obstacle in sdk.obstacles(chip.arch) {
            diagnosis.report(Severity::Error, "libraries", obstacle.cause, obstacle.mend);
        }
    }
}

fn check_chip(diagnosis: &mut Diagnosis, binaries: &[Description], device: Soc) {
    let (arch, vtcm) = (device.arch, device.vtcm_mb);
    diagnosis.pass(format!("{device} has a {arch} NPU with {vtcm} MB of VTCM"));
    // A DLC is prepared for whichever chip it meets.
    for binary in binaries.iter().filter(|binary| !binary.is_dlc) {
        let (file, size) = (binary.spec.soc, Size(binary.binary_bytes));
        match file.runs_on(&device) {
            Ok(()) => diagnosis.pass(format!("code for {file} runs on {device}")),
            Err(mismatch) => diagnosis.report(
                Severity::Error,
                "chip",
                format!("the file was compiled for {file} and not for {device}: {mismatch}"),
                text!["export it again with ", option_set("soc", device)],
            ),
        }
        let shard = text!["export it again with more shards (", option("shards"), ")"];
        if binary.binary_bytes > device.max_graph_bytes() {
            let most = Size(device.max_graph_bytes());
            let cause = format!("a context binary has {size}, and {device} loads at most {most}");
            diagnosis.report(Severity::Error, "size", cause, shard);
        } else if binary.binary_bytes > Soc::RISKY_MAPPING_BYTES {
            let cause = format!("a context binary has {size}, which some devices fail to map");
            let fix = text!["if loading fails with error 1002, ", shard];
            diagnosis.report(Severity::Note, "size", cause, fix);
        }
    }
}

/// Holds all that the DSP maps against its address space. `working_bytes` are the cache, and the
/// inputs and outputs of every graph.
pub(super) fn check_mapped_bytes(
    diagnosis: &mut Diagnosis,
    binaries: &[Description],
    working_bytes: u64,
) {
    let sizes = binaries.iter().map(|binary| binary.binary_bytes);
    let binary_bytes = sizes.fold(0, u64::saturating_add);
    let spills = binaries.iter().map(|binary| binary.spec.spill_fill_bytes);
    let buffer_bytes = working_bytes.saturating_add(spills.max().unwrap_or(0));
    let total = binary_bytes.saturating_add(buffer_bytes);
    let fact = format!(
        "the DSP maps {} for the weights and graphs, and {} for the cache, inputs, outputs and \
         spills, of about {} that it can",
        Size(binary_bytes),
        Size(buffer_bytes),
        Size(Soc::MAX_SESSION_BYTES)
    );
    if total > Soc::MAX_SESSION_BYTES {
        let fix = text![
            "use a smaller model, a 4-bit recipe, or fewer and shorter lengths (",
            option("context"),
            ")"
        ];
        diagnosis.report(Severity::Warning, "size", fact, fix);
    } else {
        diagnosis.pass(fact);
    }
}

fn note_device_libraries(diagnosis: &mut Diagnosis, chip: Soc, compiler: Option<SdkVersion>) {
    let release =
        compiler.map(|_| format!(", {} or later", SdkVersion::for_device(chip.arch, compiler)));
    let [htp, system, stub, skel] = Sdk::device_library_names(chip.arch);
    diagnosis.report(
        Severity::Note,
        "libraries",
        format!(
            "the device needs {htp}, {system}, {stub} and {skel} from one QNN release{}",
            release.unwrap_or_default()
        ),
        "`ptero deploy` copies them, and `ptero-run doctor` on the device checks them",
    );
}

fn note_preparation(diagnosis: &mut Diagnosis) {
    let library = Sdk::PREPARE_LIBRARY;
    diagnosis.report(
        Severity::Note,
        "prepare",
        format!(
            "the file holds a DLC, which is prepared on the device at its first load; that needs \
             {library} there, and for a large model minutes and gigabytes"
        ),
        "`ptero deploy` puts that library beside libQnnHtp.so, from the same release; PTERO_CACHE \
         names the folder that keeps the result",
    );
}

fn check_version(diagnosis: &mut Diagnosis, sdk: &Sdk, compiler: Option<SdkVersion>) {
    let folder = sdk.library_dir().display();
    match (sdk.version(), compiler) {
        (Some(runtime), Some(file)) if !runtime.loads(file) => {
            let error = Error::RuntimeTooOld { file, runtime };
            diagnosis.report_error(Severity::Error, "runtime", error);
        }
        (Some(runtime), Some(file)) => diagnosis.pass(format!(
            "QNN {runtime}, in {folder}, loads a file compiled with {file}"
        )),
        (Some(runtime), None) => diagnosis.pass(format!("QNN {runtime} is in {folder}")),
        (None, _) => diagnosis.report(
            Severity::Note,
            "runtime",
            "the release of Qualcomm's libraries cannot be read from their files",
            "make sure that they are no older than the SDK that `inspect` shows",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_counts_against_what_the_dsp_maps() {
        for (working_bytes, warnings) in [(Soc::MAX_SESSION_BYTES, 0), (u64::MAX, 1)] {
            let mut diagnosis = Diagnosis::default();
            check_mapped_bytes(&mut diagnosis, &[], working_bytes);
            assert_eq!(diagnosis.findings.len(), warnings);
        }
    }
}
