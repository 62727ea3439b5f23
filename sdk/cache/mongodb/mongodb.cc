// A document is {_id: key, format: 1, value, intent, until}. An absent row has no value, and has a
// document only while it has an intent. After `until`, any client may remove the intent, so clock
// skew only makes the writer retry.
#include "sdk/cache/mongodb/mongodb.h"

#include "sdk/cache/core/checks.h"
#include "sdk/cache/core/entry.h"
#include "sdk/cache/failure.h"
#include "sdk/cache/mongodb/client.h"

namespace lockstep::cache {
namespace {

using internal::Document;

constexpr int32_t kFormat = 1;
constexpr TableId kNoCollectionId{};

struct Record {
  Row row;
  std::optional<std::string> intent;
  WallTime intent_expiry;  // Stored as "until".
};

// Appends a binary field to `document`, which is empty by default.
Document AppendBinary(const char* field, std::string_view bytes,
                      Document document = Document(bson_new())) {
  bson_append_binary(document.get(), field, -1, BSON_SUBTYPE_BINARY,
                     reinterpret_cast<const uint8_t*>(bytes.empty() ? "" : bytes.data()),
                     static_cast<uint32_t>(bytes.size()));
  return document;
}

// Keeps the iterator's alignment inside an optional.
struct BsonField {
  bson_iter_t iterator;
};

std::optional<BsonField> FindField(const Document& reply, const std::string& path) {
  bson_iter_t root;
  bson_iter_t found;
  if (!bson_iter_init(&root, reply.get()) ||
      !bson_iter_find_descendant(&root, path.c_str(), &found) || BSON_ITER_HOLDS_NULL(&found)) {
    return std::nullopt;
  }
  return BsonField{found};
}

[[noreturn]] void ThrowBadFormat() {
  ThrowCacheFailure(Fault::kDamaged, "the document in MongoDB is not in format {}", kFormat);
}

std::optional<std::string> ReadBinaryField(const Document& reply, const std::string& path) {
  const std::optional<BsonField> field = FindField(reply, path);
  if (!field) return std::nullopt;
  if (!BSON_ITER_HOLDS_BINARY(&field->iterator)) ThrowBadFormat();
  const uint8_t* bytes = nullptr;
  uint32_t size = 0;
  bson_iter_binary(&field->iterator, nullptr, &size, &bytes);
  return std::string(reinterpret_cast<const char*>(bytes), size);
}

Record ParseRecord(const Document& reply, const std::string& path) {
  if (!FindField(reply, path)) return {};
  const std::optional<BsonField> format = FindField(reply, path + ".format");
  if (!format || bson_iter_as_int64(&format->iterator) != kFormat) ThrowBadFormat();
  const std::optional<BsonField> intent_expiry = FindField(reply, path + ".until");
  return {ReadBinaryField(reply, path + ".value"), ReadBinaryField(reply, path + ".intent"),
          WallTime(Duration(intent_expiry ? bson_iter_date_time(&intent_expiry->iterator) : 0))};
}

class MongodbStore : public Store {
 public:
  MongodbStore(const std::string& url, const StoreOptions& options)
      : options_(internal::ValidateSettings(options)), client_(url, options) {}

  [[nodiscard]] std::string name() const override {
    return fmt::format("mongodb/{}/{}", client_.database(), options_.table);
  }

  // Returns the collection's UUID, which is the same on every member of a replica set.
  TableId Identify(Instant deadline) override {
    const auto fetch_uuid = [&] {
      Document list_command(BCON_NEW("listCollections", BCON_INT32(1), "filter", "{", "name",
                                     BCON_UTF8(options_.table.c_str()), "}"));
      return ReadBinaryField(client_.Read(std::move(list_command), Mode::kEventual, deadline),
                             "cursor.firstBatch.0.info.uuid");
    };
    std::optional<std::string> uuid = fetch_uuid();
    if (!uuid && options_.create_table) {
      client_.Write(Document(BCON_NEW("create", BCON_UTF8(options_.table.c_str()))), deadline);
      uuid = fetch_uuid();
    }
    TableId id = kNoCollectionId;
    if (uuid) uuid->copy(id.data(), id.size());
    return id;
  }

  Loaded Load(std::string_view key, Mode mode, Instant deadline) override {
    // Before the read, so that a dropped collection's row never gets the new collection's id.
    const TableId table_id = Identify(deadline);
    Record record = ReadRecord(key, mode, deadline);
    if (record.intent && record.intent_expiry < GetWallTime()) AbortIntent(key, record, deadline);
    const bool can_cache = !record.intent || mode == Mode::kEventual;
    return {std::move(record.row), /*cacheable=*/can_cache && table_id != kNoCollectionId,
            table_id};
  }

  std::unique_ptr<PreparedWrite> Prepare(std::string_view key, const Edit& edit,
                                         Instant deadline) override {
    const internal::Id intent_id = internal::GenerateId();
    const int64_t now_ms = GetWallTime().time_since_epoch().count();
    const Document no_live_intent_filter = AppendBinary("_id", key);
    BCON_APPEND(no_live_intent_filter.get(), "format", BCON_INT32(kFormat), "until", "{", "$not",
                "{", "$gt", BCON_DATE_TIME(now_ms), "}", "}");
    const Document intent_fields = AppendBinary("intent", {intent_id.data(), intent_id.size()});
    BCON_APPEND(intent_fields.get(), "until",
                BCON_DATE_TIME(now_ms + Duration(options_.stall_timeout).count()));
    Document command = MakeFindAndModify(no_live_intent_filter);
    BCON_APPEND(command.get(), "update", "{", "$set", BCON_DOCUMENT(intent_fields.get()), "}",
                "upsert", BCON_BOOL(true), "new", BCON_BOOL(true));

    const Document reply = client_.Write(std::move(command), deadline);
    if (!reply) {
      ReadRecord(key, Mode::kEventual, deadline);  // Throws if the document has another format.
      return nullptr;
    }
    auto intent = std::make_unique<Intent>(*this, key, ParseRecord(reply, "value"));
    intent->ApplyEdit(edit);
    return intent;
  }

 private:
  class Intent : public PreparedWrite {
   public:
    Intent(MongodbStore& store, std::string_view key, Record record)
        : store_(store), key_(key), record_(std::move(record)) {}

    ~Intent() override {
      if (!is_commit_attempted_)
        store_.AbortIntent(key_, record_, Clock::now() + std::chrono::seconds(1));
    }

    void ApplyEdit(const Edit& edit) { new_row_ = edit.change(record_.row); }

    bool Commit(Instant deadline) override {
      is_commit_attempted_ = true;
      return store_.ResolveIntent(key_, record_, new_row_, deadline);
    }

   private:
    MongodbStore& store_;
    const std::string key_;
    const Record record_;
    Row new_row_;
    bool is_commit_attempted_ = false;
  };

  Record ReadRecord(std::string_view key, Mode mode, Instant deadline) {
    const Document filter = AppendBinary("_id", key);
    Document find_command(BCON_NEW("find", BCON_UTF8(options_.table.c_str()), "filter",
                                   BCON_DOCUMENT(filter.get()), "singleBatch", BCON_BOOL(true)));
    return ParseRecord(client_.Read(std::move(find_command), mode, deadline),
                       "cursor.firstBatch.0");
  }

  [[nodiscard]] Document MakeFindAndModify(const Document& filter) const {
    return Document(BCON_NEW("findAndModify", BCON_UTF8(options_.table.c_str()), "query",
                             BCON_DOCUMENT(filter.get())));
  }

  // Stores `row` and removes the intent of `record`. Returns false if the intent no longer exists.
  bool ResolveIntent(std::string_view key, const Record& record, const Row& row, Instant deadline) {
    Document command =
        MakeFindAndModify(AppendBinary("intent", record.intent.value(), AppendBinary("_id", key)));
    if (row) {
      const Document value = AppendBinary("value", *row);
      BCON_APPEND(command.get(), "update", "{", "$set", BCON_DOCUMENT(value.get()), "$unset", "{",
                  "intent", "", "until", "", "}", "}");
    } else {
      BCON_APPEND(command.get(), "remove", BCON_BOOL(true));
    }
    BCON_APPEND(command.get(), "fields", "{", "_id", BCON_INT32(1), "}");
    const Document reply = client_.Write(std::move(command), deadline);
    return reply && FindField(reply, "value");
  }

  void AbortIntent(std::string_view key, const Record& record, Instant deadline) {
    try {
      ResolveIntent(key, record, record.row, deadline);
    } catch (const std::exception&) {
      // The next reader or writer after `intent_expiry` removes it.
    }
  }

  const StoreOptions options_;
  internal::MongodbClient client_;
};

}  // namespace

std::shared_ptr<Store> OpenMongodb(const std::string& url, const StoreOptions& options) {
  return std::make_shared<MongodbStore>(url, options);
}

}  // namespace lockstep::cache
