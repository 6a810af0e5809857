import ctypes
import re
import sysconfig
from pathlib import Path

import pytest

from edgenas.runner.tensorrt import cuda

C_NAMES_BY_CTYPE = {
    ctypes.c_char: "char",
    ctypes.c_float: "float",
    ctypes.c_int: "int,CUdevice,CUdevice_attribute,CUresult,CUstreamCaptureMode",
    ctypes.c_uint: "unsigned int",
    ctypes.c_uint64: "unsigned long long,CUdeviceptr,size_t",
    ctypes.c_void_p: "void *,CUcontext,CUevent,CUgraph,CUgraphExec,CUstream",
    ctypes.POINTER(ctypes.c_char_p): "char * *",
}
CTYPES = {name: ctype for ctype, names in C_NAMES_BY_CTYPE.items() for name in names.split(",")}


def parse_ctype(text):
    return CTYPES.get(text) or ctypes.POINTER(parse_ctype(text.removesuffix(" *")))


def parse_parameter_type(declaration):
    *type_tokens, _ = re.findall(r"\w+|\*", declaration.replace("const", ""))
    return parse_ctype(" ".join(type_tokens))


def test_signatures_and_constants_match_the_cuda_header():
    headers = list(Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cuda.h"))
    if not headers:
        pytest.skip("needs cuda.h, which comes with a CUDA build of torch")
    header = headers[0].read_text()
    for symbol, argument_types in cuda.ARGUMENT_TYPES.items():
        # The header declares a function under a macro that names its current symbol.
        macro = re.search(rf"#define (\w+) .*\b{symbol}\b", header)
        name = macro[1] if macro else symbol
        is_superseded = re.search(rf"#define {symbol} .*_v\d", header)
        assert not is_superseded or symbol == "cuEventElapsedTime"  # CUDA 11 has no later version
        declarations = re.search(rf"CUresult CUDAAPI {name}\((.*?)\);", header)[1].split(",")
        assert argument_types == list(map(parse_parameter_type, declarations)), symbol
    for name in (name for name in vars(cuda) if name.startswith("CU_")):
        assert int(re.search(rf"{name}\s*= (\w+)", header)[1], 0) == getattr(cuda, name)
