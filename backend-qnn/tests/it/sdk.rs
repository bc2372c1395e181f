//! Finding libraries in the folders that people have.

use std::fs;
use std::path::Path;

use ptero_backend_qnn::{Arch, DeviceOs, Sdk};

fn put(folder: &Path, names: &[&str], contents: &str) {
    fs::create_dir_all(folder).unwrap();
    for name in names {
        fs::write(folder.join(name), contents).unwrap();
    }
}

const CORE: [&str; 2] = ["libQnnHtp.so", "libQnnSystem.so"];
const STUB: &str = "libQnnHtpV75Stub.so";
const SKEL: &str = "libQnnHtpV75Skel.so";

#[test]
#[cfg(target_arch = "x86_64")]
fn a_full_sdk_a_wheel_and_a_plain_folder_are_all_found() {
    for (folder, file, contents, version) in [
        (
            "lib/x86_64-linux-clang",
            "../../sdk.yaml",
            "product: QAIRT\nversion: 2.37.1\n",
            "2.37.1",
        ),
        (
            "onnxruntime_qnn",
            "build_and_package_info.py",
            "qnn_version = '2.47.0'\r\n",
            "2.47.0",
        ),
        ("", CORE[0], "\0v2.28.0.241029232508\0", "2.28.0"),
    ] {
        let root = tempfile::Builder::new()
            .prefix("квалком sdk")
            .tempdir()
            .unwrap();
        let libraries = root.path().join(folder);
        put(&libraries, &CORE, "");
        put(&libraries, &[file], contents);
        let sdk = Sdk::find(Some(root.path())).unwrap();
        assert_eq!(sdk.library_dir(), libraries);
        assert_eq!(sdk.version().unwrap().to_string(), version);
    }
}

#[test]
fn a_named_folder_must_hold_both_libraries() {
    let root = tempfile::tempdir().unwrap();
    put(root.path(), &CORE[..1], "");
    let error = Sdk::find(Some(root.path())).unwrap_err().to_string();
    assert!(
        error.contains("(from the option `qnn_sdk`) holds no QNN SDK"),
        "{error}"
    );
}

#[test]
fn a_device_gets_the_libraries_of_its_system_and_its_npu() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    put(root, &[CORE[0], CORE[1], STUB, SKEL], "needs libc.so.6");
    let sdk = Sdk::find(Some(root)).unwrap();
    let linux = sdk.device_libraries(Arch::V75, DeviceOs::Linux).unwrap();
    assert_eq!(
        linux,
        [CORE[0], CORE[1], STUB, SKEL].map(|name| root.join(name))
    );
    let error = sdk
        .device_libraries(Arch::V75, DeviceOs::Android)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("lib/aarch64-android/libQnnHtp.so") && error.contains("QAIRT"),
        "{error}"
    );

    let (android, hexagon) = (
        root.join("lib/aarch64-android"),
        root.join("lib/hexagon-v75/unsigned"),
    );
    put(&android, &[CORE[0], CORE[1], STUB], "");
    put(&hexagon, &[SKEL], "");
    let [htp, _, stub, skel] = sdk.device_libraries(Arch::V75, DeviceOs::Android).unwrap();
    assert_eq!(
        [htp, stub, skel],
        [
            android.join(CORE[0]),
            android.join(STUB),
            hexagon.join(SKEL)
        ]
    );
    let error = sdk
        .device_libraries(Arch::V79, DeviceOs::Android)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("V79Stub") && error.contains("V79Skel"),
        "{error}"
    );
}

#[test]
#[cfg(feature = "export")]
fn a_file_that_is_no_library_is_named() {
    use ptero_backend_qnn::Soc;
    use ptero_backend_qnn::export::{Compiler, Options};

    let root = tempfile::tempdir().unwrap();
    put(root.path(), &CORE, "an unfinished download");
    let sdk = Sdk::find(Some(root.path())).unwrap();
    let error = Compiler::new(&sdk, Options::new(Soc::all()[0]))
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("libQnnHtp.so") && error.contains("SDK is complete"),
        "{error}"
    );
}
