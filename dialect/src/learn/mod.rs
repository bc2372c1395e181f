//! Learns a [`Dialect`] from what a template makes of probe conversations.

mod calls;
mod probe;
mod reasoning;

use ptero_tokenizer::{ChatTemplate, Message, Tokenizer};

use crate::layout::Form;
use crate::pattern::{PLACEHOLDERS, common_suffix, diverge, leading_tag};
use crate::{Dialect, Markers, Origin, common};
use probe::{Prober, TEXT, VALUES};

impl Dialect {
    /// Like [`Self::learn`], with the stop tokens given as ids.
    pub fn of_model(
        template: &ChatTemplate,
        tokenizer: Option<&Tokenizer>,
        stop_ids: &[u32],
    ) -> Self {
        let spelling =
            |&id| Some(String::from_utf8_lossy(tokenizer?.token_bytes(id)?).into_owned());
        let stop_tokens: Vec<_> = stop_ids.iter().filter_map(spelling).collect();
        Self::learn(template, tokenizer, &stop_tokens)
    }

    /// Probes `template`. A template that fails or shows no call gets the form that its markers or
    /// those of `tokenizer` point to, or else the most common one.
    ///
    /// `stop_tokens` are the spellings of the tokens that end the model's turn.
    pub fn learn(
        template: &ChatTemplate,
        tokenizer: Option<&Tokenizer>,
        stop_tokens: &[String],
    ) -> Self {
        let config = template.config();
        let source = config.tool_template.as_ref().unwrap_or(&config.template);
        let is_token = |text: &str| tokenizer.is_some_and(|it| it.token_to_id(text).is_some());
        let stop_tokens = stop_tokens.iter().chain(&config.eos_token);
        let prober = Prober::new(template, stop_tokens.map(String::as_str).collect());

        let prompt = prober.prompt(None).unwrap_or_default();
        let text = prober
            .turn(Message::assistant(TEXT), None)
            .unwrap_or_default();
        let (text_head, whole_tail) = text.split_once(TEXT).unwrap_or_default();
        let text_tail = prober.until_stop(whole_tail);
        let called = prober.calls(1, "", &probe::strings());
        let starts = Starts {
            prompt: &prompt,
            text: text_head,
            call: called.as_deref(),
        };

        let mut markers = Markers::default();
        let mut after_reasoning = String::new();
        markers.reasoning = reasoning::shown(&prober, &mut after_reasoning)
            .or_else(|| reasoning::named(source, is_token));
        markers.text_open = markers.strip(starts.of_text(), &[]).trim_start().into();
        let joint = after_reasoning.trim_end();
        markers.joint = joint
            .strip_suffix(markers.text_open.trim_end())
            .unwrap_or(joint)
            .trim()
            .into();
        markers.add_closer(text_tail);

        let learned = called.as_deref().and_then(|called| {
            let own = [&*markers.joint, &markers.text_open, text_tail];
            let own: Vec<_> = own
                .into_iter()
                .chain(markers.closers.iter().map(String::as_str))
                .collect();
            let turn = markers.strip(starts.of_call(called), &own);
            calls::learn(&prober, turn, whole_tail)
        });
        let implied = || common::implied(|text| source.contains(text), is_token);
        let mut variants = Vec::new();
        let (mut layout, origin) = match learned {
            Some(learned) => {
                markers.add_closer(&learned.after_text);
                let last = called.as_deref().and_then(|it| it.rsplit(VALUES[1]).next());
                let last = prober.until_stop(last.unwrap_or_default());
                markers.add_filler(common_suffix(last.trim_end(), text_tail.trim_end()));
                let with_text = prober.calls(1, TEXT, &probe::strings()).unwrap_or_default();
                if let Some((head, _)) = with_text.split_once(TEXT) {
                    markers.add_filler(markers.strip(diverge(head, &prompt).0, &[]));
                }
                variants = learned.variants;
                (learned.layout, Origin::Template)
            }
            None => match implied() {
                Some(layout) => (layout, Origin::Markers),
                None => (common::default_layout(), Origin::Default),
            },
        };
        if layout.first.contains("to=functions.") && layout.first.contains("<|channel|>") {
            let mut written = common::harmony();
            let usual = written.next().unwrap_or_else(|| layout.clone());
            variants.push(Form::Exact(std::mem::replace(&mut layout, usual)));
            variants.extend(written.map(Form::Exact));
            markers.fillers.push(common::HARMONY_PREAMBLE.into());
            markers.add_closer("<|end|>");
        }
        variants.extend(calls::loosened(&layout));
        markers.complete_fillers();

        let words = template.words();
        Self {
            layout,
            variants,
            origin,
            markers,
            style: prober.style,
            names_in_ids: prober.names_in_ids,
            knows_results: called.is_some() || words.contains("tool"),
            knows_developer: words.contains("developer"),
        }
    }
}

/// What follows the user's message when the model is to answer, has written text, or has called.
struct Starts<'a> {
    prompt: &'a str,
    text: &'a str,
    call: Option<&'a str>,
}

impl<'a> Starts<'a> {
    fn of_text(&self) -> &'a str {
        self.written(self.text, self.call)
    }

    fn of_call(&self, call: &'a str) -> &'a str {
        self.written(call, Some(self.text))
    }

    /// The part of `turn` that the model writes. Where the prompt holds something that past turns
    /// lack, another past turn shows where their header ends.
    fn written(&self, turn: &'a str, other: Option<&str>) -> &'a str {
        let (written, unmatched) = diverge(turn, self.prompt);
        match other.map(|other| diverge(turn, other).0) {
            Some(own) if !unmatched.trim().is_empty() && own.len() < written.len() => own,
            _ => written,
        }
    }
}

impl Markers {
    /// Takes empty reasoning, and any of `others`, off the start of `text`.
    fn strip<'t>(&self, mut text: &'t str, others: &[&str]) -> &'t str {
        let pair = self.reasoning.iter().flat_map(|it| [&*it.open, &*it.close]);
        let markers: Vec<_> = pair.chain(others.iter().map(|it| it.trim())).collect();
        while let Some(len) = (markers.iter())
            .filter(|it| !it.is_empty() && text.trim_start().starts_with(**it))
            .map(|it| it.len())
            .max()
        {
            text = &text.trim_start()[len..];
        }
        text
    }

    /// Takes note of what a template writes after text, if that starts with a tag.
    fn add_closer(&mut self, after_text: &str) {
        let after_text = after_text.trim();
        let tag = leading_tag(after_text).filter(|_| !after_text.contains(PLACEHOLDERS));
        if let Some(tag) = tag {
            self.closers.push(tag.into());
            self.fillers.push(after_text[tag.len()..].trim().into());
        }
    }

    fn add_filler(&mut self, text: &str) {
        if text.trim_end().ends_with('>') {
            self.fillers.push(text.trim().into());
        }
    }

    fn complete_fillers(&mut self) {
        // Text such as `all` is a marker only with the line end after it.
        if leading_tag(&self.text_open).is_some() {
            self.text_open.truncate(self.text_open.trim_end().len());
        }
        self.fillers
            .extend([self.joint.clone(), self.text_open.clone()]);
        self.fillers.extend(self.closers.clone());
        self.fillers
            .extend(self.reasoning.as_ref().map(|it| it.close.clone()));
        for markers in [&mut self.fillers, &mut self.closers] {
            markers.retain(|it| !it.is_empty());
            markers.sort();
            markers.dedup();
        }
    }
}

/// `text` without the atoms with which `suffix` ends too.
fn without_common_suffix<'t>(text: &'t str, suffix: &str) -> &'t str {
    let text = text.trim_end();
    text[..text.len() - common_suffix(text, suffix.trim_end()).len()].trim_end()
}
