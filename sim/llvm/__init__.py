"""Writes LLVM by running numpy code on stand-ins for arrays, and turns it into machine code."""
