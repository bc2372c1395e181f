//! Recent responses, which clients name by id in place of sending them again.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use serde_json::{Value, json};

use crate::cli::serve::body::{MAX_PICTURES_BYTES, MAX_REQUEST_BYTES, bytes_outside_data_urls};
use crate::cli::serve::error::ApiError;
use crate::cli::serve::protocol::Owner;

const MAX_BYTES: usize = 16 << 20;
/// The same on a server whose conversations may hold photographs.
const MAX_BYTES_WITH_PICTURES: usize = 256 << 20;
/// About what an entry takes besides its text.
const ENTRY_BYTES: usize = 256;

/// An id with the `user` and `safety_identifier` that may use it. Clients change
/// `prompt_cache_key` within a conversation, so that is no part of it.
type Key = (Option<String>, Option<String>, String);

/// Maps a response's id to all of its conversation's items, and an item's id to that item. Each
/// is a JSON list, kept as text so that its memory is known.
pub(in crate::cli::serve) struct History {
    entries: HashMap<Rc<Key>, String>,
    oldest_first: VecDeque<Rc<Key>>,
    bytes: usize,
    max_bytes: usize,
}

impl History {
    pub fn new(holds_pictures: bool) -> Self {
        Self {
            entries: HashMap::new(),
            oldest_first: VecDeque::new(),
            bytes: 0,
            max_bytes: match holds_pictures {
                true => MAX_BYTES_WITH_PICTURES,
                false => MAX_BYTES,
            },
        }
    }

    /// The items of the response `previous`, then those of `input`, with references replaced.
    pub(super) fn resolve(
        &self,
        owner: &Owner,
        previous: Option<&str>,
        input: Value,
    ) -> Result<Vec<Value>, ApiError> {
        let input = match input {
            Value::String(_) => vec![json!({"role": "user", "content": input})],
            Value::Array(items) if items.iter().all(Value::is_object) => items,
            Value::Null => Vec::new(),
            _ => {
                return Err(ApiError::field(
                    "input",
                    "expected a text or a list of items",
                ));
            }
        };
        let mut recalled_bytes = 0;
        let mut recalled_text_bytes = 0;
        let mut recall = |field: &str, id: &str| -> Result<Vec<Value>, ApiError> {
            let text = self
                .entries
                .get(&key(owner, id))
                .ok_or_else(|| forgotten(field, id))?;
            recalled_bytes += text.len();
            recalled_text_bytes += bytes_outside_data_urls(text.as_bytes());
            if recalled_text_bytes > MAX_REQUEST_BYTES || recalled_bytes > MAX_PICTURES_BYTES {
                let problem = format!(
                    "it stands for over {} MiB of text, or {} MiB with pictures; \
                     shorten the conversation",
                    MAX_REQUEST_BYTES >> 20,
                    MAX_PICTURES_BYTES >> 20
                );
                return Err(ApiError::field(field, problem));
            }
            serde_json::from_str(text).map_err(|error| ApiError::field(field, error))
        };
        let mut items = match previous {
            Some(id) => recall("previous_response_id", id)?,
            None => Vec::new(),
        };
        for item in input {
            let is_bare = item["type"].is_null() && item["role"].is_null();
            match item["id"].as_str() {
                Some(id) if is_bare || item["type"] == "item_reference" => {
                    items.extend(recall("input", id)?)
                }
                _ => items.push(item),
            }
        }
        Ok(items)
    }

    fn insert(&mut self, key: Key, items: &[Value]) {
        let text = json!(items).to_string();
        let key = Rc::new(key);
        self.bytes += cost(&key, &text);
        self.entries.insert(key.clone(), text);
        self.oldest_first.push_back(key);
        while self.bytes > self.max_bytes
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.bytes -= cost(&oldest, &self.entries.remove(&oldest).unwrap_or_default());
        }
    }
}

/// A request whose response is to be remembered.
pub(super) struct Turn {
    history: Rc<RefCell<History>>,
    owner: Owner,
    items: Vec<Value>,
}

impl Turn {
    pub fn new(history: &Rc<RefCell<History>>, owner: &Owner, items: Vec<Value>) -> Self {
        Self {
            history: history.clone(),
            owner: owner.clone(),
            items,
        }
    }

    pub fn remember(mut self, response_id: &str, output: &[Value]) {
        let mut history = self.history.borrow_mut();
        self.items.extend_from_slice(output);
        history.insert(key(&self.owner, response_id), &self.items);
        for item in output {
            let id = item["id"].as_str().unwrap_or_default();
            history.insert(key(&self.owner, id), std::slice::from_ref(item));
        }
    }
}

fn key(owner: &Owner, id: &str) -> Key {
    (
        owner.user.clone(),
        owner.safety_identifier.clone(),
        id.into(),
    )
}

fn cost((user, identifier, _): &Key, text: &str) -> usize {
    let owner: usize = user.iter().chain(identifier).map(String::len).sum();
    ENTRY_BYTES + owner + text.len()
}

fn forgotten(field: &str, id: &str) -> ApiError {
    let problem = format!(
        "the server remembers nothing with the id `{id}` for this user, as it keeps only recent \
         responses and only while it runs; send the items themselves, with `store: false`"
    );
    let code = match field {
        "input" => "item_not_found",
        _ => "previous_response_not_found",
    };
    ApiError::field(field, problem).code(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_entries_go_and_references_cannot_multiply_a_request() {
        let mut history = History::new(false);
        let owner = Owner::default();
        let item = [json!("x".repeat(1 << 20))];
        for id in 0..20 {
            history.insert(key(&owner, &id.to_string()), &item);
        }
        assert!(history.bytes <= MAX_BYTES);
        let resolve = |input| history.resolve(&owner, None, input);
        assert_eq!(resolve(json!([{"id": "19"}])).unwrap(), item);
        assert!(
            resolve(json!([{"id": "0"}]))
                .unwrap_err()
                .message
                .contains("remembers nothing")
        );
        assert!(
            resolve(json!([{"id": "19"}, {"id": "19"}]))
                .unwrap_err()
                .message
                .contains("2 MiB")
        );
    }
}
