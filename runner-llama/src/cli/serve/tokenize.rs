//! `/tokenize` and `/detokenize`, in the forms of both vLLM and llama.cpp.

use serde_json::{Value, json};

use super::completion;
use super::error::ApiError;
use super::fields::Fields;
use super::layout::{Layout, Work};
use super::protocol::{Input, ModelInfo, Progress, Task};

pub(super) fn tokenize(mut fields: Fields, model: &ModelInfo) -> Result<Work, ApiError> {
    let inputs = ["messages", "prompt", "content"];
    let given: Vec<_> = inputs
        .into_iter()
        .filter(|it| !fields.get(it).is_null())
        .collect();
    fields.rename("add_special_tokens", "add_special");
    let task = match given[..] {
        ["messages"] => {
            // The template decides which special tokens a conversation has.
            fields.allow_only("add_special", false)?;
            Task::Encode(completion::messages(&mut fields)?)
        }
        [name] => text_task(&mut fields, name)?,
        _ => {
            return Err(ApiError::invalid(
                "give one of `messages`, `prompt` and `content`",
            ));
        }
    };
    let tokens = Tokens {
        context_len: model.context_len,
        with_pieces: fields.read("with_pieces")?.unwrap_or(false),
        with_strings: fields.read("return_token_strs")?.unwrap_or(false),
        result: None,
    };
    work(&fields, task, tokens)
}

fn text_task(fields: &mut Fields, name: &str) -> Result<Task, ApiError> {
    completion::refuse_template_fields(fields, "give `messages`")?;
    let text = fields.read(name)?.unwrap_or_default();
    // vLLM adds the BOS token to a `prompt` by default, and llama.cpp adds none to a `content`.
    if fields.read("add_special")?.unwrap_or(name == "prompt") {
        fields.allow_only("parse_special", true)?;
        return Ok(Task::Encode(Input::Text(text)));
    }
    let parse_special = fields.read("parse_special")?.unwrap_or(true);
    Ok(Task::Tokenize {
        text,
        parse_special,
    })
}

pub(super) fn detokenize(mut fields: Fields) -> Result<Work, ApiError> {
    let ids = fields.read("tokens")?;
    let ids = ids.ok_or_else(|| ApiError::field("tokens", "expected a list of token ids"))?;
    work(&fields, Task::Detokenize(ids), Tokens::default())
}

fn work(fields: &Fields, task: Task, tokens: Tokens) -> Result<Work, ApiError> {
    fields.check()?;
    Ok(Work {
        jobs: vec![fields.job(task)],
        layout: Box::new(tokens),
        is_streamed: false,
    })
}

#[derive(Default)]
struct Tokens {
    context_len: usize,
    with_pieces: bool,
    with_strings: bool,
    result: Option<Value>,
}

impl Layout for Tokens {
    fn add(&mut self, progress: Progress) -> String {
        self.result = match progress {
            Progress::Tokens(tokens) => Some(self.describe(&tokens)),
            Progress::Text(text) => Some(json!({"content": text, "prompt": text})),
            _ => None,
        };
        String::new()
    }

    fn whole(&mut self) -> Option<String> {
        self.result.as_ref().map(Value::to_string)
    }
}

impl Tokens {
    fn describe(&self, tokens: &[(u32, Vec<u8>)]) -> Value {
        let entry = |(id, bytes): &(u32, Vec<u8>)| match str::from_utf8(bytes) {
            _ if !self.with_pieces => json!(id),
            Ok(text) => json!({"id": id, "piece": text}),
            Err(_) => json!({"id": id, "piece": bytes}),
        };
        let mut result = json!({
            "tokens": tokens.iter().map(entry).collect::<Value>(),
            "count": tokens.len(),
            "max_model_len": self.context_len,
        });
        if self.with_strings {
            let strings = tokens
                .iter()
                .map(|(_, bytes)| String::from_utf8_lossy(bytes));
            result["token_strs"] = strings.collect();
        }
        result
    }
}
