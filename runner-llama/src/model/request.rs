//! A request in JSON, as every interface takes it.

use std::ops::ControlFlow;

use ptero_problem::{Text, option, text};
use ptero_tokenizer::{Attachment, ChatTemplate, Message};
use serde_json::{Map, Value};

use super::json::{field, read};
use super::{Answer, Chat, Constraint, Generation, Model, Prompt, Token, messages_from_json};
use crate::{Error, Picture, Sampling};

/// What to answer, and how.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use ptero_runner_llama::{Model, Request};
///
/// let mut model = Model::open("model.cpu.pte")?;
/// let request = Request::parse(&model, r#"{"prompt": "Name a planet.", "max_tokens": 20}"#)?;
/// let answer = request.answer(&mut model, |_| ControlFlow::Continue(()))?;
/// # Ok::<(), ptero_runner_llama::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Request {
    input: Input,
    /// The model's defaults, with the request's settings over them.
    pub generation: Generation,
}

#[derive(Clone, Debug)]
enum Input {
    User(String),
    Messages(Vec<Message>),
    Raw(String),
    Ids(Vec<u32>),
}

impl Request {
    /// Like [`Self::from_json`], for the text of a JSON object.
    pub fn parse(model: &Model, json: &str) -> Result<Self, Error> {
        let not_json = |error| field("request", format!("it is no JSON object: {error}"));
        Self::from_json(model, serde_json::from_str(json).map_err(not_json)?)
    }

    /// Reads the input and the settings. The input is `messages` in OpenAI's form, a user's
    /// `prompt`, or both; or else a `raw_prompt` or `prompt_ids`, which get no chat template.
    /// `images` are `data:` URLs, which go where [`Self::add_pictures`] puts them.
    pub fn from_json(model: &Model, mut fields: Map<String, Value>) -> Result<Self, Error> {
        let prompt = take(&mut fields, "prompt")?;
        let messages: Option<Value> = take(&mut fields, "messages")?;
        let raw = take(&mut fields, "raw_prompt")?;
        let ids = take(&mut fields, "prompt_ids")?;
        let images: Option<Vec<String>> = take(&mut fields, "images")?;
        let input = match (prompt, messages, raw, ids) {
            (Some(text), None, None, None) => Input::User(text),
            (text, messages, None, None) => {
                let messages = messages.as_ref().map(messages_from_json).transpose()?;
                let mut messages = messages.unwrap_or_default();
                messages.extend(text.map(Message::user));
                Input::Messages(messages)
            }
            (None, None, Some(text), None) => Input::Raw(text),
            (None, None, None, Some(ids)) => Input::Ids(ids),
            (.., None) => return Err(field("raw_prompt", ALONE)),
            (.., Some(_)) => return Err(field("prompt_ids", ALONE)),
        };
        let generation = match input {
            Input::User(_) | Input::Messages(_) => model.generation(&fields)?,
            Input::Raw(_) | Input::Ids(_) => model.raw_generation(&fields)?,
        };
        let mut request = Self { input, generation };
        let mut pictures = Vec::new();
        for (index, url) in images.iter().flatten().enumerate() {
            let in_field = |why: String| field(format!("images[{index}]"), why);
            let file = Attachment::from_url(url).map_err(|it| in_field(it.to_string()))?;
            pictures.push(Picture::from_bytes(file.bytes).map_err(|it| in_field(it.to_string()))?);
        }
        request.add_pictures(pictures)?;
        Ok(request)
    }

    /// Puts each picture in the next part `{"type": "image"}` of the messages. If there are no such
    /// parts, they go before the text of the last message, or make a user's message by themselves.
    pub fn add_pictures(&mut self, pictures: Vec<Picture>) -> Result<(), Error> {
        if pictures.is_empty() {
            return Ok(());
        }
        let no_template = || field("images", "a raw prompt or token ids cannot hold pictures");
        let mut messages = self.messages().ok_or_else(no_template)?;
        place_pictures(&mut messages, pictures)?;
        self.input = Input::Messages(messages);
        Ok(())
    }

    /// Whether it has a prompt or a message, and not only settings.
    pub fn has_input(&self) -> bool {
        !matches!(&self.input, Input::Messages(messages) if messages.is_empty())
    }

    /// Answers it, apart from any conversation.
    pub fn answer(
        &self,
        model: &mut Model,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        model.generate(self.prompt(), &self.generation, on_token)
    }

    /// Adds its messages to `chat`, and answers. After an error, and for a raw prompt, the
    /// conversation is as it was.
    pub fn reply(
        &self,
        model: &mut Model,
        chat: &mut Chat,
        on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
    ) -> Result<Answer, Error> {
        match self.messages() {
            Some(messages) => chat.send_all(model, messages, &self.generation, on_token),
            None => self.answer(model, on_token),
        }
    }

    /// How many tokens of the context its prompt takes, as part of `chat` if one is given.
    pub fn count_tokens(&self, model: &Model, chat: Option<&Chat>) -> Result<usize, Error> {
        let Some((chat, messages)) = chat.zip(self.messages()) else {
            return model.count_tokens(self.prompt(), &self.generation);
        };
        let mut longer = chat.clone();
        for message in messages {
            longer.push(message);
        }
        longer.count_tokens(model, &self.generation)
    }

    fn prompt(&self) -> Prompt<'_> {
        match &self.input {
            Input::User(text) => Prompt::User(text),
            Input::Messages(messages) => Prompt::Messages(messages),
            Input::Raw(text) => Prompt::Raw(text),
            Input::Ids(ids) => Prompt::Ids(ids),
        }
    }

    /// What it adds to a conversation, unless it is apart from any.
    fn messages(&self) -> Option<Vec<Message>> {
        match &self.input {
            Input::User(text) => Some(vec![Message::user(text)]),
            Input::Messages(messages) => Some(messages.clone()),
            Input::Raw(_) | Input::Ids(_) => None,
        }
    }
}

/// As [`Request::add_pictures`] describes.
pub(crate) fn place_pictures(
    messages: &mut Vec<Message>,
    pictures: Vec<Picture>,
) -> Result<(), Error> {
    let attachments = messages.iter_mut().flat_map(Message::pictures_mut);
    let places: Vec<_> = attachments.filter(|it| it.bytes.is_empty()).collect();
    if places.len() == pictures.len() {
        for (place, picture) in places.into_iter().zip(pictures) {
            place.bytes = picture.into();
        }
    } else if places.is_empty() {
        let question = messages.pop_if(|last| last.role == "user");
        let question = question.unwrap_or_else(|| Message::user(""));
        messages.push(pictures.into_iter().fold(question, Message::with_picture));
    } else {
        return Err(Error::Setting(format!(
            "the messages have {} places for a picture, and {} were given; give one for each",
            places.len(),
            pictures.len()
        )));
    }
    Ok(())
}

const ALONE: &str = "it cannot be combined with messages or another prompt";

fn take<T: serde::de::DeserializeOwned>(
    fields: &mut Map<String, Value>,
    name: &str,
) -> Result<Option<T>, Error> {
    let value = fields.shift_remove(name).unwrap_or_default();
    read(&value).map_err(|why| field(name, why))
}

impl Model {
    /// The settings that the model's makers state, with reasoning kept apart from the text. As in
    /// `transformers`, a model that states no sampling is greedy.
    pub fn default_generation(&self) -> Generation {
        let manifest = self.manifest.as_ref();
        let stated = manifest.and_then(|it| it.generation_config.as_ref());
        Generation {
            separate_reasoning: true,
            ..stated.map(|it| it.generation()).unwrap_or_default()
        }
    }

    /// [`Self::default_generation`] with `settings` over it, for a conversation. It has a note for
    /// each setting that can have no effect.
    ///
    /// The names are those of [`Generation::update`], and `model_sampling`: if that is false, the
    /// sampling starts from greedy and not from the model's own.
    pub fn generation(&self, settings: &Map<String, Value>) -> Result<Generation, Error> {
        self.generation_for(self.template.as_ref(), settings)
    }

    /// The same for a prompt that gets no chat template. Reasoning stays in the text.
    pub fn raw_generation(&self, settings: &Map<String, Value>) -> Result<Generation, Error> {
        let mut generation = self.generation_for(None, settings)?;
        generation.separate_reasoning = false;
        Ok(generation)
    }

    fn generation_for(
        &self,
        template: Option<&ChatTemplate>,
        settings: &Map<String, Value>,
    ) -> Result<Generation, Error> {
        let mut settings = settings.clone();
        let mut generation = self.default_generation();
        if take(&mut settings, "model_sampling")? == Some(false) {
            generation.sampling = Sampling::default();
        }
        generation.update(&settings)?;
        generation.notes = unused(&generation, template, &settings);
        if generation.max_tiles.is_some() && (template.is_none() || !self.takes_pictures()) {
            let note = text![option("max_tiles"), " has no effect without pictures"];
            generation.notes.push(note);
        }
        Ok(generation)
    }
}

/// A note for each of the caller's `settings` that cannot change the answer.
fn unused(
    generation: &Generation,
    template: Option<&ChatTemplate>,
    settings: &Map<String, Value>,
) -> Vec<Text> {
    let is_given = |name: &str| settings.get(name).is_some_and(|it| !it.is_null());
    let reads = |variable: &str| {
        let config = template.map(ChatTemplate::config);
        let tool_template = config.and_then(|it| it.tool_template.as_ref());
        let mut texts = config
            .map(|it| &it.template)
            .into_iter()
            .chain(tool_template);
        texts.any(|text| text.contains(variable))
    };
    let mut notes = Vec::new();
    let mut note = |name: &str, why: Text| {
        if is_given(name) {
            notes.push(text![option(name), " has no effect", why]);
        }
    };
    if generation.sampling.temperature == 0.0 {
        for name in ["top_k", "top_p", "min_p", "seed"] {
            note(
                name,
                text![" unless ", option("temperature"), " is above 0"],
            );
        }
    }
    if generation
        .constraint
        .as_ref()
        .is_some_and(Constraint::is_json)
    {
        note("stop", text![", as JSON is never cut at a stop string"]);
    }
    if generation.constraint.is_some() {
        for name in ["ignore_eos", "min_tokens", "min_new_tokens"] {
            note(name, text![" with a schema or a regular expression"]);
        }
    }
    if template.is_none() {
        note("continue_final_message", text![" without a chat template"]);
    }
    let unread = || text![", as no chat template with that switch is in use"];
    if !reads("enable_thinking") {
        note("thinking", unread());
    }
    if !reads("reasoning_effort") {
        match reads("enable_thinking") && !is_given("thinking") {
            true if generation.chat_options().enable_thinking == Some(false) => {}
            true => note(
                "reasoning_effort",
                text![" but to turn reasoning on, as this model has no levels of it"],
            ),
            false => note("reasoning_effort", unread()),
        }
    }
    if let Some(name) = generation.template.variables.keys().find(|it| !reads(it)) {
        let why = text![" on `{name:.60}`, which no chat template in use reads"];
        note("chat_template_kwargs", why);
    }
    notes
}
