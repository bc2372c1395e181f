//! tokenizer.json: the post-processor, which adds the special tokens.

use serde::Deserialize;
use serde_json::Value;

use super::json::{kind, refuse, steps};
use crate::Result;
use crate::layout::{Layout, Part, Template};

pub(super) fn layout(component: &Value) -> Result<Layout> {
    let mut found = None;
    for step in steps(component, "processors")? {
        let layout = match kind(step) {
            "ByteLevel" => continue,
            "TemplateProcessing" => stated(step),
            "BertProcessing" | "RobertaProcessing" => classic(step),
            _ => None,
        };
        let layout = layout.filter(|_| found.is_none());
        found = Some(layout.ok_or_else(|| refuse("post-processor", step))?);
    }
    Ok(found.unwrap_or_else(|| Layout::after(None)))
}

fn stated(step: &Value) -> Option<Layout> {
    use Part::{First, Second, Token};
    let single = template(step, "single")?;
    let parts: Vec<_> = single.iter().map(|it| it.0).collect();
    let is_plain = matches!(
        parts[..],
        [First] | [Token(_), First] | [First, Token(_)] | [Token(_), First, Token(_)]
    );
    let has_each_text_once = |pair: &Template| {
        let mut texts = pair
            .iter()
            .map(|it| it.0)
            .filter(|it| !matches!(it, Token(_)));
        matches!(
            [(); 3].map(|()| texts.next()),
            [Some(First), Some(Second), None] | [Some(Second), Some(First), None]
        )
    };
    let pair = template(step, "pair").filter(has_each_text_once);
    is_plain.then_some(Layout { single, pair })
}

fn template(step: &Value, key: &str) -> Option<Template> {
    let part = |item: &Value| {
        let (role, fields) = item.as_object()?.iter().next()?;
        let part = match (role.as_str(), fields["id"].as_str()?) {
            ("Sequence", "A") => Part::First,
            ("Sequence", "B") => Part::Second,
            ("SpecialToken", name) => {
                let [id] = Deserialize::deserialize(&step["special_tokens"][name]["ids"]).ok()?;
                Part::Token(id)
            }
            _ => return None,
        };
        let type_id: Option<u32> = Deserialize::deserialize(&fields["type_id"]).ok()?;
        Some((part, type_id.unwrap_or(0)))
    };
    step[key].as_array()?.iter().map(part).collect()
}

/// BERT ends each text with a separator. RoBERTa has two between the texts, and one type of token.
fn classic(step: &Value) -> Option<Layout> {
    let token = |name| u32::deserialize(&step[name][1]).ok().map(Part::Token);
    let separator = token("sep")?;
    let single = vec![(token("cls")?, 0), (Part::First, 0), (separator, 0)];
    let more = match kind(step) {
        "BertProcessing" => vec![(Part::Second, 1), (separator, 1)],
        _ => vec![(separator, 0), (Part::Second, 0), (separator, 0)],
    };
    let pair = Some([single.clone(), more].concat());
    Some(Layout { single, pair })
}
