//! The functions that a tool gets from a device's `lookup`, to control tracing and to read its buffers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::time::Instant;

use super::{PLAIN, RECORD, TRACED};
use crate::abi::{BufferComplete, BufferRequest, RecordType, SetResult, Time};
use crate::device::{self, Device};
use crate::lock;
use crate::tool::{self, Tool};

/// Finds one of these entry points, or else one of libomp's.
///
/// # Safety
/// `name` must be a C string.
pub unsafe extern "C" fn lookup(name: *const c_char) -> *const c_void {
    // SAFETY: a tool passes a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ompt_get_device_num_procs" => get_device_num_procs as _,
        b"ompt_get_device_time" => get_device_time as _,
        b"ompt_translate_time" => translate_time as _,
        b"ompt_set_trace_ompt" => set_trace_ompt as _,
        b"ompt_set_trace_native" => set_trace_native as _,
        b"ompt_start_trace" => start_trace as _,
        b"ompt_pause_trace" => pause_trace as _,
        b"ompt_flush_trace" => flush_trace as _,
        b"ompt_stop_trace" => stop_trace as _,
        b"ompt_advance_buffer_cursor" => advance_buffer_cursor as _,
        b"ompt_get_record_type" => get_record_type as _,
        b"ompt_get_record_ompt" => get_record_ompt as _,
        b"ompt_get_record_native" | b"ompt_get_record_abstract" => no_record as _,
        // SAFETY: as above.
        _ => tool::active().map_or(std::ptr::null(), |tool| unsafe { (tool.lookup)(name) }),
    }
}

/// Tools that were written for AMD's runtime pass null, and mean every device. Returns whether there was any.
fn each(handle: *const Device, act: impl Fn(&Device)) -> c_int {
    let devices = device::all().filter(|&device| handle.is_null() || std::ptr::eq(device, handle));
    (devices.map(act).count() != 0).into()
}

extern "C" fn get_device_num_procs(device: Option<&Device>) -> c_int {
    let own = device.and_then(|device| *device.processors.get()?).map(|count| count as c_int);
    own.or_else(|| ferry_libomp::omp_get_num_procs().map(|get| get())).unwrap_or(1)
}

extern "C" fn get_device_time(_: *const Device) -> Time {
    tool::active().map_or(0, |tool| tool.time(Instant::now()))
}

extern "C" fn translate_time(_: *const Device, time: Time) -> f64 {
    Tool::wall_time(time)
}

/// The code 0 stands for every event.
extern "C" fn set_trace_ompt(device: *const Device, enable: c_uint, code: c_uint) -> SetResult {
    let bits = match TRACED.iter().find(|forms| forms.contains(&code)) {
        Some(_) if enable != 0 => 1 << code,
        Some([plain, emi]) => 1 << plain | 1 << emi,
        None if code != 0 => return SetResult::Never,
        None if enable != 0 => PLAIN,
        None => u64::MAX,
    };
    let found = each(device, |device| {
        let chosen = &mut lock(&device.trace.control).chosen;
        *chosen = Some(if enable != 0 { chosen.unwrap_or(0) | bits } else { chosen.unwrap_or(PLAIN) & !bits });
    });
    if found != 0 { SetResult::Always } else { SetResult::Error }
}

extern "C" fn set_trace_native(_: *const Device, _enable: c_int, _flags: c_int) -> SetResult {
    SetResult::Never
}

extern "C" fn start_trace(
    device: *const Device,
    request: Option<BufferRequest>,
    complete: Option<BufferComplete>,
) -> c_int {
    let Some(callbacks) = request.zip(complete) else { return 0 };
    each(device, |device| {
        let mut control = lock(&device.trace.control);
        (control.callbacks, control.paused) = (Some(callbacks), false);
    })
}

extern "C" fn pause_trace(device: *const Device, pause: c_int) -> c_int {
    each(device, |device| lock(&device.trace.control).paused = pause != 0)
}

extern "C" fn flush_trace(device: *const Device) -> c_int {
    each(device, |device| device.trace.flush())
}

extern "C" fn stop_trace(device: *const Device) -> c_int {
    each(device, |device| device.trace.stop())
}

extern "C" fn advance_buffer_cursor(
    _: *const Device,
    buffer: usize,
    len: usize,
    at: usize,
    next: Option<&mut usize>,
) -> c_int {
    next.into_iter().for_each(|next| *next = at + RECORD);
    (at >= buffer && at + 2 * RECORD <= buffer + len).into()
}

extern "C" fn get_record_type(buffer: usize, cursor: usize) -> RecordType {
    if get_record_ompt(buffer, cursor) != 0 { RecordType::Ompt } else { RecordType::Invalid }
}

extern "C" fn get_record_ompt(buffer: usize, cursor: usize) -> usize {
    if cursor >= buffer { cursor } else { 0 }
}

extern "C" fn no_record() -> usize {
    0
}
