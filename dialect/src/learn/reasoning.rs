//! Learns the markers around reasoning.

use ptero_tokenizer::Message;

use super::probe::{self, Prober, TEXT, THOUGHT};
use crate::markers::Pair;
use crate::pattern::{atoms, diverge, leading_tag};

/// Pairs that a vocabulary may have although its template never writes them.
const TOKENS: [(&str, &str); 5] = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
];

/// The markers with which the template renders reasoning. `joint` gets all from the closing marker
/// to the text.
pub(super) fn shown(prober: &Prober, joint: &mut String) -> Option<Pair> {
    let prompt = prober.prompt(Some(true))?;
    let with_text = Message::assistant(TEXT).with_reasoning(THOUGHT);
    // Some templates keep reasoning only where it led to a call.
    let with_call = Message::assistant("").with_reasoning(THOUGHT);
    let with_call = prober.with_calls(with_call, 1, &probe::strings());
    [with_text, with_call].into_iter().find_map(|mut answer| {
        answer.extra.insert("reasoning".into(), THOUGHT.into());
        let turn = prober.turn(answer, Some(true))?;
        let (head, tail) = turn.split_once(THOUGHT)?;
        let between = tail.split_once(TEXT).map(|(between, _)| between.trim());
        let close = leading_tag(tail.trim_start()).or(between)?;
        let (written, unmatched) = diverge(head, &prompt);
        let opens = [written, last_reasoning_marker(head), unmatched].map(str::trim);
        let open = opens.into_iter().find(|it| !it.is_empty())?;
        if close.is_empty() || head.contains(TEXT) {
            return None;
        }
        *joint = between.map_or("", |it| &it[close.len()..]).into();
        Some(Pair {
            open: open.into(),
            close: close.into(),
        })
    })
}

/// The markers that the template's source or the vocabulary names.
pub(super) fn named(source: &str, is_token: impl Fn(&str) -> bool) -> Option<Pair> {
    let closers = source
        .match_indices(['<', '['])
        .filter_map(|(at, _)| leading_tag(&source[at..]));
    let mut pairs = closers
        .filter(|tag| {
            tag[1..].starts_with('/') && tag.ends_with(['>', ']']) && speaks_of_reasoning(tag)
        })
        .map(|close| (close.replacen('/', "", 1), close));
    let is_known = |(open, _): &(&str, &str)| source.contains(open) || is_token(open);
    let known = TOKENS.into_iter().find(is_known);
    let (open, close) = known
        .map(|(open, close)| (open.into(), close))
        .or_else(|| pairs.next())?;
    let close = close.into();
    Some(Pair { open, close })
}

fn speaks_of_reasoning(atom: &str) -> bool {
    let atom = atom.to_lowercase();
    ["think", "thought", "reason"]
        .iter()
        .any(|word| atom.contains(word))
}

/// The end of `head` from the tag that opens reasoning, as in `<think>` or `<|channel>thought`.
fn last_reasoning_marker(head: &str) -> &str {
    let atoms: Vec<_> = atoms(head.trim_end()).collect();
    let start = atoms
        .iter()
        .rposition(|it| speaks_of_reasoning(it))
        .and_then(|at| {
            let mut nearby = at.saturating_sub(1)..=at;
            nearby.rfind(|&at| leading_tag(atoms[at]).is_some() && atoms.len() - at <= 3)
        });
    start.map_or("", |at| &head[atoms[..at].concat().len()..])
}
