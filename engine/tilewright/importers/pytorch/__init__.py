"""PyTorch's programs and modules, which its own exporter turns into ONNX.

    conversion    finds a .pt2 file's ONNX model in the cache, or has `converter` make it in another process
    archive       reads the file's members as data
    screening     rebuilds its graph from what is known to be harmless
    program       makes an ExportedProgram of that
    modules       makes one of a module that the user holds
    exporter      turns either into ONNX, with the names of `naming` and the ranges of `dimensions`

Only `program`, `modules`, `exporter` and `dimensions` import PyTorch.
"""
