"""Every element type, under the names that torch, safetensors and numpy give it."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class DType:
    """A tensor's element type. Each type has exactly one instance, which is defined below."""

    name: str  # This is its name as an attribute of `torch`.
    size: int
    safetensors: str | None = None
    storage: str | None = None  # This is torch's typed storage class. Newer dtypes have none, and are saved untyped.
    numpy: str | None = None

    @cached_property
    def is_float(self) -> bool:
        """Return whether this is a real floating-point type that weights are trained in."""
        return self.name in ("float32", "float16", "bfloat16", "float64")

    @cached_property
    def can_be_trained(self) -> bool:
        return self.is_float or self.name.startswith("complex")

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (self.name,)

    def __str__(self) -> str:
        return _SHORT_NAMES.get(self, self.name)


FLOAT64 = DType("float64", 8, "F64", "DoubleStorage", "<f8")
FLOAT32 = DType("float32", 4, "F32", "FloatStorage", "<f4")
FLOAT16 = DType("float16", 2, "F16", "HalfStorage", "<f2")
BFLOAT16 = DType("bfloat16", 2, "BF16", "BFloat16Storage")
UINT8 = DType("uint8", 1, "U8", "ByteStorage", "u1")
FLOAT4_PAIR = DType("float4_e2m1fn_x2", 1, "F4")
_SHORT_NAMES = {FLOAT64: "fp64", FLOAT32: "fp32", FLOAT16: "fp16", BFLOAT16: "bf16"}

ALL = (
    FLOAT64,
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    UINT8,
    FLOAT4_PAIR,
    DType("int64", 8, "I64", "LongStorage", "<i8"),
    DType("int32", 4, "I32", "IntStorage", "<i4"),
    DType("int16", 2, "I16", "ShortStorage", "<i2"),
    DType("int8", 1, "I8", "CharStorage", "i1"),
    DType("bool", 1, "BOOL", "BoolStorage", "?"),
    DType("uint64", 8, "U64", numpy="<u8"),
    DType("uint32", 4, "U32", numpy="<u4"),
    DType("uint16", 2, "U16", numpy="<u2"),
    DType("complex128", 16, None, "ComplexDoubleStorage", "<c16"),
    DType("complex64", 8, "C64", "ComplexFloatStorage", "<c8"),
    DType("complex32", 4),
    DType("float8_e4m3fn", 1, "F8_E4M3"),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
    DType("float8_e5m2", 1, "F8_E5M2"),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, "F8_E8M0"),
    DType("qint8", 1, storage="QInt8Storage"),
    DType("qint32", 4, storage="QInt32Storage"),
    DType("quint8", 1, storage="QUInt8Storage"),
    DType("quint4x2", 1, storage="QUInt4x2Storage"),
    DType("quint2x4", 1, storage="QUInt2x4Storage"),
    DType("bits1x8", 1),
    DType("bits2x4", 1),
    DType("bits4x2", 1),
    DType("bits8", 1),
    DType("bits16", 2),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL if dtype.safetensors}
BY_STORAGE = {dtype.storage: dtype for dtype in ALL if dtype.storage}


def _named(name: str) -> DType:
    return BY_NAME[name]
