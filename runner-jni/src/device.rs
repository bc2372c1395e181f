//! The phone: its chip, and where its DSP looks for libraries.

#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, OsString};
use std::path::Path;

use ptero_backend_qnn::{Arch, Sdk, SdkVersion, Soc};
use ptero_runner_llama::ErrorKind;
use serde_json::{Value, json};

use crate::failure::Failure;

/// FastRPC goes by the second where it is set, and older versions know only the first.
const DSP_VARIABLES: [&str; 2] = ["ADSP_LIBRARY_PATH", "DSP_LIBRARY_PATH"];
const SYSTEM_DSP_FOLDERS: &str =
    "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/dsp";

pub fn named(name: &str) -> Result<Soc, Failure> {
    Soc::named(name).map_err(|error| Failure::new(ErrorKind::Option, error))
}

/// The chip of this name, or else this machine's, which may be null.
pub fn chip(name: Option<&str>) -> Result<Value, Failure> {
    let soc = name.map(named).transpose()?.or_else(Soc::detect);
    Ok(soc.map_or(Value::Null, |soc| {
        json!({
            "name": soc.to_string(),
            "generation": soc.arch.0,
            "vtcm_mb": soc.vtcm_mb,
            "other_names": soc.other_names(),
        })
    }))
}

/// Whether `device` loads a file that the release `sdk_version` compiled for `soc`, and why.
/// `packaged` is the release that the app's NPU package names.
pub fn fit(
    device: &str,
    soc: &str,
    sdk_version: Option<&str>,
    packaged: Option<&str>,
) -> Result<Value, Failure> {
    let (device, file) = (named(device)?, named(soc)?);
    let compiler = sdk_version.map(|text| {
        SdkVersion::parse(text).ok_or_else(|| {
            Failure::new(
                ErrorKind::Option,
                format!("`{text}` is no release such as 2.51.0"),
            )
        })
    });
    let needed = SdkVersion::for_device(device.arch, compiler.transpose()?);
    let packaged = packaged.and_then(SdkVersion::parse);
    let libraries = packaged.unwrap_or_else(app_libraries_release);
    let (fits, reason) = match file.runs_on(&device) {
        Err(mismatch) => (
            false,
            format!("a file for {file} does not run on {device}: {mismatch}"),
        ),
        Ok(()) if !libraries.loads(needed) => (
            false,
            format!(
                "it needs qnn-runtime {needed} or later on {device}, and the app has {libraries}"
            ),
        ),
        Ok(()) => (true, format!("a file for {file} runs on {device}")),
    };
    Ok(json!({"fits": fits, "reason": reason}))
}

/// That of the libraries beside this one. If they are inside the APK, that which ptero installs.
fn app_libraries_release() -> SdkVersion {
    let [htp, ..] = Sdk::device_library_names(Arch::V75);
    let beside = library_path().map(|path| Path::new(&path).with_file_name(htp));
    (beside.and_then(|path| SdkVersion::of_library(&path))).unwrap_or_else(SdkVersion::pinned)
}

/// Where this library was loaded from. Inside an APK, that is `…/base.apk!/lib/arm64-v8a/NAME`.
pub fn library_path() -> Option<String> {
    // SAFETY: the structure holds only pointers, which may be null. The loader fills it in, and
    // keeps the name for as long as this library is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(library_path as *const _, &mut info) != 0;
        (is_found && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into())
    }
}

/// Puts `folder` first among those where the DSP looks, and returns the variables' values.
pub fn use_dsp_folder(folder: &Path) -> [Option<String>; 2] {
    let before = DSP_VARIABLES.iter().rev().find_map(env::var_os);
    let mut folders = OsString::from(folder);
    folders.push(";");
    folders.push(before.unwrap_or_else(|| SYSTEM_DSP_FOLDERS.into()));
    DSP_VARIABLES.map(|name| {
        // SAFETY: FastRPC has no other way to be told. This is what `Os.setenv` does in every app
        // that uses the DSP, and Kotlin asks for it once, before any model loads.
        unsafe { env::set_var(name, &folders) };
        env::var(name).ok()
    })
}
