//! Finds the Android NDK.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::bionic::API_LEVEL;

const NDK_VARIABLES: [&str; 4] = [
    "ANDROID_NDK_HOME",
    "ANDROID_NDK_ROOT",
    "ANDROID_NDK",
    "NDK_HOME",
];
const SDK_VARIABLES: [&str; 2] = ["ANDROID_HOME", "ANDROID_SDK_ROOT"];
/// Where Android Studio keeps the SDK, below the home folder, on Linux and on macOS.
const STUDIO_FOLDERS: [&str; 2] = ["Android/Sdk", "Library/Android/sdk"];

/// The clang driver of the NDK that a variable names, or else of the newest one in an Android SDK,
/// if there is any.
pub fn find_linker(variable: &dyn Fn(&str) -> Option<OsString>) -> Result<Option<PathBuf>> {
    let path = |name: &str| std::path::absolute(variable(name)?).ok();
    if let Some((name, ndk)) = NDK_VARIABLES.iter().find_map(|it| Some((it, path(it)?))) {
        return linker_in(&ndk).map(Some).with_context(|| {
            format!(
                "{name} is {}, which is no NDK for API level {API_LEVEL}; point it at the folder that holds `toolchains`, in NDK r25 or later",
                ndk.display()
            )
        });
    }
    let studio = STUDIO_FOLDERS.map(|folder| Some(path("HOME")?.join(folder)));
    let sdks = SDK_VARIABLES.map(path).into_iter().chain(studio).flatten();
    Ok((sdks.flat_map(|sdk| ndks_in(&sdk))).find_map(|ndk| linker_in(&ndk)))
}

/// Newest first.
fn ndks_in(sdk: &Path) -> Vec<PathBuf> {
    let mut ndks = entries(&sdk.join("ndk"));
    ndks.sort_by_cached_key(|ndk| {
        let version = ndk.file_name().unwrap_or_default().to_string_lossy();
        let numbers = version.split('.').map(|it| it.parse::<u64>().ok());
        std::cmp::Reverse(numbers.collect::<Vec<_>>())
    });
    ndks.push(sdk.join("ndk-bundle"));
    ndks
}

fn linker_in(ndk: &Path) -> Option<PathBuf> {
    let hosts = entries(&ndk.join("toolchains/llvm/prebuilt")).into_iter();
    hosts
        .map(|host| host.join(format!("bin/aarch64-linux-android{API_LEVEL}-clang")))
        .find(|linker| linker.is_file())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_wins_over_the_newest_ndk_of_android_studio() {
        let home = tempfile::tempdir().unwrap();
        let install = |ndk: &str| {
            let bin = (home.path().join(ndk)).join("toolchains/llvm/prebuilt/linux-x86_64/bin");
            fs::create_dir_all(&bin).unwrap();
            fs::write(bin.join("aarch64-linux-android30-clang"), "").unwrap();
            bin.join("aarch64-linux-android30-clang")
        };
        let find = |set: &[(&str, &str)]| {
            find_linker(&|name| {
                let (_, folder) = set.iter().chain([&("HOME", "")]).find(|it| it.0 == name)?;
                Some(home.path().join(folder).into())
            })
            .map_err(|error| error.to_string())
        };
        assert_eq!(find(&[]), Ok(None));

        install("Android/Sdk/ndk/27.2.1");
        let newest = install("Android/Sdk/ndk/27.10.0");
        fs::create_dir(home.path().join("Android/Sdk/ndk/28.0.0")).unwrap();
        assert_eq!(find(&[]), Ok(Some(newest)));

        let (bundle, own) = (install("sdk/ndk-bundle"), install("my ndk"));
        assert_eq!(find(&[("ANDROID_HOME", "sdk")]), Ok(Some(bundle)));
        assert_eq!(
            find(&[("ANDROID_HOME", "sdk"), ("ANDROID_NDK_ROOT", "my ndk")]),
            Ok(Some(own))
        );
        let wrong = find(&[("ANDROID_NDK_HOME", "sdk")]).unwrap_err();
        assert!(wrong.starts_with("ANDROID_NDK_HOME is"), "{wrong}");
    }
}
