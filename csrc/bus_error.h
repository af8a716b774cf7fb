// A mapped file that cannot be read or written raises SIGBUS. This says which file, and exits.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sysexits.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cstdint>
#include <cstring>

#if defined(__APPLE__)
#include <libproc.h>
#endif

namespace tokenmill {
namespace {

constexpr size_t kPathBytes = 4096;
struct sigaction earlier_bus_action;

// The file that is mapped at an address, or null. Its path is kept in `line`.
const char* mapped_file(uintptr_t address, char (&line)[kPathBytes]) {
#if defined(__APPLE__)
  return proc_regionfilename(getpid(), address, line, kPathBytes - 1) > 0 ? line : nullptr;
#else
  const char* path = nullptr;
  int maps = open("/proc/self/maps", O_RDONLY);
  size_t size = 0;
  for (char next; !path && read(maps, &next, 1) == 1;) {
    if (next != '\n') {
      if (size < kPathBytes - 1) line[size++] = next;
      continue;
    }
    uintptr_t first = 0, end = 0;  // A line is "first-end", four more fields, and the path.
    std::from_chars(std::from_chars(line, line + size, first, 16).ptr + 1, line + size, end, 16);
    line[size] = 0, size = 0;
    if (first <= address && address < end) path = std::strchr(line, '/');
  }
  close(maps);
  return path;
#endif
}

// A handler may not allocate, lock or unwind, so the step that faulted cannot merely fail.
void on_bus_error(int, siginfo_t* info, void*) {
  static std::atomic_flag taken;
  while (taken.test_and_set()) pause();  // Several threads may fault at once.
  char line[kPathBytes] = {};
  if (const char* path = mapped_file(uintptr_t(info->si_addr), line)) {
    char message[2 * kPathBytes] = "error: ";
    std::strcat(message, path);
    std::strcat(message,
                " was cut short while in use, or its disk is full or has failed; "
                "check the disk, and start again\n");
    [[maybe_unused]] auto written = write(STDERR_FILENO, message, std::strlen(message));
    _exit(EX_SOFTWARE);
  }
  sigaction(SIGBUS, &earlier_bus_action, nullptr);
  raise(SIGBUS);
}

void report_bus_errors() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error, action.sa_flags = SA_SIGINFO;
  [[maybe_unused]] static int once = sigaction(SIGBUS, &action, &earlier_bus_action);
}

}  // namespace
}  // namespace tokenmill
