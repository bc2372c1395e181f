//! The caller's options. Each struct starts with its size, so that later versions can add fields.

use std::ffi::{CStr, OsStr, c_char};
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ptero_runner_llama::{Generation, LoadOptions, Performance};

use crate::status::Failure;

/// Choices for `ptero_load`. Zero or null is each field's default.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PteroLoadOptions {
    /// Set this to the struct's `sizeof`.
    pub size: usize,
    /// The conversation's system prompt, in place of the chat template's own.
    pub system_prompt: *const c_char,
    /// A tokenizer file, for a model that holds none.
    pub tokenizer_path: *const c_char,
    /// The folder with Qualcomm's libraries, if the usual places lack them.
    pub qnn_library_dir: *const c_char,
    /// The NPU's clocks, named as for `--performance`. The default is `burst`.
    pub performance: *const c_char,
    /// The threads for a CPU file. The default is all cores.
    pub threads: usize,
}

/// Choices for `ptero_generate`. Zero is each field's default.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PteroGenerateOptions {
    /// Set this to the struct's `sizeof`.
    pub size: usize,
    /// The longest answer. By default it runs to a stop token or a full context.
    pub max_new_tokens: usize,
    /// Makes the draws repeatable.
    pub seed: u64,
    /// Zero always takes the best token, and more gives more variety.
    pub temperature: f32,
    /// Draws from the best tokens that together hold this share of the probability.
    pub top_p: f32,
    /// Draws from this many of the best tokens.
    pub top_k: usize,
    /// Whether a model such as Qwen3 reasons first: 1 for yes, -1 for no, 0 as its template says.
    pub thinking: i32,
    /// If not 0, the prompt is continued as it is, apart from the conversation: no chat template
    /// is applied, and special-token text counts as those tokens.
    pub raw: i32,
}

/// Checks the size with which a caller's struct starts. No version had a smaller struct so far.
///
/// # Safety
///
/// `pointer` is null or points to a struct that starts with its own size.
pub(crate) unsafe fn check_size<T>(pointer: *const T, name: &str) -> Result<(), Failure> {
    // SAFETY: the caller's promise.
    match unsafe { pointer.cast::<usize>().as_ref() } {
        Some(&size) if size != size_of::<T>() => Err(Failure::invalid(format!(
            "{name}->size is {size} and must be {}; set it to the struct's sizeof, and use the \
             ptero.h of this library",
            size_of::<T>()
        ))),
        _ => Ok(()),
    }
}

/// # Safety
///
/// As for [`check_size`].
pub(crate) unsafe fn read<T: Copy + Default>(options: *const T) -> Result<T, Failure> {
    // SAFETY: the caller's promise, and then the size shows that all of a `T` is there.
    unsafe {
        check_size(options, "options")?;
        Ok(options.as_ref().copied().unwrap_or_default())
    }
}

/// # Safety
///
/// `text` is null or a C string that outlives the result.
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>, Failure> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    let not_utf8 = |error| Failure::invalid(format!("{name} must be UTF-8: {error}"));
    text.map(CStr::to_str).transpose().map_err(not_utf8)
}

/// # Safety
///
/// `path` is null or a C string.
pub(crate) unsafe fn path(path: *const c_char) -> Option<PathBuf> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) });
    path.map(|path| OsStr::from_bytes(path.to_bytes()).into())
}

impl PteroLoadOptions {
    /// # Safety
    ///
    /// Each pointer is null or a C string.
    pub(crate) unsafe fn convert(&self) -> Result<LoadOptions, Failure> {
        let mut options = LoadOptions::default();
        options.threads = NonZeroUsize::new(self.threads);
        // SAFETY: the caller's promise.
        unsafe {
            options.tokenizer = path(self.tokenizer_path);
            options.qnn_sdk = path(self.qnn_library_dir);
            options.performance = text(self.performance, "performance")?
                .map(performance)
                .transpose()?;
        }
        Ok(options)
    }
}

fn performance(name: &str) -> Result<Performance, Failure> {
    let known = Performance::ALL.iter().find(|(_, known)| *known == name);
    known.map(|&(mode, _)| mode).ok_or_else(|| {
        let names = Performance::ALL.map(|(_, name)| name).join(", ");
        Failure::invalid(format!("the performance mode `{name}` is none of {names}"))
    })
}

impl PteroGenerateOptions {
    pub(crate) fn convert(&self) -> Generation {
        let mut generation = Generation::default();
        generation.max_new_tokens = Some(self.max_new_tokens).filter(|&most| most > 0);
        generation.template.enable_thinking = (self.thinking != 0).then_some(self.thinking > 0);
        let sampling = &mut generation.sampling;
        (sampling.temperature, sampling.top_k) = (self.temperature, self.top_k);
        sampling.top_p = if self.top_p == 0.0 { 1.0 } else { self.top_p };
        sampling.seed = Some(self.seed).filter(|&seed| seed != 0);
        generation
    }
}
