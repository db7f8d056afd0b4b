#include "collector/table/short_name.h"

#include "shared/base/text.h"
#include "tests/unit/shared/check.h"

static void assert_short(const char *name, size_t width, const char *expected)
{
    AUTO_FREE char *text = short_name_create(name, false, (struct name_room){width, strlen, "~"});
    assert_string_equal(text, expected);
}

TEST(an_operator_keeps_its_sign)
{
    static const char *const signs[] = {"<",  "<<",  ">",  ">>", "<=", ">=", "<=>", "<<=",
                                        "->", "->*", "()", "[]", "==", "+",  ",",   ">>="};
    for (size_t i = 0; i < COUNT_OF(signs); i++) {
        AUTO_FREE char *method = string_format("std::map<std::less<int> >::operator%s", signs[i]);
        AUTO_FREE char *expected = string_format("~operator%s", signs[i]);
        assert_short(method, 13, expected);
    }
    assert_short("std::operator< <char, std::allocator<char> >", 20, "std::operator< <>");
    assert_short("std::operator<< <std::char_traits<char> >", 20, "std::operator<< <>");
    assert_short("std::operator==<char, std::allocator<char> >", 20, "std::operator==<>");
    assert_short("std::operator<<std::allocator<char> >", 20, "std::operator<<>");
    assert_short("std::operator<<<std::allocator<char> >", 20, "std::operator<<<>");
    assert_short("call<&Key::operator<, (1>2)>::run", 20, "call<>::run");
    assert_short("shop::Price::operator std::string", 22, "~operator std::string");
}

TEST(a_lambda_keeps_the_function_that_holds_it)
{
    const char *name = "shop::Cart::sum(std::vector<int> const&)::{lambda(int)#1}::operator()";
    assert_short(name, 50, "shop::Cart::sum()::{lambda()#1}::operator()");
    assert_short(name, 35, "~sum()::{lambda()#1}::operator()");
    assert_short(name, 20, "sum()::~operator()");
    assert_short("shop::cart::sum::{{closure}}", 18, "~sum::{{closure}}");
    assert_short("example.com/shop.(*Cart).Sum.func1", 12, "~Sum.func1");
}

TEST(scopes_end_only_outside_brackets)
{
    assert_short("<alloc::vec::Vec<u8> as core::ops::Drop>::drop", 30, "~drop");
    assert_short("core::ptr::drop_in_place::<shop::Cart>", 20, "~drop_in_place::<>");
    assert_short("core::str::<impl core::fmt::Debug for str>::fmt", 20, "~fmt");
    assert_short("example.com/shop.(*Cart).Sum", 14, "~(*Cart).Sum");
    assert_short("example.com/shop.Sum[go.shape.int]", 12, "~shop.Sum[]");
    assert_short("libcodec.so.1+0x1234", 10, "libcodec.so.1+0x1234");
    assert_short("broken<a::b::c", 5, "broken<a::b::c");
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(an_operator_keeps_its_sign),
                     cmocka_unit_test(a_lambda_keeps_the_function_that_holds_it),
                     cmocka_unit_test(scopes_end_only_outside_brackets));
}
