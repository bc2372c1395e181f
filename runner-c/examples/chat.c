// Answers each argument as one turn of a conversation. Ctrl-C stops an answer.
//
//   cc runner-c/examples/chat.c -I runner-c/include -L target/release -lptero -o chat
//   LD_LIBRARY_PATH=target/release ./chat model.cpu.pte "Name a planet." "How big is it?"

#include <signal.h>
#include <stdio.h>

#include "ptero.h"

static PteroModel *model;

static void cancel(int number) {
  signal(number, cancel);
  ptero_cancel(model);
}

static bool print(const char *text, size_t length, uint32_t token, void *stream) {
  (void)token;
  return fwrite(text, 1, length, (FILE *)stream) == length && fflush((FILE *)stream) == 0;
}

int main(int argc, char **argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s FILE MESSAGE...\n", argv[0]);
    return 2;
  }
  PteroStatus status = ptero_load(argv[1], NULL, &model);
  signal(SIGINT, cancel);

  for (int turn = 2; turn < argc && status == PTERO_STATUS_OK; turn++) {
    PteroGenerateOptions options = {.size = sizeof options, .max_new_tokens = 256};
    PteroAnswer answer = {.size = sizeof answer};
    status = ptero_generate(model, argv[turn], &options, print, stdout, &answer);
    if (status == PTERO_STATUS_OK) {
      puts("");
      fprintf(stderr, "[%s: %zu prompt tokens, %zu new at %.1f tokens/s]\n", ptero_backend(model),
              answer.prompt_tokens, answer.new_tokens, answer.decode_tokens_per_s);
    }
  }
  if (status != PTERO_STATUS_OK) {
    fprintf(stderr, "error: %s\n", ptero_last_error());
  }
  signal(SIGINT, SIG_DFL);
  ptero_free(model);
  return status != PTERO_STATUS_OK;
}
