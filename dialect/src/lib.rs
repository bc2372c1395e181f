//! Tool calls and reasoning as each language model writes them.
//!
//! [`Dialect::learn`] renders probe conversations through a model's chat template, and reads the
//! markers and the syntax of arguments off the results. That one description lets a [`Reply`] sort
//! a streamed answer, and gives [`Toolbox::grammar`] its rules. In the other direction,
//! [`Dialect::fit`] reshapes a conversation so that the template shows all of it.
//!
//! ```
//! use ptero_dialect::{Dialect, Phase, Reply, Tool, Toolbox};
//! use ptero_tokenizer::{ChatConfig, ChatTemplate};
//!
//! let template = ChatTemplate::new(ChatConfig::new(
//!     "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}\
//!      <run>{{ c.function.name }} {{ c.function.arguments | tojson }}</run>{% endfor %}\
//!      {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
//! ))?;
//! let dialect = Dialect::learn(&template, None, &[]);
//! let toolbox = Toolbox::new(&dialect, vec![Tool::new(&serde_json::json!({"name": "tide"}))?]);
//!
//! let mut reply = Reply::new(dialect.markers().clone(), Phase::Opening, &[], Some(&toolbox));
//! reply.push("One moment. <run>tide {\"port\": ");
//! reply.push("\"Cork\"}</run>");
//! let ending = reply.finish(true);
//! assert_eq!(reply.text, "One moment.");
//! assert_eq!(ending.calls[0].arguments_json, r#"{"port":"Cork"}"#);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod common;
mod cursor;
mod fit;
mod grammar;
mod layout;
mod learn;
mod literal;
mod markers;
mod parse;
mod pattern;
mod reply;
mod schema;
mod toolbox;

use std::fmt;

use ptero_tokenizer::MessageStyle;
use serde::{Deserialize, Serialize};

pub use fit::RESPONSE_SCHEMA;
pub use grammar::Engine;
use layout::{Form, Layout};
pub use markers::Markers;
pub use reply::{Ending, Phase, Reply};
pub use toolbox::{Call, Tool, Toolbox, Validate};

/// Why tools cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tool's definition is not that of a function with a name.
    #[error(
        r#"each tool must be {{"type": "function", "function": {{"name": …, "parameters": …}}}}"#
    )]
    NoFunction,
    /// The parameters of the tool with this name are not the schema of an object.
    #[error("the parameters of the tool `{0}` must be the JSON schema of an object")]
    Parameters(String),
    /// A call cannot be held to its tool's schema.
    #[error("in the tool `{tool}`, {cause}")]
    Unenforceable {
        /// The tool's name.
        tool: String,
        /// What cannot be enforced.
        cause: String,
    },
}

/// How one model writes tool calls and reasoning, and what its template expects of messages.
#[derive(Clone, Debug)]
pub struct Dialect {
    /// The form that the model is shown and held to.
    layout: Layout,
    /// Looser forms with the same markers, which are only read.
    variants: Vec<Form>,
    origin: Origin,
    markers: Markers,
    style: MessageStyle,
    /// Whether the template shows a call's name only as part of its id.
    names_in_ids: bool,
    /// Whether the template has a place for the role `tool`.
    knows_results: bool,
    knows_developer: bool,
}

/// Where the form of a model's calls comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The template renders calls in it.
    Template,
    /// The template renders no call, but it or the vocabulary has the markers of a known form.
    Markers,
    /// Nothing tells of a form, so the model is asked for the most common one.
    Default,
}

/// A [`Dialect`] as a person reads it. It displays as the form of calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// A call of the tool `NAME` with the argument `KEY`, on one line.
    pub call: String,
    /// How the form of calls is known.
    pub origin: Origin,
    /// The markers around reasoning, if the model has any.
    pub reasoning: Option<String>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = match self.origin {
            Origin::Template => "as the template writes it",
            Origin::Markers => "as the model's markers imply",
            Origin::Default => "by default, as the template shows none",
        };
        write!(f, "{} ({origin})", self.call)
    }
}

impl Dialect {
    /// What marks the parts of an answer other than its calls.
    pub fn markers(&self) -> &Markers {
        &self.markers
    }

    /// Names the forms, for a report.
    pub fn summary(&self) -> Summary {
        let mut call = String::new();
        let sink = &mut |text: &str, _| call.push_str(text);
        self.layout.write_example("NAME", sink);
        let reasoning = self.markers.reasoning.as_ref();
        Summary {
            call: call.split_whitespace().collect::<Vec<_>>().join(" "),
            origin: self.origin,
            reasoning: reasoning.map(|it| format!("{} … {}", it.open, it.close)),
        }
    }
}
