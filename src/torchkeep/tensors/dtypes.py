"""Names the dtypes: an index uses torch's own names, and the header of a data file those of safetensors."""

import torch

BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}

QUANTISED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}

# The dtypes that every safetensors release since 0.5 can open. A header describes any other as bytes.
SAFETENSORS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

_LATER_ADDITIONS = {
    "complex64": "C64",
    "float4_e2m1fn_x2": "F4",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
NEWEST_SAFETENSORS = SAFETENSORS | {BY_NAME[name]: code for name, code in _LATER_ADDITIONS.items() if name in BY_NAME}
"""Those of safetensors 0.8. Other tools' files may have them, and an export has them as themselves."""
