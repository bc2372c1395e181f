//! Renders conversations in which every part can be found again.

use std::time::UNIX_EPOCH;

use ptero_tokenizer::{ChatOptions, ChatTemplate, Message, MessageStyle};
use serde_json::{Value, json};

const QUESTION: &str = "probe_question";
pub(super) const TEXT: &str = "probe_text";
pub(super) const THOUGHT: &str = "probe_thought";
pub(super) const NAMES: [&str; 2] = ["probe_alpha", "probe_beta"];
/// Nine letters and digits, as Mistral's templates demand.
pub(super) const IDS: [&str; 2] = ["probeid0a", "probeid0b"];
pub(super) const KEYS: [&str; 2] = ["key_alpha", "key_beta"];
pub(super) const VALUES: [&str; 2] = ["value_alpha", "value_beta"];

/// The arguments that show a form's syntax.
pub(super) fn strings() -> Value {
    json!({KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]})
}

pub(super) fn tool(name: &str) -> Value {
    let text = json!({"type": "string", "description": "Text"});
    let properties = json!({KEYS[0]: text, KEYS[1]: text});
    let parameters = json!({"type": "object", "properties": properties, "required": KEYS});
    let function = json!({"name": name, "description": "A tool", "parameters": parameters});
    json!({"type": "function", "function": function})
}

pub(super) struct Prober<'a> {
    template: &'a ChatTemplate,
    stop_tokens: Vec<&'a str>,
    pub style: MessageStyle,
    pub names_in_ids: bool,
    has_tools: bool,
    /// Whether the template takes no answer without reasoning, be it empty.
    needs_reasoning: bool,
}

impl<'a> Prober<'a> {
    /// Finds the shape of messages in which the template shows the most.
    pub fn new(template: &'a ChatTemplate, stop_tokens: Vec<&'a str>) -> Self {
        let mut prober = Self {
            template,
            stop_tokens,
            style: MessageStyle::default(),
            names_in_ids: false,
            has_tools: false,
            needs_reasoning: false,
        };
        prober.style.parses_arguments = true;
        let is_asked = |it: &Self| it.prompt(None).is_some();
        prober.settle(is_asked, &[|it| it.style.content_as_parts = true]);
        prober.has_tools = true;
        prober.has_tools = is_asked(&prober);
        let is_answered = |it: &Self| it.turn(Message::assistant(TEXT), None).is_some();
        prober.settle(is_answered, &[|it| it.needs_reasoning = true]);
        prober.settle(
            |it| it.calls(1, "", &strings()).is_some(),
            &[
                |it| it.style.null_beside_calls = true,
                |it| it.style.parses_arguments = false,
                |it| it.names_in_ids = true,
                |it| {
                    it.style.null_beside_calls = true;
                    it.style.parses_arguments = false;
                },
            ],
        );
        prober
    }

    /// Makes the first of `changes` after which `works` holds, unless it holds already.
    fn settle(&mut self, works: impl Fn(&Self) -> bool, changes: &[fn(&mut Self)]) {
        if works(self) {
            return;
        }
        let before = (self.style, self.names_in_ids, self.needs_reasoning);
        for change in changes {
            change(self);
            if works(self) {
                return;
            }
            (self.style, self.names_in_ids, self.needs_reasoning) = before;
        }
    }

    /// What follows the question when the model is to answer.
    pub fn prompt(&self, thinking: Option<bool>) -> Option<String> {
        self.after_question(None, thinking)
    }

    /// What follows the question when `answer` does.
    pub fn turn(&self, mut answer: Message, thinking: Option<bool>) -> Option<String> {
        if self.needs_reasoning && !answer.extra.contains_key("reasoning_content") {
            answer = answer.with_reasoning("");
        }
        self.after_question(Some(answer), thinking)
    }

    /// What follows the question when the answer is `text` and `count` calls, if it shows the last.
    pub fn calls(&self, count: usize, text: &str, arguments: &Value) -> Option<String> {
        let turn = self.turn(
            self.with_calls(Message::assistant(text), count, arguments),
            None,
        );
        turn.filter(|turn| turn.contains(NAMES[count - 1]) && turn.contains(KEYS[0]))
    }

    pub fn with_calls(&self, mut answer: Message, count: usize, arguments: &Value) -> Message {
        for (index, name) in NAMES.into_iter().enumerate().take(count) {
            let id = match self.names_in_ids {
                true => crate::fit::named_id(name, index),
                false => IDS[index].into(),
            };
            answer = answer.with_tool_call(&id, name, arguments.to_string().into());
        }
        answer
    }

    pub fn until_stop<'t>(&self, text: &'t str) -> &'t str {
        let stops = self.stop_tokens.iter().filter(|it| !it.is_empty());
        &text[..stops
            .filter_map(|it| text.find(it))
            .min()
            .unwrap_or(text.len())]
    }

    fn after_question(&self, answer: Option<Message>, thinking: Option<bool>) -> Option<String> {
        let mut options = ChatOptions::default().with_time(UNIX_EPOCH);
        options.add_generation_prompt = answer.is_none();
        options.enable_thinking = thinking;
        (options.variables).extend(thinking.map(|on| ("thinking".into(), on.into())));
        options.style = self.style;
        if self.has_tools {
            options.tools = NAMES.map(tool).into();
        }
        let messages: Vec<_> = [Message::user(QUESTION)]
            .into_iter()
            .chain(answer)
            .collect();
        let text = self.template.render(&messages, &options).ok()?;
        let (_, after) = text.rsplit_once(QUESTION)?;
        // No real turn comes near this, and the comparisons that follow are not all linear.
        (after.len() < 1 << 16).then(|| after.into())
    }
}
