// What the docs' C snippets take for granted.
#include <ptero.h>
#include <stdio.h>

// FUNCTIONS

int main(void) {
  PteroModel *model;
  if (ptero_load("model.pte", NULL, &model) != PTERO_STATUS_OK) return 1;
  {
    // STATEMENTS
  }
  ptero_free(model);
  return 0;
}
