//! Talks to one device through the `adb` program.

use std::env;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};

/// One word of a POSIX shell's command, whatever `text` holds.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A device that is attached and has authorized this machine.
pub struct Adb {
    program: PathBuf,
    serial: String,
}

impl Adb {
    /// The device with this serial, else with `ANDROID_SERIAL`, else the only one.
    pub fn connect(serial: Option<&str>) -> Result<Self> {
        let (program, listing) = list_devices()?;
        let variable = env::var("ANDROID_SERIAL").ok().filter(|it| !it.is_empty());
        let serial = choose(&listing, serial.or(variable.as_deref()))?.into();
        Ok(Self { program, serial })
    }

    /// Runs a script in the device's shell, and returns what it printed.
    pub fn shell(&self, script: &str) -> Result<String> {
        read(self.command().args(["shell", script]))
    }

    /// Runs a script, and returns all that it printed however it ended.
    pub fn capture(&self, script: &str) -> Result<Output> {
        Ok(self.command().args(["shell", script]).output()?)
    }

    pub fn serial(&self) -> &str {
        &self.serial
    }

    /// Runs a script with its output on ours, and returns its status.
    pub fn stream(&self, script: &str) -> Result<ExitCode> {
        let status = self.command().args(["shell", script]).status()?;
        match status.code() {
            // The runner has said why.
            Some(code @ 0..=3) => Ok(ExitCode::from(code as u8)),
            _ => bail!(
                "the run was cut off ({status}); the device was unplugged, or ran out of memory"
            ),
        }
    }

    /// `local` is absolute, so that it cannot pass for an option.
    pub fn push(&self, local: &Path, remote: &str) -> Result<()> {
        read(self.command().arg("push").arg(local).arg(remote)).map(drop)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["-s", &self.serial]).stdin(Stdio::null());
        command
    }
}

/// The first adb that starts, from `PATH` or an Android SDK, and the devices that it lists.
fn list_devices() -> Result<(PathBuf, String)> {
    let sdks =
        ["ANDROID_HOME", "ANDROID_SDK_ROOT"].map(|name| env::var_os(name).map(PathBuf::from));
    let studio = ["Android/Sdk", "Library/Android/sdk"].map(|sdk| Some(env::home_dir()?.join(sdk)));
    let in_sdks =
        (sdks.into_iter().chain(studio).flatten()).map(|sdk| sdk.join("platform-tools/adb"));
    for program in ["adb".into()].into_iter().chain(in_sdks) {
        match read(Command::new(&program).arg("devices")) {
            Ok(listing) => return Ok((program, listing)),
            Err(error) if is_missing(&error) => {}
            Err(error) => return Err(error).context("adb cannot list the devices"),
        }
    }
    bail!(
        "there is no adb; install Android's platform tools (on Debian and Ubuntu, the package adb)"
    )
}

fn is_missing(error: &anyhow::Error) -> bool {
    (error.downcast_ref::<std::io::Error>()).is_some_and(|it| it.kind() == ErrorKind::NotFound)
}

/// The command's stdout. If it fails, the error is what it said.
fn read(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    if output.status.success() {
        return Ok(stdout.into());
    }
    // adb reports a failed push on stdout.
    let lines = stderr.lines().chain(stdout.lines());
    let lines = lines.map(|line| {
        line.trim_start_matches("adb: ")
            .trim_start_matches("error: ")
    });
    match lines.collect::<Vec<_>>().join(" ").trim() {
        "" => Err(anyhow!("adb ended with {}", output.status)),
        said => Err(anyhow!("{said}")),
    }
}

/// Picks a serial from the output of `adb devices`.
fn choose<'a>(listing: &'a str, wanted: Option<&str>) -> Result<&'a str> {
    let devices: Vec<_> = listing
        .lines()
        .filter_map(|it| it.split_once('\t'))
        .collect();
    ensure!(
        !devices.is_empty(),
        "no device is attached; plug one in, and turn on USB debugging in its developer options"
    );
    let serials = devices.iter().map(|it| it.0).collect::<Vec<_>>().join(", ");
    let &(serial, state) = match (wanted, &devices[..]) {
        (None, [only]) => only,
        (None, _) => bail!(
            "several devices are attached ({serials}); choose one with ANDROID_SERIAL, or with deploy's --serial"
        ),
        (Some(wanted), _) => (devices.iter().find(|it| it.0 == wanted))
            .with_context(|| format!("no device has the serial {wanted}; there is {serials}"))?,
    };
    match state.trim() {
        "device" => Ok(serial),
        "unauthorized" | "authorizing" => bail!(
            "{serial} has not authorized this machine; unlock it and accept \"Allow USB debugging\""
        ),
        state if state.starts_with("no permissions") => bail!(
            "you may not open {serial}'s USB port; install Android's udev rules and join the group plugdev"
        ),
        state => bail!("{serial} is in the state `{state}`; plug it in again, or restart it"),
    }
}
