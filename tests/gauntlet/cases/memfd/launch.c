#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    int file = open("prog", O_RDONLY | O_CLOEXEC), memory = memfd_create("prog", MFD_CLOEXEC);
    if (argc != 1 || sendfile(memory, file, NULL, 1 << 24) <= 0 || unlink("prog"))
        return 1;
    return fexecve(memory, argv, environ);
}
