// How structs and operations get their Python names. Memory crosses as plain addresses, so that nothing here depends on
// torch's version.
#pragma once

#include <nanobind/nanobind.h>

#include "program.h"

namespace nb = nanobind;

namespace greenroom {

// Stands for a pointer in a list of argument types. Python passes an int.
using Address = uintptr_t;

struct AnyPointer {
  Address address;

  template <class T>
  operator T*() const { return reinterpret_cast<T*>(address); }
};

inline AnyPointer from_python(Address address) { return {address}; }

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

// Each file in operations/ defines one of these, and the module binds them all as it is imported.
struct Topic {
  using Bind = void (*)(nb::module_&, nb::class_<Program>&);

  explicit Topic(Bind bind) { all().push_back(bind); }

  static std::vector<Bind>& all() {
    static std::vector<Bind> topics;
    return topics;
  }
};

}  // namespace greenroom
