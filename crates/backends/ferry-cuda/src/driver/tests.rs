//! The declarations agree with NVIDIA's `cuda.h`.

use std::mem::offset_of;

use ferry_tests::cuda_header::{Claims, Types};

use super::*;

const TYPES: Types = &[
    ("c_char", "char"),
    ("u8", "char, unsigned char"),
    ("c_int", "int, CUresult"),
    ("c_uint", "unsigned"),
    ("usize", "size_t, void *"),
    ("f32", "float"),
    ("[u8; 16]", "CUuuid"),
    ("HostAddr", "void *, const void *, CUdeviceptr"),
    ("DeviceAddr", "CUdeviceptr"),
    ("Context", "CUcontext"),
    ("Stream", "CUstream"),
    ("Event", "CUevent"),
    ("Module", "CUmodule"),
    ("Function", "CUfunction"),
    ("DeviceAttribute", "CUdevice_attribute"),
    ("FunctionAttribute", "CUfunction_attribute"),
    ("PointerAttribute", "CUpointer_attribute"),
    ("Limit", "CUlimit"),
    ("JitOption", "CUjit_option"),
    ("Copy2d", "CUDA_MEMCPY2D"),
    ("Copy3d", "CUDA_MEMCPY3D"),
];

#[test]
fn signatures() {
    let mut claims = Claims::default();
    SIGNATURES.iter().for_each(|(name, parameters)| claims.function(name, parameters, TYPES));
    claims.function("cuDriverGetVersion", &[("*mut c_int", size_of::<usize>())], TYPES);
    claims.check().unwrap();
}

#[test]
fn constants() {
    let mut claims = Claims::default();
    claims.constants(include_str!("../driver.rs"));
    claims.equal("CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP", HOST_PORTABLE_MAPPED);
    claims.equal("CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP", HOST_PORTABLE_MAPPED);
    for line in include_str!("../failure.rs").lines() {
        let Some((name, code)) = line.split_once("const ").and_then(|it| it.1.split_once(": c_int = ")) else {
            continue;
        };
        claims.equal(&format!("CUDA_ERROR_{name}"), code.trim_end_matches(';'));
    }
    claims.check().unwrap();
}

#[test]
fn layouts() {
    macro_rules! fields {
        ($copy:ty: $($theirs:ident $($ours:ident).+),*) => {
            [$((stringify!($theirs), offset_of!($copy, $($ours).+))),*]
        };
    }
    macro_rules! shared {
        ($copy:ty) => {
            fields!($copy:
                srcXInBytes from.origin, srcMemoryType from.place.memory_type, srcHost from.place.host,
                srcDevice from.place.device, srcArray from.place.array, srcPitch from.pitch,
                dstXInBytes to.origin, dstMemoryType to.place.memory_type, dstHost to.place.host,
                dstDevice to.place.device, dstArray to.place.array, dstPitch to.pitch,
                WidthInBytes width, Height height)
        };
    }
    let mut claims = Claims::default();
    claims.layout("CUDA_MEMCPY2D", size_of::<Copy2d>(), &shared!(Copy2d));
    let deeper = fields!(Copy3d: srcHeight from.height, dstHeight to.height, Depth depth);
    claims.layout("CUDA_MEMCPY3D", size_of::<Copy3d>(), &[&shared!(Copy3d)[..], &deeper].concat());
    claims.layout("CUuuid", 16, &[]);
    claims.check().unwrap();
}

#[test]
fn a_wrong_declaration_is_found() {
    let mut claims = Claims::default();
    claims.function("cuEventRecord", &[("Stream", 8), ("Event", 8)], TYPES);
    claims.function("cuMemFree", &[("DeviceAddr", 8)], TYPES);
    claims.constants("#[doc(alias = \"CU_LIMIT_STACK_SIZE\")]\nStack = 1,");
    let refusal = format!("{:#}", claims.check().unwrap_err());
    for text in ["PARAMETER(cuEventRecord, 0)", "EXPANDED(cuMemFree)", "CU_LIMIT_STACK_SIZE"] {
        assert!(refusal.contains(text), "{refusal}");
    }
}
