// Takes clang seconds to compile, some of them on stacks of over 64 KiB.
#include <regex>

bool matches(const std::string &text)
{
    return std::regex_match(text, std::regex("a+b"));
}
