//! The process that holds a model, and answers one job at a time.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ptero_backend_qnn::recovery;
use ptero_tokenizer::{SpecialTokens, Tokenizer};
use serde_json::json;

use super::Serve;
use super::error::ApiError;
use super::protocol::{
    self, Call, Ending, Event, Input, Job, ModelInfo, Order, Piece, Progress, Task, Usage,
};
use crate::cli::{Failure, console, supervisor};
use crate::{
    Answer, Cancel, Embedder, EncoderTask, Error, Generation, LoadOptions, Logprobs, Model, Prompt,
    Token, ToolCall, ToolChoice, embedder,
};

/// What OpenAI reports for a token that is too unlikely to tell.
const LOWEST_LOGPROB: f32 = -9999.0;

/// How often a lost NPU is tried while no request comes.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

type Numbered = (u64, Box<Job>, Cancel);
type Jobs = mpsc::Receiver<Numbered>;

/// Ends with the server, whatever it is doing then.
pub(super) fn run(serve: &Serve, file: &Path, socket: &UnixStream) {
    // A failure means that the server is gone, which `take_orders` sees too.
    let send = |event| drop(protocol::send(socket, &event));
    let (queue, jobs) = mpsc::channel();
    match socket.try_clone() {
        Ok(socket) => recovery::observe(move |is_lost| {
            let _ = protocol::send(&socket, &Event::NpuLost(is_lost));
        }),
        Err(error) => return send(Event::CannotLoad(error.to_string())),
    }
    std::thread::scope(|scope| {
        scope.spawn(move || take_orders(socket, &queue));
        // Unwinding would wait for the other thread, and so for ever.
        let work = std::panic::AssertUnwindSafe(|| match embedder::is_encoder(file) {
            true => run_encoder(serve, file, &jobs, send),
            false => run_decoder(serve, file, &jobs, send),
        });
        match std::panic::catch_unwind(work) {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => send(Event::CannotLoad(failure.to_string())),
            Err(_) => supervisor::end_now(1),
        }
    });
}

fn run_decoder(
    serve: &Serve,
    file: &Path,
    jobs: &Jobs,
    send: impl Fn(Event),
) -> Result<(), Failure> {
    let options = LoadOptions {
        tokenizer: serve.tokenizer.clone(),
        ..LoadOptions::default()
    };
    serve.backend.with_model(file, options, |model| {
        let tokenizer = model.tokenizer().ok_or(Error::NoTokenizer)?.clone();
        let stem = || {
            file.file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into()
        };
        send(Event::Loaded(ModelInfo {
            name: model.manifest().map_or_else(stem, |it| it.model.clone()),
            backend: model.backend().to_string(),
            context_len: model.context_len(),
            task: None,
            dimensions: None,
            takes_pictures: model.takes_pictures(),
        }));
        while let Some((number, job, cancel)) = next_job(jobs) {
            let report = |progress| send(Event::Job(number, progress));
            let outcome = work_on(serve, &job, model, &tokenizer, cancel, report);
            report(outcome.unwrap_or_else(Progress::Failed));
        }
        Ok(())
    })
}

fn run_encoder(
    serve: &Serve,
    file: &Path,
    jobs: &Jobs,
    send: impl Fn(Event),
) -> Result<(), Failure> {
    if serve.tokenizer.is_some() {
        console::warn("--tokenizer has no effect, as an encoder always takes its own");
    }
    serve.backend.with_embedder(file, |embedder| {
        let config = embedder.config();
        send(Event::Loaded(ModelInfo {
            name: embedder.manifest().model.clone(),
            backend: embedder.backend().to_string(),
            context_len: config.max_tokens,
            task: Some(config.task),
            dimensions: (config.task == EncoderTask::Embed).then(|| config.dimensions()),
            takes_pictures: false,
        }));
        while let Some((number, job, cancel)) = next_job(jobs) {
            let outcome = encode(&job, embedder, &cancel);
            send(Event::Job(number, outcome.unwrap_or_else(Progress::Failed)));
        }
        Ok(())
    })
}

/// A server whose health is bad gets no requests, so it must find out by itself that the NPU is back.
fn next_job(jobs: &Jobs) -> Option<Numbered> {
    loop {
        match jobs.recv_timeout(RETRY_PERIOD) {
            Err(RecvTimeoutError::Timeout) => recovery::retry(),
            received => return received.ok(),
        }
    }
}

fn take_orders(socket: &UnixStream, queue: &mpsc::Sender<Numbered>) {
    let mut current = Cancel::default();
    let lines = BufReader::new(socket).split(b'\n').map_while(Result::ok);
    for order in lines.filter_map(|line| serde_json::from_slice(&line).ok()) {
        std::mem::take(&mut current).cancel();
        if let Order::Start(number, job) = order {
            let _ = queue.send((number, job, current.clone()));
        }
    }
    supervisor::end_now(0)
}

/// Reports an answer's pieces as they come, and returns the job's last message.
fn work_on(
    serve: &Serve,
    job: &Job,
    model: &mut Model,
    tokenizer: &Tokenizer,
    cancel: Cancel,
    report: impl Fn(Progress),
) -> Result<Progress, ApiError> {
    let mut generation = match &job.task {
        Task::Answer(Input::Messages(_)) | Task::Encode(Input::Messages(_)) => {
            model.generation(&job.settings)?
        }
        _ => model.raw_generation(&job.settings)?,
    };
    generation.cache_owner = json!([job.owner, generation.cache_owner]).to_string();
    generation.cancel = cancel;
    generation.max_tiles = generation.max_tiles.or(serve.max_tiles.map(usize::from));
    match &job.task {
        Task::Answer(input) => answer(model, prompt(input), generation, tokenizer, report),
        Task::Encode(input) => {
            let ids = model.encode(prompt(input), &generation.chat_options())?;
            Ok(with_bytes(ids, tokenizer))
        }
        task => use_tokenizer(task, tokenizer),
    }
}

fn encode(job: &Job, embedder: &mut Embedder, cancel: &Cancel) -> Result<Progress, ApiError> {
    if let Some(name) = job.settings.keys().next() {
        return Err(ApiError::field(name, "it is for a model that writes text"));
    }
    match &job.task {
        Task::Embed(request) => Ok(Progress::Embedded(
            request.run(embedder, |_| cancel.flow())?,
        )),
        Task::Rerank(request) => Ok(Progress::Ranked(request.run(embedder, |_| cancel.flow())?)),
        Task::Encode(Input::Text(text)) => {
            let tokenizer = embedder.tokenizer();
            let encoding = tokenizer.encode_input(text, None, None);
            Ok(with_bytes(encoding.map_err(Error::from)?.ids, tokenizer))
        }
        task => use_tokenizer(task, embedder.tokenizer()),
    }
}

/// The tasks that any kind of model can do.
fn use_tokenizer(task: &Task, tokenizer: &Tokenizer) -> Result<Progress, ApiError> {
    match task {
        Task::Tokenize {
            text,
            parse_special,
        } => {
            let special = match parse_special {
                true => SpecialTokens::Recognize,
                false => SpecialTokens::AsText,
            };
            let ids = tokenizer.encode(text, special).map_err(Error::from)?;
            Ok(with_bytes(ids, tokenizer))
        }
        Task::Detokenize(ids) => {
            match ids.iter().find(|&&id| tokenizer.token_bytes(id).is_none()) {
                Some(id) => Err(ApiError::field(
                    "tokens",
                    format!("the tokenizer has no token {id}"),
                )),
                None => Ok(Progress::Text(tokenizer.decode(ids))),
            }
        }
        _ => Err(ApiError::field(
            "model",
            "this kind of model takes no such request",
        )),
    }
}

fn with_bytes(ids: Vec<u32>, tokenizer: &Tokenizer) -> Progress {
    let bytes = |id| tokenizer.token_bytes(id).unwrap_or_default().to_vec();
    Progress::Tokens(ids.into_iter().map(|id| (id, bytes(id))).collect())
}

fn prompt(input: &Input) -> Prompt<'_> {
    match input {
        Input::Messages(messages) => Prompt::Messages(messages),
        Input::Text(text) => Prompt::Raw(text),
        Input::Ids(ids) => Prompt::Ids(ids),
    }
}

fn answer(
    model: &mut Model,
    prompt: Prompt<'_>,
    mut generation: Generation,
    tokenizer: &Tokenizer,
    report: impl Fn(Progress),
) -> Result<Progress, ApiError> {
    let mut tokens = 0;
    let mut reasoning_tokens = 0;
    let answer = model.generate(prompt, &generation, |token| {
        tokens += 1;
        if !token.reasoning.is_empty() {
            reasoning_tokens = tokens;
        }
        report(Progress::Piece(piece(token, tokenizer)));
        ControlFlow::Continue(())
    });
    match answer {
        Ok(answer) => Ok(Progress::Done(ending(&answer, reasoning_tokens))),
        Err(Error::ContextExceeded { tokens, context })
            if !generation.template.tools.is_empty() =>
        {
            generation.tool_choice = ToolChoice::None;
            let without_tools = model.count_tokens(prompt, &generation).unwrap_or(tokens);
            Err(ApiError::overflow(
                tokens,
                context,
                tokens.saturating_sub(without_tools),
            ))
        }
        Err(error) => Err(error.into()),
    }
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

fn ending(answer: &Answer, reasoning_tokens: usize) -> Ending {
    let call = |call: &ToolCall| Call {
        id: call.id.clone(),
        name: call.name.clone(),
        arguments: call.arguments_json.clone(),
    };
    Ending {
        is_cut: answer.stop.is_cut(),
        calls: answer.tool_calls.iter().map(call).collect(),
        notes: answer.notes.clone(),
        usage: Usage {
            prompt: answer.stats.prompt_tokens,
            cached: answer.stats.reused_tokens,
            answer: answer.token_ids.len(),
            reasoning: reasoning_tokens.min(answer.token_ids.len()),
        },
    }
}
