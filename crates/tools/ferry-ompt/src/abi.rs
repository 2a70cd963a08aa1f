//! The types and numbers of `omp-tools.h`. Addresses are plain words, since only the tool follows them.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// `ompt_data_t`: a word that belongs to the tool.
pub type Data = u64;
pub type Id = u64;
pub type Time = u64;
pub type Lookup = unsafe extern "C" fn(*const c_char) -> *const c_void;

/// `ompt_addr_none`.
pub const NO_ADDRESS: usize = usize::MAX;

/// The numbers of `ompt_callbacks_t`.
pub mod code {
    use std::ffi::c_uint;

    pub const TARGET: c_uint = 8;
    pub const DATA_OP: c_uint = 9;
    pub const SUBMIT: c_uint = 10;
    pub const DEVICE_INITIALIZE: c_uint = 12;
    pub const DEVICE_FINALIZE: c_uint = 13;
    pub const DEVICE_LOAD: c_uint = 14;
    pub const DEVICE_UNLOAD: c_uint = 15;
    pub const TARGET_EMI: c_uint = 33;
    pub const DATA_OP_EMI: c_uint = 34;
    pub const SUBMIT_EMI: c_uint = 35;
}

/// `ompt_scope_endpoint_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum Endpoint {
    Begin = 1,
    End = 2,
}

/// `ompt_target_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum TargetKind {
    Target = 1,
    EnterData = 2,
    ExitData = 3,
    Update = 4,
    TargetNowait = 9,
    EnterDataNowait = 10,
    ExitDataNowait = 11,
    UpdateNowait = 12,
}

/// `ompt_target_data_op_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum DataKind {
    Alloc = 1,
    ToDevice = 2,
    FromDevice = 3,
    Delete = 4,
    Associate = 5,
    Disassociate = 6,
    /// Since OpenMP 6.0.
    Memset = 8,
}

/// `ompt_set_result_t`.
#[repr(C)]
pub enum SetResult {
    Error = 0,
    Never = 1,
    Always = 5,
}

/// `ompt_record_t`.
#[repr(C)]
pub enum RecordType {
    Ompt = 1,
    Invalid = 3,
}

/// `ompt_start_tool_result_t`.
#[repr(C)]
pub struct Hooks {
    pub initialize: unsafe extern "C" fn(Lookup, c_int, *mut Data) -> c_int,
    pub finalize: extern "C" fn(*mut Data),
    pub data: Data,
}

pub type BufferRequest = unsafe extern "C" fn(c_int, *mut usize, *mut usize);
pub type BufferComplete = unsafe extern "C" fn(c_int, usize, usize, u64, c_int);

/// `ompt_record_ompt_t`.
#[repr(C)]
pub struct Record {
    pub code: c_uint,
    pub time: Time,
    pub thread: Id,
    pub target: Id,
    pub body: RecordBody,
}

const _: () = assert!(size_of::<Record>() == 104);

#[repr(C)]
pub union RecordBody {
    pub target: TargetRecord,
    pub data: DataRecord,
    pub kernel: KernelRecord,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct TargetRecord {
    pub kind: TargetKind,
    pub endpoint: Endpoint,
    pub device: c_int,
    pub task: Id,
    pub target: Id,
    pub caller: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DataRecord {
    pub operation: Id,
    pub kind: DataKind,
    pub from: usize,
    pub from_device: c_int,
    pub to: usize,
    pub to_device: c_int,
    pub bytes: usize,
    pub ended: Time,
    pub caller: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelRecord {
    pub operation: Id,
    pub requested_teams: c_uint,
    pub granted_teams: c_uint,
    pub ended: Time,
}
