/* The C interface of ptero's language model runner. Link with -lptero. */

#ifndef PTERO_H
#define PTERO_H

/* Generated from runner-c/src by `PTERO_BLESS=1 cargo test -p ptero-runner-c`. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The outcome of a call. Later versions may add failures, so treat all but `OK` as one.
typedef enum PteroStatus {
  // The call succeeded.
  PTERO_STATUS_OK = 0,
  // The file cannot be loaded or run.
  PTERO_STATUS_FAILED = 1,
  // A pointer is null, a text is not UTF-8, or an option is out of range.
  PTERO_STATUS_INVALID_ARGUMENT = 2,
  // The prompt does not fit the model's context. The conversation is as it was.
  PTERO_STATUS_PROMPT_TOO_LONG = 3,
  // The model is in use by another call.
  PTERO_STATUS_BUSY = 4,
  // ptero has a bug. The model can only be freed.
  PTERO_STATUS_INTERNAL = 5,
  // A saved state cannot be read or written, or is damaged.
  PTERO_STATUS_BAD_STATE = 6,
} PteroStatus;

// Why an answer ended.
typedef enum PteroStop {
  // The model ended it.
  PTERO_STOP_TOKEN = 0,
  // It reached `max_new_tokens`.
  PTERO_STOP_MAX_NEW_TOKENS = 1,
  // The context has no room for another token.
  PTERO_STOP_CONTEXT_FULL = 2,
  // The callback or `ptero_cancel` stopped it.
  PTERO_STOP_CANCELLED = 3,
  // The model was stuck, writing the same tokens in a cycle.
  PTERO_STOP_REPETITION = 4,
} PteroStop;

// A loaded embedding model or reranker. Any thread may use it, one call at a time.
typedef struct PteroEmbedder PteroEmbedder;

// A loaded model and its conversation. Any thread may use it, one call at a time.
typedef struct PteroModel PteroModel;

// Any `.pte` file, loaded. Any thread may use it, one call at a time.
typedef struct PteroModule PteroModule;

// Gets each token, on the thread that asked for the answer, and returns false to stop.
//
// `text` has `length` bytes of whole UTF-8 characters and then a zero byte. It may be empty, and
// is valid until the callback returns. The callback must not throw or jump out.
typedef bool (*PteroTokenCallback)(const char *text, size_t length, uint32_t token, void *user_data);

// The bytes of a JPEG, PNG or WebP file, with the other fields 0; or else upright pixels.
typedef struct PteroPicture {
  // The file, or the pixels row by row from the top, with no gap between the rows.
  const void *data;
  // Their size in bytes.
  size_t bytes;
  // The pixels in a row.
  uint32_t width;
  // The rows.
  uint32_t height;
  // The bytes of a pixel: 1 for grey, 2 for grey and alpha, 3 for RGB, or 4 for RGBA.
  uint32_t channels;
} PteroPicture;

// Choices for `ptero_load`. Zero or null is each field's default.
typedef struct PteroLoadOptions {
  // Set this to the struct's `sizeof`.
  size_t size;
  // The conversation's system prompt, in place of the chat template's own.
  const char *system_prompt;
  // A tokenizer file, for a model that holds none.
  const char *tokenizer_path;
  // The folder with Qualcomm's libraries, if the usual places lack them.
  const char *qnn_library_dir;
  // The NPU's clocks, named as for `--performance`. The default is `burst`.
  const char *performance;
  // The threads for a CPU file. The default is all cores.
  size_t threads;
  // A JSON object with any of the load options that docs/generation.md lists, such as
  // `{"speculate": "lookup"}` or `{"draft": "small.pte"}`. They override the fields above.
  const char *json;
} PteroLoadOptions;

// What `ptero_embed` or `ptero_rerank` found. Only the library makes one, so later versions can
// add fields.
typedef struct PteroEmbeddings {
  // The number of texts.
  size_t count;
  // The numbers for each: the length of an embedding, or 1 for a score.
  size_t dimensions;
  // `count` rows of `dimensions` numbers, in the order of the texts.
  const float *values;
  // From `ptero_rerank`, the `count` indices of the documents, best first. Otherwise null.
  const size_t *order;
  // For each text, how many of its tokens were cut off.
  const size_t *truncated;
  // The tokens of all texts, with prompts and special tokens.
  size_t prompt_tokens;
  // What the caller should know, one on each line, such as that texts were cut.
  const char *notes;
} PteroEmbeddings;

// Choices for `ptero_generate`. Zero is each field's default.
typedef struct PteroGenerateOptions {
  // Set this to the struct's `sizeof`.
  size_t size;
  // The longest answer. The default is the model's own limit, or a full context.
  size_t max_new_tokens;
  // Makes the draws repeatable.
  uint64_t seed;
  // Zero always takes the best token, and more gives more variety.
  float temperature;
  // Draws from the best tokens that together hold this share of the probability.
  float top_p;
  // Draws from this many of the best tokens.
  size_t top_k;
  // Whether a model such as Qwen3 reasons first: 1 for yes, -1 for no, 0 as its template says.
  int32_t thinking;
  // If not 0, the prompt is continued as it is, apart from the conversation: no chat template
  // is applied, and special-token text counts as those tokens.
  int32_t raw;
} PteroGenerateOptions;

// What `ptero_generate` reports about an answer.
typedef struct PteroAnswer {
  // Set this to the struct's `sizeof`.
  size_t size;
  // The prompt's length, earlier turns included.
  size_t prompt_tokens;
  // The answer's length.
  size_t new_tokens;
  // How many of the oldest turns left the prompt to make room.
  size_t dropped_turns;
  // The speed of reading the prompt.
  double prefill_tokens_per_s;
  // The speed of answering.
  double decode_tokens_per_s;
  // Why the answer ended.
  enum PteroStop stop;
} PteroAnswer;

// An input or an output, in row-major order.
typedef struct PteroTensor {
  // The elements' type: `f32`, `f64`, `f16`, `bf16`, `i8` to `i64`, `u8` to `u64`, or `bool`.
  const char *dtype;
  // The number of dimensions.
  size_t rank;
  // The size of each.
  const size_t *shape;
  // The elements.
  const void *data;
  // Their size in bytes.
  size_t bytes;
} PteroTensor;

// What `ptero_selftest` found.
typedef struct PteroSelftest {
  // Set this to the struct's `sizeof`.
  size_t size;
  // Whether the file is whole, and every method answers as the twin did.
  bool ok;
  // The KL divergence from the twin, in nats, of the method that is furthest from it. NaN if the
  // file is too damaged to be run.
  double kl;
  // The share of positions at which the twin's token is picked, or NaN.
  double top1;
  // One JSON object with the chip, the versions, the failures and each method's speed. It is
  // valid until this thread calls `ptero_selftest` again, or ends.
  const char *json;
} PteroSelftest;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Adds a request's messages to the conversation, and answers. After a failure the conversation is
// as it was.
//
// `request` is a JSON object with `prompt` (a user's message) or `messages` (a list in OpenAI's
// form, such as the results of tools), and any of the settings that docs/generation.md lists.
// `raw_prompt` is continued as it is, apart from the conversation. Sampling is greedy unless the
// request has settings for it, or `"model_sampling": true`.
//
// `on_text` gets each token, and `on_reasoning` those that add to the reasoning. `*answer` becomes
// a JSON object with `text`, `reasoning`, `tool_calls`, `logprobs`, `stop`, `notes` and the
// counts, for `ptero_free_json`; or null on failure.
//
// # Safety
//
// `model` is from `ptero_load`, and `request` is a C string. The other pointers are null or valid.
enum PteroStatus ptero_reply(struct PteroModel *model,
                             const char *request,
                             PteroTokenCallback on_text,
                             PteroTokenCallback on_reasoning,
                             void *user_data,
                             char **answer);

// `ptero_reply` with pictures, which are copied. Each takes the next part `{"type": "image"}` of the
// request's messages. Without such parts, they go before the text of its last message.
//
// # Safety
//
// As for `ptero_reply`, and `pictures` points to `picture_count` valid pictures.
enum PteroStatus ptero_reply_with_pictures(struct PteroModel *model,
                                           const char *request,
                                           const struct PteroPicture *pictures,
                                           size_t picture_count,
                                           PteroTokenCallback on_text,
                                           PteroTokenCallback on_reasoning,
                                           void *user_data,
                                           char **answer);

// Releases JSON that this library returned.
//
// # Safety
//
// `json` is null, or from `ptero_reply` or `ptero_get_messages` and not used again.
void ptero_free_json(char *json);

// Gives the conversation as a JSON list of messages, for `ptero_free_json`.
//
// # Safety
//
// `model` is from `ptero_load`, and `messages` can be written.
enum PteroStatus ptero_get_messages(struct PteroModel *model, char **messages);

// Replaces the conversation, system prompt included, with a JSON list of messages. With
// `ptero_get_messages`, one model can hold several conversations in turn.
//
// # Safety
//
// `model` is from `ptero_load`, and `messages` is a C string.
enum PteroStatus ptero_set_messages(struct PteroModel *model, const char *messages);

// The most tokens that a prompt and its answer can have together.
//
// # Safety
//
// `model` is from `ptero_load`, or null, which gives 0.
size_t ptero_context_length(const struct PteroModel *model);

// Counts the tokens of the prompt that `ptero_reply` would have for `request`, before any turn is
// dropped. A null request counts the conversation so far.
//
// # Safety
//
// `model` is from `ptero_load`, `request` is null or a C string, and `count` can be written.
enum PteroStatus ptero_count_tokens(struct PteroModel *model, const char *request, size_t *count);

// Writes the conversation and its cache to a file, whole or not at all. What the cache lacks is
// computed first, so a conversation that has only a system prompt is worth saving.
//
// `settings` is null, or a JSON object with the `tools` that later requests will have.
//
// # Safety
//
// `model` is from `ptero_load`, `path` is a C string, and `settings` is null or a C string.
enum PteroStatus ptero_save_state(struct PteroModel *model, const char *path, const char *settings);

// Replaces the conversation and the cache with those that `ptero_save_state` wrote.
// After a failure the conversation is as it was.
//
// # Safety
//
// `model` is from `ptero_load`, and `path` is a C string.
enum PteroStatus ptero_restore_state(struct PteroModel *model, const char *path);

// Loads an embedding model or a reranker on the backend that it was made for. On failure
// `*embedder` is null.
//
// # Safety
//
// `path` is a C string, `options` is null or valid, and `embedder` can be written.
enum PteroStatus ptero_embedder_load(const char *path,
                                     const struct PteroLoadOptions *options,
                                     struct PteroEmbedder **embedder);

// A JSON object with `task` (`embed` or `rerank`), `backend`, `max_tokens`, `dimensions`, `prompts`
// and the `warnings` of loading. Valid until the embedder is freed.
//
// # Safety
//
// `embedder` is from `ptero_embedder_load`, or null, which gives an empty text.
const char *ptero_embedder_describe(const struct PteroEmbedder *embedder);

// Embeds `count` texts. `*result` is for `ptero_embeddings_free`, or null on failure.
//
// `options` is null, or a JSON object with any of `prompt_name`, `prompt`, `dimensions`, `normalize`
// and `truncate`. Without `"truncate": true`, a long text gives `PTERO_STATUS_PROMPT_TOO_LONG`.
//
// # Safety
//
// `embedder` is from `ptero_embedder_load`, `texts` points to `count` C strings, `options` is null
// or a C string, and `result` can be written.
enum PteroStatus ptero_embed(const struct PteroEmbedder *embedder,
                             const char *const *texts,
                             size_t count,
                             const char *options,
                             struct PteroEmbeddings **result);

// Scores `count` documents for `query`. The rest is as for `ptero_embed`.
//
// # Safety
//
// As for `ptero_embed`, and `query` is a C string.
enum PteroStatus ptero_rerank(const struct PteroEmbedder *embedder,
                              const char *query,
                              const char *const *documents,
                              size_t count,
                              const char *options,
                              struct PteroEmbeddings **result);

// Makes the `ptero_embed` or `ptero_rerank` that is under way, if any, fail before its next call of
// the model. Another thread or a signal handler may call this.
//
// # Safety
//
// `embedder` is null or from `ptero_embedder_load`.
void ptero_embedder_cancel(const struct PteroEmbedder *embedder);

// Releases a result, which may outlive its embedder. Null is ignored.
//
// # Safety
//
// `result` is null, or from `ptero_embed` or `ptero_rerank` and not used again.
void ptero_embeddings_free(struct PteroEmbeddings *result);

// Releases an embedder, and with it the NPU. Null is ignored.
//
// # Safety
//
// `embedder` is null or from `ptero_embedder_load`, and nothing uses it now or later.
void ptero_embedder_free(struct PteroEmbedder *embedder);

// Loads a `.pte` file on the backend that it was made for. On failure `*model` is null.
//
// # Safety
//
// `path` is a C string, `options` is null or valid, and `model` can be written.
enum PteroStatus ptero_load(const char *path,
                            const struct PteroLoadOptions *options,
                            struct PteroModel **model);

// Answers `prompt` as the conversation's next turn, and returns when the answer ends.
//
// A model with no chat template continues the prompt, and remembers nothing. An answer that was
// cancelled is a success.
//
// # Safety
//
// `model` is from `ptero_load`, and `prompt` is a C string. The other pointers are null or valid.
enum PteroStatus ptero_generate(struct PteroModel *model,
                                const char *prompt,
                                const struct PteroGenerateOptions *options,
                                PteroTokenCallback callback,
                                void *user_data,
                                struct PteroAnswer *answer);

// Stops the `ptero_generate` or `ptero_reply` that is under way, if any, before its next call of the model.
//
// Another thread, the callback or a signal handler may call this.
//
// # Safety
//
// `model` is null or from `ptero_load`.
void ptero_cancel(struct PteroModel *model);

// Forgets the conversation, and keeps the system prompt.
//
// # Safety
//
// `model` is from `ptero_load`.
enum PteroStatus ptero_reset(struct PteroModel *model);

// What runs the model: `qnn`, `qnn-emulator` or `cpu`. Valid until the model is freed.
//
// # Safety
//
// `model` is from `ptero_load`, or null, which gives an empty text.
const char *ptero_backend(const struct PteroModel *model);

// The warnings of `ptero_load`, one to a line, such as that an option has no effect. Valid until
// the model is freed.
//
// # Safety
//
// `model` is from `ptero_load`, or null, which gives an empty text.
const char *ptero_warnings(const struct PteroModel *model);

// Releases the model, and with it the NPU and its clocks.
//
// # Safety
//
// `model` is null or from `ptero_load`. No other call uses it, now or later.
void ptero_free(struct PteroModel *model);

// Opens any `.pte` file on the backend that it was made for. On failure `*module` is null.
//
// # Safety
//
// `path` is a C string, `options` is null or valid, and `module` can be written.
enum PteroStatus ptero_module_load(const char *path,
                                   const struct PteroLoadOptions *options,
                                   struct PteroModule **module);

// Runs a method, or with a null `method`, `forward` or the only one. Floats go in and come out as
// floats, even where the method works on integer codes.
//
// `*outputs` gets a list of `*output_count` tensors. They are valid until the module's next call,
// or until it is freed.
//
// # Safety
//
// `module` is from `ptero_module_load`, `method` is null or a C string, `inputs` points to
// `input_count` valid tensors, and `outputs` and `output_count` can be written.
enum PteroStatus ptero_module_call(const struct PteroModule *module,
                                   const char *method,
                                   const struct PteroTensor *inputs,
                                   size_t input_count,
                                   const struct PteroTensor **outputs,
                                   size_t *output_count);

// `cpu`, `qnn` or `qnn-emulator`, valid until the module is freed. Empty for a null module.
//
// # Safety
//
// `module` is null or from `ptero_module_load`.
const char *ptero_module_backend(const struct PteroModule *module);

// The warnings of loading, one on each line, valid until the module is freed.
//
// # Safety
//
// `module` is null or from `ptero_module_load`.
const char *ptero_module_warnings(const struct PteroModule *module);

// Releases a module and its outputs. Null is ignored.
//
// # Safety
//
// `module` is null or from `ptero_module_load`, and nothing uses it now or later.
void ptero_module_free(struct PteroModule *module);

// Whether the model can see pictures.
//
// # Safety
//
// `model` is from `ptero_load`, or null, which gives false.
bool ptero_takes_pictures(const struct PteroModel *model);

// Verifies a `.pte` file, loads it, and holds each method against the answers that the export
// stored in it. The model is released before this returns.
//
// `PTERO_STATUS_OK` means that the test ran, and `result->ok` whether it passed. A file with no
// probe, or one that does not load, gives `PTERO_STATUS_FAILED`.
//
// # Safety
//
// `path` is a C string, `options` is null or valid, and `result` can be read and written.
enum PteroStatus ptero_selftest(const char *path,
                                const struct PteroLoadOptions *options,
                                struct PteroSelftest *result);

// The cause and the fix of this thread's last failure, in UTF-8. Never null.
//
// The text is valid until another call fails on this thread, or the thread ends.
const char *ptero_last_error(void);

// The fix alone, with which `ptero_last_error` ends, and valid as long. Empty if none is known.
const char *ptero_last_fix(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PTERO_H */
