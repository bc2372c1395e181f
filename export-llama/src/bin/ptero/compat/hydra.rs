//! Reads a Hydra configuration, from YAML and from overrides, as dotted keys with their values.

use std::collections::BTreeMap;

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

/// A scalar is a list of one, and null is an empty list.
pub(super) type Settings = BTreeMap<String, Vec<String>>;

/// Upstream's keys have at most four parts.
const MAX_DEPTH: usize = 8;

/// What a YAML node lies in.
enum Parent {
    /// With the key of the value that comes next, once that is known.
    Map(Option<String>),
    List,
}

pub(super) fn read_yaml(text: &str) -> Result<Settings, String> {
    let (mut settings, mut parents) = (Settings::new(), Vec::new());
    let mut parser = Parser::new_from_str(text);
    loop {
        let (event, place) = parser.next_token().map_err(|error| error.to_string())?;
        let at_line = |problem: &str| format!("line {}: {problem}", place.line());
        let is_too_deep = parents.len() > MAX_DEPTH;
        match (event, parents.last_mut()) {
            (Event::StreamEnd, _) => return Ok(settings),
            (Event::Alias(_), _) => {
                return Err(at_line("an alias is not supported; write its value"));
            }
            (Event::Scalar(key, ..), Some(Parent::Map(next @ None))) => {
                *next = Some(key);
                if settings.insert(key_of(&parents), Vec::new()).is_some() {
                    return Err(at_line(&format!("{} is given twice", key_of(&parents))));
                }
                continue;
            }
            (Event::Scalar(value, style, ..), _) => {
                let is_null = style == TScalarStyle::Plain && is_null(&value);
                let values = settings.entry(key_of(&parents)).or_default();
                values.extend((!is_null).then_some(value));
            }
            (Event::MappingStart(..) | Event::SequenceStart(..), _) if is_too_deep => {
                return Err(at_line("it is nested too deeply"));
            }
            (Event::MappingStart(..), parent) => {
                if matches!(parent, Some(Parent::List)) {
                    // Objects in a list have no dotted keys, so only their presence is kept.
                    settings
                        .entry(key_of(&parents))
                        .or_default()
                        .push("{...}".into());
                    skip_node(&mut parser)?;
                } else {
                    parents.push(Parent::Map(None));
                }
                continue;
            }
            (Event::SequenceStart(..), _) => {
                parents.push(Parent::List);
                continue;
            }
            (Event::MappingEnd | Event::SequenceEnd, _) => _ = parents.pop(),
            _ => continue,
        }
        if let Some(Parent::Map(key)) = parents.last_mut() {
            *key = None;
        }
    }
}

/// Reads to the end of the mapping that has just begun.
fn skip_node(parser: &mut Parser<std::str::Chars>) -> Result<(), String> {
    let mut depth = 1;
    while depth > 0 {
        match parser.next_token().map_err(|error| error.to_string())?.0 {
            Event::MappingStart(..) => depth += 1,
            Event::MappingEnd | Event::StreamEnd => depth -= 1,
            _ => {}
        }
    }
    Ok(())
}

fn key_of(parents: &[Parent]) -> String {
    let keys = parents.iter().filter_map(|parent| match parent {
        Parent::Map(key) => key.as_deref(),
        Parent::List => None,
    });
    keys.collect::<Vec<_>>().join(".")
}

fn is_null(text: &str) -> bool {
    matches!(text, "" | "~") || text.eq_ignore_ascii_case("null")
}

/// Applies `key=value`, which may begin with `+` or `++`, or `~key`, which deletes.
pub(super) fn apply_override(settings: &mut Settings, word: &str) -> Result<(), String> {
    let (key, value) = match (word.strip_prefix('~'), word.split_once('=')) {
        (Some(rest), _) => (rest.split('=').next().unwrap_or(rest), ""),
        (None, Some((key, value))) => (key.trim_start_matches('+'), value.trim()),
        (None, None) => return Err(format!("`{word}` is no override; write it as key=value")),
    };
    let values = match value.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(items) => items.split(',').map(str::trim).collect(),
        None => vec![value],
    };
    let values = values.into_iter().filter(|it| !is_null(it)).map(unquote);
    settings.retain(|old, _| !old.starts_with(&format!("{key}.")));
    settings.insert(key.into(), values.collect());
    Ok(())
}

/// Hydra's own quotes, inside which a backslash escapes that same quote.
fn unquote(text: &str) -> String {
    let inside = |quote: &str| {
        let inner = text.strip_prefix(quote)?.strip_suffix(quote)?;
        Some(inner.replace(&format!("\\{quote}"), quote))
    };
    inside("\"").or_else(|| inside("'")).unwrap_or(text.into())
}

/// Fills in `${oc.env:NAME}`, `${oc.env:NAME,default}` and `${another.key}`.
pub(super) fn interpolate(settings: &Settings, mut text: &str) -> Result<String, String> {
    let mut filled = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        let (name, after) = rest.split_once('}').ok_or("`${` is not closed")?;
        let value = match (
            name.strip_prefix("oc.env:"),
            settings.get(name).map(Vec::as_slice),
        ) {
            (Some(variable), _) => {
                let (name, default) = variable.split_once(',').unzip();
                let name = name.unwrap_or(variable).trim();
                let value = std::env::var(name)
                    .ok()
                    .or(default.map(|it| unquote(it.trim())));
                value.ok_or(format!("the environment has no variable {name}"))?
            }
            (None, Some([value])) if !value.contains("${") => value.clone(),
            _ => {
                return Err(format!(
                    "`${{{name}}}` cannot be filled in; write its value"
                ));
            }
        };
        filled.extend([before, &value]);
        text = after;
    }
    Ok(filled + text)
}
