// The entry point that ONNX Runtime calls.
#include <algorithm>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>

#include "ops/registry.h"
#include "ort/adapter.h"
#include "ort/backends.h"

namespace ort_ext::ort {
namespace {

// The runtime refuses a domain that the options already hold.
constexpr char kRegisteredKey[] = "ort_ext.registered";
// The options that a session hands back keep that mark but not the domain. Whoever reuses such a
// copy says so, and it gets a mark of its own.
constexpr char kIsCopyKey[] = "ort_ext.is_copy", kCopyRegisteredKey[] = "ort_ext.copy_registered";

bool has_entry(const OrtSessionOptions* options, const char* key) {
  int found = 0;
  check(api().HasSessionConfigEntry(options, key, &found));
  return found;
}

struct Domain {
  std::deque<Adapter> adapters;
  OrtCustomOpDomain* handle = nullptr;
};

void add_backend(const Backend& backend, Domain& domain) {
  for (const Kernel& kernel : *backend.kernels) {
    const auto schema = std::ranges::find(schemas(), kernel.op, &Schema::name);
    if (schema == schemas().end()) fail("the kernel ", kernel.op, " has no schema");
    for (DType type : schema->types) {
      const Adapter& adapter = domain.adapters.emplace_back(*schema, kernel, backend, type);
      check(api().CustomOpDomain_Add(domain.handle, &adapter));
    }
  }
}

// One for each instruction set that has been asked for. Sessions borrow a domain and may outlive
// any destructor of ours, so it is never freed; the library is linked so as to stay loaded.
OrtCustomOpDomain* shared_domain() {
  static std::mutex mutex;
  static auto& domains = *new std::map<const void*, std::unique_ptr<Domain>>;
  const std::vector<Backend> all = backends();
  const std::lock_guard lock(mutex);
  std::unique_ptr<Domain>& shared = domains[all.front().kernels];
  if (!shared) {
    auto domain = std::make_unique<Domain>();
    check(api().CreateCustomOpDomain(kDomain, &domain->handle));
    for (const Backend& backend : all) add_backend(backend, *domain);
    shared = std::move(domain);
  }
  return shared->handle;
}

std::tuple<int, int, int> parse_version(const char* text) {
  int major = 0, minor = 0, patch = 0;
  std::sscanf(text, "%d.%d.%d", &major, &minor, &patch);
  return {major, minor, patch};
}

}  // namespace
}  // namespace ort_ext::ort

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base) {
  using namespace ort_ext;
  using namespace ort_ext::ort;
  if (parse_version(base->GetVersionString()) < parse_version(kOldestRuntime)) {
    const std::string message = concat("ort-ext needs ONNX Runtime ", kOldestRuntime,
                                       " or later, but this is ", base->GetVersionString());
    return base->GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
  }
  set_api(base->GetApi(kApiVersion));
  return status_of("ort-ext", [&] {
    const char* mark = has_entry(options, kIsCopyKey) ? kCopyRegisteredKey : kRegisteredKey;
    if (has_entry(options, mark)) return;
    check(api().AddCustomOpDomain(options, shared_domain()));
    check(api().AddSessionConfigEntry(options, mark, "1"));
  });
}
