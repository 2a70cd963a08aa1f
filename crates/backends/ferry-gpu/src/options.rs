//! The settings of every GPU back end.

use crate::geometry::GeometryOptions;
use crate::llvm::Llvm;

#[derive(Debug, Clone, Copy, Default)]
pub struct GpuOptions {
    /// Where liboffload is, and what compiles bitcode.
    pub llvm: Llvm,
    pub geometry: GeometryOptions,
    /// The least dynamic shared memory of every kernel.
    pub shared_bytes: u32,
    /// The stack of each device thread, and the heap of device `malloc`. `None` leaves them to the driver.
    pub stack_bytes: Option<usize>,
    pub heap_bytes: Option<usize>,
    /// The debug flags of the device runtime that is linked into the image.
    pub debug_kind: u32,
    /// Pin host buffers for as long as they are mapped. Not through liboffload.
    pub pin_mapped: bool,
    /// Grant `requires unified_shared_memory` on an NVIDIA GPU that reaches only managed and pinned memory.
    pub assume_unified: bool,
    /// The threads that share one large copy. `None` takes as many as there are idle cores. Not through liboffload.
    pub copy_threads: Option<usize>,
    /// The program adds calls of its own to LLVM's RPC server, as Flang's do. Only `Device::examine` reads this.
    pub has_rpc_callback: bool,
}
