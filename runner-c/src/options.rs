//! The caller's options. Each struct starts with its size, so that later versions can add fields.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use ptero_runner_llama::{Generation, LoadOptions, Model, Sampling};
use serde_json::{Map, Value};

use crate::model::required;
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
    /// A JSON object with any of the load options that docs/generation.md lists, such as
    /// `{"speculate": "lookup"}` or `{"draft": "small.pte"}`. They override the fields above.
    pub json: *const c_char,
}

/// Choices for `ptero_generate`. Zero is each field's default.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PteroGenerateOptions {
    /// Set this to the struct's `sizeof`.
    pub size: usize,
    /// The longest answer. The default is the model's own limit, or a full context.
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

/// A struct of the interface. It starts with its size, and later versions only append to it.
pub(crate) trait Versioned: Copy + Default {
    /// Its sizes in earlier releases.
    const EARLIER_SIZES: &[usize] = &[];
}

impl Versioned for PteroLoadOptions {
    const EARLIER_SIZES: &[usize] = &[offset_of!(Self, json)];
}

impl Versioned for PteroGenerateOptions {}

/// The size with which a caller's struct starts, if some release had it. Null gives 0.
///
/// # Safety
///
/// `pointer` is null or points to a struct that starts with its own size.
pub(crate) unsafe fn check_size<T: Versioned>(
    pointer: *const T,
    name: &str,
) -> Result<usize, Failure> {
    // SAFETY: the caller's promise.
    match unsafe { pointer.cast::<usize>().as_ref() } {
        None => Ok(0),
        Some(&size) if size == size_of::<T>() || T::EARLIER_SIZES.contains(&size) => Ok(size),
        Some(size) => Err(Failure::invalid(format!(
            "{name}->size is {size} and must be {}; set it to the struct's sizeof, and use the \
             ptero.h of this library or of an earlier one",
            size_of::<T>()
        ))),
    }
}

/// # Safety
///
/// `first` is null or points to `count` values.
pub(crate) unsafe fn list<'a, T>(
    first: *const T,
    count: usize,
    name: &str,
) -> Result<&'a [T], Failure> {
    if count == 0 {
        return Ok(&[]);
    }
    required((!first.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// Copies a caller's struct. The fields that its version lacks have their defaults.
///
/// # Safety
///
/// As for [`check_size`].
pub(crate) unsafe fn read<T: Versioned>(options: *const T) -> Result<T, Failure> {
    let mut copy = T::default();
    // SAFETY: the caller's struct has `size` bytes, and they are whole fields of a `T`. For a null
    // pointer no byte is copied.
    unsafe {
        let size = check_size(options, "options")?;
        ptr::copy_nonoverlapping(options.cast::<u8>(), (&raw mut copy).cast(), size);
    }
    Ok(copy)
}

/// Fills in the fields that a caller's struct has, and leaves its size.
///
/// # Safety
///
/// `result` can be written, and [`check_size`] gave `size` for it.
pub(crate) unsafe fn write<T: Versioned>(result: *mut T, size: usize, value: T) {
    if size > 0 {
        // SAFETY: both structs have `size` bytes, and start with a `usize`.
        unsafe {
            ptr::copy_nonoverlapping((&raw const value).cast::<u8>(), result.cast(), size);
            result.cast::<usize>().write(size);
        }
    }
}

/// # Safety
///
/// `json` is null or a C string.
pub(crate) unsafe fn object(
    json: *const c_char,
    name: &str,
) -> Result<Map<String, Value>, Failure> {
    // SAFETY: the caller's promise.
    let json = unsafe { text(json, name) }?.unwrap_or("{}");
    serde_json::from_str(json)
        .map_err(|error| Failure::invalid(format!("{name} is no JSON object: {error}")))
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
            let mut by_name = object(self.json, "json")?;
            if let Some(mode) = text(self.performance, "performance")? {
                by_name.entry("performance").or_insert(mode.into());
            }
            options.update(&by_name)?;
        }
        Ok(options)
    }
}

impl PteroGenerateOptions {
    pub(crate) fn convert(&self, model: &Model) -> Generation {
        let mut generation = model.default_generation();
        generation.separate_reasoning = false;
        if self.max_new_tokens > 0 {
            generation.max_new_tokens = Some(self.max_new_tokens);
        }
        generation.template.enable_thinking = (self.thinking != 0).then_some(self.thinking > 0);
        let sampling = &mut generation.sampling;
        *sampling = Sampling::default();
        sampling.temperature = self.temperature;
        sampling.top_k = self.top_k;
        sampling.top_p = if self.top_p == 0.0 { 1.0 } else { self.top_p };
        sampling.seed = Some(self.seed).filter(|&seed| seed != 0);
        generation
    }
}
