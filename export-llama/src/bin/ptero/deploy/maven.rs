//! Qualcomm's package of libraries for Android, which needs no account.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ptero_backend_qnn::{Arch, Sdk, SdkVersion, cache_dir};
use sha2::Digest;
use ureq::{Agent, Proxy};

use crate::console;

pub const CENTRAL: &str = "https://repo.maven.apache.org/maven2";
const PACKAGE: &str = "com.qualcomm.qti:qnn-runtime";
const LIBRARY_FOLDER: &str = "jni/arm64-v8a";
const BY_HAND: &str = "fetch the .aar yourself and pass it as --qnn-sdk";
/// The package has about 70 MB.
const MAX_BYTES: u64 = 1 << 30;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30 * 60);

type Checksum = fn(&mut File) -> io::Result<String>;
/// The strongest first. Maven Central requires only the last.
const CHECKSUMS: [(&str, Checksum); 3] = [
    ("sha512", hash::<sha2::Sha512>),
    ("sha256", hash::<sha2::Sha256>),
    ("sha1", hash::<sha1::Sha1>),
];

fn hash<D: Digest + io::Write>(file: &mut File) -> io::Result<String> {
    let mut hasher = D::new();
    file.rewind()?;
    io::copy(file, &mut hasher)?;
    Ok(hasher
        .finalize()
        .iter()
        .map(|it| format!("{it:02x}"))
        .collect())
}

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
    let repository = repository.trim_end_matches('/');
    let url = format!("{repository}/com/qualcomm/qti/qnn-runtime/{release}/{name}");
    let partial =
        fs::create_dir_all(&folder).and_then(|()| tempfile::NamedTempFile::new_in(&folder));
    let mut partial = partial.with_context(|| format!("cannot write in {}", folder.display()))?;
    console::note(format_args!("downloading {PACKAGE}:{release}"));
    if let Err(error) = download(&url, partial.as_file_mut()) {
        bail!(
            "cannot download {url}: {error:#}; try again, name a mirror with --maven-url, or {BY_HAND}"
        );
    }
    partial.persist(&path)?;
    Ok(path)
}

fn download(url: &str, file: &mut File) -> Result<()> {
    let uri: ureq::http::Uri = url.parse()?;
    let is_local = matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
    let agent: Agent = Agent::config_builder()
        .proxy(Proxy::try_from_env().filter(|_| !is_local))
        .tls_config(ptero_export_llama::hub::system_tls())
        .https_only(uri.scheme_str() == Some("https"))
        .timeout_connect(Some(ANSWER_TIMEOUT))
        .timeout_recv_response(Some(ANSWER_TIMEOUT))
        .timeout_recv_body(Some(DOWNLOAD_TIMEOUT))
        .build()
        .into();
    let body = agent.get(url).call()?.into_body();
    io::copy(&mut body.into_with_config().limit(MAX_BYTES).reader(), file)?;
    file.sync_all()?;
    for (kind, checksum) in CHECKSUMS {
        let published = match agent.get(format!("{url}.{kind}")).call() {
            Err(ureq::Error::StatusCode(404)) => continue,
            answer => answer?.into_body().read_to_string()?,
        };
        // A file name may follow the digits.
        let published = published.split_whitespace().next().unwrap_or_default();
        let actual = checksum(file)?;
        ensure!(
            published.eq_ignore_ascii_case(&actual),
            "its {kind} checksum is {actual}, which is not the published one"
        );
        return Ok(());
    }
    bail!("no checksum is published for it")
}

/// Writes the four libraries for an NPU into `folder`.
pub fn unpack(aar: &Path, arch: Arch, folder: &Path) -> Result<[PathBuf; 4]> {
    let damaged = || {
        format!(
            "{} is damaged or no .aar; remove it, and fetch it again",
            aar.display()
        )
    };
    let file = File::open(aar).with_context(|| format!("cannot read {}", aar.display()))?;
    let mut archive = zip::ZipArchive::new(file).with_context(damaged)?;
    let names = Sdk::device_library_names(arch);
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
    Ok(names.map(|name| folder.join(name)))
}
