//! The fields of a request's body. Each is taken by a route, noted as having no effect, or passed
//! on as a setting, which the library refuses by name if it does not know it.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::body;
use super::error::ApiError;
use super::protocol::{Job, Owner, Task};
use crate::Generation;

/// Well within the depth that `serde_json` reads, so that the worker can read the job around it.
const MAX_DEPTH: usize = 100;

pub(super) struct Fields {
    rest: Map<String, Value>,
    pub owner: Owner,
    /// What the answer tells the client about fields that had no effect.
    pub notes: Vec<String>,
}

impl Fields {
    /// Takes the fields that mean the same on every route. Only pictures may be over `limit` bytes.
    pub fn parse(body: &[u8], limit: usize) -> Result<Self, ApiError> {
        // Parsed JSON can take many times the memory of its text, but a string cannot.
        if body.len() > limit && body::bytes_outside_data_urls(body) > limit {
            return Err(body::too_much_text(limit));
        }
        let mut rest: Map<String, Value> = serde_json::from_slice(body)
            .map_err(|error| ApiError::invalid(format!("the body is no JSON object: {error}")))?;
        rest.retain(|_, value| !value.is_null());
        if rest.values().any(|value| depth(value) > MAX_DEPTH) {
            let problem = format!("the body is nested over {MAX_DEPTH} deep");
            return Err(ApiError::invalid(problem));
        }
        if body.len() > limit && rest.iter().map(text_bytes).sum::<usize>() > limit {
            return Err(body::too_much_text(limit));
        }
        let mut fields = Self {
            rest,
            owner: Owner::default(),
            notes: Vec::new(),
        };
        fields.owner = Owner {
            user: fields.read("user")?,
            safety_identifier: fields.read("safety_identifier")?,
            prompt_cache_key: fields.read("prompt_cache_key")?,
        };
        let tiers = [json!("auto"), json!("default")];
        fields.has_no_effect("service_tier", &tiers, "there is one tier");
        fields.has_no_effect(
            "prompt_cache_retention",
            &[json!("in_memory"), json!("in-memory")],
            "a prefix stays cached until its memory is needed",
        );
        Ok(fields)
    }

    /// Removes a field. A missing one is null.
    pub fn take(&mut self, name: &str) -> Value {
        self.rest.shift_remove(name).unwrap_or_default()
    }

    pub fn read<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        serde_json::from_value(self.take(name)).map_err(|error| ApiError::field(name, error))
    }

    pub fn get(&self, name: &str) -> &Value {
        self.rest.get(name).unwrap_or(&Value::Null)
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.rest.insert(name.into(), value.into());
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.rest.shift_remove(from) {
            self.set(to, value);
        }
    }

    /// Replaces the object `name` with its members, as `name.member`.
    pub fn flatten(&mut self, name: &str) -> Result<(), ApiError> {
        let members: Map<String, Value> = self.read(name)?.unwrap_or_default();
        for (member, value) in members.into_iter().filter(|(_, value)| !value.is_null()) {
            self.set(&format!("{name}.{member}"), value);
        }
        Ok(())
    }

    /// Accepts a field, and notes it unless it asks for what happens anyway.
    pub fn has_no_effect(&mut self, name: &str, defaults: &[Value], reason: &str) {
        let value = self.take(name);
        if !value.is_null() && !defaults.contains(&value) {
            self.notes
                .push(format!("`{name}` has no effect, as {reason}"));
        }
    }

    /// Refuses a field whose other values would ask for another kind of answer.
    pub fn allow_only(&mut self, name: &str, only: impl Into<Value>) -> Result<(), ApiError> {
        let only = only.into();
        match self.take(name) {
            value if value.is_null() || value == only => Ok(()),
            _ => Err(ApiError::field(name, format!("only {only} is supported"))),
        }
    }

    pub fn refuse(&self, name: &str, problem: &str) -> Result<(), ApiError> {
        match self.get(name) {
            Value::Null => Ok(()),
            _ => Err(ApiError::field(name, problem)),
        }
    }

    /// Takes `stream` and `stream_options`, and tells whether to stream and whether with usage.
    pub fn streaming(&mut self) -> Result<Streaming, ApiError> {
        self.flatten("stream_options")?;
        self.has_no_effect(
            "stream_options.include_obfuscation",
            &[json!(false)],
            "events are not padded",
        );
        Ok(Streaming {
            is_on: self.read("stream")?.unwrap_or(false),
            has_usage: self.read("stream_options.include_usage")?.unwrap_or(false),
        })
    }

    /// Checks the remaining fields as settings, so that a wrong request does not wait in the queue.
    pub fn check(&self) -> Result<Generation, ApiError> {
        let mut generation = Generation::default();
        generation.update(&self.rest)?;
        Ok(generation)
    }

    /// Takes all remaining fields.
    pub fn take_rest(&mut self) -> Map<String, Value> {
        std::mem::take(&mut self.rest)
    }

    pub fn job(&self, task: Task) -> Job {
        Job {
            task,
            settings: self.rest.clone(),
            owner: self.owner.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Streaming {
    pub is_on: bool,
    pub has_usage: bool,
}

/// The bytes of all strings in a field, but for those that stand where pictures do.
fn text_bytes((name, value): (&String, &Value)) -> usize {
    const PICTURE_FIELDS: [&str; 4] = ["url", "image_url", "image", "images"];
    match value {
        Value::String(_) if PICTURE_FIELDS.contains(&name.as_str()) => 0,
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|item| text_bytes((name, item))).sum(),
        Value::Object(members) => members.iter().map(text_bytes).sum(),
        _ => 0,
    }
}

fn depth(value: &Value) -> usize {
    let deepest = match value {
        Value::Array(items) => items.iter().map(depth).max(),
        Value::Object(fields) => fields.values().map(depth).max(),
        _ => None,
    };
    deepest.map_or(0, |depth| depth + 1)
}
