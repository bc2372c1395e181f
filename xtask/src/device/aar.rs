//! `cargo xtask aar`: the library for Android apps, in a Maven repository of its own.

use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use super::cross::{Cross, Target, Toolchain};
use crate::kotlin::{Kotlin, LANGUAGE_VERSION};
use crate::workspace::{shell, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_BYTES: usize = 6_000_000;

#[derive(clap::Args)]
pub struct AarArgs {
    #[command(flatten)]
    toolchain: Toolchain,
}

pub fn aar(args: &AarArgs) -> Result<()> {
    let cross = Cross::new(Target::Android, &args.toolchain)?;
    println!("{}", build(&cross)?.display());
    Ok(())
}

pub fn build(cross: &Cross) -> Result<PathBuf> {
    let (sh, classes) = (&shell()?, Kotlin::find()?.library()?);
    let archive = pack(sh, &classes, &cross.build_jni_library()?)?;
    let size = archive.len();
    ensure!(
        size < MAX_BYTES || cross.is_debug(),
        "the AAR has {size} bytes, over 6 MB"
    );
    eprintln!("the AAR has {:.1} MB", size as f64 / 1e6);

    let folder = target_dir()
        .join("maven/dev/ptero/ptero-android")
        .join(VERSION);
    let path = |extension| folder.join(format!("ptero-android-{VERSION}.{extension}"));
    for (extension, bytes) in [("pom", pom(sh)?.into_bytes()), ("aar", archive)] {
        sh.write_file(path("partial"), bytes)?;
        std::fs::rename(path("partial"), path(extension))?;
    }
    Ok(path("aar"))
}

/// Nothing of Qualcomm's goes in: the POM brings its package.
fn pack(sh: &Shell, classes: &Path, library: &Path) -> Result<Vec<u8>> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, source) in [
        (
            "AndroidManifest.xml",
            "android/library/src/main/AndroidManifest.xml".as_ref(),
        ),
        ("classes.jar", classes),
        (
            "proguard.txt",
            "android/library/consumer-rules.pro".as_ref(),
        ),
        ("jni/arm64-v8a/libptero_jni.so", library),
        ("META-INF/LICENSE", "LICENSE".as_ref()),
    ] {
        zip.start_file(name, zip::write::SimpleFileOptions::default())?;
        zip.write_all(&sh.read_binary_file(source)?)?;
    }
    // The library has no resources.
    zip.start_file("R.txt", zip::write::SimpleFileOptions::default())?;
    Ok(zip.finish()?.into_inner())
}

/// The phone's libraries must be no older than the compiler, so the POM names that release.
fn pom(sh: &Shell) -> Result<String> {
    let sdk = sh.read_file("backend-qnn/src/sdk/mod.rs")?;
    let release = (sdk
        .lines()
        .find(|line| line.starts_with("const PINNED_RELEASE")))
    .and_then(|line| line.split('"').nth(1))
    .context("backend-qnn no longer has PINNED_RELEASE")?;
    Ok((sh.read_file("android/library/pom.xml.in")?)
        .replace("@VERSION@", VERSION)
        .replace("@QNN_VERSION@", release)
        .replace("@KOTLIN_VERSION@", LANGUAGE_VERSION))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pom_brings_qualcomms_package_and_the_sample_uses_this_version() {
        let sh = &shell().unwrap();
        let pom: String = pom(sh).unwrap().split_whitespace().collect();
        assert!(
            pom.contains("qnn-runtime</artifactId><version>2.") && !pom.contains('@'),
            "{pom}"
        );
        let sample = sh.read_file("android/sample/build.gradle.kts").unwrap();
        assert!(sample.contains(&format!("\"dev.ptero:ptero-android:{VERSION}\"")));
    }
}
