"""Loop IR as explicit vector LLVM IR, written as text."""
