//! The flags of `executorch.examples.models.llama.export_llama`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ptero_runner_llama::cli::{Failure, example};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::flags::{Table, Upstream};
use super::models;
use super::translation::{NO_ATTENTION_SINK, RECIPE_COUNTS, RECIPE_DECIDES, Translation};

const DEFAULT_MODEL: &str = "llama3";
const DEFAULT_CONTEXT: u32 = 128;
const EXAMPLE: &str =
    "compat export_llama --model qwen3-0_6b -kv --qnn --pt2e_quantize qnn_16a4w --soc_model SM8650";

/// Export with the flags of ExecuTorch's export_llama
#[derive(clap::Args, Debug)]
#[command(rename_all = "snake_case", after_help = example(EXAMPLE))]
pub(super) struct Flags {
    /// ExecuTorch's name for the model, such as llama3_2 or qwen3_0_6b
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The weights [default: those of --model, from the hub]
    #[arg(short, long, value_name = "FILE")]
    checkpoint: Option<String>,
    /// params.json [default: beside the weights]
    #[arg(short, long, value_name = "FILE")]
    params: Option<String>,
    /// The tokenizer [default: beside the weights]
    #[arg(short, long, value_name = "FILE")]
    tokenizer_path: Option<String>,
    /// Export for Qualcomm's NPU; this or -X is required
    #[arg(long)]
    qnn: bool,
    /// Export ptero's own file for the CPU
    #[arg(short = 'X', long)]
    xnnpack: bool,
    /// With -X: 8da4w or 4w for 4-bit weights, or int8; also -qmode [default: 16 bits]
    #[arg(long, value_name = "MODE")]
    quantization_mode: Option<String>,
    /// The checkpoint is one of Meta's SpinQuant ones; also -sq
    #[arg(long, value_name = "KIND", value_parser = ["native", "cuda"])]
    use_spin_quant: Option<String>,
    /// The checkpoint is one of Meta's QLoRA ones; also -qat
    #[arg(long)]
    use_qat: bool,
    /// The adapter_model.safetensors of a PEFT adapter to merge
    #[arg(long, value_name = "FILE")]
    adapter_checkpoint: Option<PathBuf>,
    /// The adapter_config.json beside it
    #[arg(long, value_name = "FILE")]
    adapter_config: Option<PathBuf>,
    /// The chip [default: SM8650]
    #[arg(long, value_name = "SOC")]
    soc_model: Option<String>,
    /// qnn_16a4w, qnn_16a8w, qnn_16a16w or qnn_8a8w [default: none, which is fp16]
    #[arg(long, value_name = "RECIPE")]
    pt2e_quantize: Option<String>,
    /// The number of shards [default: as the chip needs]
    #[arg(long, value_name = "N")]
    num_sharding: Option<u32>,
    /// The context, unless --max_context_length is larger [default: 128]
    #[arg(long, value_name = "N")]
    max_seq_length: Option<u32>,
    /// The context
    #[arg(long, value_name = "N")]
    max_context_length: Option<u32>,
    /// Text to calibrate on, before any other
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    calibration_data: Option<String>,
    /// A data set to calibrate on: wikitext
    #[arg(long, value_name = "TASK", num_args = 1..)]
    calibration_tasks: Vec<String>,
    /// JSON with get_bos_id and get_eos_ids
    #[arg(short, long, value_name = "JSON")]
    metadata: Option<String>,
    /// The file to write, or its name without .pte [default: the value of --model]
    #[arg(short = 'n', long, value_name = "NAME")]
    output_name: Option<String>,
    /// The folder to write in, unless --output_name ends in .pte
    #[arg(short, long = "output-dir", value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Only changes the default name: the float model always runs in fp32
    #[arg(short, long = "dtype-override", value_name = "TYPE", default_value = "fp32", value_parser = ["fp32", "fp16", "bf16"])]
    dtype_override: String,
    /// Always on; also -kv
    #[arg(long)]
    use_kv_cache: bool,
    /// Always on
    #[arg(long)]
    disable_dynamic_shape: bool,
    /// Show the log of Qualcomm's library
    #[arg(short, long)]
    verbose: bool,
}

impl Upstream for Flags {
    const NAME: &str = "ptero compat export_llama";
    const WITHOUT_EFFECT: Table = &[
        (
            "--calibration_limit --calibration_seq_length",
            RECIPE_COUNTS,
        ),
        (
            "--embedding-quantize/-E --quantize_embedding/-QE --group_size/-G --groupsize \
             --quantize_kv_cache --static_quantize_kv_cache --static_quantize_kv_cache_scale \
             --use_shared_embedding",
            RECIPE_DECIDES,
        ),
        (
            "--preq_mode --preq_group_size --preq_embedding_quantize --use_lora/-lora",
            "the checkpoint and its params.json say how it was quantized",
        ),
        (
            "--xnnpack-extended-ops",
            "ptero's own kernels run the file for the CPU",
        ),
        ("--half/-H", "the float model runs in fp32"),
        (
            "--xnnpack-enable-bf16 --use-torchao-kernels --use-torchao-kernels-linear \
             --use-torchao-kernels-tied-embedding --use_moe_quantized_op",
            "ptero has kernels of its own",
        ),
        (
            "--coreml-enable-state --coreml-preserve-sdpa --coreml-quantize --coreml-ios \
             --coreml-compute-units --openvino_awq --openvino_scale_estimation --openvino_device \
             --vgf-compile-spec --vgf-quantize-scope --vulkan-force-fp16 --samsung_chipset",
            "that is a setting of a backend which is not used",
        ),
        ("--optimized_rotation_path", "ptero makes its own rotations"),
        (
            "--use_qnn_sha --use_sdpa_with_kv_cache --expand_rope_table",
            "ptero chooses the form of attention for the NPU",
        ),
        (
            "--generate_full_logits",
            "the file always gives every position's logits",
        ),
        (
            "--profile_memory --profile_path/-prof --generate_etrecord",
            "the export's report has the time of each stage, and `ptero run --profile` that of a run",
        ),
    ];
    const REFUSED: Table = &[
        (
            "--vulkan/-V --coreml --mps --mlx --openvino --vgf --samsung",
            "it is for another backend than Qualcomm's NPU; for the CPU, use -X",
        ),
        ("--arm-vgf", "it is for another backend than Qualcomm's NPU"),
        (
            "--quantize/-Q --pt2_quantize --quantized_ckpt/-q",
            "give float weights, and choose the recipe with --pt2e_quantize",
        ),
        (
            "--spin_qmode --spin_group_size --spin_embedding_quantize",
            "ExecuTorch renamed it; write --preq_mode, --preq_group_size or --preq_embedding_quantize",
        ),
        (
            "--checkpoint_dir --fairseq2/-2",
            "ptero reads neither Meta's checkpoints for several GPUs nor fairseq2's; give \
             --checkpoint the model's Hugging Face folder or id",
        ),
        ("--use_attention_sink", NO_ATTENTION_SINK),
        (
            "--input_prune_map --output_prune_map --local_global_attention --so_library/-s",
            "ptero exports the model as its checkpoint defines it",
        ),
        (
            "--export_only",
            "there is no torch program; `ptero export --dump-ir` writes the graph",
        ),
    ];

    fn translate(self, translation: &mut Translation) -> anyhow::Result<PathBuf> {
        if self.qnn == self.xnnpack {
            let reason = "give one of --qnn, for Qualcomm's NPU, and -X (--xnnpack), for the CPU";
            return Err(Failure::usage(reason).into());
        }
        let (output, recipe, adapter) = (self.output(), self.recipe()?, self.adapter()?);
        translation.names_output = self.output_name.is_some();
        let is_prequantized = self.is_prequantized();
        models::translate(
            translation,
            "--model",
            self.model.as_deref(),
            self.checkpoint,
            self.params,
        )?;
        translation.optional("--tokenizer", self.tokenizer_path);
        translation.optional("--adapter", adapter.as_deref().map(Path::display));
        translation.optional(
            "--spinquant",
            is_prequantized.then_some(self.use_spin_quant.is_some()),
        );
        if self.qnn {
            translation.soc(self.soc_model);
            translation.option("--recipe", recipe);
            translation.option("--mode", "kv");
        } else {
            translation.note(
                "-X gives ptero's own file for the CPU, which only ptero runs; it holds no XNNPACK",
            );
            translation.option("--backend", "cpu");
            translation.optional("--soc", self.soc_model);
            translation.option("--recipe", recipe);
        }
        let context = self.max_context_length.max(self.max_seq_length);
        translation.option("--context", context.unwrap_or(DEFAULT_CONTEXT));
        translation.shards(self.num_sharding);
        if let Some(metadata) = &self.metadata {
            apply_metadata(metadata, translation)?;
        }
        if let Some(text) = self.calibration_data {
            if text.contains(r"\n") {
                translation.note(r"each \n in --calibration_data is taken for a line break");
            }
            let file = keep_in_cache(&text.replace(r"\n", "\n"))?;
            translation.option("--calibration", file.display());
        }
        translation.tasks("--calibration_tasks", &self.calibration_tasks);
        if self.dtype_override != "fp32" {
            translation.without_effect(&["--dtype-override"], "the float model runs in fp32");
        }
        if !(self.use_kv_cache && self.disable_dynamic_shape) {
            translation.note("the file always has a KV cache and static shapes");
        }
        translation.switch("--verbose", self.verbose);
        Ok(output)
    }
}

impl Flags {
    fn is_prequantized(&self) -> bool {
        self.use_spin_quant.is_some() || self.use_qat
    }

    fn recipe(&self) -> Result<&'static str, Failure> {
        match (
            self.pt2e_quantize.as_deref(),
            self.quantization_mode.as_deref(),
        ) {
            (None, None) if self.is_prequantized() => Ok("16a4w"),
            // The CPU has no float recipe.
            (None, None) => Ok(if self.qnn { "fp16" } else { "16a16w" }),
            (Some("qnn_16a4w"), None) => Ok("16a4w"),
            (Some("qnn_16a8w"), None) => Ok("16a8w"),
            (Some("qnn_16a16w"), None) => Ok("16a16w"),
            (Some("qnn_8a8w"), None) => Ok("8a8w"),
            (Some(other), None) => Err(Failure::usage(format!(
                "--pt2e_quantize {other} is not supported; use qnn_16a4w, qnn_16a8w, qnn_16a16w or qnn_8a8w"
            ))),
            (None, Some("8da4w" | "4w")) if self.xnnpack => Ok("16a4w"),
            (None, Some("int8")) if self.xnnpack => Ok("16a8w"),
            (_, Some(other)) => Err(Failure::usage(format!(
                "--quantization_mode {other} is not supported here; it takes 8da4w, 4w or int8 with -X, \
                 and --pt2e_quantize stands in its place with --qnn"
            ))),
        }
    }

    /// The folder of the adapter's two files.
    fn adapter(&self) -> Result<Option<PathBuf>, Failure> {
        let (weights, config) = match (&self.adapter_checkpoint, &self.adapter_config) {
            (None, None) => return Ok(None),
            (weights, config) => (weights.as_deref(), config.as_deref()),
        };
        let is_peft = |weights: &&Path| {
            weights.file_stem().is_some_and(|it| it == "adapter_model")
                && config.is_none_or(|it| it == weights.with_file_name("adapter_config.json"))
        };
        let folder = weights.filter(is_peft).map(|it| it.with_file_name("."));
        folder.map(Some).ok_or_else(|| {
            Failure::usage(
                "--adapter_checkpoint and --adapter_config must name PEFT's adapter_model.safetensors \
                 and adapter_config.json in one folder",
            )
        })
    }

    fn output(&self) -> PathBuf {
        let model = self.model.as_deref().unwrap_or(DEFAULT_MODEL);
        let name = match &self.output_name {
            Some(name) if name.ends_with(".pte") => return name.into(),
            Some(name) => format!("{name}.pte"),
            None if self.dtype_override == "fp16" => format!("{model}_h.pte"),
            None => format!("{model}.pte"),
        };
        self.output_dir
            .as_deref()
            .unwrap_or(Path::new(""))
            .join(name)
    }
}

fn apply_metadata(json: &str, translation: &mut Translation) -> Result<(), Failure> {
    let entries: Map<String, Value> = serde_json::from_str(json).map_err(|error| {
        Failure::usage(format!(
            r#"--metadata is not a JSON object ({error}); write it as '{{"get_bos_id":1, "get_eos_ids":[2]}}'"#
        ))
    })?;
    let mut stop_ids = Vec::new();
    for (key, value) in &entries {
        let id = |value: &Value| {
            let id = value.as_u64().and_then(|id| u32::try_from(id).ok());
            id.map(|id| id.to_string()).ok_or_else(|| {
                Failure::usage(format!(
                    "--metadata: {key} has {value}, which is no token id"
                ))
            })
        };
        match (key.as_str(), value) {
            ("get_bos_id", _) => translation.option("--bos-id", id(value)?),
            ("get_eos_ids" | "get_eos_id", Value::Array(ids)) => {
                stop_ids.extend(ids.iter().map(id).collect::<Result<Vec<_>, _>>()?);
            }
            ("get_eos_ids" | "get_eos_id", _) => stop_ids.push(id(value)?),
            _ => translation.without_effect(
                &[&format!("{key} in --metadata")],
                "the file's other metadata comes from the model",
            ),
        }
    }
    translation.optional(
        "--stop-ids",
        Some(stop_ids.join(",")).filter(|ids| !ids.is_empty()),
    );
    Ok(())
}

/// `ptero export` takes a file, which must outlast this process for the printed command to work.
fn keep_in_cache(text: &str) -> anyhow::Result<PathBuf> {
    let cache =
        ptero_backend_qnn::cache_dir().context("there is no home folder; set PTERO_CACHE")?;
    let folder = cache.join("calibration");
    let path = folder.join(format!("{:.16x}.txt", Sha256::digest(text)));
    let write = || {
        std::fs::create_dir_all(&folder)?;
        let mut file = ptero_files::PendingFile::create_private(&path)?;
        file.write_all(text.as_bytes())?;
        file.commit()
    };
    write().with_context(|| {
        let folder = folder.display();
        format!("cannot save --calibration_data in {folder} (PTERO_CACHE moves that folder)")
    })?;
    Ok(path)
}
