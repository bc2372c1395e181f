//! The flags of `examples/qualcomm/oss_scripts/llama/llama.py`, past and present.

use std::path::{Path, PathBuf};

use ptero_runner_llama::cli::{Failure, example};

use super::flags::{Table, Upstream};
use super::models;
use super::translation::{
    NO_ATTENTION_SINK, NO_TRAINING, RECIPE_COUNTS, RECIPE_DECIDES, Translation, shell_line,
};

const DEFAULT_PREFILL: u32 = 32;
const EXAMPLE: &str = "compat llama.py --decoder_model smollm2_135m --soc_model SM8650 --model_mode hybrid --compile_only";

/// Export with the flags of ExecuTorch's llama.py
#[derive(clap::Args, Debug)]
#[command(rename_all = "snake_case", after_help = example(EXAMPLE))]
pub(super) struct Flags {
    /// ExecuTorch's name for the model, such as llama3_2-1b_instruct or qwen3-0_6b
    #[arg(long, value_name = "NAME", visible_alias = "llama_model")]
    decoder_model: Option<String>,
    /// The weights [default: those of --decoder_model, from the hub]
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<String>,
    /// params.json [default: beside the weights]
    #[arg(long, value_name = "FILE")]
    params: Option<String>,
    /// The tokenizer [default: beside the weights]
    #[arg(long, value_name = "FILE")]
    tokenizer_model: Option<String>,
    /// The tokenizer, if there is no --tokenizer_model
    #[arg(long, value_name = "FILE")]
    tokenizer_bin: Option<String>,
    /// The chip [default: SM8650]
    #[arg(short = 'm', long, value_name = "SOC", alias = "model")]
    soc_model: Option<String>,
    /// The recipe
    #[arg(short = 'P', long, value_name = "RECIPE", default_value = "16a4w", value_parser = ["16a4w", "16a4w_block", "16a8w", "16a16w", "8a8w"])]
    ptq: String,
    /// Do not quantize
    #[arg(short = 'F', long, conflicts_with = "ptq")]
    use_fp16: bool,
    /// hybrid or kv
    #[arg(long, value_name = "MODE", default_value = "hybrid")]
    model_mode: String,
    /// The context, unless --max_context_len is given
    #[arg(long, value_name = "N", default_value_t = 512, aliases = ["seq_len", "kv_seq_len"])]
    max_seq_len: u32,
    /// The context
    #[arg(long, value_name = "N")]
    max_context_len: Option<u32>,
    /// The tokens in one prefill call [default: 32]
    #[arg(long, value_name = "N", alias = "prefill_seq_len")]
    prefill_ar_len: Option<u32>,
    /// The number of shards [default: as the chip needs]
    #[arg(long, value_name = "N")]
    num_sharding: Option<u32>,
    /// Files of text or conversations to calibrate on
    #[arg(long, value_name = "FILE", num_args = 1..)]
    calib_samples: Vec<String>,
    /// A data set to calibrate on: wikitext
    #[arg(long, value_name = "TASK", num_args = 1.., alias = "tasks")]
    calib_tasks: Vec<String>,
    /// A data set on the hub to calibrate on
    #[arg(long, value_name = "ID")]
    calib_hf_dataset: Option<String>,
    /// The seed of calibration and of the rotations
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The folder to write in [default: llama_qnn]
    #[arg(short, long, value_name = "DIR")]
    artifact: Option<PathBuf>,
    /// Write a file that the x86 emulator can load
    #[arg(short = 'x', long)]
    enable_x86_64: bool,
    /// Only htp is supported
    #[arg(long, value_name = "NAME", default_value = "htp")]
    backend: String,
    /// Do not suggest a command that runs the file
    #[arg(short, long)]
    compile_only: bool,
    /// The prompt of the suggested command
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    prompt: Vec<String>,
    /// The phone of the suggested command
    #[arg(short = 's', long, value_name = "SERIAL")]
    device: Option<String>,
    /// Show the log of Qualcomm's library
    #[arg(short, long)]
    verbose: bool,
}

impl Upstream for Flags {
    const NAME: &str = "ptero compat llama.py";
    const WITHOUT_EFFECT: Table = &[
        (
            "--calib_limit --calib_num_fewshot --calib_hf_limit --limit --num_fewshot",
            RECIPE_COUNTS,
        ),
        (
            "--eval_methods --eval_tasks --eval_limit --eval_num_fewshot --eval_perplexity --run_lm_eval",
            "every export ends with a quality check, and `ptero eval` measures on any text",
        ),
        (
            "--embedding-quantize/-E --quant_recipe_suggestion --range_setting --group_size/-G \
             --spinquant --r3",
            RECIPE_DECIDES,
        ),
        (
            "--dtype-override/-d --batch_size --calibration_num_threads",
            "the float model runs in fp32, in batches that ptero chooses",
        ),
        (
            "--build_folder/-b --direct_build_folder --target/-t --host/-H --skip_push",
            "no build of ExecuTorch is needed; `ptero deploy` takes the file to a phone",
        ),
        (
            "--system_prompt --temperature --shared_buffer/-z --htp_performance_mode --profile_level",
            "that is chosen when the file runs; see `ptero run --help`",
        ),
        ("--ci --ip --port", "that serves ExecuTorch's own tests"),
        (
            "--skip_user_prompt_calibration",
            "ptero never calibrates on the prompt",
        ),
        (
            "--enable_masked_softmax",
            "ptero chooses the form of attention for the NPU",
        ),
        (
            "--model_size --quant_attrs_path",
            "the file describes itself",
        ),
        (
            "--kv_updater --kv_updator",
            "the cache always uses the smart mask",
        ),
        ("--ngram --window --gcap", "there is no lookahead"),
    ];
    const REFUSED: Table = &[
        (
            "--pre_gen_pte",
            "run an existing file with `ptero deploy FILE` or `ptero run FILE`",
        ),
        ("--online_prepare", "ptero always compiles on the host"),
        (
            "--qat --train_config --lr_config --train_tasks --train_limit --train_hf_dataset \
             --train_hf_limit --train_val_ratio --freeze_all_params",
            NO_TRAINING,
        ),
        ("--use_attention_sink", NO_ATTENTION_SINK),
        (
            "--image_path --audio_path",
            "ptero exports models of text only",
        ),
        (
            "--skip_delegate_node_ids/-S --skip_delegate_node_ops/-f --dump_intermediate_outputs/-D",
            "ptero's graph has other nodes; `ptero export --dump-ir` writes it",
        ),
        ("--config_file", "give its settings as flags"),
    ];

    fn translate(self, translation: &mut Translation) -> anyhow::Result<PathBuf> {
        let mode = self.model_mode.as_str();
        if !matches!(mode, "hybrid" | "kv") {
            let reason = format!("--model_mode {mode} is not supported; use hybrid or kv");
            return Err(Failure::usage(reason).into());
        }
        if self.backend != "htp" {
            let reason = format!("--backend {} is not supported, only htp", self.backend);
            return Err(Failure::usage(reason).into());
        }
        translation.names_output = self.artifact.is_some();
        let folder = self.artifact.as_deref().unwrap_or(Path::new("llama_qnn"));
        let output = folder.join(format!("{mode}_llama_qnn.pte"));
        self.explain_running(&output, translation);

        let name = self.decoder_model.as_deref();
        models::translate(
            translation,
            "--decoder_model",
            name,
            self.checkpoint,
            self.params,
        )?;

        if self.tokenizer_model.is_some() && self.tokenizer_bin.is_some() {
            translation.without_effect(&["--tokenizer_bin"], "the file holds --tokenizer_model");
        }
        translation.optional("--tokenizer", self.tokenizer_model.or(self.tokenizer_bin));
        translation.soc(self.soc_model);
        let recipe = self.ptq.trim_end_matches("_block");
        translation.option("--recipe", if self.use_fp16 { "fp16" } else { recipe });
        translation.option("--mode", mode);
        translation.option(
            "--context",
            self.max_context_len.unwrap_or(self.max_seq_len),
        );
        if mode == "hybrid" {
            translation.option("--prefill", self.prefill_ar_len.unwrap_or(DEFAULT_PREFILL));
        } else if self.prefill_ar_len.is_some() {
            translation.without_effect(&["--prefill_ar_len"], "kv mode has no prefill method");
        }
        translation.shards(self.num_sharding);
        for file in self.calib_samples {
            translation.option("--calibration", file);
        }
        if let Some(id) = &self.calib_hf_dataset {
            translation.data_set(id);
        }
        translation.tasks("--calib_tasks", &self.calib_tasks);
        translation.optional("--seed", self.seed);
        translation.switch("--emulator", self.enable_x86_64);
        translation.switch("--verbose", self.verbose);
        Ok(output)
    }
}

impl Flags {
    /// Upstream goes on to run the file. Here that is a command of its own.
    fn explain_running(&self, output: &Path, translation: &mut Translation) {
        if self.compile_only {
            let flags = [
                (!self.prompt.is_empty()).then_some("--prompt"),
                self.device.is_some().then_some("--device"),
            ];
            let flags: Vec<_> = flags.into_iter().flatten().collect();
            return translation.without_effect(&flags, "with --compile_only, nothing is run");
        }
        if self.prompt.len() > 1 {
            translation.note("only the first --prompt is in the suggested command");
        }
        if self.prompt.iter().any(|prompt| prompt.contains(r"\n")) {
            translation.note(
                r"\n in --prompt stays a backslash and an n; write $'...\n...' for a line break",
            );
        }
        let command = if self.enable_x86_64 { "run" } else { "deploy" };
        let mut run = Translation::default();
        run.model(output.display().to_string());
        run.optional(
            "--serial",
            self.device.as_ref().filter(|_| !self.enable_x86_64),
        );
        run.option(
            "--prompt",
            self.prompt.first().map_or("Hello", String::as_str),
        );
        translation.note(format_args!(
            "this only exports; then run the file with: ptero {command} {}",
            shell_line(&run.words)
        ));
    }
}
