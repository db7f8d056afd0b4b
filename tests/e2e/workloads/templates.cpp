// Something for the compiler to chew on. It is never run.
#include <algorithm>
#include <functional>
#include <map>
#include <sstream>
#include <unordered_map>
#include <vector>

template <int N> std::string index(std::vector<std::string> words)
{
    std::map<std::pair<int, std::string>, std::vector<std::array<int, N>>> places;
    std::unordered_map<std::string, std::function<int()>> lengths;
    std::stable_sort(words.begin(), words.end(), [](auto &a, auto &b) { return a[N] < b[N]; });
    std::ostringstream out;
    for (auto &word : words) {
        places[{N, word}].push_back({});
        lengths[word] = [=] { return word.size(); };
        out << places.size() << lengths[word]();
    }
    return out.str();
}

template std::string index<1>(std::vector<std::string>);
template std::string index<2>(std::vector<std::string>);
