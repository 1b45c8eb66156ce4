"""specdec's CPU kernels: Python that LLVM compiles at run time. They know ggml's layouts, and nothing of models.

One rule gives the same text under every strategy: an output's bits depend only on its own row of inputs. They do not
depend on the other rows, the thread count, gaps in the cache or the instruction set. So a vector's lanes always hold
different outputs, and each output is summed in its own lane, in one order.
"""
