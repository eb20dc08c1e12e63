// SPDX-License-Identifier: MIT-0
// Stands in for CUDA's header of the same name: the C API, and its typed overloads for C++.
#ifndef NNCC_CPU_CUDA_RUNTIME_H
#define NNCC_CPU_CUDA_RUNTIME_H

#include "cuda_runtime_api.h"

#ifdef __cplusplus

namespace nncc_cpu {

template <class... Params>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Params...), Params... params) {
  const auto call = [=] { kernel(params...); };
  const auto run = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  return nncc_cpu_launch(config, reinterpret_cast<const void*>(kernel), run, &call, sizeof call);
}

}  // namespace nncc_cpu

template <class... Params, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                               Args&&... args) {
  cudaError_t (*const converting)(const cudaLaunchConfig_t*, void (*)(Params...), Params...) =
      nncc_cpu::launch;
  return converting(config, kernel, static_cast<Args&&>(args)...);
}

template <class T>
cudaError_t cudaMalloc(T** pointer, size_t bytes) {
  return cudaMalloc((void**)pointer, bytes);
}

template <class T>
cudaError_t cudaMallocHost(T** pointer, size_t bytes) {
  return cudaMallocHost((void**)pointer, bytes);
}

template <class T>
cudaError_t cudaFuncSetAttribute(T* kernel, cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute((const void*)kernel, attribute, value);
}

template <class T>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, T* kernel) {
  return cudaFuncGetAttributes(attributes, (const void*)kernel);
}

#endif
#endif
