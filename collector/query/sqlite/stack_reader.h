/* Reads stored stacks into a builder, naming each location once, as the views would. */
#pragma once
#include "collector/query/builder.h"
#include "collector/query/sqlite/reader.h"

struct stack_reader;

struct stack_reader *stack_reader_create(struct reader *reader, struct builder *builder);
void stack_reader_destroy(struct stack_reader *stacks); /* Accepts NULL. */
DEFINE_OWNED(stack_reader)

/* Returns what builder_end_stack does. It is fastest when ids rise. */
uint32_t stack_reader_add(struct stack_reader *stacks, int64_t stack_id);
