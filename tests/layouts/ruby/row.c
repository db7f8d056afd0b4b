/* Prints the members of one release's struct ruby_offsets. `generate` compiles it with that
 * release's internal headers. It also checks what agent/runtimes/ruby/objects.h takes as fixed. */
#include "ruby/ruby.h"
#include "ruby/version.h"

#include "vm_core.h"

#include "internal/class.h"
#include "iseq.h"
#include "method.h"
#if RUBY_API_VERSION_CODE == 30200
#include "shape.h"
#endif

#define SHOW(name, value) printf(".%s = %zu,\n", #name, (size_t)(value))
#define FIXED(value, expected) _Static_assert((value) == (expected), #value " has changed")
#define BODY(member) offsetof(struct rb_iseq_constant_body, member)

FIXED(offsetof(rb_execution_context_t, vm_stack), 0);
FIXED(offsetof(rb_execution_context_t, vm_stack_size), 8);
FIXED(offsetof(rb_execution_context_t, cfp), 16);
FIXED(offsetof(rb_execution_context_t, tag), 24);
FIXED(offsetof(rb_control_frame_t, pc), 0);
FIXED(offsetof(rb_control_frame_t, iseq), 16);
FIXED(offsetof(rb_control_frame_t, ep), 32);
FIXED(offsetof(struct rb_vm_tag, retval), 8);
FIXED(offsetof(struct rb_vm_tag, buf), 16);
FIXED(offsetof(struct rb_vm_tag, prev), 56);
FIXED(offsetof(rb_iseq_t, body), 16);
FIXED(BODY(type), 0);
FIXED(ISEQ_TYPE_RESCUE, 4);
FIXED(ISEQ_TYPE_ENSURE, 5);
FIXED(ISEQ_TYPE_EVAL, 6);
FIXED(BODY(parent_iseq) + 8, BODY(local_iseq));
FIXED(BODY(iseq_size), 4);
FIXED(BODY(iseq_encoded), 8);
FIXED(BODY(location.pathobj), 64);
FIXED(BODY(location.label), 80);
FIXED(BODY(local_iseq) - BODY(insns_info.body) == 56 ||
      BODY(local_iseq) - BODY(insns_info.body) == 64, true);
FIXED(BODY(insns_info.body) + 16, BODY(insns_info.size));
FIXED(BODY(insns_info.body) + 24, BODY(insns_info.succ_index_table));
FIXED(sizeof(struct iseq_insn_info_entry), 12);
FIXED(offsetof(struct iseq_insn_info_entry, line_no), 0);
FIXED(offsetof(rb_callable_method_entry_t, def), 16);
FIXED(offsetof(rb_callable_method_entry_t, owner), 32);
FIXED(offsetof(rb_method_definition_t, body.iseq.iseqptr), 8);
FIXED(offsetof(struct vm_svar, cref_or_me), 8);
FIXED(offsetof(struct RString, as.heap.ptr), 24);
FIXED(offsetof(struct RArray, as.heap.len), 16);
FIXED(offsetof(struct RArray, as.heap.ptr), 32);
FIXED(offsetof(struct RArray, as.ary), 16);
FIXED(RSTRING_NOEMBED, 1 << 13);
FIXED(RARRAY_EMBED_FLAG, 1 << 13);
FIXED(RARRAY_EMBED_LEN_SHIFT, 15);
FIXED(RUBY_ID_SCOPE_SHIFT, 4);
FIXED(RUBY_T_CLASS, 2);
FIXED(RUBY_T_MODULE, 3);
FIXED(RUBY_T_STRING, 5);
FIXED(RUBY_T_ARRAY, 7);
FIXED(RUBY_T_IMEMO, 0x1a);
FIXED(RUBY_T_MOVED, 0x1e);
FIXED(RUBY_FL_USHIFT, 12);
FIXED(imemo_svar, 2);
FIXED(imemo_ment, 6);
FIXED(imemo_iseq, 7);
FIXED(VM_FRAME_MAGIC_MASK, 0x7fff0001);
FIXED(VM_FRAME_MAGIC_METHOD, 0x11110001);
FIXED(VM_FRAME_MAGIC_BLOCK, 0x22220001);
FIXED(VM_FRAME_MAGIC_CLASS, 0x33330001);
FIXED(VM_FRAME_MAGIC_TOP, 0x44440001);
FIXED(VM_FRAME_MAGIC_CFUNC, 0x55550001);
FIXED(VM_FRAME_MAGIC_IFUNC, 0x66660001);
FIXED(VM_FRAME_MAGIC_EVAL, 0x77770001);
FIXED(VM_FRAME_MAGIC_RESCUE, 0x78880001);
FIXED(VM_FRAME_MAGIC_DUMMY, 0x79990001);
FIXED(VM_FRAME_FLAG_FINISH, 0x20);
FIXED(VM_ENV_FLAG_LOCAL, 2);

static void show_classes(void)
{
    SHOW(singleton_flag, RUBY_FL_SINGLETON);
#if RUBY_API_VERSION_CODE == 30100
    FIXED(offsetof(st_table, entries_bound), 40);
    FIXED(offsetof(st_table, entries), 48);
    FIXED(offsetof(struct RClass, ptr), 24);
    SHOW(class_variables, offsetof(rb_classext_t, iv_tbl));
#elif RUBY_API_VERSION_CODE == 30200
    FIXED(SHAPE_FLAG_SHIFT, 32);
    FIXED(sizeof(rb_shape_t), 32);
    FIXED(offsetof(rb_shape_t, edge_name), 8);
    FIXED(offsetof(rb_shape_t, next_iv_index), 16);
    FIXED(offsetof(rb_shape_t, parent_id), 28);
    SHOW(class_variables, &RCLASS_EXT(0)->iv_ptr);
    SHOW(vm_shapes, offsetof(rb_vm_t, shape_list));
#else
    size_t start = sizeof(struct RClass);
    SHOW(class_path, start + offsetof(rb_classext_t, classpath));
    SHOW(class_attached, start + offsetof(rb_classext_t, as.singleton_class.attached_object));
    static const rb_classext_t permanent = {.permanent_classpath = true};
    const unsigned char *bytes = (const unsigned char *)&permanent;
    size_t at = 0;
    while (!bytes[at])
        at++;
    SHOW(class_flags, start + at);
    SHOW(permanent_flag, bytes[at]);
#endif
}

int main(void)
{
    SHOW(nil, RUBY_Qnil);
    SHOW(last_operator_id, tLAST_OP_ID);
    SHOW(context_thread, offsetof(rb_execution_context_t, thread_ptr));
#if RUBY_API_VERSION_CODE == 30100
    SHOW(thread_id, offsetof(rb_thread_t, thread_id));
    FIXED(offsetof(struct RString, as.embed.ary), 16);
    FIXED(RSTRING_EMBED_LEN_SHIFT, 14);
    SHOW(string_length_in_flags, true);
#else
    SHOW(thread_native, offsetof(rb_thread_t, nt));
    SHOW(thread_id, offsetof(struct rb_native_thread, thread_id));
    FIXED(offsetof(struct RString, as.embed.ary), 24);
#endif
    SHOW(array_length_mask, RARRAY_EMBED_LEN_MASK >> RARRAY_EMBED_LEN_SHIFT);
    SHOW(frame_bytes, sizeof(rb_control_frame_t));
    SHOW(frame_jit_return, offsetof(rb_control_frame_t, jit_return));
    SHOW(body_lines, BODY(insns_info.body));
    SHOW(body_local_iseq, BODY(local_iseq));
    SHOW(definition_id, offsetof(rb_method_definition_t, original_id));
    SHOW(merges_rescue_frames, RUBY_API_VERSION_CODE >= 30400);
    show_classes();
}
