/* Reads stored stacks into a profile, naming each location once, as the views would. */
#pragma once
#include "collector/query/profile.h"
#include "collector/query/sqlite/reader.h"

struct stack_reader;

struct stack_reader *stack_reader_create(struct reader *reader,
                                         const struct profile_request *request,
                                         struct profile *profile);
void stack_reader_destroy(struct stack_reader *stacks); /* Accepts NULL. */
DEFINE_OWNED(stack_reader)

/* Appends the stack to the profile's, unless focus or ignore exclude it or the reader fails. It is
 * fastest when ids rise. */
bool stack_reader_add(struct stack_reader *stacks, int64_t stack_id);
