//! The tools that one answer may call.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use crate::cursor::Cursor;
use crate::layout::{Form, Layout, Syntax};
use crate::literal::{Literal, Notation};
use crate::pattern::{is_word, leading_tag};
use crate::{Dialect, Error, Markers, common};

/// One tool's definition.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tool {
    /// What the model calls it by.
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    /// Whether no call may break the schema.
    pub strict: bool,
}

impl Tool {
    /// Reads OpenAI's form, or the bare function that `transformers` also takes.
    pub fn new(definition: &Value) -> Result<Self, Error> {
        let function = definition.get("function").unwrap_or(definition);
        let kind = definition.get("type").filter(|kind| *kind != "function");
        let name = function["name"].as_str().filter(|name| !name.is_empty());
        let (Some(name), None) = (name, kind) else {
            return Err(Error::NoFunction);
        };
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}}),
            schema @ Value::Object(_) if schema.get("type").is_none_or(|it| it == "object") => {
                schema.clone()
            }
            _ => return Err(Error::Parameters(name.into())),
        };
        parameters["type"] = "object".into();
        Ok(Self {
            name: name.into(),
            parameters,
            strict: function["strict"] == true,
        })
    }
}

/// A call that a model wrote.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// The name of one of the tools.
    pub name: String,
    /// An object. An integer beyond 64 bits, or a number beyond a float's range, is a string here.
    pub arguments: Value,
    /// The same as JSON text, with each number exactly as the model wrote it.
    pub arguments_json: String,
}

impl Call {
    pub(crate) fn new(tool: &Tool, arguments: Vec<(String, Literal)>) -> Self {
        let arguments = Literal::Map(arguments);
        Self {
            name: tool.name.clone(),
            arguments: arguments.to_value(),
            arguments_json: arguments.to_json(),
        }
    }
}

/// Checks JSON text against a schema, and says what is wrong with it.
pub type Validate = fn(schema: &Value, json: &str) -> Result<(), String>;

/// The tools that one answer may call, and the forms in which it may call them.
#[derive(Debug)]
pub struct Toolbox {
    /// Whether the answer must be a call.
    pub forced: bool,
    /// Whether it may hold several calls.
    pub parallel: bool,
    /// Whether an answer that is nothing but calls counts as such without the model's markers. Turn
    /// it off when the text may be JSON of any shape.
    pub reads_bare_calls: bool,
    /// Checks calls of strict tools, as a model can write one where no grammar holds it.
    pub validate: Option<Validate>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) layout: Layout,
    pub(crate) markers: Markers,
    /// The model's own forms come first.
    pub(crate) forms: Vec<Form>,
    /// What announces a call in the midst of text.
    pub(crate) triggers: Vec<String>,
    /// All the fixed text of the forms.
    pub(crate) markup: String,
    by_name: HashMap<String, usize>,
    name_lens: BTreeSet<usize>,
}

impl Toolbox {
    /// An answer that may be text, or any number of calls of `tools`.
    pub fn new(dialect: &Dialect, tools: Vec<Tool>) -> Self {
        let own = [Form::Exact(dialect.layout.clone())].into_iter();
        let forms = own.chain(dialect.variants.clone()).chain(common::forms());
        let mut toolbox = Self::with_forms(dialect.layout.clone(), forms.collect(), tools);
        toolbox.markers = dialect.markers.clone();
        toolbox
    }

    pub(crate) fn with_forms(layout: Layout, forms: Vec<Form>, tools: Vec<Tool>) -> Self {
        let mut triggers = BTreeSet::new();
        let mut markup = String::new();
        for form in &forms {
            match form {
                Form::Loose { open, close } => {
                    triggers.extend(leading_tag(open).map(String::from));
                    markup.extend([open.as_str(), close.as_str()]);
                }
                Form::Exact(layout) => {
                    if layout.follows_text || layout.tag().is_some() {
                        triggers.extend(tools.iter().map(|tool| layout.trigger(&tool.name)));
                    }
                    markup.extend(fixed_texts(layout));
                }
            }
        }
        let names = tools.iter().map(|tool| tool.name.clone());
        Self {
            forced: false,
            parallel: true,
            reads_bare_calls: true,
            validate: None,
            layout,
            markers: Markers::default(),
            forms,
            triggers: triggers.into_iter().filter(|it| !it.is_empty()).collect(),
            markup,
            by_name: names.zip(0..).collect(),
            name_lens: tools.iter().map(|tool| tool.name.len()).collect(),
            tools,
        }
    }

    /// The tools.
    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Tool> {
        Some(&self.tools[*self.by_name.get(name)?])
    }

    /// Reads the longest name of a tool that comes next as a whole word.
    pub(crate) fn read_name(&self, cursor: &mut Cursor) -> Option<&Tool> {
        cursor.skip_blank();
        let rest = cursor.rest();
        if self.name_lens.last().is_some_and(|&most| rest.len() < most) {
            cursor.ran_out |= self.tools.iter().any(|it| it.name.starts_with(rest));
        }
        let tool = self.name_lens.iter().rev().find_map(|&len| {
            let (name, after) = rest.split_at_checked(len)?;
            self.named(name).filter(|_| !after.starts_with(is_word))
        })?;
        cursor.advance(tool.name.len());
        Some(tool)
    }
}

fn fixed_texts(layout: &Layout) -> Vec<&str> {
    let mut texts = vec![&*layout.first, &*layout.end];
    texts.extend(layout.next.as_deref());
    if let Notation::Token(quote) = &layout.notation {
        texts.push(quote);
    }
    if let Syntax::Fields(it) = &layout.syntax {
        texts.extend([
            &*it.before_key,
            &it.after_key,
            &it.after_value,
            &it.separator,
        ]);
        texts.extend(it.typed.iter().map(|(_, text)| text.as_str()));
    }
    texts
}
