#include "collector/inspector/protocol.h"

#include <dwarf.h>
#include <sys/socket.h>

#include "shared/base/files.h"
#include "shared/wire/arch.h"

#define RULE_HEAD_BYTES offsetof(struct unwind_rule, registers)

union control_message {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(FILE_ROLE_COUNT * sizeof(int))];
};

void descriptors_deinit(struct descriptors *descriptors)
{
    while (descriptors->count > 0)
        file_close(&descriptors->fds[--descriptors->count]);
}

ssize_t protocol_send(int socket, const void *bytes, size_t size,
                      const struct descriptors *attached)
{
    struct iovec data = {.iov_base = (void *)bytes, .iov_len = size};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    union control_message control = {.bytes = {0}};
    if (attached && attached->count > 0) {
        size_t fd_bytes = attached->count * sizeof(int);
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(fd_bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control.bytes + CMSG_LEN(0), attached->fds, fd_bytes);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(fd_bytes);
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool protocol_receive(int socket, void *bytes, size_t size, struct descriptors *attached)
{
    for (size_t done = 0; done < size;) {
        struct iovec data = {.iov_base = (char *)bytes + done, .iov_len = size - done};
        union control_message control;
        struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
        ssize_t count = recvmsg(socket, &message, 0);
        if (count <= 0 || (message.msg_flags & MSG_CTRUNC))
            return false;
        if (message.msg_controllen > 0) {
            attached->count = (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
            memcpy(attached->fds, control.bytes + CMSG_LEN(0), attached->count * sizeof(int));
        }
        done += (size_t)count;
    }
    return true;
}

void protocol_write_rule(struct buffer *out, const struct unwind_rule *rule)
{
    buffer_append(out, rule, RULE_HEAD_BYTES);
    buffer_append(out, rule->registers, rule->register_count * sizeof rule->registers[0]);
    buffer_append(out, rule->operations, rule->operation_count * sizeof rule->operations[0]);
}

static bool is_valid(const struct unwind_rule *rule, const struct rule_value *value)
{
    if (value->how > RULE_EXPRESSION || value->base >= ARCH_REGISTER_COUNT ||
        value->first_operation + value->operation_count > rule->operation_count)
        return false;
    for (size_t i = 0; i < value->operation_count; i++) {
        const struct rule_operation *operation = &rule->operations[value->first_operation + i];
        if ((operation->atom == DW_OP_skip || operation->atom == DW_OP_bra) &&
            (uint64_t)operation->operand > value->operation_count)
            return false;
    }
    return true;
}

void protocol_read_rule(struct cursor *in, struct unwind_rule *rule)
{
    memset(rule, 0, sizeof *rule);
    cursor_read(in, rule, RULE_HEAD_BYTES);
    if (rule->register_count > RULE_MAX_REGISTERS || rule->operation_count > RULE_MAX_OPERATIONS ||
        *(const uint8_t *)&rule->is_signal_frame > 1 || rule->source > RULE_GUESSED) {
        cursor_fail(in);
        return;
    }
    cursor_read(in, rule->registers, rule->register_count * sizeof rule->registers[0]);
    cursor_read(in, rule->operations, rule->operation_count * sizeof rule->operations[0]);
    bool valid = is_valid(rule, &rule->cfa) && is_valid(rule, &rule->return_address);
    for (size_t i = 0; valid && i < rule->register_count; i++)
        valid = rule->registers[i].number < ARCH_REGISTER_COUNT &&
                is_valid(rule, &rule->registers[i].value);
    if (!valid)
        cursor_fail(in);
}

void protocol_write_text(struct buffer *out, const char *text)
{
    buffer_append(out, text, strlen(text) + 1);
}

void protocol_write_id(struct buffer *out, const struct binary_id *id)
{
    buffer_append_varint(out, id->size);
    buffer_append(out, id->bytes, id->size);
}

void protocol_read_id(struct cursor *in, struct binary_id *id)
{
    *id = (struct binary_id){.size = (uint8_t)cursor_index(in, BINARY_ID_MAX_BYTES + 1)};
    cursor_read(in, id->bytes, id->size);
}

void protocol_write_companion(struct buffer *out, const struct companion *companion)
{
    buffer_append_varint(out, companion->kind);
    protocol_write_id(out, &companion->id);
    protocol_write_text(out, companion->name);
    protocol_write_text(out, companion->directory);
    buffer_append_varint(out, companion->crc);
}

void protocol_read_companion(struct cursor *in, struct companion *companion)
{
    *companion = (struct companion){.kind = cursor_index(in, COMPANION_KIND_COUNT)};
    protocol_read_id(in, &companion->id);
    snprintf(companion->name, sizeof companion->name, "%s", cursor_string(in));
    snprintf(companion->directory, sizeof companion->directory, "%s", cursor_string(in));
    companion->crc = (uint32_t)cursor_varint(in);
}
