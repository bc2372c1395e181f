//! Embedding models and rerankers.

use std::any::Any;
use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use ptero_runner_llama::{
    Cancel, EmbedInput, EmbedOptions, EmbedRequest, Embedder, Reading, RerankRequest,
};

use crate::model::{required, try_lock};
use crate::options::{self, PteroLoadOptions, list};
use crate::status::{Failure, PteroStatus, c_string, guard};

/// A loaded embedding model or reranker. Any thread may use it, one call at a time.
#[derive(Debug)]
pub struct PteroEmbedder {
    embedder: Mutex<Embedder>,
    cancel: Cancel,
    description: CString,
}

/// What `ptero_embed` or `ptero_rerank` found. Only the library makes one, so later versions can
/// add fields.
#[repr(C)]
#[derive(Debug)]
pub struct PteroEmbeddings {
    /// The number of texts.
    pub count: usize,
    /// The numbers for each: the length of an embedding, or 1 for a score.
    pub dimensions: usize,
    /// `count` rows of `dimensions` numbers, in the order of the texts.
    pub values: *const f32,
    /// From `ptero_rerank`, the `count` indices of the documents, best first. Otherwise null.
    pub order: *const usize,
    /// For each text, how many of its tokens were cut off.
    pub truncated: *const usize,
    /// The tokens of all texts, with prompts and special tokens.
    pub prompt_tokens: usize,
    /// What the caller should know, one on each line, such as that texts were cut.
    pub notes: *const c_char,
}

/// C gets a pointer to the first field.
#[repr(C)]
struct Owned {
    view: PteroEmbeddings,
    _contents: Box<dyn Any>,
}

fn to_c(values: Vec<f32>, order: Option<Vec<usize>>, reading: Reading) -> *mut PteroEmbeddings {
    let count = reading.truncated.len();
    let notes = c_string(&reading.notes.join("\n"));
    let contents = Box::new((values, order, reading, notes));
    let (values, order, reading, notes) = &*contents;
    let view = PteroEmbeddings {
        count,
        dimensions: values.len() / count.max(1),
        values: values.as_ptr(),
        order: order.as_ref().map_or(ptr::null(), Vec::as_ptr),
        truncated: reading.truncated.as_ptr(),
        prompt_tokens: reading.prompt_tokens,
        notes: notes.as_ptr(),
    };
    let owned = Owned {
        view,
        _contents: contents,
    };
    Box::into_raw(Box::new(owned)).cast()
}

impl PteroEmbedder {
    fn start(&self) -> Result<MutexGuard<'_, Embedder>, Failure> {
        let embedder = try_lock(&self.embedder, "embedder", "wait for the other call")?;
        self.cancel.clear();
        Ok(embedder)
    }
}

/// Sets `*result` to null, and copies the texts and the options.
///
/// # Safety
///
/// As for [`ptero_embed`].
unsafe fn read_call(
    texts: *const *const c_char,
    count: usize,
    options: *const c_char,
    result: *mut *mut PteroEmbeddings,
) -> Result<(Vec<String>, EmbedOptions), Failure> {
    // SAFETY: the caller's promises.
    unsafe {
        *required(result.as_mut(), "result")? = ptr::null_mut();
        let mut copies = Vec::new();
        for (index, &text) in list(texts, count, "texts")?.iter().enumerate() {
            let name = format!("the text at index {index}");
            copies.push(required(options::text(text, &name)?, &name)?.to_owned());
        }
        let options = EmbedOptions::from_json(&options::object(options, "options")?)?;
        Ok((copies, options))
    }
}

/// Loads an embedding model or a reranker on the backend that it was made for. On failure
/// `*embedder` is null.
///
/// # Safety
///
/// `path` is a C string, `options` is null or valid, and `embedder` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_embedder_load(
    path: *const c_char,
    options: *const PteroLoadOptions,
    embedder: *mut *mut PteroEmbedder,
) -> PteroStatus {
    // SAFETY: the caller's promises.
    guard(|| unsafe {
        let result = required(embedder.as_mut(), "embedder")?;
        *result = ptr::null_mut();
        let options = options::read(options)?;
        if !options.system_prompt.is_null() {
            return Err(Failure::invalid("an embedder takes no system_prompt"));
        }
        let loaded = Embedder::load(required(options::path(path), "path")?, &options.convert()?)?;
        *result = Box::into_raw(Box::new(PteroEmbedder {
            description: c_string(&loaded.describe().to_string()),
            embedder: Mutex::new(loaded),
            cancel: Cancel::default(),
        }));
        Ok(())
    })
}

/// A JSON object with `task` (`embed` or `rerank`), `backend`, `max_tokens`, `dimensions`, `prompts`
/// and the `warnings` of loading. Valid until the embedder is freed.
///
/// # Safety
///
/// `embedder` is from `ptero_embedder_load`, or null, which gives an empty text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_embedder_describe(embedder: *const PteroEmbedder) -> *const c_char {
    // SAFETY: the caller's promise.
    unsafe { embedder.as_ref() }.map_or(c"".as_ptr(), |it| it.description.as_ptr())
}

/// Embeds `count` texts. `*result` is for `ptero_embeddings_free`, or null on failure.
///
/// `options` is null, or a JSON object with any of `prompt_name`, `prompt`, `dimensions`, `normalize`
/// and `truncate`. Without `"truncate": true`, a long text gives `PTERO_STATUS_PROMPT_TOO_LONG`.
///
/// # Safety
///
/// `embedder` is from `ptero_embedder_load`, `texts` points to `count` C strings, `options` is null
/// or a C string, and `result` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_embed(
    embedder: *const PteroEmbedder,
    texts: *const *const c_char,
    count: usize,
    options: *const c_char,
    result: *mut *mut PteroEmbeddings,
) -> PteroStatus {
    // SAFETY: the caller's promises.
    guard(|| unsafe {
        let (texts, options) = read_call(texts, count, options, result)?;
        let handle = required(embedder.as_ref(), "embedder")?;
        let inputs = texts.into_iter().map(EmbedInput::Text).collect();
        let request = EmbedRequest { inputs, options };
        let found = request.run(&mut *handle.start()?, |_| handle.cancel.flow())?;
        *result = to_c(found.embeddings.concat(), None, found.reading);
        Ok(())
    })
}

/// Scores `count` documents for `query`. The rest is as for `ptero_embed`.
///
/// # Safety
///
/// As for `ptero_embed`, and `query` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_rerank(
    embedder: *const PteroEmbedder,
    query: *const c_char,
    documents: *const *const c_char,
    count: usize,
    options: *const c_char,
    result: *mut *mut PteroEmbeddings,
) -> PteroStatus {
    // SAFETY: the caller's promises.
    guard(|| unsafe {
        let (documents, options) = read_call(documents, count, options, result)?;
        let handle = required(embedder.as_ref(), "embedder")?;
        let request = RerankRequest {
            query: required(options::text(query, "query")?, "query")?.into(),
            documents,
            top_n: None,
            options,
        };
        let ranking = request.run(&mut *handle.start()?, |_| handle.cancel.flow())?;
        let mut scores = vec![0.0; count];
        for ranked in &ranking.results {
            scores[ranked.index] = ranked.score;
        }
        let order = ranking.results.iter().map(|it| it.index).collect();
        *result = to_c(scores, Some(order), ranking.reading);
        Ok(())
    })
}

/// Makes the `ptero_embed` or `ptero_rerank` that is under way, if any, fail before its next call of
/// the model. Another thread or a signal handler may call this.
///
/// # Safety
///
/// `embedder` is null or from `ptero_embedder_load`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_embedder_cancel(embedder: *const PteroEmbedder) {
    // SAFETY: the caller's promise.
    unsafe { embedder.as_ref() }.inspect(|handle| handle.cancel.cancel());
}

/// Releases a result, which may outlive its embedder. Null is ignored.
///
/// # Safety
///
/// `result` is null, or from `ptero_embed` or `ptero_rerank` and not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_embeddings_free(result: *mut PteroEmbeddings) {
    if !result.is_null() {
        // SAFETY: `to_c` made it from a box of this type, and the caller gives it up.
        drop(unsafe { Box::from_raw(result.cast::<Owned>()) });
    }
}

/// Releases an embedder, and with it the NPU. Null is ignored.
///
/// # Safety
///
/// `embedder` is null or from `ptero_embedder_load`, and nothing uses it now or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_embedder_free(embedder: *mut PteroEmbedder) {
    guard(|| {
        // SAFETY: the caller's promise.
        drop((!embedder.is_null()).then(|| unsafe { Box::from_raw(embedder) }));
        Ok(())
    });
}
