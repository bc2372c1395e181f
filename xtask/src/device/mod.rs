//! Building for a phone or a board, deploying to it, and testing both without one.

mod aar;
mod bionic;
mod cross;
mod elf;
mod ndk;
mod qemu;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

pub use self::aar::{AarArgs, aar};
pub use self::bionic::{SYSROOT_VARIABLE, link};
pub use self::cross::Toolchain;
use self::cross::{Cross, Target};
pub use self::qemu::{TestArgs, test};
use crate::workspace::{binaries, shell};

#[derive(clap::Args)]
pub struct BuildArgs {
    /// The device's system
    #[arg(long, value_enum, default_value_t)]
    target: Target,
    /// Only compile the runner and its C interface, and link nothing
    #[arg(long)]
    no_link: bool,
    /// Also build libptero.so, for apps
    #[arg(long, conflicts_with = "no_link")]
    library: bool,
    #[command(flatten)]
    toolchain: Toolchain,
}

pub fn build(args: &BuildArgs) -> Result<()> {
    let cross = Cross::new(args.target, &args.toolchain)?;
    if args.no_link {
        return cross.compile();
    }
    println!("{}", cross.build_runner()?.display());
    if args.library {
        println!("{}", cross.build_library()?.display());
    }
    Ok(())
}

/// Writes the assembly of the twin's kernels for 64-bit Arm to `path`, with symbols that name their
/// generic arguments.
pub fn kernel_assembly(toolchain: &Toolchain, path: &Path) -> Result<()> {
    let cross = Cross::new(Target::Linux, toolchain)?;
    let options =
        "--release -p ptero-backend-cpu --lib -- -Ccodegen-units=1 -Csymbol-mangling-version=v0";
    let compile = cross.linking("rustc")?.args(options.split(' '));
    Ok(compile
        .arg(format!("--emit=asm={}", path.display()))
        .run()?)
}

#[derive(clap::Args)]
pub struct DeployArgs {
    /// The device's system
    #[arg(long, value_enum, default_value_t)]
    target: Target,
    #[command(flatten)]
    toolchain: Toolchain,
    /// The .pte file, then options of `ptero deploy`, such as --serial and --prompt
    #[arg(value_name = "FILE", required = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

pub fn deploy(args: &DeployArgs) -> Result<ExitCode> {
    let runner = Cross::new(args.target, &args.toolchain)?.build_runner()?;
    // Not through the shell: the user's paths are relative to the user's folder.
    let status = Command::new(binaries(&shell()?)?.join("ptero"))
        .args(["deploy".as_ref(), "--runner".as_ref(), runner.as_os_str()])
        .args(&args.arguments)
        .status()
        .context("ptero does not start")?;
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}
