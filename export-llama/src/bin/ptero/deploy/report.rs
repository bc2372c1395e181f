//! `deploy --report`: tests and times a file on the device, and writes what was found to one file.
//!
//! The file is meant to be sent to others, so it holds no serial, path, prompt or account.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptero_backend_qnn::Soc;
use ptero_runner_llama::Inspection;
use ptero_runner_llama::cli::Failure;
use serde_json::{Value, json};

use super::adb::{Adb, quote};
use super::{Args, QUALITY_NOT_MET, on_device};
use crate::console;

/// The key that holds the format's version, and tells such a file from any other.
const VERSION_KEY: &str = "ptero_device_report";
const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: u64 = 4 << 20;
/// The decode steps that are timed at the end of each length.
const NEW_TOKENS: usize = 32;
/// What is the same on every phone of one model and release.
const PROPERTIES: [(&str, &str); 4] = [
    ("maker", "ro.product.manufacturer"),
    ("model", "ro.product.model"),
    ("android", "ro.build.version.release"),
    ("soc_model", "ro.soc.model"),
];

/// Where the report goes. Only an earlier one may be in its way.
pub fn checked_path(named: Option<&Path>, model: &Path) -> Result<PathBuf> {
    let usual = || Path::new(model.file_name().unwrap_or_default()).with_extension("device.json");
    let path = named.map_or_else(usual, Path::to_owned);
    let is_report = |bytes: Vec<u8>| {
        let report = serde_json::from_slice::<Value>(&bytes);
        bytes.is_empty() || report.is_ok_and(|it| it[VERSION_KEY].is_number())
    };
    ensure!(
        !path.is_file() || ptero_files::read(&path, MAX_BYTES).is_ok_and(is_report),
        "--report would replace {}, which is no such report; give it another name",
        path.display()
    );
    // Found out now, and not after minutes on the device.
    ptero_files::PendingFile::create(&path).with_context(|| cannot_write(&path))?;
    Ok(path)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// A file that has been pushed.
pub struct Deployed<'a> {
    pub adb: &'a Adb,
    pub args: &'a Args,
    pub model: &'a Inspection,
    /// Its place in the device's folder.
    pub name: &'a str,
    pub chip: Option<Soc>,
}

impl Deployed<'_> {
    /// Writes the report even if a step fails, as that is when it is needed most.
    pub fn report(&self, path: &Path) -> Result<()> {
        console::note("running the selftest on the device");
        let selftest = self.ask("selftest", "")?;
        let lengths = self.bench_every_length()?;
        let manifest = self.model.manifest.as_ref();
        let estimate = manifest.and_then(|it| it.estimated_speed.as_ref());
        let report = json!({
            VERSION_KEY: FORMAT_VERSION,
            "ptero_version": env!("CARGO_PKG_VERSION"),
            "device": self.describe_device()?,
            "file": {
                "model": manifest.map(|it| &it.model),
                "recipe": manifest.map(|it| &it.recipe),
                "soc": self.model.soc,
                "sdk_version": self.model.sdk_version,
                "bytes": self.model.file_bytes,
            },
            "selftest": selftest,
            "estimate_based_on": estimate.map(|it| &it.based_on),
            "lengths": lengths,
        });
        ptero_files::write(path, format!("{report:#}\n")).with_context(|| cannot_write(path))?;
        let path = path.display();
        console::print(format_args!("{}report   {path}\n", table(&lengths)))?;

        if selftest["ok"] == false {
            let message = format!("the file fails its selftest on this device; {path} says how");
            return Err(Failure::Message(QUALITY_NOT_MET, message).into());
        }
        let benches = lengths.iter().map(|length| &length["measured"]);
        let mut steps = [&selftest].into_iter().chain(benches);
        match steps.find_map(|step| step["error"].as_str()) {
            Some(error) => anyhow::bail!("a step failed on the device, and {path} has it: {error}"),
            None => Ok(()),
        }
    }

    fn bench_every_length(&self) -> Result<Vec<Value>> {
        let Some(language_model) = &self.model.language_model else {
            console::note("`bench` times only language models, so the report has no lengths");
            return Ok(Vec::new());
        };
        let manifest = self.model.manifest.as_ref();
        let estimates = manifest.and_then(|it| it.estimated_speed.as_ref());
        let mut lengths = Vec::new();
        let mut shorter = 0;
        for &context in &language_model.contexts {
            console::note(format_args!("timing the length of {context} tokens"));
            // The prompt outgrows the shorter lengths, so that every step runs in this one.
            let new = NEW_TOKENS.min(context.saturating_sub(shorter).div_ceil(2));
            let options = format!("--prompt-tokens {} --new-tokens {new}", context - new);
            let estimated = estimates.and_then(|all| {
                let mut lengths = all.lengths.iter();
                lengths.find(|it| it.context == context)
            });
            lengths.push(json!({
                "context": context,
                "measured": self.ask("bench", &options)?,
                "estimated": estimated,
            }));
            shorter = context;
        }
        Ok(lengths)
    }

    /// What a command of the runner prints, with its warnings; or the `error` that it ends with.
    fn ask(&self, command: &str, options: &str) -> Result<Value> {
        let arguments = format!("{command} {} --json {options}", quote(self.name));
        let output = self.adb.capture(&on_device(self.args, &arguments))?;
        let said = self.without_paths(&String::from_utf8_lossy(&output.stderr));
        Ok(match serde_json::from_slice::<Value>(&output.stdout) {
            Ok(mut result) if result.is_object() => {
                result["messages"] = said.lines().collect();
                result
            }
            _ if said.is_empty() => json!({"error": format!("it ended with {}", output.status)}),
            _ => json!({"error": said}),
        })
    }

    /// The user chose the names of the folder and the file, and the serial is the phone's own.
    fn without_paths(&self, text: &str) -> String {
        let file = self.name.trim_end_matches(".pte");
        let text = text.trim().replace(&self.args.device_dir, "FOLDER");
        (text.replace(file, "FILE")).replace(self.adb.serial(), "SERIAL")
    }

    fn describe_device(&self) -> Result<Value> {
        let ask = |script: &str| self.adb.shell(&format!("{script} 2>/dev/null || true"));
        let meminfo = ask("grep MemTotal /proc/meminfo")?;
        let kilobytes = meminfo.split_whitespace().nth(1);
        let kilobytes = kilobytes.and_then(|it| it.parse::<f64>().ok());
        let mut device = json!({
            "chip": self.chip.map(|it| it.to_string()),
            "memory_gb": kilobytes.map(|it| (it / 1e6).round()),
        });
        for (key, property) in PROPERTIES {
            let value = ask(&format!("getprop {property}"))?;
            device[key] = json!(Some(value.trim()).filter(|it| !it.is_empty()));
        }
        Ok(device)
    }
}

fn table(lengths: &[Value]) -> String {
    let row = |length: &Value| {
        let speed = |side: &str, key: &str| {
            let speed = length[side][key].as_f64();
            speed.map_or("none".into(), |it| format!("{it:.1}"))
        };
        let both = |key| {
            let measured = speed("measured", key);
            format!(
                "{measured} tokens/s (estimate: {})",
                speed("estimated", key)
            )
        };
        format!(
            "{:<8} prefill {}, decode {}\n",
            length["context"].to_string(),
            both("prefill_tokens_per_s"),
            both("decode_tokens_per_s")
        )
    };
    lengths.iter().map(row).collect()
}
