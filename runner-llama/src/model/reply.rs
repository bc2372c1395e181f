//! Sorts what a model writes into reasoning, text and tool calls, and ends it at a stop string.

use super::tools::{CallFormat, ToolCall, Toolbox};

pub(super) const THINK: &str = "<think>";
pub(super) const THINK_END: &str = "</think>";
/// Room for the longest token and what is held back before it, so that no token allocates.
const PENDING_BYTES: usize = 2048;

/// Where in an answer the next text falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Reasoning may still begin.
    Opening,
    Reasoning,
    /// The white space between the reasoning and the text.
    AfterReasoning,
    Text,
    /// All from the first call on is read when the answer ends.
    Calls,
    /// A stop string was met.
    Stopped,
}

/// An answer as far as it is written. `text` and `reasoning` only grow, so they can be streamed.
pub(super) struct Reply<'a> {
    pub text: String,
    pub reasoning: String,
    pub phase: Phase,
    /// What cannot be placed yet, as it may be the start of a marker or a stop string.
    pending: String,
    stop_strings: &'a [String],
    toolbox: Option<&'a Toolbox>,
}

impl<'a> Reply<'a> {
    pub fn new(phase: Phase, stop_strings: &'a [String], toolbox: Option<&'a Toolbox>) -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            phase,
            pending: String::with_capacity(PENDING_BYTES),
            stop_strings,
            toolbox,
        }
    }

    /// Whether a special token of this spelling means something here, and so must be pushed.
    pub fn awaits(&self, special: &str) -> bool {
        let marks_calls =
            |it: &Toolbox| [it.format.marker(), CallFormat::HERMES_END].contains(&special);
        match self.phase {
            Phase::Reasoning => special == THINK_END,
            Phase::Opening if special == THINK => true,
            _ => self.toolbox.is_some_and(marks_calls),
        }
    }

    pub fn push(&mut self, piece: &str) {
        self.pending.push_str(piece);
        while let Some(next) = self.advance() {
            self.phase = next;
        }
    }

    /// Places what was held back, and returns the calls.
    pub fn finish(&mut self) -> Vec<ToolCall> {
        let mut calls = Vec::new();
        match (self.phase, self.toolbox.take()) {
            (Phase::Stopped, _) => return calls,
            (Phase::Reasoning, _) => {
                self.reasoning.push_str(self.pending.trim_end());
                return calls;
            }
            (Phase::Calls, Some(toolbox)) => {
                let text;
                (calls, text) = toolbox.parse(self.pending.trim_start());
                if !calls.is_empty() {
                    self.pending = text;
                }
            }
            _ => {}
        }
        self.phase = Phase::Text;
        self.push("");
        if self.phase == Phase::Text {
            self.text.push_str(&self.pending);
        }
        calls
    }

    /// Places as much as this phase can, and returns the next phase if this one is over.
    fn advance(&mut self) -> Option<Phase> {
        let visible = self.pending.trim_start();
        let blank = self.pending.len() - visible.len();
        match self.phase {
            Phase::Opening if visible.starts_with(THINK) => {
                self.pending.drain(..blank + THINK.len());
                Some(Phase::Reasoning)
            }
            Phase::Opening => (!THINK.starts_with(visible)).then_some(Phase::Text),
            Phase::Reasoning => self.advance_reasoning(blank),
            Phase::AfterReasoning => {
                self.pending.drain(..blank);
                (!self.pending.is_empty()).then_some(Phase::Text)
            }
            Phase::Text => self.advance_text(),
            Phase::Calls | Phase::Stopped => None,
        }
    }

    fn advance_reasoning(&mut self, blank: usize) -> Option<Phase> {
        if self.reasoning.is_empty() {
            self.pending.drain(..blank);
        }
        let end = self.pending.find(THINK_END);
        let settled = end.unwrap_or_else(|| partial_match(&self.pending, THINK_END));
        let settled = self.pending[..settled].trim_end();
        self.reasoning.push_str(settled);
        let used = end.map_or(settled.len(), |end| end + THINK_END.len());
        self.pending.drain(..used);
        end.map(|_| Phase::AfterReasoning)
    }

    fn advance_text(&mut self) -> Option<Phase> {
        let pending = self.pending.as_str();
        let stops = self.stop_strings.iter();
        // The stop string that ends first wins, so that the result is the same for any tokens.
        let found = stops
            .clone()
            .filter_map(|stop| Some((pending.find(stop)?, stop.len())));
        let stop = found
            .min_by_key(|&(at, len)| (at + len, at))
            .map(|(at, _)| at);
        let partial = stops.map(|stop| partial_match(pending, stop)).min();
        let mut settled = partial.unwrap_or(pending.len());
        let mut next = None;
        if let Some(Toolbox { format, .. }) = self.toolbox {
            let is_bare = *format == CallFormat::Llama3
                && self.text.is_empty()
                && pending.trim_start().starts_with('{');
            let call = is_bare
                .then_some(0)
                .or_else(|| pending.find(format.marker()));
            let held = call.unwrap_or_else(|| settled.min(partial_match(pending, format.marker())));
            settled = pending[..held].trim_end().len();
            next = call
                .filter(|&call| stop.is_none_or(|stop| call <= stop))
                .map(|_| Phase::Calls);
        }
        if let (Some(stop), None) = (stop, next) {
            (settled, next) = (stop, Some(Phase::Stopped));
        }
        self.text.push_str(&pending[..settled]);
        self.pending.drain(..settled);
        next
    }
}

/// Where the longest end of `text` starts that `needle` begins with. It may be the empty end.
fn partial_match(text: &str, needle: &str) -> usize {
    let mut starts = text.len().saturating_sub(needle.len())..text.len();
    let start = starts.find(|&at| text.get(at..).is_some_and(|end| needle.starts_with(end)));
    start.unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use serde_json::{Value, json};

    use super::super::tools::Tool;
    use super::*;

    fn toolbox(format: CallFormat) -> Toolbox {
        let tool = |name: &str| Tool {
            name: name.into(),
            parameters: json!({}),
            strict: false,
        };
        Toolbox {
            format,
            tools: vec![tool("f"), tool("g")],
            forced: false,
            parallel: true,
        }
    }

    /// The reasoning, the text and the calls, which must be the same however `written` is cut up.
    fn sort(written: &str, stops: &[&str], format: Option<CallFormat>) -> Value {
        let stops: Vec<_> = stops.iter().map(|&it| it.to_owned()).collect();
        let toolbox = format.map(toolbox);
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut results = (0..40).map(|round| {
            let mut reply = Reply::new(Phase::Opening, &stops, toolbox.as_ref());
            let mut rest = written;
            while !rest.is_empty() && reply.phase != Phase::Stopped {
                let len = rest.ceil_char_boundary(rng.random_range(1..=1 + round));
                reply.push(&rest[..len]);
                rest = &rest[len..];
            }
            let calls = reply.finish().into_iter();
            let calls: Vec<_> = calls
                .map(|call| json!([call.name, call.arguments]))
                .collect();
            json!([reply.reasoning, reply.text, calls])
        });
        let first = results.next().unwrap();
        results.for_each(|other| assert_eq!(other, first, "{written:?}"));
        first
    }

    #[test]
    fn text_ends_before_the_first_stop_string_that_is_completed() {
        let mut rng = ChaCha8Rng::seed_from_u64(2);
        let mut word = |lens: std::ops::Range<usize>| -> String {
            let len = rng.random_range(lens);
            (0..len)
                .map(|_| ['a', 'é', ' '][rng.random_range(0..3)])
                .collect()
        };
        for _ in 0..300 {
            let (text, stops) = (word(0..20), [word(1..5), word(2..6)]);
            let prefixes = (0..=text.len()).filter_map(|end| text.get(..end));
            let mut cut = prefixes.filter_map(|prefix| {
                let kept = stops.iter().filter_map(|stop| prefix.strip_suffix(stop));
                kept.min_by_key(|kept| kept.len())
            });
            let expected = cut.next().unwrap_or(&text);
            assert_eq!(sort(&text, &[&stops[0], &stops[1]], None)[1], expected);
        }
    }

    #[test]
    fn reasoning_is_only_at_the_start_and_holds_no_stop_string() {
        for (written, expected) in [
            (
                "<think>\na. b\n</think>\n\nYes. No",
                json!(["a. b", "Yes", []]),
            ),
            ("\n<think>\n\n</think>\n\nYes", json!(["", "Yes", []])),
            ("<think>cut </thi", json!(["cut </thi", "", []])),
            (" <thin", json!(["", " <thin", []])),
            ("a <think>b</think>", json!(["", "a <think>b</think>", []])),
        ] {
            assert_eq!(sort(written, &["."], None), expected);
        }
    }

    #[test]
    fn each_familys_calls_are_read() {
        use CallFormat::{Granite3, Hermes, Llama3};
        let both = json!([["f", {"x": "</tool_call>"}], ["g", {}]]);
        let (f, g) = (
            r#"{"name": "f", "arguments": {"x": "</tool_call>"}}"#,
            r#"{"name": "g"}"#,
        );
        let llama = f.replace("arguments", "parameters");
        for (format, written, text) in [
            (
                Hermes,
                format!("Wait.\n<tool_call>\n{f}\n</tool_call>\n<tool_call>{g}"),
                "Wait.",
            ),
            (Granite3, format!("<|tool_call|>[{f}, {g}]"), ""),
            (Llama3, format!("\n{llama}; {g}"), ""),
            (Llama3, format!("So <|python_tag|>{llama}\n{g}"), "So"),
        ] {
            assert_eq!(sort(&written, &[], Some(format)), json!(["", text, both]));
        }
    }

    #[test]
    fn what_is_no_call_stays_text() {
        for written in [
            r#"a <tool_call>{"name": "unknown"}</tool_call> "#,
            r#"<tool_call>{"name": "f", "arguments": {"x"#,
            r#"<tool_call>{"name": "f", "arguments": 3}"#,
            r#" {"answer": 1}"#,
            "1 <tool ",
        ] {
            for format in [CallFormat::Hermes, CallFormat::Llama3] {
                assert_eq!(sort(written, &[], Some(format)), json!(["", written, []]));
            }
        }
    }
}
