//! Finds Qualcomm's libraries.

#[cfg(feature = "install")]
mod install;
mod version;

use std::env;
use std::path::{Path, PathBuf};

#[cfg(feature = "install")]
pub use install::Wheel;
pub use version::SdkVersion;
pub(crate) use version::find_build_id;

use ptero_problem::{Text, option, text};

use crate::{Arch, Error, Result};

const HTP: &str = "libQnnHtp.so";
const SYSTEM: &str = "libQnnSystem.so";

/// The release that is installed into the cache.
const PINNED_RELEASE: &str = "2.51.0";

const X86_FOLDER: &str = "lib/x86_64-linux-clang";
const ANDROID_FOLDERS: &[&str] = &["lib/aarch64-android"];
const LINUX_FOLDERS: &[&str] = &[
    "lib/aarch64-oe-linux-gcc11.2",
    "lib/aarch64-ubuntu-gcc9.4",
    "lib/aarch64-oe-linux-gcc9.3",
    "lib/aarch64-oe-linux-gcc8.2",
];
/// Libraries side by side: in the folder itself, or in an unzipped wheel.
const FLAT_FOLDERS: &[&str] = &["", "onnxruntime_qnn"];

/// The operating system of a device with an NPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceOs {
    /// A phone, tablet or car.
    Android,
    /// A Snapdragon board.
    Linux,
}

/// A copy of Qualcomm's libraries. Finding one loads nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sdk {
    root: PathBuf,
    library_dir: PathBuf,
}

impl Sdk {
    /// The library that a device also needs for a graph that is prepared there.
    pub const PREPARE_LIBRARY: &str = "libQnnHtpPrepare.so";

    /// The SDK at `explicit`, else at `QNN_SDK_ROOT`, else in the [cache](cache_dir), else on
    /// `LD_LIBRARY_PATH` or beside the executable. A path that is given must hold an SDK.
    pub fn find(explicit: Option<&Path>) -> Result<Self> {
        if let Some(path) = explicit {
            return Self::at(path, option("qnn_sdk"));
        }
        if let Some(path) = path_variable("QNN_SDK_ROOT") {
            return Self::at(&path, "QNN_SDK_ROOT".into());
        }
        let cached = cache_dir().map(|cache| install_dir(&cache, env::consts::ARCH));
        let searched: Vec<_> = cached.into_iter().chain(loader_path()).collect();
        if let Some(sdk) = searched
            .iter()
            .find_map(|path| Self::at(path, Text::default()).ok())
        {
            return Ok(sdk);
        }
        if cfg!(target_os = "android") {
            // An app's libraries may be inside its APK, where only the loader can find them.
            return Ok(Self {
                root: PathBuf::new(),
                library_dir: PathBuf::new(),
            });
        }
        Err(Error::SdkNotFound { searched })
    }

    fn at(root: &Path, origin: Text) -> Result<Self> {
        let native: &[&str] = match (env::consts::ARCH, env::consts::OS) {
            ("x86_64", _) => &[X86_FOLDER],
            (_, "android") => ANDROID_FOLDERS,
            _ => LINUX_FOLDERS,
        };
        let root = std::path::absolute(root).unwrap_or_else(|_| root.into());
        let found = (native.iter().chain(FLAT_FOLDERS))
            .map(|folder| root.join(folder).components().collect::<PathBuf>())
            .find(|dir| dir.join(HTP).is_file() && dir.join(SYSTEM).is_file());
        match found {
            Some(library_dir) => Ok(Self { root, library_dir }),
            None => Err(Error::NotAnSdk { path: root, origin }),
        }
    }

    /// The folder to give as `QNN_SDK_ROOT`.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder with this machine's libraries. Empty if Android's loader is left to find them.
    pub fn library_dir(&self) -> &Path {
        &self.library_dir
    }

    /// Checks that these libraries can prepare a graph, as far as their files tell. On x86 the
    /// compiler is a part of the HTP library.
    pub fn check_can_prepare(&self) -> Result<()> {
        let is_left_to_loader = self.library_dir.as_os_str().is_empty();
        let is_there = self.library_dir.join(Self::PREPARE_LIBRARY).is_file();
        if cfg!(target_arch = "x86_64") || is_left_to_loader || is_there {
            return Ok(());
        }
        let folder = self.library_dir.clone();
        Err(Error::MissingPrepareLibrary { folder })
    }

    pub(crate) fn htp_library(&self) -> PathBuf {
        self.library_dir.join(HTP)
    }

    pub(crate) fn system_library(&self) -> PathBuf {
        self.library_dir.join(SYSTEM)
    }

    /// The release, read from the SDK's files without loading them.
    pub fn version(&self) -> Option<SdkVersion> {
        let stated = |file: PathBuf, key: &str| {
            let text = std::fs::read_to_string(file).ok()?;
            let value = text.lines().find_map(|line| line.strip_prefix(key))?;
            SdkVersion::parse(value.trim_matches([' ', '\'', '"']))
        };
        let library = self.htp_library().canonicalize().ok()?;
        stated(
            library.with_file_name("build_and_package_info.py"),
            "qnn_version =",
        )
        .or_else(|| stated(self.root.join("sdk.yaml"), "version:"))
        .or_else(|| SdkVersion::of_library(&library))
    }

    /// The four libraries that a device needs: HTP, System, and the Stub and Skel of its NPU.
    pub fn device_library_names(arch: Arch) -> [String; 4] {
        let for_arch = |kind| format!("libQnnHtpV{}{kind}.so", arch.0);
        [
            HTP.into(),
            SYSTEM.into(),
            for_arch("Stub"),
            for_arch("Skel"),
        ]
    }

    /// This SDK's copies of [those libraries](Self::device_library_names), in the same order.
    pub fn device_libraries(&self, arch: Arch, os: DeviceOs) -> Result<[PathBuf; 4]> {
        let (folders, fix) = match os {
            DeviceOs::Android => (
                ANDROID_FOLDERS,
                text![
                    "Android's libraries are in Qualcomm's package com.qualcomm.qti:qnn-runtime on Maven \
                 Central, which `ptero deploy` fetches when no SDK is named, and in the full \
                 Qualcomm AI Runtime (QAIRT) SDK"
                ],
            ),
            DeviceOs::Linux => (
                LINUX_FOLDERS,
                text![
                    "the libraries for Linux boards come with the full Qualcomm AI Runtime (QAIRT) SDK \
                 and with the aarch64 wheel of onnxruntime-qnn, so point ",
                    option("qnn_sdk"),
                    " or QNN_SDK_ROOT at either"
                ],
            ),
        };
        let names = Self::device_library_names(arch);
        let [.., stub, skel] = &names;
        let flat = FLAT_FOLDERS.iter().map(|folder| self.root.join(folder));
        let dir = (folders.iter().map(|folder| self.root.join(folder)))
            .chain(flat.filter(|dir| needs_glibc(&dir.join(stub)) == Some(os == DeviceOs::Linux)))
            .find(|dir| dir.join(stub).is_file())
            .unwrap_or_else(|| self.root.join(folders[0]));
        let mut paths = names.each_ref().map(|name| dir.join(name));
        if !paths[3].is_file() {
            paths[3] = self
                .root
                .join(format!("lib/hexagon-{arch}/unsigned"))
                .join(skel);
        }
        let missing: Vec<_> = (paths.iter().filter(|path| !path.is_file()))
            .map(|path| {
                path.strip_prefix(&self.root)
                    .unwrap_or(path)
                    .display()
                    .to_string()
            })
            .collect();
        if missing.is_empty() {
            Ok(paths)
        } else {
            Err(Error::MissingDeviceLibraries {
                root: self.root.clone(),
                missing,
                fix,
            })
        }
    }
}

/// Tells a library for Linux from one for Android.
fn needs_glibc(library: &Path) -> Option<bool> {
    Some(memchr::memmem::find(&std::fs::read(library).ok()?, b"libc.so.6").is_some())
}

/// The user's cache: `$PTERO_CACHE`, else `$XDG_CACHE_HOME/ptero`, else `~/.cache/ptero`.
pub fn cache_dir() -> Option<PathBuf> {
    path_variable("PTERO_CACHE")
        .or_else(|| Some(path_variable("XDG_CACHE_HOME")?.join("ptero")))
        .or_else(|| Some(env::home_dir()?.join(".cache/ptero")))
}

fn install_dir(cache: &Path, cpu: &str) -> PathBuf {
    cache.join(format!("qnn/{PINNED_RELEASE}-{cpu}"))
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn loader_path() -> Vec<PathBuf> {
    let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let beside = env::current_exe()
        .ok()
        .and_then(|exe| Some(exe.parent()?.to_owned()));
    env::split_paths(&listed)
        .filter(|dir| !dir.as_os_str().is_empty())
        .chain(beside)
        .collect()
}
