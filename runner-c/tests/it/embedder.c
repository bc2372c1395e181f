// Embeds and reranks with the toys. The arguments are a decoder, an embedder and a reranker.

#include <assert.h>
#include <string.h>

#include "ptero.h"

static void embed(const char *path) {
  PteroEmbedder *embedder;
  assert(ptero_embedder_load(path, NULL, &embedder) == PTERO_STATUS_OK);
  assert(strstr(ptero_embedder_describe(embedder), "\"dimensions\":28"));
  const char *texts[] = {"aab", "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb", NULL};
  PteroEmbeddings *found;
  assert(ptero_embed(embedder, texts, 2, NULL, &found) == PTERO_STATUS_PROMPT_TOO_LONG && !found);
  assert(ptero_embed(embedder, texts, 3, NULL, &found) == PTERO_STATUS_INVALID_ARGUMENT);
  assert(ptero_embed(embedder, texts, 1, "{\"seed\": 1}", &found) == PTERO_STATUS_INVALID_ARGUMENT);
  assert(ptero_rerank(embedder, "a", texts, 1, NULL, &found) == PTERO_STATUS_FAILED);
  assert(ptero_embed(embedder, NULL, 0, NULL, &found) == PTERO_STATUS_OK && found->count == 0);
  ptero_embeddings_free(found);

  ptero_embedder_cancel(embedder);  // No call is under way, so this stops none.
  const char *options = "{\"dimensions\": 2, \"truncate\": true}";
  assert(ptero_embed(embedder, texts, 2, options, &found) == PTERO_STATUS_OK);
  ptero_embedder_free(embedder);
  const float expected[] = {2, 1, 0, 46};
  assert(found->count == 2 && found->dimensions == 2 && !found->order);
  assert(!memcmp(found->values, expected, sizeof expected));
  assert(found->truncated[1] == 4 && found->prompt_tokens == 53 && strstr(found->notes, "cut"));
  ptero_embeddings_free(found);
}

static void rerank(const char *path) {
  PteroEmbedder *reranker;
  assert(ptero_embedder_load(path, NULL, &reranker) == PTERO_STATUS_OK);
  const char *documents[] = {"b", "aa"};
  PteroEmbeddings *found;
  assert(ptero_rerank(reranker, "x", documents, 2, NULL, &found) == PTERO_STATUS_OK);
  assert(found->order[0] == 1 && found->values[1] == 197 && found->values[0] == -2);
  ptero_embeddings_free(found);
  ptero_embedder_free(reranker);
}

int main(int argc, char **argv) {
  assert(argc == 4);
  PteroEmbedder *embedder;
  assert(ptero_embedder_load(argv[1], NULL, &embedder) == PTERO_STATUS_FAILED && !embedder);
  assert(strstr(ptero_last_error(), "a language model"));
  embed(argv[2]);
  rerank(argv[3]);
  return 0;
}
