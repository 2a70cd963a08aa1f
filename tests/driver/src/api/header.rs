//! The stand-in agrees with NVIDIA's `cuda.h`. Each use of `api!` has its own test of its signatures.

use ferry_tests::cuda_header::{Claims, Types};

/// Handles and addresses are plain numbers here.
pub const TYPES: Types = &[
    ("c_char", "char"),
    ("u8", "unsigned char, void, void *"),
    ("c_int", "int, AnyEnum"),
    ("c_uint", "unsigned, int"),
    ("usize", "size_t, AnyPointer"),
    ("u64", "CUdeviceptr, void *, const void *"),
    ("f32", "float"),
    ("[u8; 16]", "CUuuid"),
    ("Described<Side2d, 2>", "CUDA_MEMCPY2D"),
    ("Described<Side3d, 3>", "CUDA_MEMCPY3D"),
    ("LaunchConfig", "CUlaunchConfig"),
    ("extern \"C\" fn(usize)", "CUhostFn"),
];

#[test]
fn constants() {
    let mut claims = Claims::default();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/api")).unwrap() {
        claims.constants(&std::fs::read_to_string(file.unwrap().path()).unwrap());
    }
    claims.constants(include_str!("../error.rs"));
    for (code, [name, _]) in (0..1000).filter_map(|code| Some((code, crate::error::describe(code)?))) {
        claims.equal(&name.to_string_lossy(), code);
    }
    claims.check().unwrap();
}
