//! Tools: which ones an answer may call. `ptero-dialect` knows how a model writes a call.

mod grammar;

use std::collections::HashSet;

use ptero_dialect::{Call, Dialect, Markers, Phase, Tool, Toolbox};
use serde::ser::{Error as _, SerializeStruct};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Generation, Model};
use crate::Error;
pub(super) use grammar::{Schemas, grammar};

/// A template that opens or closes the reasoning itself does so within its last few tokens.
const PROMPT_END_TOKENS: usize = 64;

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
    /// The model is shown every tool, so that the prompt stays cached, and may call only some.
    Allowed {
        /// The names of those that it may call.
        names: Vec<String>,
        /// Whether it must call one.
        required: bool,
    },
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

impl ToolChoice {
    /// Reads OpenAI's `tool_choice`.
    pub(super) fn from_json(choice: &Value) -> Result<Self, String> {
        let name = |tool: &Value| {
            let name = tool.get("function").unwrap_or(tool)["name"].as_str();
            name.map(String::from)
        };
        if let Some(choice) = choice.as_str() {
            return Ok(choice.into());
        }
        if choice["type"] != "allowed_tools" {
            let expected =
                "expected `auto`, `none`, `required`, `allowed_tools`, or a function with its name";
            return name(choice).map(Self::Named).ok_or(expected.into());
        }
        let allowed = choice.get("allowed_tools").unwrap_or(choice);
        let names = allowed["tools"]
            .as_array()
            .and_then(|it| it.iter().map(name).collect());
        Ok(Self::Allowed {
            names: names.ok_or("its `tools` must be a list of functions with their names")?,
            required: match allowed["mode"].as_str() {
                None | Some("auto") => false,
                Some("required") => true,
                _ => return Err("its `mode` must be `auto` or `required`".into()),
            },
        })
    }
}

/// A model's request to run a tool. It serializes with each number as the model wrote it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Tells this call from the conversation's others.
    pub id: String,
    /// The name of one of the tools that the model was given.
    pub name: String,
    /// A JSON object. An integer beyond 64 bits, or a number beyond a float's range, is the string
    /// of its digits here.
    pub arguments: Value,
    /// The same as JSON text, with each number exactly as the model wrote it.
    pub arguments_json: String,
}

impl ToolCall {
    pub(super) fn new(id: String, call: Call) -> Self {
        Self {
            id,
            name: call.name,
            arguments: call.arguments,
            arguments_json: call.arguments_json,
        }
    }
}

impl serde::Serialize for ToolCall {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let arguments: &RawValue =
            serde_json::from_str(&self.arguments_json).map_err(S::Error::custom)?;
        let mut call = serializer.serialize_struct("ToolCall", 3)?;
        call.serialize_field("id", &self.id)?;
        call.serialize_field("name", &self.name)?;
        call.serialize_field("arguments", arguments)?;
        call.end()
    }
}

impl Model {
    /// It is learned when it is first needed, as raw prompts never do.
    pub(super) fn dialect(&self) -> Result<&Dialect, Error> {
        let template = self.template.as_ref().ok_or(Error::NoChatTemplate)?;
        Ok((self.dialect)
            .get_or_init(|| Dialect::of_model(template, self.tokenizer.as_ref(), &self.stop_ids)))
    }

    /// The markers that count in the answer to `prompt`, and where that answer starts.
    pub(super) fn markers(
        &self,
        prompt: &[u32],
        generation: &Generation,
        has_tools: bool,
    ) -> (Markers, Phase) {
        let tokenizer = self.tokenizer.as_ref();
        let Some(tokenizer) = tokenizer.filter(|_| generation.separate_reasoning || has_tools)
        else {
            return (Markers::default(), Phase::Text);
        };
        let mut markers = match self.dialect() {
            Ok(dialect) => dialect.markers().clone(),
            Err(_) if tokenizer.token_to_id("<think>").is_some() => Markers::think(),
            Err(_) => Markers::default(),
        };
        if !generation.separate_reasoning {
            markers = markers.without_reasoning();
        }
        let continues = generation.template.continue_final_message;
        let start = match continues {
            true => prompt
                .iter()
                .rposition(|id| self.stop_ids.contains(id))
                .unwrap_or(0),
            false => prompt.len().saturating_sub(PROMPT_END_TOKENS),
        };
        let phase = markers.phase_after(&tokenizer.decode(&prompt[start..]), continues);
        (markers, phase)
    }

    /// Gives `None` if the answer can call nothing.
    pub(super) fn toolbox(&self, generation: &Generation) -> Result<Option<Toolbox>, Error> {
        let definitions = generation.template.tools.iter();
        let tools = definitions.map(Tool::new).collect::<Result<Vec<_>, _>>();
        let mut tools = tools.map_err(|error| Error::Setting(error.to_string()))?;
        let mut defined = HashSet::new();
        if let Some(tool) = tools.iter().find(|tool| !defined.insert(tool.name.clone())) {
            let name = &tool.name;
            return Err(Error::Setting(format!("two tools have the name `{name}`")));
        }
        let (chosen, forced) = match &generation.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto => (None, false),
            ToolChoice::Required => (None, true),
            ToolChoice::Named(name) => (Some(std::slice::from_ref(name)), true),
            ToolChoice::Allowed { names, required } => (Some(&names[..]), *required),
        };
        if let Some(chosen) = chosen {
            if let Some(name) = chosen.iter().find(|name| !defined.contains(*name)) {
                let problem = format!("the chosen tool `{name}` is not among those defined");
                return Err(Error::Setting(problem));
            }
            let chosen: HashSet<_> = chosen.iter().collect();
            tools.retain(|tool| chosen.contains(&tool.name));
        }
        match (tools.is_empty(), forced) {
            (true, true) => {
                let problem = "a tool call is required, and no tool is defined";
                return Err(Error::Setting(problem.into()));
            }
            (true, false) => return Ok(None),
            (false, _) => {}
        }
        let mut toolbox = Toolbox::new(self.dialect()?, tools);
        toolbox.forced = forced;
        toolbox.parallel = !forced && !generation.single_tool_call;
        toolbox.reads_bare_calls = generation.constraint.is_none();
        toolbox.validate = Some(grammar::validate);
        Ok(Some(toolbox))
    }
}

/// Whether calls need a grammar even if the text does not.
pub(super) fn holds_calls(toolbox: &Toolbox, generation: &Generation) -> bool {
    let is_narrowed = toolbox.tools().len() < generation.template.tools.len();
    toolbox.forced || is_narrowed || toolbox.tools().iter().any(|tool| tool.strict)
}
