//! Builds a response's output items, and the events that tell of them.

use serde_json::{Value, json};

use super::history::Turn;
use crate::cli::serve::error::ApiError;
use crate::cli::serve::layout::{Layout, new_id};
use crate::cli::serve::protocol::{Call, Ending, Piece, Progress};

pub(super) struct Output {
    response: Value,
    notes: Vec<String>,
    turn: Option<Turn>,
    finished: Vec<Value>,
    open: Option<TextItem>,
    /// Those of tokens that have given no text yet.
    unsent_logprobs: Vec<Value>,
    unsent_events: String,
    sequence_number: usize,
}

/// A message or some reasoning. Either has one part.
struct TextItem {
    kind: Kind,
    id: String,
    text: String,
    logprobs: Vec<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Message,
    Reasoning,
}

impl Kind {
    fn part_type(self) -> &'static str {
        match self {
            Self::Message => "output_text",
            Self::Reasoning => "reasoning_text",
        }
    }
}

impl TextItem {
    fn part(&self) -> Value {
        let mut part = json!({"type": self.kind.part_type(), "text": self.text});
        if self.kind == Kind::Message {
            part["annotations"] = json!([]);
            part["logprobs"] = self.logprobs.as_slice().into();
        }
        part
    }

    fn item(&self, status: &str, content: &[Value]) -> Value {
        let mut item = match self.kind {
            Kind::Message => json!({"type": "message", "role": "assistant"}),
            Kind::Reasoning => json!({"type": "reasoning", "summary": []}),
        };
        item["id"] = self.id.as_str().into();
        item["status"] = status.into();
        item["content"] = content.into();
        item
    }
}

impl Layout for Output {
    fn add(&mut self, progress: Progress) -> String {
        if self.sequence_number == 0 {
            self.emit_response("response.created");
            self.emit_response("response.in_progress");
        }
        match progress {
            Progress::Piece(piece) => self.add_piece(piece),
            Progress::Done(ending) => self.finish(ending),
            Progress::Failed(error) => self.fail(&super::explain(error)),
            _ => {}
        }
        std::mem::take(&mut self.unsent_events)
    }

    fn whole(&mut self) -> Option<String> {
        (self.response["status"] != "in_progress").then(|| self.response.to_string())
    }

    fn explain(&self, error: ApiError) -> ApiError {
        super::explain(error)
    }
}

impl Output {
    pub fn new(response: Value, notes: Vec<String>, turn: Option<Turn>) -> Self {
        Self {
            response,
            notes,
            turn,
            finished: Vec::new(),
            open: None,
            unsent_logprobs: Vec::new(),
            unsent_events: String::new(),
            sequence_number: 0,
        }
    }

    fn add_piece(&mut self, piece: Piece) {
        self.unsent_logprobs.extend(piece.logprobs);
        for (kind, delta) in [
            (Kind::Reasoning, piece.reasoning),
            (Kind::Message, piece.text),
        ] {
            if delta.is_empty() {
                continue;
            }
            let mut item = self.take_or_open(kind);
            let logprobs = std::mem::take(&mut self.unsent_logprobs);
            let name = format!("response.{}.delta", kind.part_type());
            self.emit_part(&name, &item, json!({"delta": delta, "logprobs": logprobs}));
            item.text += &delta;
            item.logprobs.extend(logprobs);
            self.open = Some(item);
        }
    }

    fn take_or_open(&mut self, kind: Kind) -> TextItem {
        if let Some(item) = self.open.take_if(|item| item.kind == kind) {
            return item;
        }
        self.close("completed");
        let item = TextItem {
            kind,
            id: new_id(if kind == Kind::Message { "msg_" } else { "rs_" }),
            text: String::new(),
            logprobs: Vec::new(),
        };
        self.emit_item("response.output_item.added", &item.item("in_progress", &[]));
        self.emit_part(
            "response.content_part.added",
            &item,
            json!({"part": item.part()}),
        );
        item
    }

    fn close(&mut self, status: &str) {
        let Some(item) = self.open.take() else {
            return;
        };
        let name = format!("response.{}.done", item.kind.part_type());
        self.emit_part(
            &name,
            &item,
            json!({"text": item.text, "logprobs": item.logprobs}),
        );
        self.emit_part(
            "response.content_part.done",
            &item,
            json!({"part": item.part()}),
        );
        self.finish_item(item.item(status, &[item.part()]));
    }

    fn add_call(&mut self, call: &Call) {
        let id = new_id("fc_");
        let mut item = json!({
            "type": "function_call",
            "id": id,
            "call_id": call.id,
            "name": call.name,
            "arguments": "",
            "status": "in_progress",
        });
        let index = self.finished.len();
        self.emit_item("response.output_item.added", &item);
        self.emit(
            "response.function_call_arguments.delta",
            json!({"item_id": id, "output_index": index, "delta": call.arguments}),
        );
        self.emit(
            "response.function_call_arguments.done",
            json!({"item_id": id, "output_index": index, "name": call.name, "arguments": call.arguments}),
        );
        item["arguments"] = call.arguments.as_str().into();
        item["status"] = "completed".into();
        self.finish_item(item);
    }

    fn finish_item(&mut self, item: Value) {
        self.emit_item("response.output_item.done", &item);
        self.finished.push(item);
    }

    fn finish(&mut self, ending: Ending) {
        let status = if ending.is_cut {
            "incomplete"
        } else {
            "completed"
        };
        if self.open.is_none() && ending.calls.is_empty() {
            self.open = Some(self.take_or_open(Kind::Message));
        }
        self.close(status);
        ending.calls.iter().for_each(|call| self.add_call(call));
        if let Some(turn) = self.turn.take() {
            turn.remember(
                self.response["id"].as_str().unwrap_or_default(),
                &self.finished,
            );
        }
        let usage = ending.usage;
        self.response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.answer,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.answer,
        });
        if ending.is_cut {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        self.notes.extend(ending.notes);
        self.end(status);
    }

    fn fail(&mut self, error: &ApiError) {
        let fields = json!({"code": error.code, "message": error.message, "param": error.param});
        self.emit("error", fields);
        self.response["error"] = json!({"code": "server_error", "message": error.message});
        self.end("failed");
    }

    fn end(&mut self, status: &str) {
        self.response["status"] = status.into();
        self.response["output"] = self.finished.as_slice().into();
        if !self.notes.is_empty() {
            self.response["notes"] = self.notes.as_slice().into();
        }
        self.emit_response(&format!("response.{status}"));
    }

    fn emit_response(&mut self, name: &str) {
        self.emit(name, json!({"response": self.response}));
    }

    fn emit_item(&mut self, name: &str, item: &Value) {
        self.emit(
            name,
            json!({"output_index": self.finished.len(), "item": item}),
        );
    }

    fn emit_part(&mut self, name: &str, item: &TextItem, mut event: Value) {
        event["item_id"] = item.id.as_str().into();
        event["output_index"] = self.finished.len().into();
        event["content_index"] = 0.into();
        self.emit(name, event);
    }

    fn emit(&mut self, name: &str, mut event: Value) {
        event["type"] = name.into();
        event["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        self.unsent_events += &format!("event: {name}\ndata: {event}\n\n");
    }
}
