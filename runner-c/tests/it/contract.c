// Checks the promises of ptero.h on the toy model, whose answer is known.

#include <assert.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>

#include "ptero.h"

static PteroModel *model;
static char seen[1024];
static PteroAnswer answer = {.size = sizeof answer};

// Does what `action` names once it has seen three bytes.
static bool collect(const char *text, size_t length, uint32_t token, void *action) {
  assert(strlen(text) == length && token < 256);
  strcat(seen, text);
  return strlen(seen) < 3 || !action || (*(bool (**)(void))action)();
}

static PteroStatus ask(const char *prompt, PteroGenerateOptions options, bool (*action)(void)) {
  seen[0] = 0;
  options.size = sizeof options;
  return ptero_generate(model, prompt, &options, collect, action ? &action : NULL, &answer);
}

static bool refuse(void) { return false; }

static void *cancel(void *unused) {
  assert(ptero_reset(model) == PTERO_STATUS_BUSY);
  ptero_cancel(model);
  return unused;
}

static bool cancel_from_a_thread(void) {
  pthread_t thread;
  return pthread_create(&thread, NULL, cancel, NULL) == 0 && pthread_join(thread, NULL) == 0;
}

static bool reenter(void) {
  return ptero_generate(model, "Hi", NULL, NULL, NULL, NULL) == PTERO_STATUS_BUSY;
}

static void fails(PteroStatus status, PteroStatus expected, const char *message) {
  assert(status == expected && strstr(ptero_last_error(), message));
}

static void check_loading(const char *path) {
  const PteroStatus invalid = PTERO_STATUS_INVALID_ARGUMENT;
  assert(*ptero_last_error() == 0);
  PteroModel *none = (PteroModel *)seen;
  fails(ptero_load("absent.pte", NULL, &none), PTERO_STATUS_FAILED, "absent.pte");
  assert(none == NULL && *ptero_backend(none) == 0);
  ptero_cancel(none);
  ptero_free(none);
  fails(ptero_reset(none), invalid, "model must not be null");
  fails(ptero_generate(none, "Hi", NULL, NULL, NULL, NULL), invalid, "model must not be null");
  fails(ptero_load(NULL, NULL, &none), invalid, "path");
  fails(ptero_load(path, NULL, NULL), invalid, "model");

  PteroLoadOptions options = {.performance = "fast", .system_prompt = "abc", .threads = 1};
  fails(ptero_load(path, &options, &none), invalid, "sizeof");
  options.size = sizeof options;
  fails(ptero_load(path, &options, &none), invalid, "burst");
  options.performance = "burst";
  options.json = "{\"speculate\": \"always\"}";
  fails(ptero_load(path, &options, &none), invalid, "`speculate`");

  // An earlier release's struct ends before `json`, so that field is not read.
  options.size = offsetof(PteroLoadOptions, json);
  assert(ptero_load(path, &options, &model) == PTERO_STATUS_OK);
  assert(!strstr(ptero_warnings(model), "speculation"));
  ptero_free(model);
  options.size -= 4;
  fails(ptero_load(path, &options, &none), invalid, "sizeof");
  options.size = sizeof options + 8;
  fails(ptero_load(path, &options, &none), invalid, "sizeof");

  options.size = sizeof options;
  options.json = "{\"speculate\": \"lookup\"}";
  assert(ptero_load(path, &options, &model) == PTERO_STATUS_OK);
  assert(strstr(ptero_warnings(model), "speculation has no effect"));
}

static void check_conversation(void) {
  const PteroGenerateOptions plain = {0};
  assert(ask("Hi", plain, reenter) == PTERO_STATUS_OK && !strcmp(seen, "Ok, café"));
  assert(answer.stop == PTERO_STOP_TOKEN && answer.prompt_tokens == 34 && answer.new_tokens == 9);
  assert(ask("Hi", plain, NULL) == PTERO_STATUS_OK && answer.prompt_tokens == 66);
  for (int turn = 0; turn < 20 && !answer.dropped_turns; turn++) {
    assert(ask("Hi", plain, NULL) == PTERO_STATUS_OK);
  }
  assert(answer.dropped_turns > 0);

  char too_long[300] = {0};
  memset(too_long, 'a', sizeof too_long - 1);
  fails(ask(too_long, plain, NULL), PTERO_STATUS_PROMPT_TOO_LONG, "256");
  assert(strstr(ptero_last_fix(), "shorten the prompt") == ptero_last_fix());
  fails(ask("caf\xE9", plain, NULL), PTERO_STATUS_INVALID_ARGUMENT, "UTF-8");
  assert(*ptero_last_fix() == 0);
  fails(ask(NULL, plain, NULL), PTERO_STATUS_INVALID_ARGUMENT, "prompt");

  assert(ptero_reset(model) == PTERO_STATUS_OK);
  assert(ask("Hi", (PteroGenerateOptions){.thinking = 1}, NULL) == PTERO_STATUS_OK);
  assert(answer.prompt_tokens == 36);
}

static void check_stopping(void) {
  PteroGenerateOptions raw = {.raw = 1};
  assert(ask("0", raw, refuse) == PTERO_STATUS_OK);
  assert(answer.stop == PTERO_STOP_CANCELLED && !strcmp(seen, "123"));
  assert(ask("0", raw, cancel_from_a_thread) == PTERO_STATUS_OK);
  assert(answer.stop == PTERO_STOP_CANCELLED && !strcmp(seen, "123"));
  // A cancellation does not reach the next answer.
  assert(ask("0", raw, NULL) == PTERO_STATUS_OK && answer.stop == PTERO_STOP_CONTEXT_FULL);
  raw.max_new_tokens = 2;
  assert(ask("0", raw, NULL) == PTERO_STATUS_OK && answer.stop == PTERO_STOP_MAX_NEW_TOKENS);
  raw.top_p = 2;
  fails(ask("0", raw, NULL), PTERO_STATUS_INVALID_ARGUMENT, "top-p");
}

static bool ends_with(const char *text, const char *end) {
  return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

static void check_json(const char *model_path) {
  const PteroStatus invalid = PTERO_STATUS_INVALID_ARGUMENT;
  const char *request = "{\"prompt\": \"Hi\", \"stop\": \" ca\", \"model_sampling\": true}";
  char *json, state[1024];
  size_t count;
  assert(ptero_set_messages(model, "[]") == PTERO_STATUS_OK && ptero_context_length(model) == 256);
  assert(ptero_count_tokens(model, request, &count) == PTERO_STATUS_OK && count == 21);
  seen[0] = 0;
  assert(ptero_reply(model, request, collect, NULL, NULL, &json) == PTERO_STATUS_OK);
  assert(!strcmp(seen, "Ok,") && strstr(json, "stop_string") && strstr(json, "\"prompt_tokens\":21"));
  ptero_free_json(json);
  fails(ptero_reply(model, "{\"prompt\": \"Hi\", \"top\": 1}", NULL, NULL, NULL, &json), invalid, "`top`");
  assert(json == NULL);
  fails(ptero_reply(model, "[", NULL, NULL, NULL, NULL), invalid, "JSON");
  fails(ptero_reply(model, NULL, NULL, NULL, NULL, NULL), invalid, "request");

  strcat(strcpy(state, model_path), ".state");
  assert(ptero_save_state(model, state, NULL) == PTERO_STATUS_OK);
  assert(ptero_reset(model) == PTERO_STATUS_OK);
  fails(ptero_restore_state(model, model_path), PTERO_STATUS_BAD_STATE, "no state");
  assert(ptero_restore_state(model, state) == PTERO_STATUS_OK);
  assert(ptero_get_messages(model, &json) == PTERO_STATUS_OK && ends_with(json, "\"Ok,\"}]"));
  ptero_free_json(json);

  seen[0] = 0;
  request = "{\"raw_prompt\": \"0\", \"regex\": \"[3-9]{3}\"}";
  assert(ptero_reply(model, request, collect, NULL, NULL, NULL) == PTERO_STATUS_OK);
  assert(!strcmp(seen, "345"));

  seen[0] = 0;
  request = "{\"raw_prompt\": \"0\", \"stop_token_ids\": [52], \"reasoning_effort\": \"low\"}";
  assert(ptero_reply(model, request, collect, NULL, NULL, &json) == PTERO_STATUS_OK);
  assert(!strcmp(seen, "123") && strstr(json, "`reasoning_effort` has no effect"));
  ptero_free_json(json);
}

int main(int argc, char **argv) {
  assert(argc == 2);
  check_loading(argv[1]);
  check_conversation();
  check_stopping();
  check_json(argv[1]);
  ptero_free(model);
}
