//! The keys of `executorch.extension.llm.export.export_llm`. Nearly each has a flag of
//! `export_llama` as its twin, so they are translated by way of those flags.

use std::path::PathBuf;

use anyhow::Context;
use ptero_runner_llama::cli::{Failure, example};

use super::hydra::{self, Settings};
use super::translation::Translation;
use super::{Native, Request, export_llama};

const MAX_CONFIG_BYTES: u64 = 16 << 20;
const EXAMPLE: &str = "compat export_llm base.model_class=qwen3_0_6b backend.qnn.enabled=True \
                       quantization.pt2e_quantize=qnn_16a4w";

/// Export with the configuration of ExecuTorch's export_llm
#[derive(clap::Args, Clone, Debug)]
#[command(after_help = example(EXAMPLE))]
pub(super) struct Args {
    /// Hydra's overrides, such as base.checkpoint=consolidated.00.pth
    #[arg(value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    /// A YAML file of settings
    #[arg(long, value_name = "FILE", visible_alias = "config-name")]
    config: Option<PathBuf>,
    /// The folder of that file
    #[arg(long, value_name = "DIR", alias = "config-dir", requires = "config")]
    config_path: Option<PathBuf>,
    #[command(flatten)]
    native: Native,
}

#[derive(Clone, Copy)]
enum Twin {
    /// A flag with the key's values.
    Value(&'static str),
    /// The same, unless the value is this default of upstream's.
    Unless(&'static str, &'static str),
    /// A flag that is given if the key is true.
    On(&'static str),
    /// A flag that is given if the key is false.
    Off(&'static str),
    /// No flag, and why the key changes nothing.
    WithoutEffect(&'static str),
    /// No flag, and what to do without the key, unless it is false.
    Refused(&'static str),
}

use Twin::{Off, On, Refused, Unless, Value, WithoutEffect};

const OTHER_BACKEND: &str = "it is for another backend than Qualcomm's NPU and the CPU";
const UNUSED_BACKEND: Twin = WithoutEffect("that is a setting of a backend which is not used");
const RECIPE: Twin = WithoutEffect(super::translation::RECIPE_DECIDES);
const ONE_FILE: Twin = Refused("ptero writes one file with all its weights");
const ONE_MODEL: Twin = Refused("a file holds one model; export each adapter by itself");
const ADAPTER_DECIDES: Twin = Refused("state it in the adapter's adapter_config.json");

/// A key that ends in a dot stands for all the others below it.
#[rustfmt::skip]
const KEYS: &[(&str, Twin)] = &[
    ("base.model_class", Value("--model")),
    ("base.params", Value("--params")),
    ("base.checkpoint", Value("--checkpoint")),
    ("base.checkpoint_dir", Value("--checkpoint_dir")),
    ("base.tokenizer_path", Value("--tokenizer_path")),
    ("base.metadata", Value("--metadata")),
    ("base.fairseq2", On("--fairseq2")),
    ("base.use_lora", Unless("--use_lora", "0")),
    ("base.preq_mode", Value("--preq_mode")),
    ("base.preq_group_size", Unless("--preq_group_size", "32")),
    ("base.preq_embedding_quantize", Unless("--preq_embedding_quantize", "8,0")),
    ("base.lora_config.adapter_checkpoint", Value("--adapter_checkpoint")),
    ("base.lora_config.adapter_config", Value("--adapter_config")),
    ("base.lora_config.", ADAPTER_DECIDES),
    ("base.adapter_checkpoint", Value("--adapter_checkpoint")),
    ("base.adapter_config", Value("--adapter_config")),
    ("model.dtype_override", Value("--dtype-override")),
    ("model.enable_dynamic_shape", Off("--disable_dynamic_shape")),
    ("model.use_shared_embedding", On("--use_shared_embedding")),
    ("model.use_sdpa_with_kv_cache", On("--use_sdpa_with_kv_cache")),
    ("model.expand_rope_table", On("--expand_rope_table")),
    ("model.use_attention_sink", Value("--use_attention_sink")),
    ("model.output_prune_map", Value("--output_prune_map")),
    ("model.input_prune_map", Value("--input_prune_map")),
    ("model.use_kv_cache", On("--use_kv_cache")),
    ("model.quantize_kv_cache", On("--quantize_kv_cache")),
    ("model.static_quantize_kv_cache", On("--static_quantize_kv_cache")),
    ("model.static_quantize_kv_cache_scale", Value("--static_quantize_kv_cache_scale")),
    ("model.local_global_attention", Value("--local_global_attention")),
    ("model.use_moe_quantized_op", On("--use_moe_quantized_op")),
    ("export.max_seq_length", Value("--max_seq_length")),
    ("export.max_context_length", Value("--max_context_length")),
    ("export.output_dir", Unless("--output-dir", ".")),
    ("export.output_name", Value("--output_name")),
    ("export.so_library", Value("--so_library")),
    ("export.export_only", On("--export_only")),
    ("export.foundation_weights_file", ONE_FILE),
    ("export.lora_weights_file", ONE_FILE),
    ("debug.profile_memory", On("--profile_memory")),
    ("debug.profile_path", Value("--profile_path")),
    ("debug.generate_etrecord", On("--generate_etrecord")),
    ("debug.generate_full_logits", On("--generate_full_logits")),
    ("debug.verbose", On("--verbose")),
    ("multimethod.", ONE_MODEL),
    ("multimethod_lora.", ONE_MODEL),
    ("quantization.qmode", Value("--quantization_mode")),
    ("quantization.embedding_quantize", Value("--embedding-quantize")),
    ("quantization.pt2e_quantize", Value("--pt2e_quantize")),
    ("quantization.group_size", Value("--group_size")),
    ("quantization.use_spin_quant", Value("--use_spin_quant")),
    ("quantization.use_qat", On("--use_qat")),
    ("quantization.quantize_scope", RECIPE),
    ("quantization.use_hqq", RECIPE),
    ("quantization.calibration_tasks", Value("--calibration_tasks")),
    ("quantization.calibration_limit", Value("--calibration_limit")),
    ("quantization.calibration_seq_length", Value("--calibration_seq_length")),
    ("quantization.calibration_data", Value("--calibration_data")),
    ("backend.qnn.enabled", On("--qnn")),
    ("backend.qnn.soc_model", Value("--soc_model")),
    ("backend.qnn.use_sha", On("--use_qnn_sha")),
    ("backend.qnn.use_qnn_sha", On("--use_qnn_sha")),
    ("backend.qnn.optimized_rotation_path", Value("--optimized_rotation_path")),
    ("backend.qnn.num_sharding", Value("--num_sharding")),
    ("backend.xnnpack.enabled", On("--xnnpack")),
    ("backend.xnnpack.extended_ops", WithoutEffect("ptero has kernels of its own")),
    ("backend.xnnpack.enable_bf16", On("--xnnpack-enable-bf16")),
    ("backend.torchao.use_torchao_kernels_linear", On("--use-torchao-kernels-linear")),
    ("backend.torchao.use_torchao_kernels_tied_embedding", On("--use-torchao-kernels-tied-embedding")),
    ("hydra.", WithoutEffect("Hydra does not run")),
    ("defaults", WithoutEffect("other files of a configuration are not read")),
];
const OTHER_BACKENDS: [&str; 9] = [
    "coreml", "ethosu", "mlx", "mps", "openvino", "samsung", "tosa", "vgf", "vulkan",
];

impl Args {
    pub fn translate(self) -> anyhow::Result<Request> {
        let settings = self.settings()?;
        let (mut words, mut own) = (Vec::new(), Translation::default());
        // A key with no value leaves upstream's default.
        for (key, values) in settings.iter().filter(|(_, values)| !values.is_empty()) {
            let fail = |problem: &str| Failure::usage(format!("{key} {problem}"));
            let twin = twin_of(key).ok_or_else(|| unknown(key))?;
            let values = values
                .iter()
                .map(|value| hydra::interpolate(&settings, value));
            let values = values.collect::<Result<Vec<_>, _>>();
            let values = values.map_err(|problem| fail(&format!("has no value: {problem}")))?;
            let truth = truth(&values).ok_or_else(|| fail("must be true or false"));
            match (twin, &values[..]) {
                (Unless(_, default), [value]) if value == default => {}
                (Value(flag) | Unless(flag, _), [value]) => {
                    words.push(format!("{flag}={}", spelled_as_flag(key, value)));
                }
                (Value(flag) | Unless(flag, _), _) => {
                    words.extend(std::iter::once(flag.into()).chain(values));
                }
                (On(flag), _) => words.extend(truth?.then(|| flag.into())),
                (Off(flag), _) => words.extend((!truth?).then(|| flag.into())),
                (WithoutEffect(_) | Refused(_), _) if matches!(truth, Ok(false)) => {}
                (WithoutEffect(reason), _) => own.without_effect(&[key], reason),
                (Refused(fix), _) => return Err(fail(&format!("is not supported: {fix}")).into()),
            }
        }
        let mut request = super::translate::<export_llama::Flags>(words).map_err(|error| {
            let message = error.to_string();
            let first_line = message.lines().next().unwrap_or_default();
            let reason = in_keys(first_line.trim_start_matches("error: "), &settings);
            match error.is::<Failure>() || error.is::<clap::Error>() {
                true => Failure::usage(reason).into(),
                false => error,
            }
        })?;
        let notes = &mut request.translation.notes;
        *notes = notes
            .iter()
            .map(|note| in_keys(note, &settings))
            .chain(own.notes)
            .collect();
        request.native = self.native;
        Ok(request)
    }

    fn settings(&self) -> anyhow::Result<Settings> {
        let mut settings = Settings::new();
        if let Some(name) = &self.config {
            let mut path = self.config_path.clone().unwrap_or_default().join(name);
            if !path.exists() && path.extension().is_none() {
                path.set_extension("yaml");
            }
            let invalid = |problem| Failure::usage(format!("{}: {problem}", path.display()));
            settings = hydra::read_yaml(
                &ptero_files::read_text(&path, MAX_CONFIG_BYTES)
                    .with_context(|| format!("cannot read {}", path.display()))?,
            )
            .map_err(invalid)?;
            if settings.get("").is_some_and(|values| !values.is_empty()) {
                return Err(invalid("it has no sections such as `base:`".into()).into());
            }
        }
        for word in &self.overrides {
            hydra::apply_override(&mut settings, word).map_err(Failure::usage)?;
        }
        Ok(settings)
    }
}

fn twin_of(key: &str) -> Option<Twin> {
    let covers = |known: &str| known == key || (known.ends_with('.') && key.starts_with(known));
    let listed = KEYS.iter().find(|(known, _)| covers(known));
    listed.map(|&(_, twin)| twin).or_else(|| {
        let (backend, setting) = key.strip_prefix("backend.")?.split_once('.')?;
        OTHER_BACKENDS.contains(&backend).then_some(match setting {
            "enabled" => Refused(OTHER_BACKEND),
            _ => UNUSED_BACKEND,
        })
    })
}

fn unknown(key: &str) -> Failure {
    let section = key.rsplit_once('.').map_or(key, |(section, _)| section);
    let names = KEYS
        .iter()
        .filter_map(|it| it.0.strip_prefix(section)?.strip_prefix('.'));
    let names: Vec<_> = names.filter(|name| !name.contains('.')).collect();
    Failure::usage(match names.join(", ") {
        names if names.is_empty() => format!(
            "export_llm has no key {key}; its sections are base, model, export, debug, \
             quantization and backend"
        ),
        names if section == key => {
            format!("{key} is a section; give it `key: value` for any of {names}")
        }
        names => format!("export_llm has no key {key}; {section} has {names}"),
    })
}

fn truth(values: &[String]) -> Option<bool> {
    let [value] = values else { return None };
    match value.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// Hydra takes an enumeration's names where the flag takes its values.
fn spelled_as_flag<'a>(key: &str, value: &'a str) -> &'a str {
    match (key, value) {
        ("base.preq_mode", "preq_8da4w") => "8da4w",
        ("base.preq_mode", "preq_8da4w_out_8da8w") => "8da4w_output_8da8w",
        _ => value,
    }
}

/// A message about flags, with the keys in their place. Commands in backquotes stay as they are.
fn in_keys(message: &str, settings: &Settings) -> String {
    let key_of = |word: &str| {
        let is_its_flag = |twin: &Twin| matches!(twin, Value(flag) | Unless(flag, _) | On(flag) | Off(flag) if *flag == word);
        let keys = KEYS.iter().filter(|it| is_its_flag(&it.1)).map(|it| it.0);
        keys.min_by_key(|&key| !settings.contains_key(key))
    };
    let is_separator = |it: char| !it.is_alphanumeric() && !"-_".contains(it);
    let mut is_quoted = false;
    let words = message.split_inclusive(is_separator).map(|piece| {
        let word = piece.trim_end_matches(is_separator);
        let key = key_of(word).filter(|_| !is_quoted);
        is_quoted ^= piece.ends_with('`');
        [key.unwrap_or(word), &piece[word.len()..]].concat()
    });
    words.collect()
}
