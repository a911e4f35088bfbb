"""A static linker for the ELF objects that LLVM emits, on every operating system."""
