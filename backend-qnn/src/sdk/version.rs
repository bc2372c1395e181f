//! SDK versions, and finding them in Qualcomm's files.

use std::fmt;
use std::io::Read;
use std::path::Path;

use crate::Arch;

/// A release of Qualcomm's SDK, such as 2.51.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub struct SdkVersion {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl SdkVersion {
    /// The oldest release that this crate has been run with.
    pub const OLDEST_TESTED: Self = Self {
        major: 2,
        minor: 47,
        patch: 0,
    };

    /// The release that ptero installs, and so the one that compiles by default.
    pub fn pinned() -> Self {
        Self::parse(super::PINNED_RELEASE).expect("a version")
    }

    /// The oldest release that has libraries for this NPU and loads what `compiler` made. Its patch
    /// number is 0, as patch releases change no format and Maven Central lacks some.
    pub fn for_device(arch: Arch, compiler: Option<Self>) -> Self {
        let first_minor = match arch {
            _ if arch >= Arch::V85 => 52,
            _ if arch >= Arch::V81 => 40,
            _ => 0,
        };
        let first = Self {
            major: 2,
            minor: first_minor,
            patch: 0,
        };
        compiler.map_or(first, |it| first.max(Self { patch: 0, ..it }))
    }

    /// Reads `2.51`, `2.51.0` or a build id such as `v2.51.0.260929181845`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text
            .trim()
            .trim_start_matches('v')
            .split('.')
            .map(str::parse);
        let (major, minor) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        Some(Self {
            major,
            minor,
            patch: numbers.next().unwrap_or(Ok(0)).ok()?,
        })
    }

    /// The release that a library (HTP, Stub or Skel) names in its build id. The library is read,
    /// not loaded, so it may be for another machine. `libQnnSystem.so` names none.
    pub fn of_library(path: &Path) -> Option<Self> {
        const CHUNK: u64 = 1 << 20;
        let mut file = std::fs::File::open(path).ok().filter(|_| path.is_file())?;
        let mut window = Vec::new();
        while file.by_ref().take(CHUNK).read_to_end(&mut window).ok()? > 0 {
            if let Some(id) = find_build_id(&window) {
                return Self::parse(id);
            }
            window.drain(..window.len().saturating_sub(LONGEST_BUILD_ID));
        }
        None
    }

    /// Whether this release compiles LPBQ weights. ExecuTorch's tests name 2.30 as the first.
    pub fn supports_lpbq(self) -> bool {
        (self.major, self.minor) >= (2, 30)
    }

    /// Whether libraries of this release load a binary that `compiler` made.
    pub fn loads(self, compiler: Self) -> bool {
        (self.major, self.minor) >= (compiler.major, compiler.minor)
    }
}

impl fmt::Display for SdkVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

const LONGEST_BUILD_ID: usize = 48;

/// The first text like `v2.37.0.250724175447_124859`: a version, and the time of the build.
pub(crate) fn find_build_id(bytes: &[u8]) -> Option<&str> {
    memchr::memmem::find_iter(bytes, b"v2.").find_map(|start| {
        let text = &bytes[start..bytes.len().min(start + LONGEST_BUILD_ID)];
        let tail = text[1..]
            .iter()
            .take_while(|byte| byte.is_ascii_digit() || b"._".contains(byte));
        let id = str::from_utf8(&text[..=tail.count()])
            .ok()?
            .trim_end_matches('.');
        (id.split('.').nth(3)?.len() >= 6 && SdkVersion::parse(id).is_some()).then_some(id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_ids_are_told_from_other_versions() {
        let bytes = b"zlib v2.1.3\0v2.\xff v2.37.0.250724175447_124859.dccd\0";
        assert_eq!(find_build_id(bytes), Some("v2.37.0.250724175447_124859"));
        assert_eq!(find_build_id(b"v2."), None);
    }

    #[test]
    fn a_device_needs_the_newer_of_its_npus_first_release_and_the_files() {
        let needs = |arch, file| SdkVersion::for_device(arch, SdkVersion::parse(file)).to_string();
        assert_eq!(needs(Arch::V75, "2.49.40"), "2.49.0");
        assert_eq!(needs(Arch::V85, "2.51.0"), "2.52.0");
        assert_eq!(needs(Arch::V85, "2.53.1"), "2.53.0");
    }

    #[test]
    fn a_patch_release_loads_its_siblings() {
        let version = |text| SdkVersion::parse(text).unwrap();
        assert!(version("2.37").loads(version("v2.37.1.250807")));
        assert!(!version("2.9.0").loads(version("2.37.0")));
    }
}
