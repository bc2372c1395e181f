//! What Kotlin needs to know to bring a catalog's model to this phone.

use std::path::Path;

use ptero_backend_qnn::{Sdk, SdkVersion, Soc};
use ptero_runner_llama::{Catalog, CatalogFile, ErrorKind};
use ptero_runtime::Program;
use serde_json::{Value, json};

use crate::device;
use crate::failure::Failure;

/// The files of a catalog for `chip`: its NPU's or the reason for none, and the twin.
///
/// `packaged` is the release of Qualcomm's libraries that the app's NPU package names. `runtime`
/// tells what a selftest's result holds for.
pub fn choose(
    catalog: &str,
    chip: Option<&str>,
    qnn_sdk: Option<&Path>,
    packaged: Option<&str>,
) -> Result<Value, Failure> {
    let catalog = Catalog::from_bytes(catalog.as_bytes());
    let catalog = catalog.map_err(|error| Failure::explained(ErrorKind::File, error))?;
    let chip = chip.map(device::named).transpose()?;
    let libraries = match packaged.filter(|_| qnn_sdk.is_none()) {
        Some(release) => SdkVersion::parse(release),
        None => unpackaged_libraries(qnn_sdk),
    };
    let for_npu = for_npu(&catalog, chip, libraries);
    Ok(json!({
        "npu": for_npu.as_ref().ok(),
        "no_npu": for_npu.err(),
        "twin": catalog.twin(),
        "runtime": format!("{} {libraries:?}", env!("CARGO_PKG_VERSION")),
    }))
}

/// Whether the file can be given a selftest.
pub fn has_probe(path: &Path) -> Result<bool, Failure> {
    let program = Program::open_unverified(path);
    let program = program.map_err(|error| Failure::explained(ErrorKind::File, error))?;
    Ok(ptero_runner_llama::has_probe(&program))
}

fn for_npu(
    catalog: &Catalog,
    chip: Option<Soc>,
    libraries: Option<SdkVersion>,
) -> Result<&CatalogFile, String> {
    let chip = chip.ok_or("this device's chip is no Snapdragon that ptero knows")?;
    let file = catalog.for_npu(chip);
    let file = file.ok_or_else(|| format!("the catalog has no file for {chip}"))?;
    let libraries = libraries.ok_or(
        "the app has none of Qualcomm's libraries, which dev.ptero:ptero-android-npu brings",
    )?;
    let needed = file.oldest_runtime(chip);
    match libraries.loads(needed) {
        true => Ok(file),
        false => Err(format!(
            "{} needs Qualcomm's libraries {needed} or later, and the app has {libraries}",
            file.name
        )),
    }
}

/// The release of libraries in a folder that was named or is usual, or beside this library.
fn unpackaged_libraries(qnn_sdk: Option<&Path>) -> Option<SdkVersion> {
    let in_folder = |folder: Option<&Path>| {
        let sdk = Sdk::find(folder).ok()?;
        let is_found = sdk.library_dir().is_absolute();
        is_found.then(|| sdk.version().unwrap_or_else(SdkVersion::pinned))
    };
    let beside = || in_folder(Some(Path::new(&device::library_path()?).parent()?));
    in_folder(qnn_sdk).or_else(|| qnn_sdk.is_none().then(beside)?)
}
