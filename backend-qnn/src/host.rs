//! The machine that we run on: which chip it has, and what keeps its NPU from opening.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::api::RpcAllocator;
use crate::{Arch, Sdk, SdkVersion, Soc};

impl Soc {
    /// This machine's chip, from Android's system properties or from what Linux reports. Loads no
    /// library. `None` if it is no Snapdragon of the table.
    pub fn detect() -> Option<Soc> {
        let files = [
            "/sys/devices/soc0/machine",
            "/sys/firmware/devicetree/base/compatible",
        ];
        let reported = files
            .iter()
            .filter_map(|file| fs::read_to_string(file).ok());
        android_soc_model()
            .into_iter()
            .chain(reported)
            .find_map(|text| soc_in(&text))
    }
}

/// The first known chip in a list such as `qcom,sm8650-qrd\0qcom,sm8650`.
fn soc_in(text: &str) -> Option<Soc> {
    text.split(['\0', ',', ' '])
        .find_map(|word| Soc::named(word).ok())
}

#[cfg(target_os = "android")]
#[allow(unsafe_code)]
fn android_soc_model() -> Option<String> {
    let mut value = [0u8; libc::PROP_VALUE_MAX as usize];
    // SAFETY: the name is a C string, and the buffer has room for the longest value.
    let len =
        unsafe { libc::__system_property_get(c"ro.soc.model".as_ptr(), value.as_mut_ptr().cast()) };
    Some(String::from_utf8_lossy(value.get(..usize::try_from(len).ok()?)?).into())
}

#[cfg(not(target_os = "android"))]
fn android_soc_model() -> Option<String> {
    None
}

/// Something that keeps a device's NPU from opening.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacle {
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    pub mend: String,
}

impl Sdk {
    /// On a device, what stands between these libraries and an NPU of generation `arch`: the
    /// FastRPC driver and library, the Stub, the Skel, and their releases. It opens the vendor's
    /// FastRPC library, and none of QNN's. The emulator needs none of these.
    pub fn obstacles(&self, arch: Arch) -> Vec<Obstacle> {
        let mut found = Vec::new();
        let mut report = |cause: String, mend: &str| {
            found.push(Obstacle {
                cause,
                mend: mend.into(),
            })
        };
        // Android may hide /dev from an app that can still reach the DSP.
        if !cfg!(target_os = "android") && !has_fastrpc_driver() {
            report(
                "this machine has no DSP (there is no /dev/fastrpc-cdsp or /dev/adsprpc-smd)"
                    .into(),
                "use a Snapdragon device whose kernel has the FastRPC driver",
            );
        }
        if RpcAllocator::open().is_err() {
            report(
                "the vendor's FastRPC library, libcdsprpc.so, does not load".into(),
                if cfg!(target_os = "android") {
                    "an app must declare it with <uses-native-library> in its manifest"
                } else {
                    "install the board's FastRPC package"
                },
            );
        }
        if self.library_dir().is_absolute() {
            let (variable, skel_path) = skel_path(|name| env::var(name).ok());
            found.extend(library_obstacles(
                self.library_dir(),
                arch,
                variable,
                &skel_path,
            ));
        }
        found
    }
}

/// The variable that FastRPC goes by, and its value. It ignores the second if the first is set.
fn skel_path(variable: impl Fn(&str) -> Option<String>) -> (&'static str, String) {
    let [first, second] = ["DSP_LIBRARY_PATH", "ADSP_LIBRARY_PATH"];
    match variable(first) {
        Some(folders) => (first, folders),
        None => (second, variable(second).unwrap_or_default()),
    }
}

fn has_fastrpc_driver() -> bool {
    let is_fastrpc = |name: &str| name.starts_with("fastrpc-") || name.starts_with("adsprpc-");
    fs::read_dir("/dev").map_or(true, |dev| {
        dev.flatten()
            .any(|node| is_fastrpc(&node.file_name().to_string_lossy()))
    })
}

/// Where FastRPC looks for a Skel after the folders of its variable.
const SYSTEM_SKEL_FOLDERS: [&str; 4] = [
    "/vendor/lib/rfsa/adsp",
    "/vendor/dsp/cdsp",
    "/usr/lib/rfsa/adsp",
    "/usr/lib/dsp/cdsp",
];

fn library_obstacles(dir: &Path, arch: Arch, variable: &str, skel_path: &str) -> Vec<Obstacle> {
    let [htp, _, stub, skel] = Sdk::device_library_names(arch);
    let mut found = Vec::new();
    let mut report = |cause, mend| found.push(Obstacle { cause, mend });
    let copy = |name| {
        format!(
            "copy {name} from the same SDK as {htp} into {}",
            dir.display()
        )
    };

    if !dir.join(&stub).is_file() {
        report(format!("{stub} is missing"), copy(&stub));
    }
    let folders = skel_path
        .split(';')
        .filter(|folder| !folder.is_empty())
        .chain(SYSTEM_SKEL_FOLDERS);
    let skel_file = folders
        .map(|folder| Path::new(folder).join(&skel))
        .find(|path| path.is_file());
    if skel_file.is_none() {
        let set = format!("set {variable} to {}", dir.display());
        let mend = match (skel_path.contains(':'), dir.join(&skel).is_file()) {
            (true, _) => format!("separate the folders of {variable} with `;`, not `:`"),
            (false, true) => set,
            (false, false) => format!("{}, and {set}", copy(&skel)),
        };
        report(format!("{skel} is not on {variable}"), mend);
    }

    let files = [dir.join(&htp), dir.join(&stub)]
        .into_iter()
        .chain(skel_file);
    let releases: Vec<(SdkVersion, PathBuf)> = files
        .filter_map(|file| Some((SdkVersion::of_library(&file)?, file)))
        .collect();
    if releases
        .iter()
        .any(|(release, _)| *release != releases[0].0)
    {
        let list: Vec<_> = releases
            .iter()
            .map(|(release, file)| format!("{} is {release}", file.display()))
            .collect();
        report(
            format!(
                "the libraries are from different releases ({})",
                list.join(", ")
            ),
            "take them all from one SDK".into(),
        );
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chip_is_found_in_a_device_tree_or_a_property() {
        assert_eq!(
            soc_in("acme,board9\0qcom,qcm6490\0").unwrap().name,
            "QCM6490"
        );
        assert_eq!(soc_in("SM8750P\n").unwrap().name, "SM8750");
        assert_eq!(soc_in("qcom,x1e80100\0").unwrap().name, "SC8380XP");
        assert_eq!(soc_in("linux,dummy-virt\0"), None);
    }

    #[test]
    fn the_skel_is_looked_for_where_fastrpc_looks() {
        let both = skel_path(|name| Some(name.to_lowercase()));
        assert_eq!(both, ("DSP_LIBRARY_PATH", "dsp_library_path".into()));
        let older = skel_path(|name| name.starts_with('A').then(|| "/a".into()));
        assert_eq!(older, ("ADSP_LIBRARY_PATH", "/a".into()));
    }

    #[test]
    fn each_library_problem_is_named_with_its_fix() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().to_str().unwrap();
        let put = |name, release| {
            fs::write(
                dir.path().join(name),
                format!("\0v{release}.250724175447\0"),
            )
            .unwrap()
        };
        let check = |skel_path: &str| {
            format!(
                "{:?}",
                library_obstacles(dir.path(), Arch::V75, "ADSP_LIBRARY_PATH", skel_path)
            )
        };

        put("libQnnHtp.so", "2.37.0");
        assert!(check(path).contains("libQnnHtpV75Stub.so is missing"));
        assert!(check(path).contains("copy libQnnHtpV75Skel.so"));

        put("libQnnHtpV75Stub.so", "2.37.0");
        put("libQnnHtpV75Skel.so", "2.28.0");
        assert!(check("").contains("set ADSP_LIBRARY_PATH"));
        assert!(check(&format!("{path}:/x")).contains("with `;`"));
        assert!(check(path).contains("libQnnHtpV75Skel.so is 2.28.0"));

        put("libQnnHtpV75Skel.so", "2.37.0");
        assert_eq!(check(&format!("/x;{path}")), "[]");
    }
}
