//! Tools: which ones a model may call, and how its family writes a call.

mod parse;
pub(super) mod prompt;

use ptero_tokenizer::ChatTemplate;
use serde_json::{Value, json};

use super::Generation;
use crate::Error;

/// Whether an answer must call one of the tools in [`ChatOptions::tools`](crate::ChatOptions).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is not shown the tools.
    None,
    /// The answer is one call of any tool, held to that tool's schema.
    Required,
    /// The answer is one call of the tool with this name, held to its schema.
    Named(String),
}

/// Reads `auto`, `none`, `required`, or else a tool's name.
impl From<&str> for ToolChoice {
    fn from(choice: &str) -> Self {
        match choice {
            "auto" => Self::Auto,
            "none" => Self::None,
            "required" => Self::Required,
            name => Self::Named(name.into()),
        }
    }
}

/// A model's request to run a tool.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// Tells this call from the conversation's others.
    pub id: String,
    /// The name of one of the tools that the model was given.
    pub name: String,
    /// A JSON object.
    pub arguments: Value,
}

/// How a family of models writes its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`: Hermes, Qwen, SmolLM3 and Granite 4.
    Hermes,
    /// `<|tool_call|>[{"name": …, "arguments": …}]`.
    Granite3,
    /// `{"name": …, "parameters": …}` as the whole answer, or after `<|python_tag|>`.
    Llama3,
}

impl CallFormat {
    pub const HERMES_END: &str = "</tool_call>";

    /// The format that a template teaches. One that teaches none is given Hermes's.
    pub fn of(template: &ChatTemplate) -> Self {
        let config = template.config();
        let has = |text| (config.tool_template.as_ref().unwrap_or(&config.template)).contains(text);
        if has(Self::Granite3.marker()) {
            Self::Granite3
        } else if has("<|start_header_id|>") && has("ipython") && !has(Self::Hermes.marker()) {
            Self::Llama3
        } else {
            Self::Hermes
        }
    }

    /// What announces a call.
    pub fn marker(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Granite3 => "<|tool_call|>",
            Self::Llama3 => "<|python_tag|>",
        }
    }

    pub fn arguments_key(self) -> &'static str {
        match self {
            Self::Llama3 => "parameters",
            Self::Hermes | Self::Granite3 => "arguments",
        }
    }
}

/// One tool's definition.
#[derive(Debug)]
pub(super) struct Tool {
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    /// Whether even a call that was not forced is held to the schema.
    pub strict: bool,
}

impl Tool {
    /// Reads OpenAI's form, or the bare function that `transformers` also takes.
    fn new(definition: &Value) -> Result<Self, Error> {
        let function = definition.get("function").unwrap_or(definition);
        let kind = definition.get("type").filter(|kind| *kind != "function");
        let name = function["name"].as_str().filter(|name| !name.is_empty());
        let (Some(name), None) = (name, kind) else {
            return Err(Error::Setting(
                r#"each tool must be {"type": "function", "function": {"name": …, "parameters": …}}"#
                    .into(),
            ));
        };
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}}),
            schema @ Value::Object(_) if schema.get("type").is_none_or(|it| it == "object") => {
                schema.clone()
            }
            _ => {
                return Err(Error::Setting(format!(
                    "the parameters of the tool `{name}` must be the JSON schema of an object"
                )));
            }
        };
        parameters["type"] = "object".into();
        Ok(Self {
            name: name.into(),
            parameters,
            strict: function["strict"] == true,
        })
    }
}

/// The tools that one answer may call.
#[derive(Debug)]
pub(super) struct Toolbox {
    pub format: CallFormat,
    pub tools: Vec<Tool>,
    /// Whether the answer must be a call.
    pub forced: bool,
    /// Whether it may hold several calls.
    pub parallel: bool,
}

impl Toolbox {
    /// Gives `None` if the answer can call nothing.
    pub fn new(
        generation: &Generation,
        template: Option<&ChatTemplate>,
    ) -> Result<Option<Self>, Error> {
        let definitions = generation.template.tools.iter();
        let mut tools = definitions.map(Tool::new).collect::<Result<Vec<_>, _>>()?;
        let mut names = std::collections::HashSet::new();
        if let Some(tool) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            let name = &tool.name;
            return Err(Error::Setting(format!("two tools have the name `{name}`")));
        }
        let forced = match &generation.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if tools.is_empty() => return Ok(None),
            ToolChoice::Auto => false,
            ToolChoice::Required if tools.is_empty() => {
                let problem = "a tool call is required, and no tool is defined";
                return Err(Error::Setting(problem.into()));
            }
            ToolChoice::Required => true,
            ToolChoice::Named(name) => {
                tools.retain(|tool| tool.name == *name);
                if tools.is_empty() {
                    let problem = format!("the chosen tool `{name}` is not among those defined");
                    return Err(Error::Setting(problem));
                }
                true
            }
        };
        Ok(Some(Self {
            format: CallFormat::of(template.ok_or(Error::NoChatTemplate)?),
            tools,
            forced,
            parallel: !forced && !generation.single_tool_call,
        }))
    }
}
