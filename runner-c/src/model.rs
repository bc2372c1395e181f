//! A model's life: load, generate, cancel, reset, free.

use std::ffi::{CString, c_char, c_void};
use std::ops::ControlFlow;
use std::sync::{Mutex, MutexGuard, TryLockError};

use ptero_runner_llama::{Answer, Cancel, Chat, Error, Model, Prompt, Severity, Stop, Token};

use crate::options::{self, PteroGenerateOptions, PteroLoadOptions, Versioned};
use crate::status::{Failure, PteroStatus, c_string, guard};

/// A loaded model and its conversation. Any thread may use it, one call at a time.
#[derive(Debug)]
pub struct PteroModel {
    session: Mutex<Session>,
    pub(crate) cancel: Cancel,
    pub(crate) context_len: usize,
    pub(crate) takes_pictures: bool,
    backend: CString,
    warnings: CString,
}

// C passes the handle between threads where the compiler cannot see it.
const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<PteroModel>();
};

#[derive(Debug)]
pub(crate) struct Session {
    pub model: Model,
    pub chat: Chat,
}

/// Gets each token, on the thread that asked for the answer, and returns false to stop.
///
/// `text` has `length` bytes of whole UTF-8 characters and then a zero byte. It may be empty, and
/// is valid until the callback returns. The callback must not throw or jump out.
pub type PteroTokenCallback = Option<
    unsafe extern "C" fn(
        text: *const c_char,
        length: usize,
        token: u32,
        user_data: *mut c_void,
    ) -> bool,
>;

/// Why an answer ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PteroStop {
    /// The model ended it.
    #[default]
    Token = 0,
    /// It reached `max_new_tokens`.
    MaxNewTokens = 1,
    /// The context has no room for another token.
    ContextFull = 2,
    /// The callback or `ptero_cancel` stopped it.
    Cancelled = 3,
    /// The model was stuck, writing the same tokens in a cycle.
    Repetition = 4,
}

/// What `ptero_generate` reports about an answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PteroAnswer {
    /// Set this to the struct's `sizeof`.
    pub size: usize,
    /// The prompt's length, earlier turns included.
    pub prompt_tokens: usize,
    /// The answer's length.
    pub new_tokens: usize,
    /// How many of the oldest turns left the prompt to make room.
    pub dropped_turns: usize,
    /// The speed of reading the prompt.
    pub prefill_tokens_per_s: f64,
    /// The speed of answering.
    pub decode_tokens_per_s: f64,
    /// Why the answer ended.
    pub stop: PteroStop,
}

impl Versioned for PteroAnswer {}

impl From<Answer> for PteroAnswer {
    fn from(answer: Answer) -> Self {
        Self {
            size: size_of::<Self>(),
            prompt_tokens: answer.stats.prompt_tokens,
            new_tokens: answer.token_ids.len(),
            dropped_turns: answer.dropped_turns,
            prefill_tokens_per_s: answer.stats.prefill_tokens_per_s(),
            decode_tokens_per_s: answer.stats.decode_tokens_per_s(),
            stop: match answer.stop {
                Stop::MaxNewTokens => PteroStop::MaxNewTokens,
                Stop::ContextFull => PteroStop::ContextFull,
                Stop::Cancelled => PteroStop::Cancelled,
                Stop::Repetition => PteroStop::Repetition,
                _ => PteroStop::Token,
            },
        }
    }
}

impl PteroModel {
    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, Session>, Failure> {
        let fix = "wait for the other call, or stop it with ptero_cancel";
        try_lock(&self.session, "model", fix)
    }
}

/// Waiting would hang a callback that calls back in.
pub(crate) fn try_lock<'a, T>(
    mutex: &'a Mutex<T>,
    name: &str,
    fix: &str,
) -> Result<MutexGuard<'a, T>, Failure> {
    mutex.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Failure(
            PteroStatus::Busy,
            format!("the {name} is in use; {fix}").into(),
        ),
        TryLockError::Poisoned(_) => Failure(
            PteroStatus::Internal,
            format!("an earlier call met a bug in ptero; free the {name} and load it again").into(),
        ),
    })
}

pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T, Failure> {
    argument.ok_or_else(|| Failure::invalid(format!("{name} must not be null")))
}

/// Hands `text` to the callback, if there is one, through `buffer`.
///
/// # Safety
///
/// The callback can be called with `user_data`.
pub(crate) unsafe fn deliver(
    callback: PteroTokenCallback,
    (text, id): (&str, u32),
    buffer: &mut Vec<u8>,
    user_data: *mut c_void,
) -> ControlFlow<()> {
    buffer.clear();
    buffer.extend(text.bytes().chain([0]));
    let (start, length) = (buffer.as_ptr().cast(), text.len());
    // SAFETY: the text ends in a zero byte and outlives the call; the rest is the caller's.
    match callback.is_none_or(|call| unsafe { call(start, length, id, user_data) }) {
        true => ControlFlow::Continue(()),
        false => ControlFlow::Break(()),
    }
}

/// Loads a `.pte` file on the backend that it was made for. On failure `*model` is null.
///
/// # Safety
///
/// `path` is a C string, `options` is null or valid, and `model` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_load(
    path: *const c_char,
    options: *const PteroLoadOptions,
    model: *mut *mut PteroModel,
) -> PteroStatus {
    guard(|| {
        let handle = required(std::ptr::NonNull::new(model), "model")?;
        // SAFETY: the caller's promises.
        let (path, system, options) = unsafe {
            handle.write(std::ptr::null_mut());
            let options = options::read(options)?;
            let system = options::text(options.system_prompt, "system_prompt")?;
            (options::path(path), system, options.convert()?)
        };
        let model = Model::load(required(path, "path")?, &options)?;
        if model.tokenizer().is_none() {
            let message = "the file holds no tokenizer; name the model's in tokenizer_path";
            return Err(Failure(PteroStatus::Failed, message.into()));
        }
        if system.is_some() && model.chat_template().is_none() {
            return Err(Error::NoChatTemplate.into());
        }
        let findings = model.findings().iter();
        let warnings = findings.filter(|it| it.severity > Severity::Note);
        let warnings: Vec<_> = warnings.map(ToString::to_string).collect();
        let loaded = Box::new(PteroModel {
            backend: c_string(&model.backend().to_string()),
            warnings: c_string(&warnings.join("\n")),
            context_len: model.context_len(),
            takes_pictures: model.takes_pictures(),
            session: Mutex::new(Session {
                model,
                chat: Chat::new(system),
            }),
            cancel: Cancel::default(),
        });
        // SAFETY: as above.
        unsafe { handle.write(Box::into_raw(loaded)) };
        Ok(())
    })
}

/// Answers `prompt` as the conversation's next turn, and returns when the answer ends.
///
/// A model with no chat template continues the prompt, and remembers nothing. An answer that was
/// cancelled is a success.
///
/// # Safety
///
/// `model` is from `ptero_load`, and `prompt` is a C string. The other pointers are null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_generate(
    model: *mut PteroModel,
    prompt: *const c_char,
    options: *const PteroGenerateOptions,
    callback: PteroTokenCallback,
    user_data: *mut c_void,
    answer: *mut PteroAnswer,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let answer_size = unsafe { options::check_size(answer, "answer") }?;
        // SAFETY: the caller's promises.
        let (handle, prompt, options) = unsafe {
            (
                model.as_ref(),
                options::text(prompt, "prompt")?,
                options::read(options)?,
            )
        };
        let (handle, prompt) = (required(handle, "model")?, required(prompt, "prompt")?);
        let Session { model, chat } = &mut *handle.lock()?;
        let mut generation = options.convert(model);
        generation.cancel = handle.cancel.clone();
        generation.cancel.clear();

        let mut buffer = Vec::with_capacity(256);
        // SAFETY: the caller's promise.
        let on_token = |token: Token<'_>| unsafe {
            deliver(callback, (token.text, token.id), &mut buffer, user_data)
        };
        let finished = if options.raw != 0 {
            model.generate(Prompt::Raw(prompt), &generation, on_token)?
        } else if model.chat_template().is_some() {
            chat.send(model, prompt, &generation, on_token)?
        } else {
            model.generate(Prompt::User(prompt), &generation, on_token)?
        };
        // SAFETY: the caller's promise, and its size was checked.
        unsafe { options::write(answer, answer_size, finished.into()) };
        Ok(())
    })
}

/// Stops the `ptero_generate` or `ptero_reply` that is under way, if any, before its next call of the model.
///
/// Another thread, the callback or a signal handler may call this.
///
/// # Safety
///
/// `model` is null or from `ptero_load`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_cancel(model: *mut PteroModel) {
    // SAFETY: the caller's promise.
    if let Some(handle) = unsafe { model.as_ref() } {
        handle.cancel.cancel();
    }
}

/// Forgets the conversation, and keeps the system prompt.
///
/// # Safety
///
/// `model` is from `ptero_load`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_reset(model: *mut PteroModel) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promise.
        let mut session = required(unsafe { model.as_ref() }, "model")?.lock()?;
        session.chat.reset();
        session.model.decoder_mut().reset();
        Ok(())
    })
}

/// What runs the model: `qnn`, `qnn-emulator` or `cpu`. Valid until the model is freed.
///
/// # Safety
///
/// `model` is from `ptero_load`, or null, which gives an empty text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_backend(model: *const PteroModel) -> *const c_char {
    // SAFETY: the caller's promise.
    let handle = unsafe { model.as_ref() };
    handle.map_or(c"", |handle| &handle.backend).as_ptr()
}

/// The warnings of `ptero_load`, one to a line, such as that an option has no effect. Valid until
/// the model is freed.
///
/// # Safety
///
/// `model` is from `ptero_load`, or null, which gives an empty text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_warnings(model: *const PteroModel) -> *const c_char {
    // SAFETY: the caller's promise.
    let handle = unsafe { model.as_ref() };
    handle.map_or(c"", |handle| &handle.warnings).as_ptr()
}

/// Releases the model, and with it the NPU and its clocks.
///
/// # Safety
///
/// `model` is null or from `ptero_load`. No other call uses it, now or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_free(model: *mut PteroModel) {
    guard(|| {
        if !model.is_null() {
            // SAFETY: `ptero_load` made the box, and the caller gives it up.
            drop(unsafe { Box::from_raw(model) });
        }
        Ok(())
    });
}
