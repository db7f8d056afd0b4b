#include "shared/wire/boost.h"

#include <stdio.h>

void boost_deinit(struct boost *boost)
{
    ARRAY_EACH (service, boost->services)
        free(*service);
    ARRAY_FREE(boost->services);
    ARRAY_EACH (label, boost->labels) {
        free(label->key);
        free(label->value);
    }
    ARRAY_FREE(boost->labels);
}

bool boost_check_size(const struct boost *boost, struct error *err)
{
    size_t bytes = 0;
    ARRAY_EACH (service, boost->services)
        bytes += strlen(*service) + 1;
    ARRAY_EACH (label, boost->labels)
        bytes += strlen(label->key) + strlen(label->value) + 2;
    return bytes <= BOOST_MAX_SELECTOR_BYTES ||
           error_set(err, ERROR_INPUT, "a boost's services and labels have at most %d bytes",
                     BOOST_MAX_SELECTOR_BYTES);
}

void boost_pack(const struct boost *boost, const struct boost_answer *answer, struct buffer *out)
{
    pack_map(out, answer ? 8 : 5);
    pack_uint_field(out, "boost", boost->id);
    pack_uint_field(out, "hz", boost->hz);
    pack_int_field(out, "duration_ms", boost->duration_ms);
    pack_string(out, "services");
    pack_array(out, boost->services.count);
    ARRAY_EACH (service, boost->services)
        pack_string(out, *service);
    pack_string(out, "labels");
    pack_array(out, boost->labels.count);
    ARRAY_EACH (label, boost->labels) {
        pack_array(out, 2);
        pack_string(out, label->key);
        pack_string(out, label->value);
    }
    if (!answer)
        return;
    pack_uint_field(out, "status", answer->status);
    pack_uint_field(out, "granted_hz", answer->hz);
    pack_string_field(out, "reason", answer->reason);
}

bool boost_read(struct boost *boost, struct document *message, struct error *err)
{
    uint64_t id = DOCUMENT_GET(uint, message, "boost"), hz = DOCUMENT_GET(uint, message, "hz");
    uint64_t duration_ms = DOCUMENT_GET(uint, message, "duration_ms");
    boost->id = (uint32_t)id;
    boost->hz = (uint32_t)MIN(hz, BOOST_MAX_HZ);
    boost->duration_ms = (int64_t)MIN(duration_ms, BOOST_MAX_DURATION_MS);

    const msgpack_object *services = document_field(message, "services");
    const msgpack_object *labels = document_field(message, "labels");
    size_t service_count = document_length(message, services);
    size_t label_count = document_length(message, labels);
    if (service_count + label_count > BOOST_MAX_SELECTOR_BYTES)
        return error_set(err, ERROR_INPUT, "malformed boost: it has too many services and labels");
    for (size_t i = 0; i < service_count; i++)
        ARRAY_PUSH(boost->services, string_copy(DOCUMENT_AT(string, message, services, i)));
    for (size_t i = 0; i < label_count; i++) {
        const msgpack_object *pair = document_item(message, labels, i);
        char *key = string_copy(DOCUMENT_AT(string, message, pair, 0));
        char *value = string_copy(DOCUMENT_AT(string, message, pair, 1));
        ARRAY_PUSH(boost->labels, (struct boost_label){key, value});
    }
    /* A list of the wrong type reads as empty, which would select every process. */
    if (message->mistyped)
        return error_set(err, ERROR_INPUT, "malformed boost: a value has the wrong type");
    if (id == 0 || id > UINT32_MAX)
        return error_set(err, ERROR_INPUT, "malformed boost: it has no valid id");
    return boost_check_size(boost, err) || error_wrap(err, "malformed boost");
}

struct boost_answer boost_read_answer(struct document *message)
{
    uint64_t status = DOCUMENT_GET(uint, message, "status");
    uint64_t hz = DOCUMENT_GET(uint, message, "granted_hz");
    struct boost_answer answer = {status <= BOOST_CANCELLED ? status : BOOST_UNABLE,
                                  (uint32_t)MIN(hz, BOOST_MAX_HZ)};
    snprintf(answer.reason, sizeof answer.reason, "%s", DOCUMENT_GET(string, message, "reason"));
    return answer;
}
