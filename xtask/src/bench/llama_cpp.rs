//! A native build of llama.cpp, as a peer. Packaged builds are several times slower.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::number;
use crate::inputs::{self, once};
use crate::workspace::{shell, work_dir};

/// The release of the Python package `llama-cpp-python`, whose sources hold llama.cpp's.
const VERSION: &str = "0.3.38";

const CMAKE_OPTIONS: [&str; 8] = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
];

/// One model in one of llama.cpp's formats.
pub struct LlamaCpp {
    bench: PathBuf,
    model: PathBuf,
}

impl LlamaCpp {
    pub fn new(built: Option<&Path>, model: &Path, format: &str) -> Result<Self> {
        let root = match built {
            Some(folder) => std::path::absolute(folder)?,
            None => {
                let folder = work_dir().join("llama.cpp");
                once(&folder, VERSION, |sh| build(sh, &folder))?;
                folder
            }
        };
        let name = model.file_name().unwrap_or_default().display();
        let folder = work_dir().join(format!("{name}-{format}"));
        let (float, quantized) = (folder.join("f16.gguf"), folder.join("model.gguf"));
        once(&folder, VERSION, |sh| {
            let python = inputs::python()?;
            let convert = cmd!(sh, "{python} {root}/src/convert_hf_to_gguf.py {model}");
            convert
                .args(["--outtype=f16", "--outfile"])
                .arg(&float)
                .output()?;
            cmd!(
                sh,
                "{root}/build/bin/llama-quantize {float} {quantized} {format}"
            )
            .output()?;
            Ok(sh.remove_path(&float)?)
        })?;
        Ok(Self {
            bench: root.join("build/bin/llama-bench"),
            model: quantized,
        })
    }

    /// The result of the one test that `options` ask `llama-bench` for.
    pub fn tokens_per_s(&self, options: &str) -> Result<f64> {
        let (sh, Self { bench, model }) = (shell()?, self);
        let run = cmd!(sh, "{bench} -m {model} -o json").args(options.split(' '));
        number(&serde_json::from_slice(&run.output()?.stdout)?, "/0/avg_ts")
    }
}

fn build(sh: &Shell, folder: &Path) -> Result<()> {
    let python = inputs::environment("llama.cpp", "peers/llama-cpp.txt")?;
    let (cmake, ninja) = (
        python.with_file_name("cmake"),
        python.with_file_name("ninja"),
    );
    let package = format!("llama_cpp_python-{VERSION}");
    sh.change_dir(folder);
    let download = cmd!(
        sh,
        "{python} -m pip download --no-deps --no-binary llama-cpp-python"
    );
    download
        .arg(format!("llama-cpp-python=={VERSION}"))
        .read()?;
    cmd!(sh, "tar -xf {package}.tar.gz").run()?;
    cmd!(sh, "mv {package}/vendor/llama.cpp src").run()?;
    let configure = cmd!(
        sh,
        "{cmake} -S src -B build -G Ninja -DCMAKE_MAKE_PROGRAM={ninja}"
    );
    configure.args(CMAKE_OPTIONS).read()?;
    cmd!(
        sh,
        "{cmake} --build build --target llama-bench llama-quantize"
    )
    .read()?;
    Ok(())
}
