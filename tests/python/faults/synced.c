/* Preloaded into the server. Each sync of a store file leaves a copy, named by its inode, in the folder $SYNCED:
 * all that a power cut is bound to spare. While that folder holds a file "fail", syncs fail with EIO; while it holds
 * "skip", they succeed and keep nothing. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t copying = PTHREAD_MUTEX_INITIALIZER;

static int is_store(int fd) {
    char link[64], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(strrchr(path, '/') ?: path, "forebay.db");
}

/* Reads through the caller's descriptor, since closing another would drop SQLite's locks. */
static void keep(int fd, int folder) {
    static char buffer[1 << 16];
    struct stat file;
    int draft = openat(folder, "draft", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (draft < 0 || fstat(fd, &file)) abort();
    ssize_t count;
    for (off_t at = 0; (count = pread(fd, buffer, sizeof buffer, at)) > 0; at += count)
        if (write(draft, buffer, count) != count) abort();
    snprintf(buffer, sizeof buffer, "%llu", (unsigned long long)file.st_ino);
    if (count < 0 || close(draft) || renameat(folder, "draft", folder, buffer)) abort();
}

int fsync(int fd) {
    if (!is_store(fd)) return 0;
    pthread_mutex_lock(&copying);
    int folder = open(getenv("SYNCED"), O_DIRECTORY);
    int fails = faccessat(folder, "fail", F_OK, 0) == 0;
    if (!fails && faccessat(folder, "skip", F_OK, 0) != 0) keep(fd, folder);
    close(folder);
    pthread_mutex_unlock(&copying);
    if (fails) errno = EIO;
    return -fails;
}

int fdatasync(int fd) { return fsync(fd); }
