//! tokenizer.json: the steps around the model.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;

use super::json_model::{Kind, ModelFields, Spelling};
use super::{Definition, json_layout};
use crate::added::AddedToken;
use crate::charsmap::CharsMap;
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
    model: Option<ModelFields<'a>>,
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
    let kind = model.kind()?;

    let mut normalizer = Vec::new();
    for step in steps(&file.normalizer, "normalizers")? {
        normalizer.extend(normalize_steps(step)?);
    }
    let (mut splits, byte_level) = pre_tokenizer(&file.pre_tokenizer)?;
    let (spelling, strips_leading_space) = match kind {
        Kind::Unigram | Kind::WordPiece if byte_level => {
            return Err(Error::unsupported(format!(
                "`ByteLevel` with the model `{kind:?}`"
            )));
        }
        Kind::WordPiece => (wordpiece_decoder(&file.decoder)?, true),
        Kind::Bpe | Kind::Unigram => decoder(&file.decoder, byte_level)?,
    };
    let layout = json_layout::layout(&file.post_processor)?;
    let [bos, eos] = layout.ends();
    let ignore_merges = model.ignore_merges;
    let model = model.build(kind, spelling, &file.added_tokens, &normalizer)?;
    if let Some(id) = bos
        .into_iter()
        .chain(eos)
        .find(|&id| id as usize >= model.vocabulary.len())
    {
        return Err(Error::malformed(
            WHAT,
            format!("the post-processor adds the unknown id {id}"),
        ));
    }
    if !byte_level && !ignore_merges && model.merges_stop_at_metaspace() {
        splits.push(Split::BeforeMetaspaceRun);
    }
    Ok(Definition {
        added: file.added_tokens,
        normalizer,
        splits,
        model,
        layout,
        strips_leading_space,
        bos,
        eos,
    })
}

/// Flattens a component, which is null, one step, or a `Sequence` with its steps under `key`.
pub(super) fn steps<'a>(component: &'a Value, key: &str) -> Result<Vec<&'a Value>> {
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

pub(super) fn kind(step: &Value) -> &str {
    step["type"].as_str().unwrap_or_default()
}

pub(super) fn refuse(role: &str, step: &Value) -> Error {
    let settings: String = step.to_string().chars().take(200).collect();
    Error::unsupported(format!("the {role} `{}` ({settings})", kind(step)))
}

fn replaces(step: &Value, from: &str, to: &str) -> bool {
    step["pattern"]["String"] == from && step["content"] == to
}

fn pattern(role: &str, step: &Value) -> Result<Pattern> {
    match (
        step["pattern"]["Regex"].as_str(),
        step["pattern"]["String"].as_str(),
    ) {
        (Some(regex), _) => Pattern::new(regex),
        (_, Some(literal)) => Pattern::new(&fancy_regex::escape(literal)),
        _ => Err(refuse(role, step)),
    }
}

fn normalize_steps(step: &Value) -> Result<Vec<Normalize>> {
    let is_on = |flag| step[flag] != false;
    let chosen = |steps: Vec<(bool, Normalize)>| {
        Ok(steps.into_iter().filter(|it| it.0).map(|it| it.1).collect())
    };
    let only = match (kind(step), step["content"].as_str()) {
        ("NFC", _) => Normalize::Nfc,
        ("NFD", _) => Normalize::Nfd,
        ("NFKC", _) => Normalize::Nfkc,
        ("NFKD", _) => Normalize::Nfkd,
        ("Lowercase", _) => Normalize::Lowercase,
        ("StripAccents", _) => Normalize::StripMarks,
        ("Prepend", _) if step["prepend"] == METASPACE => Normalize::PrependMetaspace,
        ("Replace", _) if replaces(step, " ", METASPACE) => Normalize::EscapeSpaces,
        ("Replace", Some(content)) => {
            Normalize::Replace(pattern("normalizer", step)?, content.into())
        }
        ("Precompiled", _) => {
            let encoded = step["precompiled_charsmap"].as_str().unwrap_or_default();
            let bytes = BASE64_STANDARD.decode(encoded);
            Normalize::Precompiled(CharsMap::parse(
                &bytes.map_err(|it| Error::malformed(WHAT, it))?,
            )?)
        }
        ("Strip", _) => {
            return chosen(vec![
                (is_on("strip_left"), Normalize::TrimStart),
                (is_on("strip_right"), Normalize::TrimEnd),
            ]);
        }
        ("BertNormalizer", _) => {
            let strips_accents = step["strip_accents"]
                .as_bool()
                .unwrap_or(is_on("lowercase"));
            return chosen(vec![
                (is_on("clean_text"), Normalize::Clean),
                (is_on("handle_chinese_chars"), Normalize::SpaceIdeographs),
                (strips_accents, Normalize::Nfd),
                (strips_accents, Normalize::StripNonspacingMarks),
                (is_on("lowercase"), Normalize::Lowercase),
            ]);
        }
        _ => return Err(refuse("normalizer", step)),
    };
    Ok(vec![only])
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
            "BertPreTokenizer" => splits.extend([Split::Whitespace, Split::Punctuation]),
            "WhitespaceSplit" => splits.push(Split::Whitespace),
            "Punctuation" if step["behavior"] == "Isolated" => splits.push(Split::Punctuation),
            "Whitespace" => splits.push(Split::Delimited(Delimiters {
                pattern: Pattern::new(r"\w+|[^\w\s]+")?,
                behavior: Behavior::Removed,
                invert: true,
            })),
            "Digits" => splits.push(Split::Digits {
                individual: step["individual_digits"] == true,
            }),
            "Split" => {
                let pattern = pattern("pre-tokenizer", step)?;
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

fn wordpiece_decoder(component: &Value) -> Result<Spelling> {
    match steps(component, "decoders")?[..] {
        [] => Ok(Spelling::Words { cleanup: false }),
        [step] if kind(step) == "WordPiece" => Ok(Spelling::Words {
            cleanup: step["cleanup"] != false,
        }),
        [.., step] => Err(refuse("decoder", step)),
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
