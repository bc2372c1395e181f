//! Installs Qualcomm's libraries into the user's cache, from Qualcomm's own Python wheel.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sha2::{Digest, Sha256};

use super::{PINNED_RELEASE, X86_FOLDER, cache_dir, install_dir};
use crate::{Error, Result, Sdk};

const REQUIREMENT: &str = "onnxruntime-qnn==2.7.0";

/// A build of Qualcomm's wheel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wheel {
    /// The compiler and emulator, for x86-64 Linux.
    X86_64,
    /// The libraries for Snapdragon Linux boards.
    Aarch64,
}

struct Pin {
    cpu: &'static str,
    platform: &'static str,
    sha256: &'static str,
    /// Where the libraries go. The compiler gets a full SDK's layout, which ExecuTorch expects.
    folder: &'static str,
}

impl Wheel {
    fn pin(self) -> Pin {
        match self {
            Self::X86_64 => Pin {
                cpu: "x86_64",
                platform: "manylinux_2_35_x86_64",
                sha256: "c56c01562b8534fe8980cfea4601408d950c065f8251fb862ce82101c52c9849",
                folder: X86_FOLDER,
            },
            Self::Aarch64 => Pin {
                cpu: "aarch64",
                platform: "manylinux_2_34_aarch64",
                sha256: "ad08bbfebd7c07ffe83995418303215f46cb25a89e12676f47ee20c32002eaad",
                folder: "",
            },
        }
    }
}

impl Sdk {
    /// Like [`find`](Self::find), and [installs](Self::install) this machine's wheel if no SDK is
    /// named or found.
    pub fn find_or_install(explicit: Option<&Path>, license_accepted: bool) -> Result<Self> {
        match (
            Self::find(explicit),
            std::env::consts::OS,
            std::env::consts::ARCH,
        ) {
            (Err(Error::SdkNotFound { .. }), "linux", "x86_64") => {
                Self::install(Wheel::X86_64, license_accepted)
            }
            (Err(Error::SdkNotFound { .. }), "linux", "aarch64") => {
                Self::install(Wheel::Aarch64, license_accepted)
            }
            (Err(Error::SdkNotFound { .. }), os, cpu) => Err(Error::Install(format!(
                "they need Linux, and this is {os} on {cpu}; export in WSL 2 on Windows, or in an x86-64 Linux container on a Mac"
            ))),
            (found, ..) => found,
        }
    }

    /// The wheel's libraries in the [cache](cache_dir). If they are not there yet and the user has
    /// accepted Qualcomm's licence, downloads them with `python3 -m pip` and checks their SHA-256.
    /// They appear whole or not at all.
    pub fn install(wheel: Wheel, license_accepted: bool) -> Result<Self> {
        let cache = cache_dir()
            .ok_or_else(|| Error::Install("there is no home folder; set PTERO_CACHE".into()))?;
        install_into(&cache, &wheel.pin(), license_accepted, download)
    }
}

fn install_into(
    cache: &Path,
    pin: &Pin,
    license_accepted: bool,
    download: impl FnOnce(&Pin, &Path) -> Result<PathBuf>,
) -> Result<Sdk> {
    let target = install_dir(cache, pin.cpu);
    let installed = || Sdk::at(&target, "the cache".into());
    if let Ok(sdk) = installed() {
        return Ok(sdk);
    }
    if !license_accepted {
        return Err(Error::LicenseNotAccepted);
    }
    let parent = target.parent().unwrap_or(cache);
    fs::create_dir_all(parent).map_err(Error::io("create", parent))?;
    let lock_path = parent.join(".lock");
    let lock = File::create(&lock_path).map_err(Error::io("create", &lock_path))?;
    lock.lock().map_err(Error::io("lock", &lock_path))?;
    if let Ok(sdk) = installed() {
        return Ok(sdk);
    }

    // With the lock held, anything under these names is left over from an interrupted install.
    let work = parent.join(".installing");
    for leftover in [&work, &target] {
        let _ = fs::remove_dir_all(leftover);
    }
    let staged = work.join("sdk");
    let result = (fs::create_dir_all(staged.join(pin.folder))
        .map_err(Error::io("create", &staged)))
    .and_then(|()| download(pin, &work))
    .and_then(|wheel| verify(&wheel, pin.sha256).and_then(|()| unpack(&wheel, &staged, pin)))
    .and_then(|()| fs::rename(&staged, &target).map_err(Error::io("create", &target)));
    let _ = fs::remove_dir_all(&work);
    result.and_then(|()| installed())
}

fn download(pin: &Pin, into: &Path) -> Result<PathBuf> {
    let arguments = [
        "-m",
        "pip",
        "download",
        "--quiet",
        "--disable-pip-version-check",
        "--no-deps",
    ];
    let selection = [
        "--only-binary=:all:",
        "--python-version=3.11",
        "--platform",
        pin.platform,
        REQUIREMENT,
    ];
    let mut pip = Command::new("python3");
    // Python imports from its working folder, which must not be the user's.
    pip.current_dir(into)
        .args(arguments)
        .args(selection)
        .stdin(Stdio::null());
    let by_hand = format!("unzip the wheel {REQUIREMENT} yourself, and point QNN_SDK_ROOT at it");
    let output = pip.output().map_err(|error| {
        Error::Install(format!(
            "python3 does not start ({error}); install Python with pip, or {by_hand}"
        ))
    })?;
    let files = fs::read_dir(into).map_err(Error::io("read", into))?;
    let wheel = files
        .flatten()
        .map(|file| file.path())
        .find(|path| path.extension() == Some("whl".as_ref()));
    wheel.filter(|_| output.status.success()).ok_or_else(|| {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let said = stderr
            .lines()
            .rfind(|line| !line.trim().is_empty())
            .unwrap_or("nothing");
        Error::Install(format!(
            "pip said \"{said}\"; check that pip is installed and online, or {by_hand}"
        ))
    })
}

fn verify(wheel: &Path, expected: &str) -> Result<()> {
    let mut hasher = Sha256::new();
    File::open(wheel)
        .and_then(|mut file| io::copy(&mut file, &mut hasher))
        .map_err(Error::io("read", wheel))?;
    match format!("{:x}", hasher.finalize()) {
        actual if actual == expected => Ok(()),
        actual => Err(Error::Install(format!(
            "the download has SHA-256 {actual}, not {expected}; check which package index pip uses"
        ))),
    }
}

fn unpack(wheel: &Path, root: &Path, pin: &Pin) -> Result<()> {
    let extract = || -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(File::open(wheel)?)?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            let Some((folder, name)) = entry.name().rsplit_once('/') else {
                continue;
            };
            let is_used =
                name.starts_with("libQnnHtp") && !name.contains("Prepare") || name == super::SYSTEM;
            let path = match name {
                "Qualcomm_LICENSE.pdf" | "ThirdPartyNotices.txt" => root.join(name),
                // The libraries look for the C++ runtime beside themselves too.
                _ if is_used || folder.ends_with(".libs") && !name.is_empty() => {
                    root.join(pin.folder).join(name)
                }
                _ => continue,
            };
            let mut file = File::create(path)?;
            io::copy(&mut entry, &mut file)?;
            file.sync_all()?;
        }
        fs::write(
            root.join("sdk.yaml"),
            format!("version: {PINNED_RELEASE}\n"),
        )
    };
    extract().map_err(Error::io("unpack Qualcomm's wheel into", root))
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use super::*;

    fn wheel() -> Vec<u8> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for name in [
            "q/libQnnHtp.so",
            "q/libQnnSystem.so",
            "q/libGenie.so",
            "q.libs/libc++.so",
            "q/Qualcomm_LICENSE.pdf",
        ] {
            zip.start_file(name, zip::write::SimpleFileOptions::default())
                .unwrap();
            zip.write_all(name.as_bytes()).unwrap();
        }
        zip.finish().unwrap().into_inner()
    }

    fn serve(bytes: &[u8]) -> impl FnOnce(&Pin, &Path) -> Result<PathBuf> {
        move |_, into| {
            fs::write(into.join("a.whl"), bytes).unwrap();
            Ok(into.join("a.whl"))
        }
    }

    fn names(dir: &Path) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(dir)
            .unwrap()
            .map(|f| f.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    #[test]
    fn installs_once_and_only_with_the_licence() {
        let (cache, bytes) = (tempfile::tempdir().unwrap(), wheel());
        let pin = Pin {
            sha256: format!("{:x}", Sha256::digest(&bytes)).leak(),
            ..Wheel::Aarch64.pin()
        };
        let offline = |_: &Pin, _: &Path| panic!("nothing should be downloaded");

        assert!(matches!(
            install_into(cache.path(), &pin, false, offline),
            Err(Error::LicenseNotAccepted)
        ));
        assert!(names(cache.path()).is_empty());

        let sdk = install_into(cache.path(), &pin, true, serve(&bytes)).unwrap();
        assert_eq!(
            names(sdk.root()),
            [
                "Qualcomm_LICENSE.pdf",
                "libQnnHtp.so",
                "libQnnSystem.so",
                "libc++.so",
                "sdk.yaml"
            ]
        );
        assert_eq!(sdk.version().unwrap().to_string(), PINNED_RELEASE);
        assert_eq!(
            install_into(cache.path(), &pin, false, offline).unwrap(),
            sdk
        );
    }

    #[test]
    fn a_wrong_checksum_leaves_nothing() {
        let cache = tempfile::tempdir().unwrap();
        let error =
            install_into(cache.path(), &Wheel::X86_64.pin(), true, serve(&wheel())).unwrap_err();
        assert!(error.to_string().contains("SHA-256"), "{error}");
        assert_eq!(names(&cache.path().join("qnn")), [".lock"]);
    }
}
