//! `cargo xtask test-device`: all that can be checked of the device builds without a device.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::cross::{Cross, Target, Toolchain};
use super::{aar, bionic};
use crate::inputs::License;
use crate::test::{QEMU_TESTS, cargo_test, use_binaries};
use crate::workspace::{all_of, binaries, is_installed, path_variable, shell, step};

const QEMU: &str = "qemu-aarch64";
/// Where Debian and Ubuntu put aarch64's C library.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";

/// QEMU's names for three generations of CPU, and the kernels that each must get.
const CPUS: [(&str, &str); 3] = [
    ("cortex-a53", "neon"),
    ("cortex-a76", "neon-dot"),
    ("max", "neon-i8mm"),
];

/// The unit tests of every crate that has kernels.
const KERNEL_TESTS: &str =
    "-p ptero-cpu -p ptero-backend-cpu -p ptero-backend-xnnpack --lib -- --include-ignored";
/// XNNPACK's nodes, which must give the bits that they give on x86.
const NODE_TESTS: &str = "-p ptero-backend-xnnpack --test it nodes::every_instruction_set";

#[derive(clap::Args)]
pub struct TestArgs {
    #[command(flatten)]
    license: License,
    #[command(flatten)]
    toolchain: Toolchain,
    /// Run only this part [default: both]
    #[arg(long, value_enum)]
    only: Option<Part>,
    /// Also run the Android build, on the Bionic in DIR/system: bin/linker64, and libc.so, libdl.so
    /// and libm.so in lib64
    #[arg(long, value_name = "DIR")]
    bionic: Option<PathBuf>,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum Part {
    /// Link for Android and for Linux, pack the AAR, and test the kernels; needs no host build and no SDK
    Builds,
    /// Run exported files with the aarch64 runner and Qualcomm's aarch64 libraries
    Models,
}

pub fn test(args: &TestArgs) -> Result<()> {
    ensure!(
        is_installed(QEMU),
        "there is no {QEMU}; on Debian and Ubuntu, install qemu-user, gcc-aarch64-linux-gnu, \
         libc6-dev-arm64-cross and libstdc++6-arm64-cross"
    );
    let sysroot = path_variable("QEMU_LD_PREFIX").unwrap_or(SYSROOT.into());
    // It runs only tiny models, and the Android build shows the size of an optimized one.
    let linux = Cross::new(Target::Linux, &args.toolchain)?.unoptimized();
    let models = args.only != Some(Part::Builds);
    ensure!(
        !models || args.license.flag().is_some(),
        "this downloads Qualcomm's aarch64 libraries; pass --accept-qnn-license, or --only builds"
    );
    let runner = linux.build_runner()?;

    let android = Cross::new(Target::Android, &args.toolchain)?;
    let bionic = args.bionic.as_ref().map(std::path::absolute).transpose()?;

    if args.only != Some(Part::Models) {
        android.build_runner()?;
        let libraries = [android.build_library()?, android.build_jni_library()?];
        aar::build(&android)?;
        if let Some(root) = &bionic {
            step("catch panics on Bionic", || {
                bionic::check_under_qemu(&android, root, &libraries)
            })?;
        }
        all_of(CPUS.map(|(cpu, isa)| {
            let test = |which: &str| {
                let test = (linux.linking("test")?)
                    .args(which.split(' '))
                    .env(linux.variable("RUNNER"), QEMU)
                    .env("QEMU_LD_PREFIX", &sysroot)
                    .envs([("QEMU_CPU", cpu), ("PTERO_TEST_ISA", isa)]);
                anyhow::Ok(test.run()?)
            };
            step(&format!("test the {isa} kernels"), || {
                [KERNEL_TESTS, NODE_TESTS].into_iter().try_for_each(test)
            })
        }))?;
    }
    if models {
        let sh = &shell()?;
        let folder = binaries(sh)?;
        use_binaries(sh, &folder, args.license)?;
        let ptero = folder.join("ptero");
        let install = cmd!(
            sh,
            "{ptero} sdk install --accept-qnn-license --arch aarch64"
        );
        let test = cargo_test(sh)
            .args(["--tests", "--quiet", "--", "--include-ignored", QEMU_TESTS])
            .env("PTERO_TEST_AARCH64_SDK", install.read()?)
            .env("PTERO_TEST_AARCH64_RUNNER", runner)
            .env("QEMU_LD_PREFIX", sysroot);
        let test = match &bionic {
            Some(root) => (test.env("PTERO_TEST_BIONIC", root))
                .env("PTERO_TEST_ANDROID_RUNNER", android.build_runner()?),
            None => test.args(["--skip", "on_bionic"]),
        };
        step("run models under QEMU", || test.run())?;
    }
    Ok(())
}
