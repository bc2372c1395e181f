//! The flags of `llama_main` and `qnn_llama_runner`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;

use crate::cli::Failure;
use crate::cli::console::note;
use crate::cli::prompt_file::note_typed_line_breaks;

const SHARED: &str = "Flags of llama_main and qnn_llama_runner";
const MAIN: &str = "Flags of llama_main";
const QNN: &str = "Flags of qnn_llama_runner (any of them selects its behaviour)";

/// The flags of ExecuTorch's two LLM runners, which `ptero-run` takes when it has no subcommand.
#[derive(Args, Clone, Debug)]
#[command(rename_all = "snake_case", args_override_self = true)]
pub struct UpstreamFlags {
    /// The model, a .pte file
    #[arg(long, value_name = "FILE", help_heading = SHARED)]
    pub(super) model_path: Option<PathBuf>,
    /// The tokenizer [default: the one in the model's file]
    #[arg(long, value_name = "FILE", help_heading = SHARED)]
    pub(super) tokenizer_path: Option<PathBuf>,
    /// The prompt; repeat it for more turns
    #[arg(long, value_name = "TEXT", help_heading = SHARED, allow_hyphen_values = true)]
    pub(super) prompt: Vec<String>,
    /// The most tokens, the prompt included [default: 128]
    #[arg(long, value_name = "N", help_heading = SHARED, allow_negative_numbers = true)]
    pub(super) seq_len: Option<i64>,
    /// 0 always takes the best token [default: 0.8 for llama_main, 0 for qnn_llama_runner]
    #[arg(long, value_name = "T", help_heading = SHARED, allow_negative_numbers = true)]
    pub(super) temperature: Option<f32>,
    /// Show the log of Qualcomm's library
    #[arg(short, long, help_heading = SHARED)]
    pub(super) verbose: bool,

    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", help_heading = MAIN, conflicts_with = "prompt")]
    pub(super) prompt_file: Option<PathBuf>,
    /// The longest answer; takes the place of --seq_len
    #[arg(long, value_name = "N", help_heading = MAIN, allow_negative_numbers = true)]
    pub(super) max_new_tokens: Option<i64>,
    /// Threads for a CPU file
    #[arg(long, value_name = "N", help_heading = MAIN, allow_negative_numbers = true)]
    pub(super) cpu_threads: Option<i64>,
    /// BOS tokens before the prompt [default: as the model expects]
    #[arg(long, value_name = "N", help_heading = MAIN)]
    pub(super) num_bos: Option<u8>,
    /// EOS tokens after the prompt
    #[arg(long, value_name = "N", help_heading = MAIN, default_value_t = 0)]
    pub(super) num_eos: u8,
    /// Run once in silence first
    #[arg(long, value_name = "BOOL", help_heading = MAIN, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub(super) warmup: Option<bool>,
    /// Go on past stop tokens
    #[arg(long, value_name = "BOOL", help_heading = MAIN, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub(super) ignore_eos: Option<bool>,
    #[arg(long, hide = true)]
    method_name: Option<String>,
    /// The .ptd files with the weights
    #[arg(long, value_name = "FILE,...", help_heading = MAIN, alias = "data_path")]
    data_paths: Option<String>,
    #[arg(long, hide = true)]
    etdump_path: Option<String>,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    use_tiktoken: Option<bool>,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub(super) eos: Option<bool>,

    /// The chat template for a file that holds none, such as llama3 or qwen3
    #[arg(long, value_name = "NAME", help_heading = QNN)]
    pub(super) decoder_model_version: Option<String>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", help_heading = QNN, allow_hyphen_values = true)]
    pub(super) system_prompt: Option<String>,
    /// A file of 64-bit token ids, in place of --prompt
    #[arg(long, value_name = "FILE", help_heading = QNN, conflicts_with_all = ["prompt", "prompt_file"])]
    pub(super) tokenized_prompt: Option<PathBuf>,
    /// 0 runs the prompt through decode steps; 1 and 2 use the prefill method if there is one
    #[arg(long, value_name = "N", help_heading = QNN, value_parser = clap::value_parser!(u8).range(0..=2))]
    pub(super) eval_mode: Option<u8>,
    /// Keep inputs and outputs in memory that the NPU shares [default: true]
    #[arg(long, value_name = "BOOL", help_heading = QNN, num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub(super) shared_buffer: Option<bool>,
    /// Run the prompts this many times
    #[arg(long, value_name = "N", help_heading = QNN, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) num_iters: Option<u32>,
    /// Gets the prompt and the answer [default: outputs.txt]
    #[arg(long, value_name = "FILE", help_heading = QNN)]
    pub(super) output_path: Option<PathBuf>,
    /// Gets the tokens per second [default: inference_speed.txt]
    #[arg(long, value_name = "FILE", help_heading = QNN)]
    pub(super) performance_output_path: Option<PathBuf>,
    /// Gets the raw logits of every position
    #[arg(long, value_name = "FILE", help_heading = QNN)]
    pub(super) dump_logits_path: Option<PathBuf>,
    #[arg(long, hide = true)]
    ngram: Option<u32>,
    #[arg(long, hide = true)]
    window: Option<u32>,
    #[arg(long, hide = true)]
    gcap: Option<u32>,
    #[arg(long, hide = true, alias = "kv_updator")]
    kv_updater: Option<String>,
    #[arg(long, hide = true)]
    attention_sink_rope_path: Option<String>,
    #[arg(long, hide = true, allow_hyphen_values = true)]
    logits_scale: Option<String>,
    #[arg(long, hide = true, allow_hyphen_values = true)]
    logits_offset: Option<String>,
    #[arg(long, hide = true)]
    output_folder_path: Option<String>,
    /// The files of `qnn_multimodal_runner`.
    #[arg(long, hide = true, aliases = ["encoder_path", "tok_embedding_path", "image_path", "audio_path"])]
    decoder_path: Option<String>,
}

impl UpstreamFlags {
    /// Whether the command was written for `qnn_llama_runner`, not for `llama_main`.
    pub(super) fn is_qnn_runner(&self) -> bool {
        let paths = [
            &self.tokenized_prompt,
            &self.output_path,
            &self.performance_output_path,
            &self.dump_logits_path,
        ];
        let texts = [
            &self.decoder_model_version,
            &self.system_prompt,
            &self.kv_updater,
            &self.logits_scale,
            &self.logits_offset,
            &self.output_folder_path,
        ];
        let numbers = [self.num_iters, self.ngram, self.window, self.gcap];
        paths.iter().any(|it| it.is_some())
            || texts.iter().any(|it| it.is_some())
            || numbers.iter().any(Option::is_some)
            || self.eval_mode.is_some()
            || self.shared_buffer.is_some()
    }

    pub(super) fn data_paths(&self) -> Vec<PathBuf> {
        let paths = self.data_paths.iter().flat_map(|list| list.split(','));
        paths
            .filter(|path| !path.is_empty())
            .map(Into::into)
            .collect()
    }

    /// Refuses the flags that cannot be honoured, and reports those that change nothing.
    pub(super) fn check(&self) -> Result<(), Failure> {
        let given = |flag: &Option<String>| flag.as_ref().is_some_and(|it| !it.is_empty());
        let refusals = [
            (
                self.decoder_path.is_some(),
                "the flags of qnn_multimodal_runner are not supported; keep its three files in one \
                 folder, and use `ptero-run run DECODER.pte --tokenizer FILE --image PICTURE \
                 --prompt TEXT`",
            ),
            (
                given(&self.attention_sink_rope_path),
                "--attention_sink_rope_path is not supported; `ptero-run chat` drops the oldest \
                 turns when the context fills",
            ),
            (
                self.method_name
                    .as_ref()
                    .is_some_and(|name| name != "forward"),
                "--method_name is not supported; leave it out, as the methods are found in the file",
            ),
            (
                self.prompt.is_empty()
                    && self.prompt_file.is_none()
                    && self.tokenized_prompt.is_none(),
                "there is no prompt; give --prompt, --prompt_file or --tokenized_prompt",
            ),
        ];
        if let Some((_, refusal)) = refusals.iter().find(|(applies, _)| *applies) {
            return Err(Failure::usage(refusal));
        }
        let lookahead = [self.ngram, self.window, self.gcap].map(|it| it.unwrap_or(0));
        if self.eval_mode == Some(2) || lookahead != [0; 3] {
            note(
                "--eval_mode 2, --ngram, --window and --gcap have no effect: there is no lookahead",
            );
        }
        if given(&self.kv_updater) {
            note("--kv_updater has no effect: the cache always uses the smart mask");
        }
        if given(&self.etdump_path) {
            note("--etdump_path has no effect; `ptero-run run --profile` writes a trace");
        }
        if given(&self.logits_scale) || given(&self.logits_offset) {
            note("--logits_scale and --logits_offset have no effect: they are read from the file");
        }
        if given(&self.output_folder_path) {
            note("--output_folder_path has no effect; --output_path names the answer's file");
        }
        if self.use_tiktoken.is_some() {
            note("--use_tiktoken has no effect: a tokenizer's format is told by its content");
        }
        note_typed_line_breaks("--prompt", &self.prompt);
        note_typed_line_breaks("--system_prompt", &self.system_prompt);
        Ok(())
    }
}
