//! `cargo xtask codegen`: the Rust for our schemas, committed so that a build needs no compiler of
//! schemas.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace::{root, shell};

const FLATC_VERSION: &str = "25.12.19";

type Generator = fn(&Shell, &Path) -> Result<String>;

/// Each schema, its generated file, and how one becomes the other.
const SCHEMAS: [(&str, &str, Generator); 5] = [
    (
        "program-schema/schema/data_file.fbs",
        "program-schema/src/data_file_generated.rs",
        flatbuffers,
    ),
    (
        "backend-xnnpack/schema/graph.fbs",
        "backend-xnnpack/src/graph_generated.rs",
        flatbuffers,
    ),
    (
        "program-schema/schema/program.fbs",
        "program-schema/src/program_generated.rs",
        flatbuffers,
    ),
    (
        "backend-qnn/schema/compile_spec.fbs",
        "backend-qnn/src/spec/compile_spec_generated.rs",
        flatbuffers,
    ),
    (
        "tokenizer/proto/sentencepiece.proto",
        "tokenizer/src/formats/sentencepiece_generated.rs",
        protobuf,
    ),
];

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing, and fail if a generated file is stale
    #[arg(long)]
    check: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let sh = &shell()?;
    if args.check {
        return check(sh);
    }
    for (file, code) in stale_files(sh)? {
        sh.write_file(file, code)?;
        eprintln!("wrote {file}");
    }
    Ok(())
}

pub fn check(sh: &Shell) -> Result<()> {
    let files: Vec<_> = stale_files(sh)?.into_iter().map(|(file, _)| file).collect();
    let list = files.join(", ");
    ensure!(files.is_empty(), "stale: {list}; run `cargo xtask codegen`");
    Ok(())
}

/// The files that differ from what they should hold, and that.
fn stale_files(sh: &Shell) -> Result<Vec<(&'static str, String)>> {
    let mut stale = Vec::new();
    for (schema, file, generate) in SCHEMAS {
        let code = generate(sh, &root().join(schema)).context(schema)?;
        if sh.read_file(file).ok().as_ref() != Some(&code) {
            stale.push((file, code));
        }
    }
    Ok(stale)
}

fn flatbuffers(sh: &Shell, schema: &Path) -> Result<String> {
    let version = cmd!(sh, "flatc --version").read().unwrap_or_default();
    ensure!(
        version.ends_with(FLATC_VERSION),
        "this needs flatc {FLATC_VERSION} on PATH; conda-forge has it as flatbuffers={FLATC_VERSION}"
    );
    generated(sh, |folder| {
        Ok(cmd!(sh, "flatc --rust -o {folder} {schema}")
            .quiet()
            .run()?)
    })
}

fn protobuf(sh: &Shell, schema: &Path) -> Result<String> {
    let descriptors = protox::compile([schema], schema.parent())?;
    generated(sh, |folder| {
        Ok((prost_build::Config::new().out_dir(folder)).compile_fds(descriptors)?)
    })
}

/// The one file that `write` puts into a folder.
fn generated(sh: &Shell, write: impl FnOnce(&Path) -> Result<()>) -> Result<String> {
    let folder = sh.create_temp_dir()?;
    write(folder.path())?;
    let files = <[PathBuf; 1]>::try_from(sh.read_dir(folder.path())?);
    let [file] = files.ok().context("expected one generated file")?;
    Ok(sh.read_file(file)?)
}
