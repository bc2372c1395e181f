//! Qualcomm's package of libraries for Android, which needs no account.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ptero_backend_qnn::{Arch, Sdk, SdkVersion, cache_dir};
use ptero_hub::{Checksum, Server};
use ptero_problem::Explain;

use crate::console;

pub const CENTRAL: &str = "https://repo.maven.apache.org/maven2";
const PACKAGE: &str = "com.qualcomm.qti:qnn-runtime";
const LIBRARY_FOLDER: &str = "jni/arm64-v8a";
const BY_HAND: &str = "fetch the .aar yourself and pass it as --qnn-sdk";
/// The package has about 70 MB.
const MAX_BYTES: u64 = 1 << 30;

type Kind = fn(String) -> Checksum;
/// The endings of the files that hold a checksum, the strongest first. Maven Central requires only
/// the last.
const CHECKSUMS: [(&str, Kind); 3] = [
    ("sha512", Checksum::Sha512),
    ("sha256", Checksum::Sha256),
    ("sha1", Checksum::Sha1),
];

/// The package in the cache. It appears there whole and checked, or not at all.
pub fn fetch(repository: &str, release: SdkVersion, license_accepted: bool) -> Result<PathBuf> {
    let name = format!("qnn-runtime-{release}.aar");
    let folder = (cache_dir().context("there is no home folder; set PTERO_CACHE")?).join("qnn");
    let path = folder.join(&name);
    if path.is_file() {
        return Ok(path);
    }
    ensure!(
        license_accepted,
        "the phone needs Qualcomm's libraries for Android, which come under Qualcomm's own licence \
         (a PDF in {PACKAGE}:{release}, on Maven Central). Pass --accept-qnn-license to accept it \
         and download them (about 70 MB), pass that .aar or a QAIRT SDK as --qnn-sdk, or deploy the \
         .cpu.pte file, which needs none"
    );
    console::note(format_args!("downloading {PACKAGE}:{release}"));
    let remote = format!("com/qualcomm/qti/qnn-runtime/{release}/{name}");
    if let Err(error) = download(repository, &remote, &path) {
        bail!("{error}; try again, name a mirror with --maven-url, or {BY_HAND}");
    }
    Ok(path)
}

fn download(repository: &str, remote: &str, target: &Path) -> Result<()> {
    // The fixes that these errors carry are the hub's.
    let cause = |error: ptero_hub::Error| anyhow!(error.problem().cause);
    let server = Server::new(repository).map_err(cause)?;
    let size = server.size(remote).map_err(cause)?;
    ensure!(
        size <= MAX_BYTES,
        "{remote} has {size} bytes, far more than the package"
    );
    for (ending, checksum) in CHECKSUMS {
        if let Some(published) = server.text(&format!("{remote}.{ending}")).map_err(cause)? {
            // A file name may follow the digits.
            let digits = published.split_whitespace().next().unwrap_or_default();
            let checksum = checksum(digits.into());
            return server
                .download(remote, size, checksum, target, &|_, _, _| {})
                .map_err(cause);
        }
    }
    bail!("no checksum is published for {remote}")
}

/// Writes the four libraries for an NPU into `folder`, and the compiler for one that `prepares`.
pub fn unpack(aar: &Path, arch: Arch, prepares: bool, folder: &Path) -> Result<Vec<PathBuf>> {
    let damaged = || {
        format!(
            "{} is damaged or no .aar; remove it, and fetch it again",
            aar.display()
        )
    };
    let file = File::open(aar).with_context(|| format!("cannot read {}", aar.display()))?;
    let mut archive = zip::ZipArchive::new(file).with_context(damaged)?;
    let mut names = Vec::from(Sdk::device_library_names(arch));
    names.extend(prepares.then(|| Sdk::PREPARE_LIBRARY.into()));
    for name in &names {
        let entry = format!("{LIBRARY_FOLDER}/{name}");
        let index = archive.index_for_name(&entry).with_context(|| {
            format!(
                "{} has no {entry}; use a release of {PACKAGE} that knows the {arch} NPU",
                aar.display()
            )
        })?;
        let mut library = archive.by_index(index).with_context(damaged)?;
        ensure!(library.size() <= MAX_BYTES, damaged());
        let mut copy = File::create(folder.join(name))?;
        io::copy(&mut io::Read::take(&mut library, MAX_BYTES), &mut copy).with_context(damaged)?;
    }
    Ok(names.iter().map(|name| folder.join(name)).collect())
}
