"""The numbers that the SPIR-V and GLSL.std.450 specifications give to what we use."""

from enum import IntEnum


def _numbered(name: str, text: str) -> type[IntEnum]:
    words = text.split()
    return IntEnum(name, dict(zip(words[::2], map(int, words[1::2]))))  # type: ignore[return-value]


Op = _numbered(
    "Op",
    """
    Extension 10 ExtInstImport 11 ExtInst 12 MemoryModel 14 EntryPoint 15 ExecutionMode 16 Capability 17
    TypeVoid 19 TypeBool 20 TypeInt 21 TypeFloat 22 TypeVector 23 TypeArray 28 TypeStruct 30 TypePointer 32
    TypeFunction 33 ConstantTrue 41 ConstantFalse 42 Constant 43 ConstantComposite 44 Function 54 FunctionEnd 56
    Variable 59 Load 61 Store 62 AccessChain 65 Decorate 71 MemberDecorate 72 CompositeConstruct 80 CompositeExtract 81
    CompositeInsert 82
    ConvertFToU 109 ConvertFToS 110 ConvertSToF 111 ConvertUToF 112 UConvert 113 SConvert 114 FConvert 115
    ConvertUToPtr 120 Bitcast 124 SNegate 126 FNegate 127 IAdd 128 FAdd 129 ISub 130 FSub 131 IMul 132 FMul 133
    UDiv 134 SDiv 135 FDiv 136 LogicalEqual 164 LogicalNotEqual 165 LogicalOr 166 LogicalAnd 167
    LogicalNot 168 Select 169 IEqual 170 INotEqual 171 ULessThan 176 SLessThan 177 ULessThanEqual 178
    SLessThanEqual 179 FOrdEqual 180 FUnordNotEqual 183 FOrdLessThan 184 FOrdLessThanEqual 188 ShiftRightLogical 194
    ShiftRightArithmetic 195 ShiftLeftLogical 196 BitwiseOr 197 BitwiseXor 198 BitwiseAnd 199 Not 200
    ControlBarrier 224 AtomicSMax 238 LoopMerge 246 SelectionMerge 247 Label 248 Branch 249 BranchConditional 250
    Return 253 GroupNonUniformShuffleXor 346 SDot 4450 TypeCooperativeMatrixKHR 4456 CooperativeMatrixLoadKHR 4457
    CooperativeMatrixStoreKHR 4458 CooperativeMatrixMulAddKHR 4459 CooperativeMatrixLengthKHR 4460""",
)
Glsl = _numbered(
    "Glsl",
    """
    RoundEven 2 Trunc 3 FAbs 4 SAbs 5 Floor 8 Ceil 9 Exp 27 Exp2 29 Sqrt 31 InverseSqrt 32 FMin 37 UMin 38 SMin 39
    FMax 40 UMax 41 SMax 42 Fma 50 UnpackHalf2x16 62""",
)
Capability = _numbered(
    "Capability",
    """
    Shader 1 Float16 9 Int64 11 GroupNonUniform 61 GroupNonUniformShuffle 65 StorageBuffer16BitAccess 4433
    StorageBuffer8BitAccess 4448 SignedZeroInfNanPreserve 4466
    VulkanMemoryModel 5345 PhysicalStorageBufferAddresses 5347
    DotProductInput4x8BitPacked 6018 DotProduct 6019 CooperativeMatrixKHR 6022""",
)
Storage = _numbered("Storage", "Input 1 Uniform 2 Workgroup 4 Function 7 PhysicalStorageBuffer 5349")
Constant = _numbered(
    "Constant",
    """
    Magic 119734787 Version 66816 GLCompute 5 PhysicalAddressing 5348 Glsl450Memory 1 VulkanMemory 3 LocalSize 17
    SignedZeroInfNanPreserve 4461 Block 2 BuiltIn 11 Offset 35 NoContraction 42 WorkgroupId 26 LocalInvocationIndex 29
    Aligned 2 NonPrivatePointer 32 WorkgroupScope 2 SubgroupScope 3 SharedAcquireRelease 264 AvailableAndVisible 24576
    Unroll 1 DontUnroll 2 Binding 33 DescriptorSet 34 PackedBytes 0""",
)
