/* chameleon COMMAND...: works, renames itself, works again, and becomes the command. */
#include <sys/prctl.h>
#include <unistd.h>

#include "burn.h"

DISTINCT static unsigned before_rename(void)
{
    return burn(150) + 1;
}

DISTINCT static unsigned after_rename(void)
{
    return burn(150) + 2;
}

int main(int argc, char **argv)
{
    before_rename();
    prctl(PR_SET_NAME, "new name");
    after_rename();
    return argc < 2 || execv(argv[1], argv + 1);
}
