/* Preloaded into the server. Before each change to a file in the folder $DISK_DATA, it notes what that will overwrite,
 * and after each sync, when that began. From those notes, in the folder $DISK_NOTES, disk.py can undo any of the writes
 * that no sync has covered. While that folder holds a file "fail", syncs fail with EIO. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

/* A sync takes this long, so that kills land in it as they would with a real disk. */
#define SYNC_MICROSECONDS 500

enum kind { CHANGED, SYNCED, DELETED };

/* A CHANGED is followed by what the range held, as far as it was within `size_before`. */
struct note {
    int64_t kind, at, inode, size_before, start, end;
};

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int is_data(int fd) {
    char link[64], path[PATH_MAX] = {0};
    const char *data = getenv("DISK_DATA");
    struct stat file;
    if (fstat(fd, &file) || !S_ISREG(file.st_mode)) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && !strncmp(path, data, strlen(data));
}

/* Each process has its own file of notes, since a kill can cut the last one short. */
static void add(struct note note, void *old, size_t count) {
    static int notes = -1;
    if (notes < 0) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%020lld.notes", getenv("DISK_NOTES"), (long long)now());
        notes = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    }
    struct iovec parts[] = {{&note, sizeof note}, {old, count}};
    if (syscall(SYS_writev, notes, parts, 2) != (long)(sizeof note + count)) abort();
}

/* Reads through the caller's descriptor where it can, since closing another would drop SQLite's locks. */
static void read_range(int fd, void *into, ssize_t count, off_t start) {
    char link[64];
    if (!count || pread(fd, into, count, start) == count) return;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    int readable = open(link, O_RDONLY);
    if (pread(readable, into, count, start) != count || close(readable)) abort();
}

enum { AT_POSITION = -1, TO_END = -1 };

/* Takes the turn, which `done` gives back. */
static void about_to_change(int fd, off_t start, ssize_t length) {
    struct stat file;
    pthread_mutex_lock(&turn);
    if (fstat(fd, &file)) abort();
    if (start == AT_POSITION) start = fcntl(fd, F_GETFL) & O_APPEND ? file.st_size : lseek(fd, 0, SEEK_CUR);
    off_t end = length != TO_END ? start + length : file.st_size > start ? file.st_size : start;
    off_t held_to = end < file.st_size ? end : file.st_size;
    size_t count = held_to > start ? held_to - start : 0;
    void *old = malloc(count + 1);
    read_range(fd, old, count, start);
    add((struct note){CHANGED, now(), file.st_ino, file.st_size, start, end}, old, count);
    free(old);
}

static long done(long result) {
    pthread_mutex_unlock(&turn);
    return result;
}

#define CHANGE(start, length, call) (is_data(fd) ? (about_to_change(fd, start, length), done(call)) : call)

static ssize_t total(const struct iovec *parts, int count) {
    return count ? (ssize_t)parts->iov_len + total(parts + 1, count - 1) : 0;
}

ssize_t write(int fd, const void *bytes, size_t count) {
    return CHANGE(AT_POSITION, count, syscall(SYS_write, fd, bytes, count));
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
    return CHANGE(AT_POSITION, total(parts, count), syscall(SYS_writev, fd, parts, count));
}

ssize_t pwrite(int fd, const void *bytes, size_t count, off_t start) {
    return CHANGE(start, count, syscall(SYS_pwrite64, fd, bytes, count, start));
}

ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t start) {
    return CHANGE(start, total(parts, count), syscall(SYS_pwritev, fd, parts, count, start, 0));
}

int ftruncate(int fd, off_t size) { return CHANGE(size, TO_END, syscall(SYS_ftruncate, fd, size)); }

/* It covers only the writes that came before it began. */
int fsync(int fd) {
    char path[PATH_MAX];
    struct stat file;
    if (!is_data(fd) || fstat(fd, &file)) return 0;
    snprintf(path, sizeof path, "%s/fail", getenv("DISK_NOTES"));
    if (access(path, F_OK) == 0) return errno = EIO, -1;
    pthread_mutex_lock(&turn);
    int64_t began = done(now());
    usleep(SYNC_MICROSECONDS);
    pthread_mutex_lock(&turn);
    add((struct note){SYNCED, began, file.st_ino, 0, 0, 0}, NULL, 0);
    return done(0);
}

/* Another file may be given the inode. */
int unlink(const char *path) {
    struct stat file;
    pthread_mutex_lock(&turn);
    int is_last_name = lstat(path, &file) == 0 && file.st_nlink == 1;
    int result = syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    if (result == 0 && is_last_name) add((struct note){DELETED, now(), file.st_ino, 0, 0, 0}, NULL, 0);
    return done(result);
}

int fdatasync(int) __attribute__((alias("fsync")));
int ftruncate64(int, off64_t) __attribute__((alias("ftruncate")));
ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));
ssize_t pwritev64(int, const struct iovec *, int, off64_t) __attribute__((alias("pwritev")));
