//! What a chat template is given.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::Attachment;

/// The names that reasoning goes by, the standard one first.
pub(super) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn of a conversation.
///
/// It deserializes from a message of `transformers` or of OpenAI's interface, where `content` may
/// be null or a list of texts and pictures.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: usually `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said, without the [pictures](Self::pictures).
    pub content: String,
    /// Further fields that a template may read, such as `tool_calls` or `reasoning_content`.
    pub extra: Map<String, Value>,
    /// The parts of `content` that [`Self::push_markup`] wrote, each with its text.
    markup: Vec<(Range<usize>, String)>,
    /// Each picture, with its place in `content`.
    pictures: Vec<(usize, Attachment)>,
}

impl Message {
    /// A message with any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            extra: Map::new(),
            markup: Vec::new(),
            pictures: Vec::new(),
        }
    }

    /// A system prompt.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// A user's turn.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// The model's turn.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// The result of the tool call with this id.
    pub fn tool(call_id: impl Into<String>, content: impl Into<String>) -> Self {
        let mut message = Self::new("tool", content);
        let id = Value::String(call_id.into());
        message.extra.insert("tool_call_id".into(), id);
        message
    }

    /// Adds what the model thought before it answered, as `reasoning_content`.
    #[must_use]
    pub fn with_reasoning(mut self, reasoning: impl Into<String>) -> Self {
        let reasoning = Value::String(reasoning.into());
        self.extra.insert(REASONING_FIELDS[0].into(), reasoning);
        self
    }

    /// Appends a call to `tool_calls`. Templates expect an object as `arguments`.
    #[must_use]
    pub fn with_tool_call(mut self, id: &str, name: &str, arguments: Value) -> Self {
        let function = json!({"name": name, "arguments": arguments});
        let call = json!({"id": id, "type": "function", "function": function});
        match self.extra.entry("tool_calls").or_insert(Value::Null) {
            Value::Array(calls) => calls.push(call),
            other => *other = json!([call]),
        }
        self
    }

    /// Turns the `arguments` of each tool call from JSON text, as OpenAI's interface has them,
    /// into the object that templates expect. Text that is no JSON object stays as it is, and so
    /// does text with a number that would change: [`MessageStyle::parses_arguments`] keeps that.
    #[must_use]
    pub fn with_parsed_arguments(mut self) -> Self {
        let calls = self.extra.get_mut("tool_calls");
        for call in calls.and_then(Value::as_array_mut).into_iter().flatten() {
            for pointer in ["/function/arguments", "/arguments"] {
                if let Some(arguments) = call.pointer_mut(pointer)
                    && let Some(text) = arguments.as_str()
                    && let Ok(object @ Value::Object(_)) = serde_json::from_str(text)
                    && numbers(text).eq(numbers(&object.to_string()))
                {
                    *arguments = object;
                }
            }
        }
        self
    }

    /// Appends text in which special tokens count as such, like the marker of a tool call. It must
    /// not come from a user. It is ordinary text again once the message is serialized or edited.
    pub fn push_markup(&mut self, markup: &str) {
        let start = self.content.len();
        self.content.push_str(markup);
        self.markup.push((start..self.content.len(), markup.into()));
    }

    /// Adds a picture before the text, and after any pictures that are there.
    #[must_use]
    pub fn with_picture(mut self, picture: impl Into<Arc<[u8]>>) -> Self {
        let leading = self.pictures.partition_point(|&(offset, _)| offset == 0);
        self.pictures.insert(leading, (0, Attachment::new(picture)));
        self
    }

    /// Appends a picture to the content so far.
    pub fn push_picture(&mut self, picture: Attachment) {
        self.pictures.push((self.content.len(), picture));
    }

    /// Its pictures, in their order.
    pub fn pictures(&self) -> impl Iterator<Item = &Attachment> {
        self.pictures.iter().map(|(_, picture)| picture)
    }

    /// The same, to change them.
    pub fn pictures_mut(&mut self) -> impl Iterator<Item = &mut Attachment> {
        self.pictures.iter_mut().map(|(_, picture)| picture)
    }

    /// Leaves only the text.
    pub fn clear_pictures(&mut self) {
        self.pictures.clear();
    }

    /// Appends the content of `other`, with its markup and its pictures.
    pub fn push_content(&mut self, other: &Self) {
        for part in other.parts() {
            match part {
                Part::Text(text) => self.content.push_str(text),
                Part::Markup(markup) => self.push_markup(markup),
                Part::Picture(picture) => self.push_picture(picture.clone()),
            }
        }
    }

    /// The content in its pieces. An edit of the text may move a picture, but never loses it.
    pub(super) fn parts(&self) -> Vec<Part<'_>> {
        let mut parts = Vec::new();
        let mut done = 0;
        for (offset, picture) in &self.pictures {
            let end = self.content.floor_char_boundary(*offset).max(done);
            self.push_text_parts(done..end, &mut parts);
            parts.push(Part::Picture(picture));
            done = end;
        }
        self.push_text_parts(done..self.content.len(), &mut parts);
        parts.retain(|part| part.text() != Some(""));
        parts
    }

    fn push_text_parts<'a>(&'a self, span: Range<usize>, parts: &mut Vec<Part<'a>>) {
        let mut done = span.start;
        for (range, markup) in &self.markup {
            let is_within = range.start >= done && range.end <= span.end;
            if is_within && self.content.get(range.clone()) == Some(markup) {
                parts.push(Part::Text(&self.content[done..range.start]));
                parts.push(Part::Markup(markup));
                done = range.end;
            }
        }
        parts.push(Part::Text(&self.content[done..span.end]));
    }
}

/// A piece of a message's content.
pub(super) enum Part<'a> {
    Text(&'a str),
    Markup(&'a str),
    Picture(&'a Attachment),
}

impl<'a> Part<'a> {
    pub fn text(&self) -> Option<&'a str> {
        match *self {
            Self::Text(text) | Self::Markup(text) => Some(text),
            Self::Picture(_) => None,
        }
    }
}

/// The ways in which templates differ in what they expect of a message. The default hands it over
/// as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageStyle {
    /// A call's `arguments` in JSON text become an object, whose numbers print as they are written.
    pub parses_arguments: bool,
    /// Empty content is null in a message with calls.
    pub null_beside_calls: bool,
    /// Content is a list with one text part, as templates that also take images expect.
    pub content_as_parts: bool,
}

/// The runs of characters in `json` that could be numbers. Those in strings do no harm.
fn numbers(json: &str) -> impl Iterator<Item = &str> {
    let runs = json.split(|it: char| !it.is_ascii_alphanumeric() && !"+-.\\".contains(it));
    runs.filter(|run| run.parse::<f64>().is_ok())
}

/// How a conversation is rendered. The default asks the model for its next turn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Ends the prompt with the opening of the model's turn. On by default.
    pub add_generation_prompt: bool,
    /// Ends the prompt within the last message, so that the model continues it. This overrides
    /// [`Self::add_generation_prompt`].
    pub continue_final_message: bool,
    /// Turns reasoning on or off, for models such as Qwen3. `None` leaves it to the template.
    pub enable_thinking: Option<bool>,
    /// The JSON schemas of the tools that the model may call.
    pub tools: Vec<Value>,
    /// The documents to answer from, as objects such as `{"title": .., "text": ..}`.
    pub documents: Vec<Value>,
    /// Further variables for the template, such as Llama 3's `date_string`. Special-token text in
    /// them stays text, as it does in the messages.
    pub variables: Map<String, Value>,
    /// The time that `strftime_now` formats, in UTC. `None` reads the clock. Fix it to keep a
    /// prompt the same from one day to the next.
    pub now: Option<SystemTime>,
    /// The most tiles for a picture that has no budget of its own. This is for whoever prepares
    /// the pictures, and no template sees it.
    pub max_tiles: Option<usize>,
    /// The shape in which the template gets the messages.
    pub style: MessageStyle,
    /// Ends the rendering with [`Error::Cancelled`](crate::Error::Cancelled) once another thread sets it.
    pub cancel: Option<Arc<AtomicBool>>,
}

impl Default for ChatOptions {
    fn default() -> Self {
        Self {
            add_generation_prompt: true,
            enable_thinking: None,
            tools: Vec::new(),
            documents: Vec::new(),
            variables: Map::new(),
            now: None,
            continue_final_message: false,
            max_tiles: None,
            style: MessageStyle::default(),
            cancel: None,
        }
    }
}

impl ChatOptions {
    /// Sets [`Self::add_generation_prompt`].
    #[must_use]
    pub fn with_generation_prompt(mut self, add: bool) -> Self {
        self.add_generation_prompt = add;
        self
    }

    /// Sets [`Self::enable_thinking`].
    #[must_use]
    pub fn with_thinking(mut self, enable: bool) -> Self {
        self.enable_thinking = Some(enable);
        self
    }

    /// Sets [`Self::tools`].
    #[must_use]
    pub fn with_tools(mut self, tools: Vec<Value>) -> Self {
        self.tools = tools;
        self
    }

    /// Sets [`Self::now`].
    #[must_use]
    pub fn with_time(mut self, now: SystemTime) -> Self {
        self.now = Some(now);
        self
    }
}
