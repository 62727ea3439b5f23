#include "agent/routing/routes_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "agent/store/data_directory.h"
#include "common/base/error.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

constexpr size_t kMinReserveBytes = 32 << 10;

// NFS grants an exclusive lock only to a writer, and a read-only file system has no writers.
Fd OpenForLocking(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  return Fd(descriptor >= 0 ? descriptor : ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
}

bool MayBeLocked(const fs::path& path) {
  const Fd file = OpenForLocking(path);
  return file ? ::flock(file.get(), LOCK_EX | LOCK_NB) != 0 : errno != ENOENT;
}

}  // namespace

RoutesFile::RoutesFile(Loop& loop, const fs::path& data_dir, Task on_progress,
                       bool receives_reports)
    : loop_(loop),
      path_(data_dir / kRoutingConfigFileName),
      copies_directory_(data_dir / kPrivateDirectory / "views"),
      reserve_path_(data_dir / kPrivateDirectory / "routes.reserve"),
      on_progress_(std::move(on_progress)) {
  CreateDirectoryDurably(copies_directory_);
  if (receives_reports) report_receiver_.emplace(loop, data_dir, on_progress_);
  for (const fs::directory_entry& copy : fs::directory_iterator(copies_directory_)) {
    const uint64_t number = std::strtoull(copy.path().filename().c_str(), nullptr, 10);
    replaced_sequences_.insert(number);
    sequence_ = std::max(sequence_, number);
  }
  try {
    if (!fs::exists(path_)) return;
    routing_config_ = DecodeRoutingConfig(ReadFile(path_, kMaxRoutingConfigBytes));
    std::error_code ignored;
    is_published_ = fs::equivalent(path_, GetCopyPath(sequence_), ignored);
    if (is_published_) replaced_sequences_.erase(sequence_);
  } catch (const Error& error) {
    log::Warn("replacing {}: {}", path_.string(), error.what());
  }
}

void RoutesFile::Apply(const RoutingConfig& config) {
  if (is_published_ && config == routing_config_) return;
  try {
    WriteConfig(config);
  } catch (const std::exception&) {
    if (!std::exchange(write_failed_, true)) on_progress_();
    throw;
  }
  if (std::exchange(write_failed_, false)) on_progress_();
}

bool RoutesFile::DetectDeletion() {
  if (report_receiver_) report_receiver_->EnsureListening();
  std::error_code error;
  if (!is_published_ || (fs::exists(path_, error) && fs::exists(copies_directory_, error)) || error)
    return false;
  is_published_ = false;
  reserved_bytes_ = 0;
  return true;
}

void RoutesFile::WriteConfig(const RoutingConfig& config) {
  const fs::path copy = GetCopyPath(sequence_ + 1);
  const fs::path temporary_path = copies_directory_.parent_path() / "routes.new";
  // If a step fails, the next attempt must not write into a copy that readers may have.
  replaced_sequences_.insert(sequence_++);
  is_published_ = false;
  RemoveUnlockedCopies();
  CreateDirectoryDurably(copies_directory_);
  fs::remove(temporary_path);
  const std::string text = EncodeRoutingConfig(config);
  try {
    WriteFile(copy, text);
  } catch (const DiskFullError&) {
    reserved_bytes_ = 0;
    if (!fs::remove(reserve_path_)) throw;
    WriteFile(copy, text);
  }
  fs::create_hard_link(copy, temporary_path);
  RenameDurably(temporary_path, path_);
  is_published_ = true;
  routing_config_ = config;
  drain_poll_count_ = 0;
  poll_timer_ = nullptr;
  config_bytes_ = text.size();
  if (reserved_bytes_ >= 2 * config_bytes_) return;
  // The replaced copy's space goes to the reserve, before another writer takes it.
  RemoveUnlockedCopies();
  ReserveSpace();
}

void RoutesFile::ReserveSpace() {
  const size_t bytes = std::max(kMinReserveBytes, 3 * config_bytes_);
  const Fd file(::open(reserve_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  // On a nearly full disk, reserve as much as possible.
  for (size_t size = bytes; file && size >= config_bytes_; size /= 2) {
    if (::posix_fallocate(file.get(), 0, static_cast<off_t>(size)) != 0) continue;
    reserved_bytes_ = size;
    return;
  }
}

// A reader that has locked only an older copy has not read config `sequence`, and may still route
// by that copy.
bool RoutesFile::IsApplied(uint64_t sequence) const {
  const auto is_locked = [&](uint64_t copy) { return MayBeLocked(GetCopyPath(copy)); };
  const auto first_newer = replaced_sequences_.lower_bound(sequence);
  return is_published_ &&
         (std::none_of(replaced_sequences_.begin(), first_newer, is_locked) ||
          std::any_of(first_newer, replaced_sequences_.end(), is_locked) || MayBeLocked(path_));
}

std::string RoutesFile::DescribeFailure() const {
  return write_failed_ ? fmt::format("as it cannot write {}", kRoutingConfigFileName) : "";
}

bool RoutesFile::CountsRequests() const {
  return report_receiver_ && report_receiver_->has_received_report();
}

RequestCountsByVersions RoutesFile::TakeRequestCounts() {
  return report_receiver_ ? report_receiver_->TakeCounts() : RequestCountsByVersions();
}

bool RoutesFile::HasReaders() const {
  return MayBeLocked(path_) || std::ranges::any_of(replaced_sequences_, [&](uint64_t sequence) {
           return MayBeLocked(GetCopyPath(sequence));
         });
}

bool RoutesFile::HasConverged(uint64_t sequence) {
  RemoveUnlockedCopies();
  if (is_published_ && (replaced_sequences_.empty() || *replaced_sequences_.begin() >= sequence))
    return true;
  // The release of a flock has no notification, so poll. Most are released within 2 ms.
  if (!poll_timer_) {
    poll_timer_ = loop_.RunAfter(Duration(std::min(1 + drain_poll_count_++ / 8, 50)), [this] {
      poll_timer_ = nullptr;
      on_progress_();
    });
  }
  return false;
}

fs::path RoutesFile::GetCopyPath(uint64_t sequence) const {
  return copies_directory_ / std::to_string(sequence);
}

void RoutesFile::RemoveUnlockedCopies() {
  std::erase_if(replaced_sequences_, [&](uint64_t sequence) {
    const fs::path path = GetCopyPath(sequence);
    const Fd copy = OpenForLocking(path);
    if (!copy) return errno == ENOENT;
    // A reader may still open the copy that routes.json links to.
    std::error_code ignored;
    if (fs::equivalent(path, path_, ignored)) return false;
    return ::flock(copy.get(), LOCK_EX | LOCK_NB) == 0 && fs::remove(path, ignored);
  });
}

}  // namespace lockstep
