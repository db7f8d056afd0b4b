/* tests/layouts/ruby/generate writes this file. */
{3, 1, 0, {
    .nil = 8, .last_operator_id = 169, .context_thread = 48, .thread_id = 80,
    .string_length_in_flags = 1, .array_length_mask = 3, .frame_bytes = 64,
    .frame_jit_return = 56, .body_lines = 120, .body_local_iseq = 176, .definition_id = 32,
    .merges_rescue_frames = 0, .singleton_flag = 4096, .class_variables = 8}},
{3, 2, 0, {
    .nil = 4, .last_operator_id = 169, .context_thread = 48, .thread_native = 40,
    .thread_id = 8, .array_length_mask = 127, .frame_bytes = 64, .frame_jit_return = 56,
    .body_lines = 112, .body_local_iseq = 168, .definition_id = 32,
    .merges_rescue_frames = 0, .singleton_flag = 4096, .class_variables = 32,
    .vm_shapes = 376}},
{3, 3, 0, {
    .nil = 4, .last_operator_id = 169, .context_thread = 48, .thread_native = 40,
    .thread_id = 16, .array_length_mask = 127, .frame_bytes = 56, .frame_jit_return = 48,
    .body_lines = 112, .body_local_iseq = 168, .definition_id = 32,
    .merges_rescue_frames = 0, .singleton_flag = 4096, .class_path = 152,
    .class_attached = 128, .class_flags = 149, .permanent_flag = 1}},
{3, 4, 0, {
    .nil = 4, .last_operator_id = 170, .context_thread = 48, .thread_native = 40,
    .thread_id = 16, .array_length_mask = 127, .frame_bytes = 56, .frame_jit_return = 48,
    .body_lines = 112, .body_local_iseq = 168, .definition_id = 32,
    .merges_rescue_frames = 1, .singleton_flag = 8192, .class_path = 152,
    .class_attached = 128, .class_flags = 149, .permanent_flag = 1}},
{4, 0, 0, {
    .nil = 4, .last_operator_id = 171, .context_thread = 48, .thread_native = 40,
    .thread_id = 16, .array_length_mask = 127, .frame_bytes = 56, .frame_jit_return = 48,
    .body_lines = 112, .body_local_iseq = 176, .definition_id = 32,
    .merges_rescue_frames = 1, .singleton_flag = 8192, .class_path = 152,
    .class_attached = 136, .class_flags = 149, .permanent_flag = 1}},
