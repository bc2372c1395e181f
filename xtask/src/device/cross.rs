//! Runs cargo for a device.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use super::{bionic, elf, ndk};
use crate::workspace::{is_installed, shell, step, target_dir};

const RUNNER: &str = "ptero-runner-llama";
/// Always the same packages and so the same features, so that each crate is compiled once.
const PACKAGES: [&str; 6] = [
    "-p",
    RUNNER,
    "-p",
    "ptero-runner-c",
    "-p",
    "ptero-runner-jni",
];
const MAX_RUNNER_BYTES: usize = 16_000_000;
const LINUX_LINKER: &str = "aarch64-linux-gnu-gcc";

/// The exporter, its hub client, and the crates through which a build compiles or links C.
const NOT_FOR_DEVICES: [&str; 9] = [
    "bindgen",
    "cc",
    "cmake",
    "pkg-config",
    "ptero-exir",
    "ptero-export-llama",
    "ptero-quantizer",
    "rustls",
    "ureq",
];

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq)]
pub enum Target {
    /// A phone, tablet or car
    #[default]
    #[value(name = Target::Android.triple())]
    Android,
    /// A Snapdragon board
    #[value(name = Target::Linux.triple())]
    Linux,
}

impl Target {
    pub const fn triple(self) -> &'static str {
        match self {
            Self::Android => "aarch64-linux-android",
            Self::Linux => "aarch64-unknown-linux-gnu",
        }
    }
}

#[derive(clap::Args)]
pub struct Toolchain {
    /// A Rust installation that has the target's standard library, such as a conda environment
    /// [default: the cargo on PATH]
    #[arg(long, value_name = "DIR", env = "PTERO_CROSS_TOOLCHAIN")]
    toolchain: Option<PathBuf>,
    /// Build without optimization, which is quick to build and far too slow to use
    #[arg(long)]
    debug: bool,
}

pub struct Cross {
    sh: Shell,
    target: Target,
    debug: bool,
    linker: OnceCell<PathBuf>,
}

impl Cross {
    pub fn new(target: Target, toolchain: &Toolchain) -> Result<Self> {
        let (sh, triple) = (shell()?, target.triple());
        // A folder of its own, because the toolchain may not be the host build's.
        sh.set_var("CARGO_TARGET_DIR", target_dir().join("device"));
        if let Some(folder) = &toolchain.toolchain {
            let bin = std::path::absolute(folder)?.join("bin");
            ensure!(
                bin.join("cargo").is_file(),
                "{} has no cargo",
                bin.display()
            );
            let path = env::var_os("PATH").unwrap_or_default();
            let folders = [bin].into_iter().chain(env::split_paths(&path));
            sh.set_var("PATH", env::join_paths(folders)?);
        }
        let libraries = cmd!(sh, "rustc --print target-libdir --target {triple}").read()?;
        ensure!(
            Path::new(&libraries).is_dir(),
            "Rust's standard library for {triple} is not installed; run `rustup target add {triple}`, \
             or install conda-forge's rust and rust-std-{triple} and pass their folder as --toolchain"
        );
        Ok(Self {
            sh,
            target,
            debug: toolchain.debug,
            linker: OnceCell::new(),
        })
    }

    pub fn unoptimized(self) -> Self {
        Self {
            debug: true,
            ..self
        }
    }

    pub fn is_debug(&self) -> bool {
        self.debug
    }

    pub fn shell(&self) -> &Shell {
        &self.sh
    }

    /// Generates the machine code of everything that goes to a device, and links none of it.
    pub fn compile(&self) -> Result<()> {
        self.check_dependencies()?;
        let build = self.cargo("build").args(PACKAGES);
        let build = build.env(self.variable("LINKER"), "true");
        step(&format!("compile for {}", self.target.triple()), || {
            build.run()
        })
    }

    pub fn build_runner(&self) -> Result<PathBuf> {
        self.build("--bins", "ptero-run")
    }

    pub fn build_library(&self) -> Result<PathBuf> {
        self.build("--lib", "libptero.so")
    }

    pub fn build_jni_library(&self) -> Result<PathBuf> {
        self.build("--lib", "libptero_jni.so")
    }

    fn build(&self, kind: &str, name: &str) -> Result<PathBuf> {
        self.check_dependencies()?;
        let triple = self.target.triple();
        let (profile, folder) = match self.debug {
            true => ("dev", "debug"),
            false => ("release", "release"),
        };
        let build = self.linking("build")?.args(PACKAGES);
        let build = (build.args([kind, "--profile", profile, "--config"]))
            .arg(format!("profile.{profile}.strip=true"));
        step(&format!("build {name} for {triple}"), || build.run())?;

        let path = target_dir().join(format!("device/{triple}/{folder}/{name}"));
        let bytes = self.sh.read_binary_file(&path)?;
        elf::check(&bytes, self.target).with_context(|| path.display().to_string())?;
        let size = bytes.len();
        ensure!(
            size < MAX_RUNNER_BYTES || self.debug,
            "{name} has {size} bytes, over 16 MB"
        );
        eprintln!("{name} has {:.1} MB", size as f64 / 1e6);
        Ok(path)
    }

    /// The user's linker if one is set. For Android, else an NDK's, or else this program.
    pub fn linker(&self) -> Result<&Path> {
        if let Some(linker) = self.linker.get() {
            return Ok(linker);
        }
        let linker = match (env::var_os(self.variable("LINKER")), self.target) {
            (Some(linker), _) => linker.into(),
            (None, Target::Android) => match ndk::find_linker(&|name| env::var_os(name))? {
                Some(clang) => clang,
                None => {
                    eprintln!("note: there is no NDK, so rust-lld links against stubs of Bionic");
                    let sysroot = step("make the stubs", || bionic::build_sysroot(&self.sh))?;
                    self.sh.set_var(bionic::SYSROOT_VARIABLE, sysroot);
                    env::current_exe()?
                }
            },
            (None, Target::Linux) => {
                ensure!(
                    is_installed(LINUX_LINKER),
                    "there is no {LINUX_LINKER}; install it (gcc-aarch64-linux-gnu on Debian and Ubuntu), or set {}",
                    self.variable("LINKER")
                );
                LINUX_LINKER.into()
            }
        };
        Ok(self.linker.get_or_init(|| linker))
    }

    /// A cargo command that links for the device.
    pub fn linking(&self, subcommand: &str) -> Result<Cmd<'_>> {
        let linker = self.linker()?;
        let mut cargo = self.cargo(subcommand).env(self.variable("LINKER"), linker);
        if self.target == Target::Android {
            let pages = format!("-Clink-arg=-Wl,-z,max-page-size={}", elf::PAGE_BYTES);
            cargo = cargo.env(self.variable("RUSTFLAGS"), pages);
        }
        Ok(cargo)
    }

    fn cargo(&self, subcommand: &str) -> Cmd<'_> {
        let triple = self.target.triple();
        cmd!(self.sh, "cargo {subcommand} --locked --target {triple}")
    }

    /// The name of one of cargo's settings for this target.
    pub fn variable(&self, setting: &str) -> String {
        let triple = self.target.triple().replace('-', "_").to_uppercase();
        format!("CARGO_TARGET_{triple}_{setting}")
    }

    fn check_dependencies(&self) -> Result<()> {
        let tree = self.cargo("tree").args(PACKAGES);
        check_tree(
            &tree
                .args(["--edges=normal,build", "--prefix=none"])
                .read()?,
        )
    }
}

fn check_tree(tree: &str) -> Result<()> {
    let names: BTreeSet<_> = tree.lines().filter_map(|it| it.split(' ').next()).collect();
    ensure!(names.contains(RUNNER), "cargo tree does not list {RUNNER}");
    let unwanted = NOT_FOR_DEVICES.iter().filter(|name| names.contains(*name));
    let unwanted: Vec<_> = unwanted.collect();
    ensure!(
        unwanted.is_empty(),
        "device code must need no exporter and no C, but depends on {unwanted:?}; `cargo tree --invert NAME` shows why"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exporter_and_c_are_refused_by_name() {
        let runner = "ptero-runner-llama v0.1.0 (/x)\nlibc v0.2.1\n";
        check_tree(runner).unwrap();
        let error = check_tree(&format!("{runner}cc v1.2.0\nptero-exir v0.1.0 (*)")).unwrap_err();
        assert!(error.to_string().contains(r#"["cc", "ptero-exir"]"#));
        assert!(check_tree("").is_err());
    }
}
