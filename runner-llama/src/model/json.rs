//! Settings and messages from JSON, under OpenAI's names. The server and every binding use these.

use ptero_tokenizer::Message;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Constraint, Generation, ToolChoice};
use crate::Error;

impl Generation {
    /// Sets the fields that `settings` names. A null leaves its setting as it is.
    ///
    /// An unknown name or a value out of range gives [`Error::Field`], and changes nothing.
    /// docs/generation.md lists the names.
    ///
    /// ```
    /// use ptero_runner_llama::Generation;
    ///
    /// let settings = serde_json::json!({"temperature": 0.5, "stop": ["\n"], "max_tokens": 20});
    /// let mut generation = Generation::default();
    /// generation.update(settings.as_object().unwrap())?;
    /// assert_eq!(generation.max_new_tokens, Some(20));
    /// # Ok::<(), ptero_runner_llama::Error>(())
    /// ```
    pub fn update(&mut self, settings: &Map<String, Value>) -> Result<(), Error> {
        const CONSTRAINTS: [&str; 3] = ["response_format", "json_schema", "regex"];
        let given = || settings.iter().filter(|(_, value)| !value.is_null());
        let mut constraints = given().filter(|(name, _)| CONSTRAINTS.contains(&name.as_str()));
        if let (Some((first, _)), Some((second, _))) = (constraints.next(), constraints.next()) {
            return Err(field(
                second,
                format!("it cannot be combined with `{first}`"),
            ));
        }
        self.check()?;
        let mut updated = self.clone();
        for (name, value) in given() {
            let set = updated.set(name, value);
            let checked = set.and_then(|()| updated.check().map_err(|it| it.to_string()));
            checked.map_err(|problem| field(name, problem))?;
        }
        if settings.get("logprobs").is_some_and(|it| it == false) {
            if settings.get("top_logprobs").and_then(Value::as_u64) > Some(0) {
                return Err(field("top_logprobs", "it needs `logprobs` to be true"));
            }
            updated.logprobs = None;
        }
        *self = updated;
        Ok(())
    }

    fn set(&mut self, name: &str, value: &Value) -> Result<(), String> {
        let sampling = &mut self.sampling;
        match name {
            "max_tokens" | "max_completion_tokens" | "max_new_tokens" => {
                self.max_new_tokens = Some(read(value)?);
            }
            "min_tokens" | "min_new_tokens" => self.min_new_tokens = read(value)?,
            "max_tiles" => self.max_tiles = Some(read(value)?),
            "temperature" => sampling.temperature = read(value)?,
            // Other servers take -1 for all tokens, and a top-p of 0 for the best alone.
            "top_k" if value == -1 => sampling.top_k = 0,
            "top_k" => sampling.top_k = read(value)?,
            "top_p" if value == 0.0 => sampling.top_p = f32::MIN_POSITIVE,
            "top_p" => sampling.top_p = read(value)?,
            "min_p" => sampling.min_p = read(value)?,
            "repetition_penalty" => sampling.repetition_penalty = read(value)?,
            "presence_penalty" => sampling.presence_penalty = read(value)?,
            "frequency_penalty" => sampling.frequency_penalty = read(value)?,
            "loop_penalty" => sampling.loop_penalty = read(value)?,
            "seed" if value.is_i64() => sampling.seed = value.as_i64().map(i64::cast_unsigned),
            "seed" => sampling.seed = Some(read(value)?),
            "logit_bias" => self.logit_bias = logit_bias(value)?,
            "logprobs" if value == false => {}
            "logprobs" if value == true => self.logprobs = self.logprobs.or(Some(0)),
            "top_logprobs" if value == 0 => {}
            "logprobs" | "top_logprobs" => self.logprobs = Some(read(value)?),
            "stop" if value.is_string() => self.stop_strings = vec![read(value)?],
            "stop" => self.stop_strings = read(value)?,
            "stop_token_ids" => self.stop_token_ids = read(value)?,
            "skip_special_tokens" => self.keep_special_tokens = !read::<bool>(value)?,
            "ignore_eos" => self.ignore_stop = read(value)?,
            "response_format" => self.constraint = response_format(value)?,
            "json_schema" => self.constraint = Some(Constraint::JsonSchema(value.clone())),
            "regex" => self.constraint = Some(Constraint::Regex(read(value)?)),
            "tools" => self.template.tools = read(value)?,
            "tool_choice" => self.tool_choice = ToolChoice::from_json(value)?,
            "parallel_tool_calls" => self.single_tool_call = !read::<bool>(value)?,
            "thinking" => self.template.enable_thinking = Some(read(value)?),
            "reasoning_effort" => self.reasoning_effort = Some(reasoning_effort(value)?),
            "continue_final_message" => self.template.continue_final_message = read(value)?,
            "cache_owner" => self.cache_owner = read(value)?,
            "chat_template_kwargs" => self.template.variables = read(value)?,
            _ => return Err("ptero has no such setting; leave it out".into()),
        }
        Ok(())
    }
}

pub(crate) fn field(name: impl Into<String>, problem: impl Into<String>) -> Error {
    Error::Field {
        name: name.into(),
        problem: problem.into(),
    }
}

pub(crate) fn read<'v, T: Deserialize<'v>>(value: &'v Value) -> Result<T, String> {
    T::deserialize(value).map_err(|error| error.to_string())
}

fn logit_bias(value: &Value) -> Result<Vec<(u32, f32)>, String> {
    let entry = |(id, bias): (&String, &Value)| {
        let id = id.parse().map_err(|_| format!("`{id}` is no token id"))?;
        // JSON has no infinite numbers.
        match bias.as_str() {
            Some("-inf") => Ok((id, f32::NEG_INFINITY)),
            _ => Ok((id, read(bias)?)),
        }
    };
    let entries = value
        .as_object()
        .ok_or("expected token ids with a number each")?;
    entries.iter().map(entry).collect()
}

fn reasoning_effort(value: &Value) -> Result<String, String> {
    const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
    let level = value.as_str().filter(|it| LEVELS.contains(it));
    let level = level.ok_or_else(|| format!("expected one of {}", LEVELS.join(", ")))?;
    Ok(level.into())
}

fn response_format(format: &Value) -> Result<Option<Constraint>, String> {
    match (format["type"].as_str(), format["json_schema"].get("schema")) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(match format.get("schema") {
            Some(schema) => Constraint::JsonSchema(schema.clone()),
            None => Constraint::JsonObject,
        })),
        (Some("json_schema"), Some(schema)) => Ok(Some(Constraint::JsonSchema(schema.clone()))),
        (Some("json_schema"), None) => Err("it lacks `json_schema.schema`".into()),
        _ => Err("its type must be `text`, `json_object` or `json_schema`".into()),
    }
}

/// Reads a list of messages in OpenAI's form, and gives them the form that chat templates expect.
///
/// Content may be null or a list of texts and pictures, the role `developer` means `system`, and the
/// arguments of a tool call may be JSON in a string. A picture is a `data:` URL. Sound is refused.
pub fn messages_from_json(messages: &Value) -> Result<Vec<Message>, Error> {
    let list = messages
        .as_array()
        .ok_or_else(|| field("messages", "expected a list"))?;
    let read = |(index, it)| message(it).map_err(|why| field(format!("messages[{index}]"), why));
    list.iter().enumerate().map(read).collect()
}

fn message(value: &Value) -> Result<Message, String> {
    let mut message = read::<Message>(value)?.with_parsed_arguments();
    match message.role.as_str() {
        "developer" => message.role = "system".into(),
        // The older interface's name for a result.
        "function" => message.role = "tool".into(),
        "system" | "user" | "tool" if value["content"].is_null() => {
            return Err("it has no `content`".into());
        }
        "system" | "user" | "tool" | "assistant" => {}
        _ => return Err("its role must be system, developer, user, assistant or tool".into()),
    }
    // Clients send back every field of an answer, and templates take an empty list for a call.
    let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    message.extra.retain(|_, value| !is_empty(value));
    if message.extra.contains_key("audio") {
        return Err("`audio` is not supported".into());
    }
    if let (true, Some(Value::String(refusal))) =
        (message.content.is_empty(), message.extra.get("refusal"))
    {
        message.content = refusal.clone();
    }
    if let Some(call) = message.extra.shift_remove("function_call") {
        message
            .extra
            .entry("tool_calls")
            .or_insert(vec![call].into());
    }
    if let Some(calls) = message.extra.shift_remove("tool_calls") {
        for call in calls.as_array().ok_or("its `tool_calls` must be a list")? {
            let function = call.get("function").or(call.get("custom")).unwrap_or(call);
            let name = function["name"]
                .as_str()
                .ok_or("a tool call lacks its name")?;
            let id = call["id"].as_str().unwrap_or_default();
            let arguments = function.get("input").unwrap_or(&function["arguments"]);
            message = message.with_tool_call(id, name, arguments.clone());
        }
    }
    Ok(message)
}
