//! Forms that models write although their templates do not show them.

use crate::layout::{Fields, Form, Layout, Syntax};
use crate::literal::Notation;
use crate::pattern::{NAME, NUMBER};

/// Markers after which many models write JSON or Python, whatever their template teaches.
const LOOSE: [(&str, &str); 9] = [
    ("<tool_call>", "</tool_call>"),
    ("<tool_calls>", "</tool_calls>"),
    ("<function_call>", "</function_call>"),
    ("<|tool_call|>", "<|/tool_call|>"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    ("<|python_tag|>", ""),
    ("<|python_start|>", "<|python_end|>"),
    ("[TOOL_CALLS]", ""),
    ("functools", ""),
];

/// The forms that are read from every model.
pub(crate) fn forms() -> impl Iterator<Item = Form> {
    let function = format!("<function={NAME}>");
    let tags = |open: &str, close: &str| Layout {
        syntax: Syntax::Fields(Fields {
            before_key: "<parameter=".into(),
            after_key: ">\n".into(),
            after_value: "\n</parameter>\n".into(),
            ..Fields::default()
        }),
        ..Layout::json(
            &format!("{open}{function}"),
            None,
            &format!("</function>{close}"),
        )
    };
    let exact = [
        Layout::json(&function, None, "</function>"),
        Layout::json(&format!("[TOOL_CALLS]{NAME}[ARGS]"), None, ""),
        Layout::json(&format!("[TOOL_CALLS]{NAME}"), None, ""),
        tags("<tool_call>", "</tool_call>"),
        tags("", "</tool_call>"),
        tags("", ""),
    ];
    let loose = LOOSE.into_iter().map(|(open, close)| Form::Loose {
        open: open.into(),
        close: close.into(),
    });
    loose.chain(exact.map(Form::Exact))
}

/// Calls as JSON objects between two markers: each by itself, or all in one list.
pub(crate) fn objects(open: &str, close: &str, arguments_key: &str) -> Layout {
    let head = format!(r#"{{"name": "{NAME}", "{arguments_key}": "#);
    let next = match open.ends_with('[') {
        true => format!("}}, {head}"),
        false => format!("}}{close}\n{open}{head}"),
    };
    Layout::json(&format!("{open}{head}"), Some(&next), &format!("}}{close}"))
}

/// The most common form, which Hermes introduced.
pub(crate) fn default_layout() -> Layout {
    objects("<tool_call>\n", "\n</tool_call>", "arguments")
}

/// The form to which a template's source or a vocabulary points.
pub(crate) fn implied(
    in_source: impl Fn(&str) -> bool,
    is_token: impl Fn(&str) -> bool,
) -> Option<Layout> {
    let by_markers = |has: &dyn Fn(&str) -> bool| {
        Some(if has("<|/tool_call|>") {
            objects("<|tool_call|>[", "]<|/tool_call|>", "arguments")
        } else if has("<|tool_call|>") {
            objects("<|tool_call|>[", "]", "arguments")
        } else if has("<|tool_call_start|>") {
            python("<|tool_call_start|>", "<|tool_call_end|>")
        } else if has("<|tool_call_argument_begin|>") {
            numbered()
        } else if has("[TOOL_CALLS]") {
            objects("[TOOL_CALLS][", "]", "arguments")
        } else if has("<tool_call>") {
            default_layout()
        } else {
            return None;
        })
    };
    let llama = || Layout {
        next: None,
        ..objects("", "", "parameters")
    };
    (by_markers(&in_source))
        .or_else(|| (in_source("<|start_header_id|>") && in_source("ipython")).then(llama))
        .or_else(|| by_markers(&is_token))
}

fn python(open: &str, close: &str) -> Layout {
    let next = format!("), {NAME}(");
    Layout {
        syntax: Syntax::Fields(Fields::keywords()),
        notation: Notation::Python,
        ..Layout::json(
            &format!("{open}[{NAME}("),
            Some(&next),
            &format!(")]{close}"),
        )
    }
}

/// Kimi's form.
fn numbered() -> Layout {
    let head = format!("<|tool_call_begin|>functions.{NAME}:{NUMBER}<|tool_call_argument_begin|>");
    Layout::json(
        &format!("<|tool_calls_section_begin|>{head}"),
        Some(&format!("<|tool_call_end|>{head}")),
        "<|tool_call_end|><|tool_calls_section_end|>",
    )
}

/// Harmony's templates name the tool before the channel, and its models do so after it. The first
/// of these is what they write most.
pub(crate) fn harmony() -> impl Iterator<Item = Layout> {
    let recipient = format!(" to=functions.{NAME}");
    let heads = [
        format!("<|channel|>commentary{recipient}"),
        format!("<|channel|>analysis{recipient}"),
        format!("{recipient}<|channel|>commentary"),
    ];
    heads.into_iter().flat_map(|head| {
        [" <|constrain|>json", " json", " code", ""]
            .map(|kind| Layout::json(&format!("{head}{kind}<|message|>"), None, ""))
    })
}

/// What Harmony's models write before text that precedes a call.
pub(crate) const HARMONY_PREAMBLE: &str = "<|channel|>commentary<|message|>";
