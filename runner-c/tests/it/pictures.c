// Shows pictures to the toys. The arguments are one that cannot see, and one that can.

#include <assert.h>
#include <string.h>

#include "ptero.h"

static PteroStatus ask(PteroModel *model, const PteroPicture *picture, const char *expected) {
  const char *request = "{\"prompt\": \"What?\", \"max_tiles\": 1}";
  char *answer;
  size_t count = picture ? 1 : 0;
  PteroStatus status =
      ptero_reply_with_pictures(model, request, picture, count, NULL, NULL, NULL, &answer);
  assert(strstr(status == PTERO_STATUS_OK ? answer : ptero_last_error(), expected));
  ptero_free_json(answer);
  return status;
}

int main(int argc, char **argv) {
  assert(argc == 3);
  const char ppm[] = "P6\n2 1\n255\nabcdef";
  const PteroPicture file = {ppm, sizeof ppm - 1, 0, 0, 0};
  PteroPicture pixels = {"stuvwxyz", 8, 2, 1, 4};
  const PteroStatus refused = PTERO_STATUS_INVALID_ARGUMENT;
  PteroModel *model;
  assert(ptero_load(argv[1], NULL, &model) == PTERO_STATUS_OK && !ptero_takes_pictures(model));
  assert(ask(model, &file, "cannot see pictures") == refused);
  ptero_free(model);

  assert(ptero_load(argv[2], NULL, &model) == PTERO_STATUS_OK && ptero_takes_pictures(model));
  assert(ask(model, &file, "\"encoded_tiles\":1") == PTERO_STATUS_OK);
  assert(ask(model, NULL, "\"encoded_tiles\":0") == PTERO_STATUS_OK);
  assert(ask(model, &pixels, "\"encoded_tiles\":1") == PTERO_STATUS_OK);
  pixels.channels = 3;
  assert(ask(model, &pixels, "8") == refused);
  pixels.channels = 0;
  assert(ask(model, &pixels, "channels") == refused);
  pixels.data = NULL;
  assert(ask(model, &pixels, "null") == refused);
  ptero_free(model);
  return 0;
}
