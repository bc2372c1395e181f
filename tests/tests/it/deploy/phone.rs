//! A phone made of a stand-in adb and a folder.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ptero_tests::Sandbox;

/// The device's folder, named to break careless quoting.
const FOLDER: &str = "it's $(touch injected) \"here\"";

/// Prints its library paths and its arguments, each followed by a zero.
const RECORDER: &str =
    r#"printf '%s\0' "$LD_LIBRARY_PATH" "$ADSP_LIBRARY_PATH" "$DSP_LIBRARY_PATH" "$@""#;

pub struct Phone {
    pub sandbox: Sandbox,
}

impl Phone {
    /// An SM8650 with the serial `ONE`. The host has a runner called `recorder`.
    pub fn new(sandbox: Sandbox) -> Self {
        let phone = Self { sandbox };
        fs::create_dir_all(phone.sandbox.path("phone/system")).unwrap();
        let adb = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/deploy/adb.sh");
        symlink(adb, phone.sandbox.path("phone/adb")).unwrap();
        phone.set("devices", "ONE\tdevice\n");
        phone.set_tool("getprop", "[ $1 = ro.soc.model ] && echo SM8650-AC");
        phone
            .sandbox
            .write("recorder", format!("#!/bin/sh\n{RECORDER}\n"));
        phone
    }

    /// Writes one of the files that `adb.sh` reads.
    pub fn set(&self, name: &str, content: &str) {
        self.sandbox.write(&format!("phone/{name}"), content);
    }

    /// Gives the device a program.
    pub fn set_tool(&self, name: &str, script: &str) {
        // Written by another process: a handle of ours could be inherited by another test's child,
        // and a file that is open for writing cannot be run.
        let (path, text) = (
            self.sandbox.path("phone/system").join(name),
            format!("#!/bin/sh\n{script}\n"),
        );
        let mut write = Command::new("sh");
        write
            .args(["-c", r#"printf %s "$1" >"$0""#])
            .arg(&path)
            .arg(text);
        assert!(write.status().unwrap().success());
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn folder(&self) -> PathBuf {
        self.sandbox.path("phone").join(FOLDER)
    }

    /// `ptero`, with this phone's adb first on the path.
    pub fn ptero(&self, arguments: &str) -> Command {
        let path = env::var_os("PATH").unwrap();
        let path = [self.sandbox.path("phone")]
            .into_iter()
            .chain(env::split_paths(&path));
        let mut command = self.sandbox.ptero(arguments);
        command.env("PATH", env::join_paths(path).unwrap());
        command
    }

    /// `ptero deploy`, with the recording runner unless `arguments` name another.
    pub fn deploy(&self, arguments: &str) -> Command {
        let mut command = self.ptero("deploy --device-dir");
        command.arg(self.folder()).env("PTERO_RUNNER", "recorder");
        command.args(shlex::split(arguments).unwrap());
        command
    }

    /// The names of the files pushed since the last call.
    pub fn take_pushed(&self) -> Vec<String> {
        let log = fs::read_to_string(self.sandbox.path("phone/pushed")).unwrap_or_default();
        self.set("pushed", "");
        log.lines().map(Into::into).collect()
    }

    /// Writes the folder `sdk` as a full SDK has it, with libraries that only name their release.
    pub fn write_sdk(&self, release: &str) {
        for (folder, names) in [
            ("x86_64-linux-clang", &["Htp", "System"][..]),
            (
                "aarch64-android",
                &["Htp", "System", "HtpPrepare", "HtpV73Stub", "HtpV75Stub"],
            ),
            ("hexagon-v73/unsigned", &["HtpV73Skel"]),
            ("hexagon-v75/unsigned", &["HtpV75Skel"]),
        ] {
            let path = self.sandbox.path(Path::new("sdk/lib").join(folder));
            fs::create_dir_all(&path).unwrap();
            for name in names {
                let content = format!("{folder}\0v{release}.250724175447\0");
                fs::write(path.join(format!("libQnn{name}.so")), content).unwrap();
            }
        }
    }
}
