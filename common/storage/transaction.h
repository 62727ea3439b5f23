// Builds one ZooKeeper transaction from the state of a mirror, which must outlive it and be
// subscribed to the paths. Performs no I/O: the caller commits the operations.
#pragma once

#include <utility>

#include "common/base/error.h"
#include "common/storage/fleet_mirror.h"
#include "common/storage/paths.h"

namespace lockstep {

class Transaction {
 public:
  explicit Transaction(const FleetMirror& mirror) : mirror_(mirror) {}

  void Add(zk::Op op) {
    encoded_bytes_ += op.max_encoded_bytes();
    ops_.push_back(std::move(op));
  }

  // These make the transaction fail if the znode that they write or check differs from the mirror.
  void Put(const std::string& path, std::string data) {
    Add(mirror_.MakePutOp(path, std::move(data)));
  }
  void PutIfDifferent(const std::string& path, const std::string& data) {
    if (const zk::Znode* znode = Find(path); !znode || znode->data != data) Put(path, data);
  }
  void CreateIfMissing(const std::string& path, std::string data = {}) {
    if (!Find(path)) Put(path, std::move(data));
  }
  void RequireUnchanged(const std::string& path) {
    if (const zk::Znode* znode = Find(path)) Add(zk::Op::Check(path, znode->version));
  }
  void DeleteIfUnchanged(const std::string& path) {
    if (const zk::Znode* znode = Find(path)) Add(zk::Op::Delete(path, znode->version));
  }

  void DeleteIfExists(const std::string& path) {
    if (Find(path)) Add(zk::Op::Delete(path));
  }

  // Returns the new history. If the stored one is corrupt, adds no write and returns an empty one.
  History RecordEvents(const std::string& dataset, const std::vector<Event>& new_events) {
    try {
      History history = AppendEvents(mirror_.DecodeHistory(dataset), new_events);
      Put(paths::BuildPath(paths::kHistory, dataset), Encode(history));
      return history;
    } catch (const Error&) {
      return {};
    }
  }

  // Deletes the node's record, even a corrupt one, and its znode under /data. An agent that
  // reconnects writes its record, which makes this fail. The caller deletes the znode under
  // /updating, of which not every mirror has a current copy.
  void RemoveNode(const std::string& dataset, const std::string& service, const std::string& node) {
    DeleteIfUnchanged(paths::BuildPath(paths::kNodes, dataset, service, node));
    const std::string parent = paths::BuildPath(paths::kVersionLabels, dataset, service);
    const std::string path = paths::BuildPath(parent, node);
    DeleteIfUnchanged(path);
    // The leader mirrors only the names of these znodes.
    if (!Find(path) && mirror_.znodes().GetChildren(parent).contains(node))
      Add(zk::Op::Delete(path));
  }

  [[nodiscard]] const zk::Znode* Find(const std::string& path) const {
    return mirror_.znodes().Find(path);
  }
  [[nodiscard]] const FleetMirror& mirror() const { return mirror_; }
  [[nodiscard]] bool empty() const { return ops_.empty(); }
  // Leaves space for the largest single record, and for a chroot prefix on every path.
  [[nodiscard]] bool is_full() const { return encoded_bytes_ > zk::kMaxRequestBytes / 2; }
  std::vector<zk::Op> TakeOps() && { return std::move(ops_); }

 private:
  const FleetMirror& mirror_;
  std::vector<zk::Op> ops_;
  size_t encoded_bytes_ = 0;
};

}  // namespace lockstep
