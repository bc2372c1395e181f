//! What ExecuTorch calls its models.

use ptero_runner_llama::cli::Failure;

/// Each name, with the model's id on the hub if the name stands for one model.
const MODELS: [(&str, Option<&str>); 19] = [
    ("llama2", None),
    ("llama3", None),
    ("llama3_1", None),
    ("llama3_2", None),
    (
        "llama3_2_1b_instruct",
        Some("meta-llama/Llama-3.2-1B-Instruct"),
    ),
    (
        "llama3_2_3b_instruct",
        Some("meta-llama/Llama-3.2-3B-Instruct"),
    ),
    ("qwen2_5", Some("Qwen/Qwen2.5-1.5B")),
    ("qwen2_5_0_5b", Some("Qwen/Qwen2.5-0.5B")),
    ("qwen2_5_1_5b", Some("Qwen/Qwen2.5-1.5B")),
    ("qwen2_5_coder_32b", Some("Qwen/Qwen2.5-Coder-32B-Instruct")),
    ("qwen3_0_6b", Some("Qwen/Qwen3-0.6B")),
    ("qwen3_1_7b", Some("Qwen/Qwen3-1.7B")),
    ("qwen3_4b", Some("Qwen/Qwen3-4B")),
    ("smollm2", Some("HuggingFaceTB/SmolLM2-135M")),
    ("smollm2_135m", Some("HuggingFaceTB/SmolLM2-135M-Instruct")),
    ("smollm2_360m", Some("HuggingFaceTB/SmolLM2-360M")),
    ("static_llama", None),
    ("stories110m", None),
    ("stories260k", None),
];

/// The checkpoint if there is one, or else the hub's id for `name`, the value of `flag`.
///
/// Another architecture's name is refused even with a checkpoint: ExecuTorch converts them all to
/// Llama's tensor names, so the files alone may not show the difference.
pub(super) fn resolve(
    flag: &str,
    name: Option<&str>,
    checkpoint: Option<String>,
) -> Result<String, Failure> {
    let Some(name) = name else {
        return checkpoint.ok_or_else(|| {
            Failure::usage(format!("there is no model; give --checkpoint or {flag}"))
        });
    };
    // Releases and exporters differ in where they write a dash.
    let spelled = name.to_lowercase().replace(['-', '.'], "_");
    let Some((_, id)) = MODELS.iter().find(|(known, _)| *known == spelled) else {
        let known = MODELS.map(|(known, _)| known).join(", ");
        return Err(Failure::usage(format!(
            "{flag} {name} is not supported; ptero exports {known}"
        )));
    };
    checkpoint.or(id.map(String::from)).ok_or_else(|| {
        Failure::usage(format!(
            "{flag} {name} names no weights; give them with --checkpoint"
        ))
    })
}
