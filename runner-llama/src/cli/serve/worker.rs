//! The process that holds the model, and answers one job at a time.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use ptero_tokenizer::Tokenizer;
use serde_json::{Value, json};

use super::Serve;
use super::protocol::{self, Ending, Event, Input, Job, ModelInfo, Order, Piece, Progress};
use crate::cli::supervisor;
use crate::{Answer, Cancel, Error, LoadOptions, Logprobs, Model, Prompt, Stop, Token, ToolCall};

/// What OpenAI reports for a token that is too unlikely to tell.
const LOWEST_LOGPROB: f32 = -9999.0;

/// Ends with the server, whatever it is doing then.
pub(super) fn run(serve: &Serve, socket: &UnixStream) {
    // A failure means that the server is gone, which `take_orders` sees too.
    let send = |event| drop(protocol::send(socket, &event));
    let (queue, jobs) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || take_orders(socket, &queue));
        let options = LoadOptions {
            tokenizer: serve.tokenizer.clone(),
            ..LoadOptions::default()
        };
        let work = |model: &mut Model| {
            let tokenizer = model.tokenizer().ok_or(Error::NoTokenizer)?.clone();
            let file_name = || {
                serve
                    .file
                    .file_stem()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into()
            };
            send(Event::Loaded(ModelInfo {
                name: model
                    .manifest()
                    .map_or_else(file_name, |it| it.model.clone()),
                backend: model.backend().to_string(),
                context_len: model.context_len(),
            }));
            for (number, job, cancel) in &jobs {
                let answer = answer(model, &job, cancel, |token| {
                    send(Event::Job(
                        number,
                        Progress::Piece(piece(token, &tokenizer)),
                    ));
                    ControlFlow::Continue(())
                });
                send(Event::Job(
                    number,
                    match answer {
                        Ok(answer) => Progress::Done(ending(&answer)),
                        Err(error) => Progress::Failed(error.into()),
                    },
                ));
            }
            Ok(())
        };
        // Unwinding would wait for the other thread, and so for ever.
        let work =
            std::panic::AssertUnwindSafe(|| serve.backend.with_model(&serve.file, options, work));
        match std::panic::catch_unwind(work) {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => send(Event::CannotLoad(failure.to_string())),
            Err(_) => supervisor::end_now(1),
        }
    });
}

fn take_orders(socket: &UnixStream, queue: &mpsc::Sender<(u64, Job, Cancel)>) {
    let mut current = Cancel::default();
    let lines = BufReader::new(socket).split(b'\n').map_while(Result::ok);
    for order in lines.filter_map(|line| serde_json::from_slice(&line).ok()) {
        std::mem::take(&mut current).cancel();
        if let Order::Answer(number, job) = order {
            let _ = queue.send((number, job, current.clone()));
        }
    }
    supervisor::end_now(0)
}

fn answer(
    model: &mut Model,
    job: &Job,
    cancel: Cancel,
    on_token: impl FnMut(Token<'_>) -> ControlFlow<()>,
) -> Result<Answer, Error> {
    let mut generation = model.default_generation();
    generation.update(&job.settings)?;
    generation.cancel = cancel;
    generation.separate_reasoning = matches!(job.input, Input::Messages(_));
    let prompt = match &job.input {
        Input::Messages(messages) => Prompt::Messages(messages),
        Input::Text(text) => Prompt::Raw(text),
        Input::Ids(ids) => Prompt::Ids(ids),
    };
    model.generate(prompt, &generation, on_token)
}

fn piece(token: Token<'_>, tokenizer: &Tokenizer) -> Piece {
    let entry = |&(id, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(id).unwrap_or_default();
        let logprob = logprob.max(LOWEST_LOGPROB);
        json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
    };
    let with_top = |logprobs: &Logprobs| {
        let mut picked = entry(&(logprobs.id, logprobs.logprob));
        picked["top_logprobs"] = logprobs.top.iter().map(entry).collect();
        picked
    };
    Piece {
        text: token.text.into(),
        reasoning: token.reasoning.into(),
        logprobs: token.logprobs.map(with_top).into_iter().collect(),
    }
}

fn ending(answer: &Answer) -> Ending {
    let call = |call: &ToolCall| -> Value {
        let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
        json!({"id": call.id, "type": "function", "function": function})
    };
    let finish_reason = match answer.stop {
        Stop::MaxNewTokens | Stop::ContextFull => "length",
        _ if answer.tool_calls.is_empty() => "stop",
        _ => "tool_calls",
    };
    let (prompt, completion) = (answer.stats.prompt_tokens, answer.token_ids.len());
    Ending {
        finish_reason: finish_reason.into(),
        tool_calls: answer.tool_calls.iter().map(call).collect(),
        usage: json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": answer.stats.reused_tokens},
        }),
    }
}
