//! The settings of this back end.

use ferry_gpu::{GeometryOptions, Llvm};

#[derive(Debug, Clone, Copy, Default)]
pub struct LiboffloadOptions {
    pub llvm: Llvm,
    pub geometry: GeometryOptions,
    /// The least dynamic shared memory of every kernel.
    pub shared_bytes: u32,
    /// The stack of each device thread, and the heap of device `malloc`. `None` leaves them to liboffload.
    pub stack_bytes: Option<usize>,
    pub heap_bytes: Option<usize>,
    /// The debug flags of the device runtime that is linked into the image.
    pub debug_kind: u32,
    /// Grant `requires unified_shared_memory` on an NVIDIA GPU.
    pub assume_unified: bool,
}
