// The Python module.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "binding.h"
#include "operations/adapters.h"
#include "pack.h"
#include "pages.h"
#include "probe.h"

namespace greenroom {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_layouts(nb::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  nb::enum_<Precision>(module, "Precision")
      .value("BFLOAT16", Precision::kBFloat16)
      .value("FLOAT16", Precision::kFloat16)
      .value("FLOAT32", Precision::kFloat32)
      .value("INT8", Precision::kInt8)
      .value("INT4", Precision::kInt4)
      .value("LOSSLESS", Precision::kLossless);
  bind_struct<Matrix, Address, Precision, int, int>(module, "Matrix");
  bind_struct<Activations, Address, int64_t, int>(module, "Activations");
  nb::enum_<Reach>(module, "Reach")
      .value("FULL", Reach::kFull)
      .value("SLIDING", Reach::kSliding)
      .value("CHUNKED", Reach::kChunked)
      .value("CROSS", Reach::kCross);
  nb::enum_<KVCoding>(module, "KVCoding")
      .value("NONE", KVCoding::kNone)
      .value("FP8", KVCoding::kFp8)
      .value("INT8", KVCoding::kInt8)
      .value("NVFP4", KVCoding::kNvfp4);
  bind_struct<KVPages, Address, Precision, KVCoding, int64_t, int, int, int, Reach, int>(module, "KVPages");
  module.def("matrix_bytes", &matrix_bytes);
  module.def("pack_matrix", [](Address source, Precision precision, int outputs, Matrix target, int first_output) {
    pack_matrix(from_python(source), precision, outputs, target, first_output);
  }, WithoutGil());
  module.def("widen_vector", [](Address source, Precision precision, int64_t count, Address target) {
    widen_vector(from_python(source), precision, count, from_python(target));
  });
}

void bind_codes(nb::module_& module) {
  nb::enum_<Element>(module, "Element")
      .value("UINT4", Element::kUint4)
      .value("UINT8", Element::kUint8)
      .value("E2M1", Element::kE2M1)
      .value("E4M3", Element::kE4M3);
  nb::enum_<ScaleType>(module, "ScaleType")
      .value("FLOAT32", ScaleType::kFloat32)
      .value("FLOAT16", ScaleType::kFloat16)
      .value("BFLOAT16", ScaleType::kBFloat16)
      .value("E8M0", ScaleType::kE8M0)
      .value("E4M3", ScaleType::kE4M3);
  bind_struct<Coding, Element, int, ScaleType, bool, bool, bool>(module, "Coding");
  bind_struct<CodedRows, int, Address, Address, Address, Address>(module, "CodedRows");
  module.def("coded_matrix", [](Address data, int outputs, int inputs, Coding coding) {
    return Matrix{from_python(data), Precision::kCoded, outputs, inputs, coding};
  });
  module.def("coded_bytes", &coded_bytes);
  module.def("pack_coded", &pack_coded, WithoutGil());
  module.def("pack_order", [](Address order, Matrix target) { pack_order(from_python(order), target); });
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
  using Ints = std::vector<int>;
  nb::class_<Edits>(module, "Edits")
      .def("__init__", [](Edits* self, std::optional<nb::bytes> allowed, nb::bytes packed, Ints banned,
                          decltype(Edits::counts) counts, double repetition, double frequency, double presence,
                          int rivals) {
        const auto* numbers = static_cast<const double*>(packed.data());  // As `pack_biases` lays them out.
        decltype(Edits::bias) bias(packed.size() / (2 * sizeof(double)));
        for (size_t i = 0; i < bias.size(); i++) bias[i] = {static_cast<int>(numbers[i]), numbers[bias.size() + i]};
        new (self)
            Edits{{}, std::move(bias), std::move(banned), std::move(counts), repetition, frequency, presence, rivals};
        if (allowed) self->allowed.emplace(allowed->c_str(), allowed->size());
      }, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<int64_t, int64_t, double, int64_t, double, double, int, std::optional<Edits>>(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<Chunk>(module, "Chunk")
      .def(nb::init<Ints, int, Ints, std::vector<Ints>, std::vector<Sampling>, Ints, int, int, const Adapter*>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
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
  module.def("runnable_paths", &runnable_paths);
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
  program.def("size", &Program::size);
  program.def("run_some", &Program::run_some, WithoutGil());
  nb::class_<OpenStep>(module, "OpenStep")
      .def(nb::init<std::vector<Chunk>>())
      .def("outcomes", [](const OpenStep& self) { return self.step.outcomes; });
  for (const Topic::Bind bind : Topic::all()) bind(module, program);
}

}  // namespace
}  // namespace greenroom

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A runner usually lives until its process exits.
  greenroom::bind_layouts(module);
  greenroom::bind_codes(module);
  greenroom::bind_mapping(module);
  greenroom::bind_step(module);
  greenroom::bind_paths(module);
  greenroom::bind_program(module);
}
