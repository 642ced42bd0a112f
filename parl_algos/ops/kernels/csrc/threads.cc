#include "threads.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace parl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Size kMostSlots = 64;
constexpr Size kMultiplicationsForAThread = 1 << 19;  // About ten microseconds.
// Waking a core can take longer than a whole layer, so a worker stays up between operators.
constexpr auto kStayAwake = std::chrono::milliseconds(1);

std::atomic<int> allowed_threads{1};

// Threads that start while this lives inherit its mask, so signals go to Python's own threads.
class SignalsBlocked {
#ifndef _WIN32
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }

  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
#endif
};

class Pool {
 public:
  // Returns false, and does nothing, if the pool is in use.
  bool try_run(Size count, const std::function<void(Size)>& task) {
    if (in_use_.exchange(true)) return false;
    const Size slots = std::min(count, kMostSlots);
    const Size threads = std::min<Size>(thread_count(), slots);
    start_workers(threads - 1);

    task_ = &task;
    count_ = count;
    slots_ = slots;
    threads_ = threads;
    unfinished_ = slots;
    for (Size slot = 0; slot < slots; ++slot) is_open_[slot] = true;
    announce();

    work(0);
    while (unfinished_ > 0) std::this_thread::yield();

    const std::exception_ptr error = std::exchange(error_, nullptr);
    in_use_ = false;
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  void start_workers(Size wanted) {
    if (workers_ >= wanted) return;
    [[maybe_unused]] const SignalsBlocked blocked;
    try {
      for (; workers_ < wanted; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      set_thread_count(static_cast<int>(workers_) + 1);  // The system allows no more.
    }
  }

  void announce() {
    ++job_;
    if (sleepers_ > 0) {
      const std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
  }

  // Each thread starts at its own share, where its cache is warm, and then helps the others.
  void work(Size thread) {
    const Size slots = slots_;
    const Size first = thread * slots / threads_;
    for (Size i = 0; i < slots; ++i) {
      const Size slot = (first + i) % slots;
      if (is_open_[slot] && is_open_[slot].exchange(false)) run_slot(slot);
    }
  }

  // The job cannot end, nor another begin, while this thread holds one of its slots.
  void run_slot(Size slot) {
    const Range tasks = share_of(count_, slot, slots_);
    try {
      for (Size task = tasks.begin; task < tasks.end; ++task) (*task_)(task);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(mutex_);
      error_ = std::current_exception();
    }
    --unfinished_;
  }

  void serve(Size thread) {
    Size seen = 0;
    auto last_needed = Clock::now();
    for (;;) {
      if (job_ != seen) {
        seen = job_;
        if (thread >= threads_) continue;
        work(thread);
        last_needed = Clock::now();
      } else if (Clock::now() - last_needed < kStayAwake) {
        std::this_thread::yield();  // To an environment's thread, or to another run.
      } else {
        sleep_until_after(seen);
      }
    }
  }

  void sleep_until_after(Size job) {
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return job_ != job; });
    --sleepers_;
  }

  std::atomic<bool> in_use_{false};
  Size workers_ = 0;

  const std::function<void(Size)>* task_ = nullptr;
  Size count_ = 0;
  std::atomic<Size> slots_{0};
  std::atomic<Size> threads_{1};
  std::atomic<Size> job_{0};
  std::atomic<Size> unfinished_{0};
  std::array<std::atomic<bool>, kMostSlots> is_open_{};
  std::exception_ptr error_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
};

// Never freed, since its workers run until the process ends. A forked child has none of them, and
// may have been forked in the middle of a job, so it starts afresh.
Pool& pool() {
  static Pool* current = [] {
#ifndef _WIN32
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
#endif
    return new Pool;
  }();
  return *current;
}

}  // namespace

int thread_count() { return allowed_threads; }

void set_thread_count(int count) { allowed_threads = std::max(count, 1); }

Size threads_for(Size multiplications) {
  return std::clamp<Size>(multiplications / kMultiplicationsForAThread, 1, thread_count());
}

void parallel_for(Size count, const std::function<void(Size)>& task) {
  if (count > 1 && thread_count() > 1 && pool().try_run(count, task)) return;
  for (Size index = 0; index < count; ++index) task(index);
}

Range share_of(Size total, Size part, Size parts, Size unit) {
  const Size units = (total + unit - 1) / unit;
  return {std::min(total, units * part / parts * unit),
          std::min(total, units * (part + 1) / parts * unit)};
}

}  // namespace parl
