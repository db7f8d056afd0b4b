/* An addon without frame pointers. call(f) calls f from C, and spin(n) burns time in C. */
#include <node_api.h>

static __attribute__((noinline)) napi_value call_from_addon(napi_env env, napi_value function)
{
    napi_value result = NULL;
    __asm__ volatile("xor %%ebp, %%ebp" ::: "rbp");
    napi_call_function(env, function, function, 0, NULL, &result);
    return result;
}

static napi_value first_argument(napi_env env, napi_callback_info info)
{
    size_t count = 1;
    napi_value argument;
    napi_get_cb_info(env, info, &count, &argument, NULL, NULL);
    return argument;
}

static napi_value addon_call(napi_env env, napi_callback_info info)
{
    return call_from_addon(env, first_argument(env, info));
}

static napi_value addon_spin(napi_env env, napi_callback_info info)
{
    uint32_t count = 0;
    napi_get_value_uint32(env, first_argument(env, info), &count);
    while (count-- > 0)
        __asm__ volatile("xor %%ebp, %%ebp" ::: "rbp");
    return NULL;
}

NAPI_MODULE_INIT()
{
    napi_property_descriptor methods[] = {{.utf8name = "call", .method = addon_call},
                                          {.utf8name = "spin", .method = addon_spin}};
    napi_define_properties(env, exports, 2, methods);
    return exports;
}
