//! The C structures that compilers emit, field for field.

use std::ffi::{c_char, c_void};

use ferry_model::HostAddr;

use crate::flags::MapType;

/// The argument of `__tgt_register_lib`.
#[repr(C)]
pub struct BinaryDescriptor {
    /// Classic Flang makes this field 64 bits wide. Its low half is the same.
    pub image_count: i32,
    pub images: *const DeviceImage,
    pub entries_begin: *const u8,
    pub entries_end: *const u8,
}

#[repr(C)]
pub struct DeviceImage {
    pub begin: *const u8,
    pub end: *const u8,
    pub entries_begin: *const u8,
    pub entries_end: *const u8,
}

/// An offload entry up to clang 19.
#[repr(C)]
pub struct ClassicEntry {
    pub address: HostAddr,
    pub name: *const c_char,
    pub size: u64,
    pub flags: u32,
    pub data: u32,
}

/// An offload entry since clang 20.
#[repr(C)]
pub struct VersionedEntry {
    pub reserved: u64,
    pub version: u16,
    pub kind: u16,
    pub flags: u32,
    pub address: HostAddr,
    pub name: *const c_char,
    pub size: u64,
    pub data: u64,
    pub auxiliary: HostAddr,
}

impl VersionedEntry {
    pub const VERSION: u16 = 1;
    pub const KIND_OPENMP: u16 = 1;
}

/// libomp's `ident_t`.
#[repr(C)]
pub struct Ident {
    pub reserved: i32,
    pub flags: i32,
    pub reserved_too: i32,
    pub text_len: i32,
    /// `;file;function;line;column;;`
    pub text: *const c_char,
}

/// A compiled `declare mapper`: handle, base, begin, bytes, type, name.
pub type Mapper = unsafe extern "C" fn(*mut c_void, HostAddr, HostAddr, i64, MapType, *const c_char);

/// The parallel arrays that describe a construct's list items. `names` and `mappers` may be null.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MapArrays {
    pub bases: *mut HostAddr,
    pub begins: *const HostAddr,
    pub sizes: *const i64,
    pub types: *const MapType,
    pub names: *const *const c_char,
    pub mappers: *const Option<Mapper>,
}

impl MapArrays {
    /// The arrays of the oldest entry points, which have neither names nor mappers.
    #[inline(always)]
    pub fn plain(bases: *mut HostAddr, begins: *const HostAddr, sizes: *const i64, types: *const MapType) -> Self {
        Self { bases, begins, sizes, types, names: std::ptr::null(), mappers: std::ptr::null() }
    }
}

/// The argument block of `__tgt_target_kernel`, as far as version 1 has it.
#[repr(C)]
pub struct KernelArgsV1 {
    pub version: u32,
    pub count: u32,
    pub arrays: MapArrays,
    pub trip_count: u64,
}

/// The argument block of `__tgt_target_kernel` in versions 2 to 5.
#[repr(C)]
pub struct KernelArgs {
    pub head: KernelArgsV1,
    pub flags: u64,
    pub teams: [u32; 3],
    pub threads: [u32; 3],
    pub dynamic_bytes: u32,
}

impl KernelArgs {
    pub const NEWEST: u32 = 5;
    pub const NOWAIT: u64 = 1;
    /// Two bits: 0 to abort, 1 for null and 2 for default memory.
    pub const FALLBACK_SHIFT: u32 = 2;
    /// The teams and threads are to be taken as they are.
    pub const EXACT: u64 = 1 << 6;
}

/// One dimension of a strided update.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct StridedRecord {
    pub offset: u64,
    pub count: u64,
    pub stride: u64,
}

const _: () = {
    assert!(size_of::<ClassicEntry>() == 32);
    assert!(size_of::<VersionedEntry>() == 56);
    assert!(size_of::<KernelArgsV1>() == 64);
    assert!(size_of::<KernelArgs>() == 104);
};
