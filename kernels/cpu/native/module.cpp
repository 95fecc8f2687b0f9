// The Python module. Memory crosses as plain addresses, so that nothing here depends on torch's version.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "pack.h"
#include "probe.h"
#include "program.h"

namespace nb = nanobind;

namespace greenroom {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Stands for a pointer in a list of argument types. Python passes an int.
using Address = uintptr_t;

struct AnyPointer {
  Address address;

  template <class T>
  operator T*() const { return reinterpret_cast<T*>(address); }
};

AnyPointer from_python(Address address) { return {address}; }

template <class T>
T from_python(T value) { return value; }

// A class whose constructor takes the fields in order.
template <class T, class... Fields>
nb::class_<T> bind_struct(nb::module_& module, const char* name) {
  return nb::class_<T>(module, name).def("__init__", [](T* self, Fields... fields) {
    new (self) T{from_python(std::move(fields))...};
  });
}

// A method that appends the operation with these fields.
template <class T, class... Fields>
void bind_operation(nb::class_<Program>& program, const char* name) {
  program.def(name, [](Program& self, Fields... fields) { self.append(T{from_python(fields)...}); });
}

void bind_layouts(nb::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  nb::enum_<Precision>(module, "Precision")
      .value("BFLOAT16", Precision::kBFloat16)
      .value("FLOAT16", Precision::kFloat16)
      .value("FLOAT32", Precision::kFloat32)
      .value("INT8", Precision::kInt8)
      .value("INT4", Precision::kInt4);
  bind_struct<Matrix, Address, Precision, int, int>(module, "Matrix");
  bind_struct<Activations, Address, int64_t, int>(module, "Activations");
  bind_struct<KVPages, Address, Precision, int64_t, int, int, int>(module, "KVPages");
  module.def("matrix_bytes", &matrix_bytes);
  module.def("pack_matrix", [](Address source, Precision precision, int outputs, Matrix target, int first_output) {
    pack_matrix(from_python(source), precision, outputs, target, first_output);
  }, WithoutGil());
  module.def("widen_vector", [](Address source, Precision precision, int64_t count, Address target) {
    widen_vector(from_python(source), precision, count, from_python(target));
  });
}

void bind_mapping(nb::module_& module) {
  module.attr("HUGE_PAGE_BYTES") = kHugePageBytes;
  nb::class_<Mapping>(module, "Mapping")
      .def(nb::init<int, size_t, bool>(), nb::arg("fd"), nb::arg("size_bytes"), nb::arg("writable"))
      .def("array", [](Mapping& self) {
        return nb::ndarray<nb::numpy, uint8_t>(self.data(), {self.bytes()}, nb::find(self));
      })
      .def("collapse", &Mapping::collapse, WithoutGil())
      .def("populate", &Mapping::populate, WithoutGil())
      .def("close", &Mapping::close);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
}

void bind_step(nb::module_& module) {
  nb::enum_<Rows>(module, "Rows").value("TOKENS", Rows::kTokens).value("SAMPLES", Rows::kSamples);
  module.attr("SLICE_ROWS") = Sample::kSliceRows;
  using Ints = std::vector<int>;
  nb::class_<Edits>(module, "Edits")
      .def("__init__", [](Edits* self, std::optional<nb::bytes> allowed, decltype(Edits::bias) bias, Ints banned,
                          decltype(Edits::counts) counts, double repetition, double frequency, double presence) {
        new (self) Edits{{}, std::move(bias), std::move(banned), std::move(counts), repetition, frequency, presence};
        if (allowed) self->allowed.emplace(allowed->c_str(), allowed->size());
      }, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<int64_t, int64_t, double, int64_t, double, double, int, std::optional<Edits>>(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<Chunk>(module, "Chunk")
      .def(nb::init<Ints, int, std::vector<Ints>, std::optional<Sampling>, Ints, int>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  nb::class_<Logprobs>(module, "Logprobs")
      .def_ro("chosen", &Logprobs::chosen)
      .def_ro("top", &Logprobs::top)
      .def_ro("rank", &Logprobs::rank);
  nb::class_<Outcome>(module, "Outcome")
      .def_ro("token", &Outcome::token)
      .def_ro("of_token", &Outcome::of_token)
      .def_ro("of_target", &Outcome::of_target);
}

void bind_paths(nb::module_& module) {
  module.attr("BUILD") = kernel_build();
  module.def("runnable_paths", [] {
    std::vector<std::string> names;
    for (const KernelPath& path : runnable_paths()) names.push_back(path.name);
    return names;
  });
  nb::class_<Probe>(module, "Probe")
      .def(nb::init<const std::string&, int>())
      .def("read_memory", &Probe::read_memory)
      .def("multiply_add", &Probe::multiply_add);
}

void bind_program(nb::module_& module) {
  nb::class_<Program> program(module, "Program");
  program.def("__init__", [](Program* self, const std::string& path, int threads, Address progress) {
    new (self) Program(path, threads, from_python(progress));
  });
  program.def("run", &Program::run, WithoutGil());
  bind_operation<Embed, Matrix, Activations>(program, "embed");
  bind_operation<Matmul, Rows, Activations, Matrix, Address, bool, Activations>(program, "matmul");
  bind_operation<RmsNorm, Rows, Activations, Address, float, Activations>(program, "rms_norm");
  bind_operation<SiluGate, Rows, Activations, Activations, Activations>(program, "silu_gate");
  bind_operation<RopeAngles, Address, Activations>(program, "rope_angles");
  bind_operation<RopeAndStore, Activations, Activations, Activations, Activations, KVPages>(program, "rope_and_store");
  bind_operation<Attend, Activations, KVPages, float, Activations>(program, "attend");
  bind_operation<KeepSampled, Activations, Activations>(program, "keep_sampled");
  bind_operation<Sample, Activations, Matrix, Activations>(program, "sample");
}

}  // namespace
}  // namespace greenroom

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A runner usually lives until its process exits.
  greenroom::bind_layouts(module);
  greenroom::bind_mapping(module);
  greenroom::bind_step(module);
  greenroom::bind_paths(module);
  greenroom::bind_program(module);
}
