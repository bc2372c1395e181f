//! Cycle counts of the twin's inner loops on Arm, beside llama.cpp's.

use anyhow::Result;
use xshell::cmd;

use super::Args;
use super::llama_cpp::LlamaCpp;
use crate::device::kernel_assembly;
use crate::inputs;
use crate::workspace::{shell, work_dir};

pub fn counts(args: &Args) -> Result<()> {
    let (sh, python, mca) = (shell()?, inputs::python()?, &args.llvm_mca);
    let [ours, theirs] = ["ptero.s", "llama.cpp.s"].map(|name| work_dir().join(name));
    kernel_assembly(&args.toolchain, &ours)?;
    let ggml = LlamaCpp::new(args.llama_cpp.as_deref())?
        .root
        .join("src/ggml");
    cmd!(
        sh,
        "aarch64-linux-gnu-g++ -std=c++17 -O3 -DNDEBUG -march=armv8.6-a+dotprod+i8mm -S -o {theirs}
         -I{ggml}/include -I{ggml}/src -I{ggml}/src/ggml-cpu {ggml}/src/ggml-cpu/arch/arm/repack.cpp"
    )
    .run()?;
    Ok(cmd!(
        sh,
        "{python} xtask/peers/arm_counts.py {mca} {ours} {theirs}"
    )
    .run()?)
}
