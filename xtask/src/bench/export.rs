//! Runs `ptero export`, and measures it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use xshell::{Shell, cmd};

use super::measure::{Cost, measure};
use crate::inputs::License;
use crate::workspace::{binaries, shell, work_dir};

pub struct Exporter {
    pub sh: Shell,
    pub ptero: PathBuf,
    license: License,
    /// Whether an export that an earlier run left stands in for a new one.
    reuses: bool,
    /// Tells the files of another binary from ours.
    prefix: &'static str,
}

pub struct Export {
    pub cost: Cost,
    pub report: Value,
    /// With `--backend cpu`, the twin.
    pub file: PathBuf,
}

impl Exporter {
    pub fn new(license: License, reuses: bool) -> Result<Self> {
        let sh = shell()?;
        let ptero = binaries(&sh)?.join("ptero");
        Ok(Self {
            sh,
            ptero,
            license,
            reuses,
            prefix: "",
        })
    }

    /// The same with another `ptero` binary.
    pub fn of(&self, ptero: &Path) -> Self {
        Self {
            sh: self.sh.clone(),
            ptero: ptero.to_owned(),
            prefix: "released-",
            ..*self
        }
    }

    pub fn sdk(&self) -> Result<PathBuf> {
        self.license.sdk(&self.sh, &self.ptero)
    }

    /// Writes a built-in recipe with little calibration, which gives a file of the same speed, and
    /// returns the name under which an export finds it.
    pub fn quick_recipe(&self, name: &str) -> Result<String> {
        let (sh, ptero, file) = (
            &self.sh,
            &self.ptero,
            format!("{}quick-{name}.toml", self.prefix),
        );
        let text = cmd!(sh, "{ptero} recipe {name}").read()?;
        let lines = text
            .lines()
            .map(|line| match line.starts_with("calibration_tokens") {
                true => "calibration_tokens = 1024",
                false => line,
            });
        sh.write_file(
            work_dir().join("bench").join(&file),
            lines.collect::<Vec<_>>().join("\n"),
        )?;
        Ok(file)
    }

    /// Exports from an empty cache into `target/xtask/bench`, where the files stay.
    pub fn export(&self, model: &Path, options: &str) -> Result<Export> {
        self.in_fresh_cache(|| self.export_with_cache(model, options))
    }

    /// The twin and the report of a default export for SM8650.
    pub fn default_files(&self, model: &Path) -> Result<(PathBuf, Value)> {
        let export = self.export(model, "--soc SM8650")?;
        Ok((export.file.with_extension("cpu.pte"), export.report))
    }

    /// The same at the context that quality is measured at.
    pub fn twin_for_quality(&self, model: &Path, options: &str) -> Result<(PathBuf, Value)> {
        let export = self.export(model, &format!("--soc SM8650 --context 1024 {options}"))?;
        Ok((export.file.with_extension("cpu.pte"), export.report))
    }

    /// Empties the cache before `work` and after it, also if it fails: no later run would.
    pub fn in_fresh_cache<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.sh.remove_path(cache())?;
        let outcome = work();
        self.sh.remove_path(cache())?;
        outcome
    }

    /// As [`export`](Self::export), but uses and keeps what earlier exports have quantized.
    pub fn export_with_cache(&self, model: &Path, options: &str) -> Result<Export> {
        let (sh, ptero) = (&self.sh, &self.ptero);
        let folder = sh.create_dir(work_dir().join("bench"))?;
        let name = model.file_name().unwrap_or_default().display();
        let stem = format!(
            "{}{name}{}",
            self.prefix,
            options.replace("--", "_").replace([' ', '/'], "")
        );
        let file = folder.join(format!("{stem}.pte"));
        let mut export = cmd!(sh, "{ptero} export {model} -o {file}").args(options.split(' '));
        if options.contains("--soc") {
            export = export.env("QNN_SDK_ROOT", self.sdk()?);
        }
        let mut export = std::process::Command::from(export.env("PTERO_CACHE", cache()));
        // Our stdout is the table.
        export.current_dir(&folder).stdout(std::io::stderr());
        let cost_file = folder.join(format!("{stem}.cost.json"));
        if !(self.reuses && cost_file.exists()) {
            let Cost {
                seconds,
                cpu_seconds,
                peak_gib,
            } = measure(export)?;
            fs::write(
                &cost_file,
                serde_json::to_vec(&[seconds, cpu_seconds, peak_gib])?,
            )?;
        }
        let [seconds, cpu_seconds, peak_gib] = serde_json::from_slice(&fs::read(cost_file)?)?;
        let cost = Cost {
            seconds,
            cpu_seconds,
            peak_gib,
        };
        let report =
            serde_json::from_slice(&fs::read(folder.join(format!("{stem}.report.json")))?)?;
        Ok(Export { cost, report, file })
    }
}

/// Each run has its own, so that it empties no other's.
fn cache() -> PathBuf {
    work_dir().join(format!("bench/cache-{}", std::process::id()))
}

impl Export {
    /// The time spent in Qualcomm's compiler.
    pub fn compiler_seconds(&self) -> f64 {
        self.seconds_in(&["compile"])
    }

    /// The time from the float model to the quantized one.
    pub fn quantizer_seconds(&self) -> f64 {
        self.seconds_in(&["continue", "equalize", "sensitivity", "calibrate"])
    }

    fn seconds_in(&self, stages: &[&str]) -> f64 {
        let seconds = stages.iter().map(|&name| &self.report["stages"][name]);
        seconds.filter_map(Value::as_f64).sum()
    }
}
