"""The operations in C++, for any CPU."""
