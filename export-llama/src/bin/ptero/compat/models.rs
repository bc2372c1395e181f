//! What ExecuTorch calls its models.

use ptero_runner_llama::cli::Failure;

use super::translation::Translation;

/// Each name, with the model's id on the hub if the name stands for one model.
const MODELS: [(&str, Option<&str>); 24] = [
    ("gemma2_2b", Some("google/gemma-2-2b-it")),
    ("gemma3_1b", Some("google/gemma-3-1b-it")),
    (
        "granite_3_3_2b_instruct",
        Some("ibm-granite/granite-3.3-2b-instruct"),
    ),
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
    ("phi_4_mini", Some("microsoft/Phi-4-mini-instruct")),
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
    ("smollm3_3b", Some("HuggingFaceTB/SmolLM3-3B")),
    ("static_llama", None),
    ("stories110m", None),
    ("stories260k", None),
];

/// The families whose `params.json` describes ExecuTorch's decoder, which differs from their own.
const DESCRIBED_BY_THE_HUB: [&str; 4] = ["gemma", "granite", "phi", "smollm3"];

/// Adds the model, and its `params.json` unless the hub's `config.json` says it better.
pub(super) fn translate(
    translation: &mut Translation,
    flag: &str,
    name: Option<&str>,
    checkpoint: Option<String>,
    mut params: Option<String>,
) -> Result<(), Failure> {
    let spelled = name.unwrap_or_default().to_lowercase();
    let is_described = DESCRIBED_BY_THE_HUB
        .iter()
        .any(|it| spelled.starts_with(it));
    if checkpoint.is_none() && is_described && params.take().is_some() {
        translation.without_effect(&["--params"], "the model's own config.json describes it");
    }
    translation.model(resolve(flag, name, checkpoint)?);
    translation.optional("--params", params);
    Ok(())
}

/// The checkpoint if there is one, or else the hub's id for `name`, the value of `flag`.
///
/// Another architecture's name is refused even with a checkpoint: ExecuTorch converts them all to
/// Llama's tensor names, so the files alone may not show the difference.
fn resolve(flag: &str, name: Option<&str>, checkpoint: Option<String>) -> Result<String, Failure> {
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
