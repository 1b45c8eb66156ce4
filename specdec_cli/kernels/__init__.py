"""specdec's CPU kernels: Python that LLVM compiles at run time. They know ggml's layouts, and nothing of models.

One rule gives the same text under every strategy: an output's bits depend only on its own row of inputs. They do not
depend on the other rows, the thread count, gaps in the cache or the instruction set. So each output is summed
in one order, nearly always in a lane of its own.
"""
