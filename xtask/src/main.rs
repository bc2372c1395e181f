//! The project's chores. Run `cargo xtask --help`.

mod bench;
mod codegen;
mod device;
mod dist;
mod inputs;
mod kotlin;
mod lint;
mod python;
mod test;
mod wheel;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Tests, code generation, cross-compilation, deployment and benchmarks for ptero
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test, with Qualcomm's libraries, a real model and the Python oracles
    #[command(after_help = "Example:\n  cargo xtask test --accept-qnn-license")]
    Test(test::Args),
    /// Check the device builds, and run the aarch64 one under QEMU
    #[command(after_help = "Example:\n  cargo xtask test-device --accept-qnn-license")]
    TestDevice(device::TestArgs),
    /// Check formatting, lints, documentation, packaging and generated code
    #[command(after_help = "Example:\n  cargo xtask lint")]
    Lint,
    /// Pin the dependencies of the Python environments in xtask/python
    #[command(after_help = "Example:\n  cargo xtask pin")]
    Pin,
    /// Generate the code for the FlatBuffers and protobuf schemas
    #[command(after_help = "Example:\n  cargo xtask codegen --check")]
    Codegen(codegen::Args),
    /// Build ptero-run for a phone or a board
    #[command(after_help = "Example:\n  cargo xtask build --target aarch64-linux-android")]
    Build(device::BuildArgs),
    /// Build the libraries for Android apps, and print their paths
    #[command(after_help = "Example:\n  cargo xtask aar --accept-qnn-license")]
    Aar(device::AarArgs),
    /// Build ptero-run, then run a model on the attached phone with `ptero deploy`
    #[command(after_help = "Example:\n  cargo xtask deploy model.pte --prompt \"Hello\"")]
    Deploy(device::DeployArgs),
    /// Pack this machine's binaries into an archive
    #[command(after_help = "Example:\n  cargo xtask dist")]
    Dist,
    /// Build the Python wheel, and print its path
    #[command(after_help = "Example:\n  cargo xtask wheel")]
    Wheel,
    /// Measure ptero and its peers side by side
    #[command(after_help = "Example:\n  cargo xtask bench twin tokenizer")]
    Bench(bench::Args),
    /// Measure the time and memory of exports at full size
    #[command(after_help = "Example:\n  cargo xtask bench-size qwen3-0.6b --accept-qnn-license")]
    BenchSize(bench::SizeArgs),
}

fn main() -> ExitCode {
    let outcome = match workspace::path_variable(device::SYSROOT_VARIABLE) {
        Some(sysroot) => device::link(&sysroot).map(|()| ExitCode::SUCCESS),
        None => run(Task::parse()),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> anyhow::Result<ExitCode> {
    workspace::drop_cargo_variables()?;
    match task {
        Task::Test(args) => test::run(&args)?,
        Task::TestDevice(args) => device::test(&args)?,
        Task::Lint => lint::run()?,
        Task::Pin => python::pin()?,
        Task::Codegen(args) => codegen::run(&args)?,
        Task::Aar(args) => device::aar(&args)?,
        Task::Build(args) => device::build(&args)?,
        Task::Deploy(args) => return device::deploy(&args),
        Task::Dist => dist::run()?,
        Task::Wheel => wheel::run()?,
        Task::Bench(args) => bench::run(&args)?,
        Task::BenchSize(args) => bench::sizes(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}
