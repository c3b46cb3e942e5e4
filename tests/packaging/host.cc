// Runs a model with one float input "x" and one float output "y" through ONNX Runtime's C API.
// Usage: host LIBRARY MODEL NUMBER...
#include <onnxruntime_c_api.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

const OrtApi* api = OrtGetApiBase()->GetApi(ORT_API_VERSION);

void check(OrtStatus* status) {
  if (status == nullptr) return;
  std::fprintf(stderr, "%s\n", api->GetErrorMessage(status));
  std::exit(1);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "host", &environment));
  check(api->CreateSessionOptions(&options));
  check(api->RegisterCustomOpsLibrary_V2(options, argv[1]));
  check(api->CreateSession(environment, argv[2], options, &session));

  std::vector<float> numbers;
  for (int i = 3; i < argc; ++i) numbers.push_back(std::strtof(argv[i], nullptr));
  const int64_t size = numbers.size();
  OrtMemoryInfo* memory;
  OrtValue *x, *y = nullptr;
  check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  check(api->CreateTensorWithDataAsOrtValue(memory, numbers.data(), size * sizeof(float), &size, 1,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
  const char *input = "x", *output = "y";
  check(api->Run(session, nullptr, &input, &x, 1, &output, 1, &y));

  void* results;
  check(api->GetTensorMutableData(y, &results));
  for (int64_t i = 0; i < size; ++i) std::printf("%.9g\n", static_cast<float*>(results)[i]);

  api->ReleaseValue(y);
  api->ReleaseValue(x);
  api->ReleaseMemoryInfo(memory);
  api->ReleaseSession(session);
  api->ReleaseSessionOptions(options);
  api->ReleaseEnv(environment);
}
