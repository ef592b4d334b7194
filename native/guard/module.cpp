// The Python module `treadle._guard`. Reading a mapped page that its file no longer has raises
// SIGBUS, which would end the process. In a guarded range it reads zeros, and the guard notes it.
#include <nanobind/nanobind.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace nb = nanobind;

namespace treadle {
namespace {

// The handler may walk the list at any moment, so ranges are reused and never freed.
// All else runs under the GIL.
struct Range {
  std::atomic<uintptr_t> start, end;  // `end` is 0 while it is unused
  std::atomic<bool> has_faulted;
  Range* next;
};

std::atomic<Range*> ranges;
const uintptr_t page_size = sysconf(_SC_PAGESIZE);
struct sigaction displaced;
std::atomic<bool> has_passed_on;

bool fill_with_zeros(uintptr_t address) {
  for (Range* range = ranges; range; range = range->next) {
    const uintptr_t end = range->end;
    if (address >= end || address < range->start || end != range->end) continue;
    range->has_faulted = true;
    const uintptr_t page = address - address % page_size;
    return mmap(reinterpret_cast<void*>(page), end - page, PROT_READ,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void*) {
  const int saved_errno = errno;
  const bool is_fault = info->si_code == BUS_ADRERR || info->si_code == BUS_OBJERR;
  if (!is_fault || !fill_with_zeros(reinterpret_cast<uintptr_t>(info->si_addr))) {
    // The displaced handler may hand the signal back, as `faulthandler` does.
    if (has_passed_on.exchange(true))
      signal(number, SIG_DFL);
    else
      sigaction(number, &displaced, nullptr);
    if (!is_fault) raise(number);  // a fault comes again by itself
  }
  errno = saved_errno;
}

void install_handler() {
  struct sigaction current, ours = {};
  sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_bus_error) return;
  displaced = current;
  has_passed_on = false;
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, nullptr);
}

class Guard {
 public:
  Guard(uintptr_t start, size_t size) : range_(ranges) {
    while (range_ && range_->end) range_ = range_->next;
    if (!range_) ranges = range_ = new Range{0, 0, false, ranges};
    range_->has_faulted = false;
    range_->start = start;
    range_->end = start + size;
    install_handler();
  }
  Guard(const Guard&) = delete;
  ~Guard() { range_->end = 0; }

  bool has_faulted() const {
    install_handler();  // again, if a library has put its own in its place
    return range_->has_faulted;
  }

 private:
  Range* range_;
};

}  // namespace
}  // namespace treadle

NB_MODULE(_guard, m) {
  nb::set_leak_warnings(false);  // a model may well live until the interpreter exits
  nb::class_<treadle::Guard>(m, "Guard", nb::is_weak_referenceable())
      .def(nb::init<uintptr_t, size_t>())
      .def("has_faulted", &treadle::Guard::has_faulted);
}
