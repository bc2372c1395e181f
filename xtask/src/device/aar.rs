//! `cargo xtask aar`: the libraries for Android apps, in a Maven repository of their own.

use std::collections::BTreeMap;
use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::cross::{Cross, Target, Toolchain};
use super::elf;
use crate::kotlin::{Kotlin, LANGUAGE_VERSION};
use crate::workspace::{binaries, shell, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_BYTES: usize = 6_000_000;
/// What is here lands in the app's `lib/`.
const LIBRARY_FOLDER: &str = "jni/arm64-v8a/";
/// `DspLibraries.kt` reads these.
const ASSET_FOLDER: &str = "assets/ptero/";

/// The files of an AAR, by name.
type Entries = BTreeMap<String, Vec<u8>>;

#[derive(clap::Args)]
pub struct AarArgs {
    /// Accept the licence of Qualcomm's package qnn-runtime, download it, and make
    /// ptero-android-npu from it
    #[arg(long)]
    accept_qnn_license: bool,
    /// Make ptero-android-npu from this qnn-runtime-VERSION.aar
    #[arg(long, value_name = "FILE", conflicts_with = "accept_qnn_license")]
    qnn_runtime: Option<PathBuf>,
    #[command(flatten)]
    toolchain: Toolchain,
}

pub fn aar(args: &AarArgs) -> Result<()> {
    let sh = &shell()?;
    let cross = Cross::new(Target::Android, &args.toolchain)?;
    let mut runtime = args.qnn_runtime.clone();
    if args.accept_qnn_license {
        let ptero = binaries(sh)?.join("ptero");
        let fetch = cmd!(sh, "{ptero} sdk android --accept-qnn-license");
        runtime = Some(fetch.read()?.into());
    }
    println!("{}", build(&cross)?.display());
    match runtime {
        Some(runtime) => println!("{}", build_npu(sh, &runtime)?.display()),
        None => eprintln!("note: this library runs twins; --accept-qnn-license adds the NPU's"),
    }
    Ok(())
}

/// The library itself, which has nothing of Qualcomm's and does not depend on it.
pub fn build(cross: &Cross) -> Result<PathBuf> {
    let sh = &shell()?;
    let source = |name: &str| sh.read_binary_file(Path::new("android/library").join(name));
    let classes = sh.read_binary_file(Kotlin::find()?.library()?)?;
    let library = sh.read_binary_file(cross.build_jni_library()?)?;
    let manifest = source("src/main/AndroidManifest.xml")?;
    let archive = pack(Entries::from([
        ("AndroidManifest.xml".into(), manifest),
        ("classes.jar".into(), classes),
        ("proguard.txt".into(), source("consumer-rules.pro")?),
        (format!("{LIBRARY_FOLDER}libptero_jni.so"), library),
        ("META-INF/LICENSE".into(), sh.read_binary_file("LICENSE")?),
    ]))?;
    let size = archive.len();
    ensure!(
        size < MAX_BYTES || cross.is_debug(),
        "the AAR has {size} bytes, over 6 MB"
    );
    eprintln!("the AAR has {:.1} MB", size as f64 / 1e6);
    publish(sh, "ptero-android", "library", archive)
}

fn build_npu(sh: &Shell, runtime: &Path) -> Result<PathBuf> {
    let name = runtime.file_name().unwrap_or_default().to_string_lossy();
    let release = (name.strip_prefix("qnn-runtime-")).and_then(|it| it.strip_suffix(".aar"));
    let release = release.with_context(|| {
        format!("{name} does not tell its release; keep its name, such as qnn-runtime-2.51.0.aar")
    })?;
    let context = || format!("cannot use {}", runtime.display());
    let package = std::fs::read(runtime).with_context(context)?;
    let mut entries = npu_entries(&package, release).with_context(context)?;
    let manifest = sh.read_binary_file("android/npu/AndroidManifest.xml")?;
    entries.insert("AndroidManifest.xml".into(), manifest);
    publish(sh, "ptero-android-npu", "npu", pack(entries)?)
}

/// What compiled files need of Qualcomm's package, unchanged, and its licence.
///
/// The Skels are for the DSP and aligned for 4 KB, for which Google Play rejects an app that has
/// them in `lib/`. So they become assets. The package's own manifest is left behind.
fn npu_entries(package: &[u8], release: &str) -> Result<Entries> {
    let mut zip = zip::ZipArchive::new(Cursor::new(package))?;
    let mut entries = Entries::new();
    let mut index = format!("release={release}\n");
    for position in 0..zip.len() {
        let mut file = zip.by_index(position)?;
        let path = file.name().to_owned();
        let name = path.rsplit('/').next().unwrap_or_default();
        let is_library = path.strip_prefix(LIBRARY_FOLDER) == Some(name);
        let is_for_an_npu = is_library && name.starts_with("libQnnHtpV");
        let is_common = is_library && ["libQnnHtp.so", "libQnnSystem.so"].contains(&name);
        let is_legal = ["license", "notice"].map(|word| name.to_lowercase().contains(word));
        let place = if is_for_an_npu && name.ends_with("Skel.so") {
            index += &format!("{name}={:08x}\n", file.crc32());
            format!("{ASSET_FOLDER}{name}")
        } else if is_common || (is_for_an_npu && name.ends_with("Stub.so")) {
            path.clone()
        } else if is_legal.contains(&true) {
            format!("META-INF/qualcomm/{name}")
        } else {
            continue;
        };
        file.read_to_end(entries.entry(place).or_default())?;
    }
    let has = |ending: &str| entries.keys().any(|name| name.ends_with(ending));
    for ending in ["libQnnHtp.so", "libQnnSystem.so", "Stub.so", "Skel.so"] {
        ensure!(has(ending), "it has no {LIBRARY_FOLDER}*{ending}");
    }
    entries.insert(format!("{ASSET_FOLDER}npu.properties"), index.into());
    let no_classes = zip::ZipWriter::new(Cursor::new(Vec::new())).finish()?;
    entries.insert("classes.jar".into(), no_classes.into_inner());
    Ok(entries)
}

/// Refuses any library for which Google Play would reject an app.
fn pack(mut entries: Entries) -> Result<Vec<u8>> {
    // Neither AAR has resources.
    entries.insert("R.txt".into(), Vec::new());
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        if name.starts_with("jni/") {
            let alignment = elf::alignment(&bytes);
            let alignment = alignment.with_context(|| format!("{name} is no 64-bit library"))?;
            ensure!(
                alignment >= elf::PAGE_BYTES,
                "{name} is aligned to {alignment} bytes, and Google Play needs 16 KB; use a later \
                 release of it"
            );
        }
        zip.start_file(name, zip::write::SimpleFileOptions::default())?;
        zip.write_all(&bytes)?;
    }
    Ok(zip.finish()?.into_inner())
}

fn publish(sh: &Shell, artifact: &str, source_folder: &str, archive: Vec<u8>) -> Result<PathBuf> {
    let folder = target_dir().join(format!("maven/dev/ptero/{artifact}/{VERSION}"));
    let path = |extension| folder.join(format!("{artifact}-{VERSION}.{extension}"));
    let pom = pom(sh, source_folder)?.into_bytes();
    for (extension, bytes) in [("pom", pom), ("aar", archive)] {
        sh.write_file(path("partial"), bytes)?;
        std::fs::rename(path("partial"), path(extension))?;
    }
    Ok(path("aar"))
}

fn pom(sh: &Shell, source_folder: &str) -> Result<String> {
    Ok(
        (sh.read_file(format!("android/{source_folder}/pom.xml.in"))?)
            .replace("@VERSION@", VERSION)
            .replace("@KOTLIN_VERSION@", LANGUAGE_VERSION),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A real library of this machine's linker, for pages of this size.
    fn library(page_bytes: u32) -> Vec<u8> {
        let sh = shell().unwrap();
        let folder = sh.create_temp_dir().unwrap();
        let path = folder.path().join("library.so");
        let pages = format!("-Wl,-z,max-page-size={page_bytes}");
        let link = cmd!(sh, "cc -shared {pages} -xc - -o {path}");
        link.stdin("int x;").quiet().run().unwrap();
        sh.read_binary_file(path).unwrap()
    }

    /// Laid out as Qualcomm's, with its Skel and the parts that we leave out aligned for 4 KB.
    fn package(stub: &[u8]) -> Vec<u8> {
        let [small, large] = [4096, 16384].map(library);
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (name, bytes) in [
            ("AndroidManifest.xml", &b"theirs"[..]),
            ("LICENSE.pdf", b"terms"),
            ("jni/arm64-v8a/libQnnHtp.so", &large),
            ("jni/arm64-v8a/libQnnSystem.so", &large),
            ("jni/arm64-v8a/libQnnHtpV75Stub.so", stub),
            ("jni/arm64-v8a/libQnnHtpV75Skel.so", &small),
            ("jni/arm64-v8a/libQnnDspV66Skel.so", &small),
            ("jni/arm64-v8a/libQnnHtpPrepare.so", &small),
        ] {
            let options = zip::write::SimpleFileOptions::default();
            zip.start_file(name, options).unwrap();
            zip.write_all(bytes).unwrap();
        }
        zip.finish().unwrap().into_inner()
    }

    #[test]
    fn nothing_with_small_pages_lands_in_lib() {
        let entries = |stub: &[u8]| npu_entries(&package(stub), "2.51.0").unwrap();
        let good = entries(&library(16384));
        assert_eq!(good["assets/ptero/libQnnHtpV75Skel.so"], library(4096));
        let index = &good["assets/ptero/npu.properties"];
        assert!(index.starts_with(b"release=2.51.0\nlibQnnHtpV75Skel.so="));
        let archive = zip::ZipArchive::new(Cursor::new(pack(good).unwrap())).unwrap();
        assert_eq!(
            Vec::from_iter(archive.file_names()),
            [
                "META-INF/qualcomm/LICENSE.pdf",
                "R.txt",
                "assets/ptero/libQnnHtpV75Skel.so",
                "assets/ptero/npu.properties",
                "classes.jar",
                "jni/arm64-v8a/libQnnHtp.so",
                "jni/arm64-v8a/libQnnHtpV75Stub.so",
                "jni/arm64-v8a/libQnnSystem.so",
            ]
        );
        for (stub, says) in [(library(4096), "to 4096 bytes"), (vec![0], "no 64-bit")] {
            let error = pack(entries(&stub)).unwrap_err().to_string();
            assert!(error.contains("V75Stub") && error.contains(says), "{error}");
        }
    }

    #[test]
    fn no_pom_brings_qualcomms_package_and_the_sample_uses_this_version() {
        let sh = &shell().unwrap();
        let sample = sh.read_file("android/sample/build.gradle.kts").unwrap();
        for (folder, artifact) in [("library", "ptero-android"), ("npu", "ptero-android-npu")] {
            let pom = pom(sh, folder).unwrap();
            assert!(!pom.contains("com.qualcomm") && !pom.contains('@'), "{pom}");
            assert!(sample.contains(&format!("\"dev.ptero:{artifact}:{VERSION}\"")));
        }
    }
}
