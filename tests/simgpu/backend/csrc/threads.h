// The time of the host's threads, which counts only with `hardware`.
//
// A thread spends virtual time by really blocking, and the time advances only once every thread of
// the process is blocked. So a thread holds up all that wait for it, through any lock or queue,
// and the load on the real machine does not count.

#pragma once

#include <c10/core/GradMode.h>
#include <unistd.h>

#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <set>

#include "hardware.h"

namespace torch::autograd {
int get_current_graph_task_id();  // Its header is slow to compile.
}

namespace simgpu {

// What moves `machine.now` on. Guarded by the machine's lock.
struct Scheduler {
  double gil_free_at = 0;
  std::multiset<double> wake_times;
  std::condition_variable thread_woke;
};

Scheduler& scheduler = *new Scheduler;

bool other_threads_are_blocked() {
  const std::string own = std::to_string(gettid());
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    if (thread.path().filename() == own) continue;
    std::string stat;  // "id (name) state ...", or nothing if the thread has just ended.
    std::getline(std::ifstream(thread.path() / "stat"), stat);
    if (!stat.empty() && stat[stat.rfind(')') + 2] != 'S') return false;
  }
  return true;
}

// The thread that is due first advances the time.
void block_until(double time) {
  std::unique_lock lock(machine.mutex);
  const auto entry = scheduler.wake_times.insert(time);
  const auto is_first = [&] { return entry == scheduler.wake_times.begin(); };
  while (machine.now < time) {
    scheduler.thread_woke.wait(lock, is_first);
    lock.unlock();
    // Twice, since a thread may wake one that was looked at earlier, and then block.
    const bool blocked = other_threads_are_blocked() && other_threads_are_blocked();
    if (!blocked) usleep(100);
    lock.lock();
    if (blocked && is_first()) machine.now = std::max(machine.now, time);
  }
  scheduler.wake_times.erase(entry);
  scheduler.thread_woke.notify_all();
  host_time = machine.now;
}

// Backward runs without Python, unless it is recomputing a forward.
bool runs_python() {
  return torch::autograd::get_current_graph_task_id() < 0 || c10::GradMode::is_enabled();
}

// Blocking is slow, so a thread does this much work ahead of `machine.now` before it blocks.
constexpr double kMostWorkAhead = 1e-3;
thread_local double work_ahead = 0;

// Hold this thread up until its own work is done and `machine.now` has reached `time`.
void wait_until(double time) {
  if (!hardware) return;
  work_ahead = 0;
  block_until(std::max(time, host_time));
}

// Count the host's work for one kernel: Python, the dispatcher and the launch. Threads that run
// Python take turns, as under the GIL.
void spend_host_time() {
  if (!hardware) return;
  if (work_ahead > kMostWorkAhead) wait_until(host_time);
  const double cost = runs_python() ? hardware->host_forward : hardware->host_backward;
  work_ahead += cost;
  Lock lock(machine.mutex);
  host_time = std::max({host_time, machine.now, runs_python() ? scheduler.gil_free_at : 0}) + cost;
  if (runs_python()) scheduler.gil_free_at = host_time;
}

}  // namespace simgpu
