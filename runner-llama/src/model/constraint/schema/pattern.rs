//! Checks the regular expressions in a schema.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use regex_syntax::hir::{Class, Hir, HirKind};

/// The largest [`size`] of one pattern. The validator's engine takes little more.
const MAX_SIZE: u64 = 100_000;
const MAX_BYTES: usize = 10_000;

/// The size of a pattern that can be enforced, or why it cannot.
pub(super) fn check(pattern: &str) -> Result<u64, String> {
    if pattern.len() > MAX_BYTES {
        return Err(format!("it has over {MAX_BYTES} bytes"));
    }
    let ascii_classes = regex_to_lark(pattern, "dw");
    let hir = regex_syntax::parse(&ascii_classes).map_err(|error| match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        error => error.to_string(),
    })?;
    let size = size(&hir);
    if size > MAX_SIZE {
        return Err("it repeats too much; `minLength` and `maxLength` can bound a length".into());
    }
    match RegexBuilder::new().mk(&RegexAst::SearchRegex(ascii_classes)) {
        Ok(_) => Ok(size),
        Err(_) => {
            Err("a word boundary, or an anchor that is not at an end, is not supported".into())
        }
    }
}

/// Roughly the states of its automaton, with counted repetitions written out.
fn size(hir: &Hir) -> u64 {
    /// Characters beyond ASCII take several bytes, in several ways.
    const UTF8_STATES: u64 = 12;
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len() as u64,
        HirKind::Class(Class::Bytes(class)) => class.ranges().len() as u64,
        HirKind::Class(Class::Unicode(class)) => {
            class.ranges().len() as u64 + if class.is_ascii() { 0 } else { UTF8_STATES }
        }
        HirKind::Repetition(repeat) => {
            let times = repeat.max.unwrap_or(repeat.min).max(1);
            size(&repeat.sub).saturating_mul(times.into())
        }
        HirKind::Capture(group) => size(&group.sub),
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().map(size).fold(0, u64::saturating_add)
        }
    }
}
