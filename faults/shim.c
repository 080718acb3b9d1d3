/* Loaded with LD_PRELOAD, this shows a hook each call that changes a file under one folder, before
 * the call is made. The hook returns 0 to let it go ahead, or an errno to make it fail. It sees
 * TensorStore's calls as well as Python's. shim.py builds it and sets the hook.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

typedef int (*hook_type)(const char *operation, const char *path);
static hook_type hook;
static char folder[PATH_MAX];
static __thread int in_hook;

void shim_watch(const char *path, hook_type function) {
  snprintf(folder, sizeof folder, "%s", path);
  hook = function;
}

/* `name` is relative to the descriptor `at`. With no name, the descriptor itself is meant. */
static int fails(const char *operation, int at, const char *name) {
  char given[2 * PATH_MAX], real[2 * PATH_MAX];
  hook_type function = hook;
  if (!function || in_hook) return 0;
  int before = errno, code = 0;
  if (name && (name[0] == '/' || at == AT_FDCWD))
    snprintf(given, sizeof given, "%s%s", name[0] == '/' ? "" : "./", name);
  else
    snprintf(given, sizeof given, "/proc/self/fd/%d%s%s", at, name ? "/" : "", name ? name : "");
  for (size_t end = strlen(given); end > 1 && given[end - 1] == '/';) given[--end] = 0;
  char *last = name ? strrchr(given, '/') : NULL;
  if (last) *last = 0;
  if (realpath(given, real)) {
    if (last) strcat(strcat(real, "/"), last + 1);
    if (!strncmp(real, folder, strlen(folder))) {
      in_hook = 1;
      code = function(operation, real);
      in_hook = 0;
    }
  }
  errno = code ? code : before;
  return code;
}

#define REAL(type, name, parameters) \
  static type(*real) parameters;     \
  if (!real) real = dlsym(RTLD_NEXT, #name)

#define WRAP(type, name, parameters, arguments, operation, at, path) \
  type name parameters {                                             \
    REAL(type, name, parameters);                                    \
    return fails(operation, at, path) ? -1 : real arguments;         \
  }

typedef const char *text;
WRAP(ssize_t, write, (int f, const void *b, size_t n), (f, b, n), "write", f, NULL)
WRAP(ssize_t, writev, (int f, const void *v, int n), (f, v, n), "write", f, NULL)
WRAP(ssize_t, pwrite, (int f, const void *b, size_t n, off_t o), (f, b, n, o), "write", f, NULL)
WRAP(ssize_t, pwrite64, (int f, const void *b, size_t n, off_t o), (f, b, n, o), "write", f, NULL)
WRAP(int, ftruncate, (int f, off_t n), (f, n), "truncate", f, NULL)
WRAP(int, ftruncate64, (int f, off_t n), (f, n), "truncate", f, NULL)
WRAP(int, fsync, (int f), (f), "sync", f, NULL)
WRAP(int, fdatasync, (int f), (f), "sync", f, NULL)
WRAP(int, flock, (int f, int how), (f, how), "lock", f, NULL)
WRAP(int, mkdir, (text p, mode_t m), (p, m), "mkdir", AT_FDCWD, p)
WRAP(int, mkdirat, (int at, text p, mode_t m), (at, p, m), "mkdir", at, p)
WRAP(int, rmdir, (text p), (p), "remove", AT_FDCWD, p)
WRAP(int, unlink, (text p), (p), "remove", AT_FDCWD, p)
WRAP(int, unlinkat, (int at, text p, int how), (at, p, how), "remove", at, p)
WRAP(int, rename, (text a, text b), (a, b), "rename", AT_FDCWD, a)
WRAP(int, renameat, (int f, text a, int g, text b), (f, a, g, b), "rename", f, a)
WRAP(int, renameat2, (int f, text a, int g, text b, unsigned how), (f, a, g, b, how), "rename", f, a)
WRAP(int, link, (text a, text b), (a, b), "link", AT_FDCWD, b)
WRAP(int, linkat, (int f, text a, int g, text b, int how), (f, a, g, b, how), "link", g, b)
WRAP(int, symlink, (text a, text b), (a, b), "link", AT_FDCWD, b)
WRAP(int, symlinkat, (text a, int g, text b), (a, g, b), "link", g, b)

#define LAST_ARGUMENT(type, after) \
  va_list rest;                    \
  va_start(rest, after);           \
  type last = va_arg(rest, type);  \
  va_end(rest)

#define WRAP_OPEN(name, parameters, arguments, at)                           \
  int name parameters {                                                      \
    REAL(int, name, parameters);                                             \
    LAST_ARGUMENT(int, flags);                                               \
    if (flags & O_DIRECT && fails("direct", at, p)) return -1;               \
    return flags & O_CREAT && fails("create", at, p) ? -1 : real arguments;  \
  }

WRAP_OPEN(open, (text p, int flags, ...), (p, flags, last), AT_FDCWD)
WRAP_OPEN(open64, (text p, int flags, ...), (p, flags, last), AT_FDCWD)
WRAP_OPEN(openat, (int at, text p, int flags, ...), (at, p, flags, last), at)
WRAP_OPEN(openat64, (int at, text p, int flags, ...), (at, p, flags, last), at)

#define WRAP_FCNTL(name)                                                                    \
  int name(int f, int what, ...) {                                                          \
    REAL(int, name, (int, int, ...));                                                       \
    LAST_ARGUMENT(long, what);                                                              \
    int locks = what == F_SETLK || what == F_SETLKW || what == F_OFD_SETLK ||               \
                what == F_OFD_SETLKW;                                                       \
    if (what == F_SETFL && last & O_DIRECT && fails("direct", f, NULL)) return -1;          \
    return locks && fails("lock", f, NULL) ? -1 : real(f, what, last);                      \
  }

WRAP_FCNTL(fcntl)
WRAP_FCNTL(fcntl64)
