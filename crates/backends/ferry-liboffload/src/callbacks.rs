//! The program's own additions to liboffload's RPC server, such as Flang's for `print` in a kernel.

use std::ffi::{c_uint, c_void};
use std::sync::Mutex;

use ferry_sys::unpoisoned;

/// It takes one of the server's ports, and the number of its lanes.
pub type RpcCallback = unsafe extern "C" fn(*mut c_void, c_uint) -> c_uint;

/// `rpc::RPC_UNHANDLED_OPCODE`.
const UNHANDLED: c_uint = 0x1001;

static CALLBACKS: Mutex<Vec<RpcCallback>> = Mutex::new(Vec::new());

/// This loads nothing, and holds for GPUs that are started before or after it.
pub fn add_rpc_callback(callback: RpcCallback) {
    unpoisoned(CALLBACKS.lock()).push(callback);
}

pub unsafe extern "C" fn offer_to_each(port: *mut c_void, lanes: c_uint) -> c_uint {
    let callbacks = (0..).map_while(|index| unpoisoned(CALLBACKS.lock()).get(index).copied());
    // SAFETY: each gets what liboffload has passed.
    let mut statuses = callbacks.map(|callback| unsafe { callback(port, lanes) });
    statuses.find(|&status| status != UNHANDLED).unwrap_or(UNHANDLED)
}
