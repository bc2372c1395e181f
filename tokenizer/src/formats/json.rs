//! tokenizer.json: the steps around the model.

use serde::Deserialize;
use serde_json::Value;

use super::Definition;
use super::json_model::{Model, Spelling};
use crate::added::AddedToken;
use crate::normalize::Normalize;
use crate::pattern::Pattern;
use crate::split::{Behavior, Delimiters, Prepend, Split};
use crate::vocabulary::METASPACE;
use crate::{Error, Result, limits};

pub(super) const WHAT: &str = "tokenizer.json";

/// `truncation` and `padding` are left out: they shape batches, and `transformers` overrides them.
#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    #[serde(borrow)]
    model: Option<Model<'a>>,
}

pub(super) fn is_match(bytes: &[u8]) -> bool {
    bytes.trim_ascii_start().starts_with(b"{")
}

pub(super) fn parse(text: &str) -> Result<Definition> {
    let file: File = serde_json::from_str(text).map_err(|error| Error::malformed(WHAT, error))?;
    let model = file.model.ok_or_else(|| {
        Error::malformed(
            WHAT,
            "it has no `model`, so it may be a config or vocab.json file",
        )
    })?;
    model.check_supported()?;

    let normalizer = steps(&file.normalizer, "normalizers")?;
    let normalizer: Vec<_> = normalizer
        .into_iter()
        .map(normalize_step)
        .collect::<Result<_>>()?;
    let (mut splits, byte_level) = pre_tokenizer(&file.pre_tokenizer)?;
    let (spelling, strips_leading_space) = decoder(&file.decoder, byte_level)?;
    let (bos, eos) = post_processor(&file.post_processor)?;
    let bpe = model.build(spelling, &file.added_tokens, &normalizer)?;
    if let Some(id) = bos
        .into_iter()
        .chain(eos)
        .find(|&id| id as usize >= bpe.vocabulary.len())
    {
        return Err(Error::malformed(
            WHAT,
            format!("the post-processor adds the unknown id {id}"),
        ));
    }
    if !byte_level && !model.ignore_merges && bpe.merges_stop_at_metaspace() {
        splits.push(Split::BeforeMetaspaceRun);
    }
    Ok(Definition {
        added: file.added_tokens,
        normalizer,
        splits,
        bpe,
        strips_leading_space,
        bos,
        eos,
    })
}

/// Flattens a component, which is null, one step, or a `Sequence` with its steps under `key`.
fn steps<'a>(component: &'a Value, key: &str) -> Result<Vec<&'a Value>> {
    let mut flat = Vec::new();
    match component[key].as_array() {
        Some(children) if kind(component) == "Sequence" => {
            for child in children {
                flat.extend(steps(child, key)?);
                limits::check(
                    "the number of steps in a sequence",
                    flat.len(),
                    limits::STEPS,
                )?;
            }
        }
        _ if component.is_null() => {}
        _ => flat.push(component),
    }
    Ok(flat)
}

fn kind(step: &Value) -> &str {
    step["type"].as_str().unwrap_or_default()
}

fn refuse(role: &str, step: &Value) -> Error {
    let settings: String = step.to_string().chars().take(200).collect();
    Error::unsupported(format!("the {role} `{}` ({settings})", kind(step)))
}

fn replaces(step: &Value, from: &str, to: &str) -> bool {
    step["pattern"]["String"] == from && step["content"] == to
}

fn normalize_step(step: &Value) -> Result<Normalize> {
    match kind(step) {
        "NFC" => Ok(Normalize::Nfc),
        "Prepend" if step["prepend"] == METASPACE => Ok(Normalize::PrependMetaspace),
        "Replace" if replaces(step, " ", METASPACE) => Ok(Normalize::EscapeSpaces),
        _ => Err(refuse("normalizer", step)),
    }
}

/// Returns the steps, and whether the model works on bytes.
fn pre_tokenizer(component: &Value) -> Result<(Vec<Split>, bool)> {
    let mut splits = Vec::new();
    let mut byte_level = false;
    for step in steps(component, "pretokenizers")? {
        match kind(step) {
            _ if byte_level => return Err(refuse("pre-tokenizer after `ByteLevel`,", step)),
            "ByteLevel" => {
                byte_level = true;
                if step["add_prefix_space"] == true {
                    splits.push(Split::PrefixSpace);
                }
                if step["use_regex"] != false {
                    splits.push(Split::Pattern(Pattern::Gpt2));
                }
            }
            "Digits" => splits.push(Split::Digits {
                individual: step["individual_digits"] == true,
            }),
            "Split" => {
                let pattern = match (
                    step["pattern"]["Regex"].as_str(),
                    step["pattern"]["String"].as_str(),
                ) {
                    (Some(regex), _) => Pattern::new(regex)?,
                    (_, Some(literal)) => Pattern::new(&fancy_regex::escape(literal))?,
                    _ => return Err(refuse("pre-tokenizer", step)),
                };
                // Inverting swaps matches and gaps, and `Isolated` treats both alike.
                splits.push(match Behavior::deserialize(&step["behavior"]) {
                    _ if step["behavior"] == "Isolated" => Split::Pattern(pattern),
                    Ok(behavior) => Split::Delimited(Delimiters {
                        pattern,
                        behavior,
                        invert: step["invert"] == true,
                    }),
                    Err(_) => return Err(refuse("pre-tokenizer", step)),
                });
            }
            "Metaspace" if step["replacement"] == METASPACE => {
                splits.push(Split::Metaspace(prepend_scheme(step)?));
                if step["split"] != false {
                    splits.push(Split::BeforeMetaspace);
                }
            }
            _ => return Err(refuse("pre-tokenizer", step)),
        }
    }
    Ok((splits, byte_level))
}

fn prepend_scheme(step: &Value) -> Result<Prepend> {
    match &step["prepend_scheme"] {
        _ if step["add_prefix_space"] == false => Ok(Prepend::Never),
        Value::Null => Ok(Prepend::Always),
        scheme => Prepend::deserialize(scheme).map_err(|error| Error::malformed(WHAT, error)),
    }
}

/// Returns how tokens spell their text, and whether decoding drops the first space.
fn decoder(component: &Value, byte_level: bool) -> Result<(Spelling, bool)> {
    let steps = steps(component, "decoders")?;
    let (mut byte_fallback, mut fused, mut strips) = (false, false, false);
    for &step in &steps {
        match (kind(step), byte_level) {
            ("ByteLevel", true) => {}
            ("Replace", false) if replaces(step, METASPACE, " ") => {}
            ("ByteFallback", false) if !fused => byte_fallback = true,
            ("Fuse", _) => fused = true,
            ("Strip", _)
                if fused && step["content"] == " " && step["start"] == 1 && step["stop"] == 0 =>
            {
                strips = true;
            }
            ("Metaspace", false) if step["replacement"] == METASPACE => {
                strips = prepend_scheme(step)? != Prepend::Never;
            }
            _ => return Err(refuse("decoder", step)),
        }
    }
    // With no decoder, the text is what undoing the encoding gives.
    let byte_fallback = byte_fallback || steps.is_empty();
    let spelling = if byte_level {
        Spelling::ByteLevel
    } else {
        Spelling::Metaspace { byte_fallback }
    };
    Ok((spelling, strips))
}

/// Returns the ids that the file puts before and after a single text.
fn post_processor(component: &Value) -> Result<(Option<u32>, Option<u32>)> {
    let (mut bos, mut eos) = (None, None);
    for step in steps(component, "processors")? {
        match (kind(step), step["single"].as_array()) {
            ("ByteLevel", _) => {}
            ("TemplateProcessing", Some(items)) => {
                let mut side = &mut bos;
                let mut after = Some(&mut eos);
                for item in items {
                    let Some(name) = item["SpecialToken"]["id"].as_str() else {
                        side = after.take().ok_or_else(|| refuse("post-processor", step))?;
                        continue;
                    };
                    match <[u32; 1]>::deserialize(&step["special_tokens"][name]["ids"]) {
                        Ok([id]) if side.is_none() => *side = Some(id),
                        _ => return Err(refuse("post-processor", step)),
                    }
                }
            }
            _ => return Err(refuse("post-processor", step)),
        }
    }
    Ok((bos, eos))
}
