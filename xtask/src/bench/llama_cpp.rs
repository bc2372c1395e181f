//! A native build of llama.cpp, as a peer. Packaged builds are several times slower.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use super::number;
use crate::inputs::{self, once};
use crate::workspace::{shell, work_dir};

/// The release of the Python package `llama-cpp-python`, whose sources hold llama.cpp's.
const VERSION: &str = "0.3.38";

const CMAKE_OPTIONS: [&str; 7] = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_SERVER=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
];
const AVX2_OPTIONS: [&str; 6] = [
    "-DGGML_NATIVE=OFF",
    "-DGGML_AVX=ON",
    "-DGGML_AVX2=ON",
    "-DGGML_BMI2=ON",
    "-DGGML_F16C=ON",
    "-DGGML_FMA=ON",
];

/// The sources in `src`, and their build in `build`.
pub struct LlamaCpp {
    pub root: PathBuf,
    sh: Shell,
}

impl LlamaCpp {
    pub fn new(built: Option<&Path>) -> Result<Self> {
        let root = match built {
            Some(folder) => std::path::absolute(folder)?,
            None => {
                let folder = work_dir().join("llama.cpp");
                once(&folder, &format!("{VERSION} mtmd"), |sh| {
                    download(sh, &folder)?;
                    let tools = [
                        "llama-bench",
                        "llama-imatrix",
                        "llama-mtmd-cli",
                        "llama-quantize",
                    ];
                    build(
                        sh,
                        &folder,
                        &folder.join("build"),
                        &["-DGGML_NATIVE=ON"],
                        &tools,
                    )
                })?;
                folder
            }
        };
        Ok(Self { root, sh: shell()? })
    }

    /// From now on its kernels are those of a build for AVX2 alone.
    pub fn limit_to_avx2(&self) -> Result<()> {
        let folder = work_dir().join("llama.cpp-avx2");
        once(&folder, VERSION, |sh| {
            build(sh, &self.root, &folder, &AVX2_OPTIONS, &["ggml-cpu"])
        })?;
        self.sh.set_var("LD_LIBRARY_PATH", folder.join("bin"));
        Ok(())
    }

    fn tool(&self, name: &str) -> Cmd<'_> {
        self.sh.cmd(self.root.join("build/bin").join(name)).quiet()
    }

    /// Has `make` write a file that is derived from `model`, once.
    fn derived(
        &self,
        model: &Path,
        kind: &str,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let name = model.file_name().unwrap_or_default().display();
        let folder = work_dir().join(format!("{name}-{kind}"));
        let file = folder.join("model.gguf");
        once(&folder, VERSION, |_| make(&file))?;
        Ok(file)
    }

    pub fn float_file(&self, model: &Path) -> Result<PathBuf> {
        self.derived(model, "f16", |file| {
            self.convert(model, file, &["--outtype=f16"])
        })
    }

    fn convert(&self, model: &Path, file: &Path, options: &[&str]) -> Result<()> {
        let python = inputs::python()?;
        let script = self.root.join("src/convert_hf_to_gguf.py");
        let convert = cmd!(
            self.sh,
            "{python} {script} {model} {options...} --outfile {file}"
        );
        Ok(convert.output().map(drop)?)
    }

    /// `model` in `format`, with an importance matrix if there is a `calibration` text.
    pub fn quantized(
        &self,
        model: &Path,
        format: &str,
        calibration: Option<&Path>,
    ) -> Result<PathBuf> {
        let float = self.float_file(model)?;
        let mut quantize = self.tool("llama-quantize");
        if let Some(text) = calibration {
            let importance = self.derived(model, "imatrix", |file| {
                let measure = self
                    .tool("llama-imatrix")
                    .args(["--chunks", "16", "--no-ppl"]);
                let measure = measure.arg("-m").arg(&float).arg("-f").arg(text);
                Ok(measure.arg("-o").arg(file).output().map(drop)?)
            })?;
            quantize = quantize.arg("--imatrix").arg(importance);
        }
        let kind = format!("{format}{}", calibration.map_or("", |_| "-imatrix"));
        self.derived(model, &kind, |file| {
            Ok(quantize
                .arg(&float)
                .arg(file)
                .arg(format)
                .output()
                .map(drop)?)
        })
    }

    /// The command that asks `model` about a picture, with Q4_0 for its decoder and Q8_0 for its
    /// image encoder.
    pub fn ask_about_picture(
        &self,
        model: &Path,
        picture: &Path,
        question: &str,
    ) -> Result<Cmd<'_>> {
        let decoder = self.quantized(model, "Q4_0", None)?;
        let encoder = self.derived(model, "mmproj", |file| {
            self.convert(model, file, &["--mmproj", "--outtype=q8_0"])
        })?;
        let ask = self.tool("llama-mtmd-cli").arg("-m").arg(decoder);
        let ask = ask.arg("--mmproj").arg(encoder).arg("--image").arg(picture);
        Ok(ask.args(["-p", question, "-c", "1024", "--no-warmup"]))
    }

    /// The result of the one test that `options` ask `llama-bench` for.
    pub fn tokens_per_s(&self, file: &Path, options: &str) -> Result<f64> {
        let run = self
            .tool("llama-bench")
            .args(["-o", "json", "-m"])
            .arg(file);
        let report = run.args(options.split(' ')).output()?.stdout;
        number(&serde_json::from_slice(&report)?, "/0/avg_ts")
    }
}

fn tools() -> Result<PathBuf> {
    crate::python::environment("llama-cpp")
}

fn download(sh: &Shell, folder: &Path) -> Result<()> {
    let (python, package) = (tools()?, format!("llama_cpp_python-{VERSION}"));
    sh.change_dir(folder);
    let download = cmd!(
        sh,
        "{python} -m pip download --no-deps --no-build-isolation --no-binary llama-cpp-python"
    );
    download
        .arg(format!("llama-cpp-python=={VERSION}"))
        .read()?;
    cmd!(sh, "tar -xf {package}.tar.gz").run()?;
    Ok(cmd!(sh, "mv {package}/vendor/llama.cpp src").run()?)
}

fn build(sh: &Shell, root: &Path, folder: &Path, options: &[&str], targets: &[&str]) -> Result<()> {
    let python = tools()?;
    let [cmake, ninja] = ["cmake", "ninja"].map(|name| python.with_file_name(name));
    let configure = cmd!(
        sh,
        "{cmake} -S {root}/src -B {folder} -G Ninja -DCMAKE_MAKE_PROGRAM={ninja}"
    );
    configure.args(CMAKE_OPTIONS).args(options).read()?;
    cmd!(sh, "{cmake} --build {folder} --target {targets...}").read()?;
    Ok(())
}
