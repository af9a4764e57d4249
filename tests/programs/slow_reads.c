/* For LD_PRELOAD: pauses after each read, for longer than the server takes to end a finished job. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

ssize_t recv(int socket, void *buffer, size_t length, int flags) {
    ssize_t (*real)(int, void *, size_t, int) = dlsym(RTLD_NEXT, "recv");
    ssize_t received = real(socket, buffer, length, flags);
    if (received > 0) {
        usleep(1300000);
    }
    return received;
}
