// The tests find their lines by the comments in capitals.
#include "burn.h"

namespace shop
{

template <typename T> struct Till {
    __attribute__((always_inline)) T add_up(long ms) const
    {
        return burn(ms) + 3; // CALLS BURN
    }
};

DISTINCT unsigned close_day(long ms)
{
    return Till<unsigned>().add_up(ms) * 5; // CALLS ADD_UP
}

} // namespace shop

int main()
{
    return shop::close_day(200) == 0; // CALLS CLOSE_DAY
}
