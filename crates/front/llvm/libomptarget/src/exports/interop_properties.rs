//! What a program can ask of an `interop` object.

#![forbid(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use super::interop::Interop;

/// `omp_interop_rc_t`.
mod code {
    pub const NO_VALUE: i32 = 1;
    pub const SUCCESS: i32 = 0;
    pub const EMPTY: i32 = -1;
    pub const OUT_OF_RANGE: i32 = -2;
    pub const TYPE_INT: i32 = -3;
    pub const TYPE_PTR: i32 = -4;
    pub const TYPE_STR: i32 = -5;
}

/// The name, the C type and the kind of value of each `omp_interop_property_t`, from -1 downwards.
const PROPERTIES: [(&CStr, &CStr, c_int); 9] = [
    (c"fr_id", c"omp_interop_fr_t", code::TYPE_INT),
    (c"fr_name", c"const char *", code::TYPE_STR),
    (c"vendor", c"int", code::TYPE_INT),
    (c"vendor_name", c"const char *", code::TYPE_STR),
    (c"device_num", c"int", code::TYPE_INT),
    (c"platform", c"void *", code::TYPE_PTR),
    (c"device", c"void *", code::TYPE_PTR),
    (c"device_context", c"void *", code::TYPE_PTR),
    (c"targetsync", c"void *", code::TYPE_PTR),
];

fn property(number: c_int) -> Option<(&'static CStr, &'static CStr, c_int)> {
    PROPERTIES.get(usize::try_from(!number).ok()?).copied()
}

/// The value of a property of the kind `wanted`, as a word; zero if there is none.
fn query(object: Option<&Interop>, number: c_int, wanted: c_int, status: Option<&mut c_int>) -> usize {
    let value = || {
        let object = object.ok_or(code::EMPTY)?;
        let (name, _, kind) = property(number).ok_or(code::OUT_OF_RANGE)?;
        // CUDA's device handle is an integer, and programs ask for it either way.
        if kind != wanted && (name, wanted) != (c"device", code::TYPE_INT) {
            return Err(kind);
        }
        let foreign = object.foreign.ok_or(code::NO_VALUE);
        match name.to_bytes() {
            b"device_num" => Ok(object.environment.number().index()),
            b"fr_id" => Ok(foreign?.runtime_id as usize),
            b"fr_name" => Ok(foreign?.runtime_name.as_ptr().expose_provenance()),
            b"vendor" => Ok(foreign?.vendor_id as usize),
            b"vendor_name" => Ok(foreign?.vendor_name.as_ptr().expose_provenance()),
            b"device" => Ok(foreign?.device),
            b"device_context" => Ok(foreign?.context),
            b"targetsync" if object.has_stream => Ok(foreign?.stream),
            _ => Err(code::NO_VALUE),
        }
    };
    let value = value();
    if let Some(status) = status {
        *status = value.err().unwrap_or(code::SUCCESS);
    }
    value.unwrap_or(0)
}

pub extern "C" fn omp_get_interop_int(object: Option<&Interop>, number: c_int, status: Option<&mut c_int>) -> usize {
    query(object, number, code::TYPE_INT, status)
}

pub extern "C" fn omp_get_interop_ptr(object: Option<&Interop>, number: c_int, status: Option<&mut c_int>) -> usize {
    query(object, number, code::TYPE_PTR, status)
}

pub extern "C" fn omp_get_interop_str(object: Option<&Interop>, number: c_int, status: Option<&mut c_int>) -> usize {
    query(object, number, code::TYPE_STR, status)
}

/// There are no properties beyond the standard ones.
pub extern "C" fn omp_get_num_interop_properties(_: Option<&Interop>) -> c_int {
    0
}

pub extern "C" fn omp_get_interop_name(_: Option<&Interop>, number: c_int) -> *const c_char {
    property(number).map_or(std::ptr::null(), |(name, ..)| name.as_ptr())
}

pub extern "C" fn omp_get_interop_type_desc(_: Option<&Interop>, number: c_int) -> *const c_char {
    property(number).map_or(std::ptr::null(), |(_, description, _)| description.as_ptr())
}

pub extern "C" fn omp_get_interop_rc_desc(_: Option<&Interop>, status: c_int) -> *const c_char {
    let description = match status {
        code::NO_VALUE => c"the device has no value for this property",
        code::SUCCESS => c"success",
        code::EMPTY => c"the object is omp_interop_none",
        code::OUT_OF_RANGE => c"there is no such property",
        code::TYPE_INT => c"the property is an integer; use omp_get_interop_int",
        code::TYPE_PTR => c"the property is a pointer; use omp_get_interop_ptr",
        code::TYPE_STR => c"the property is a string; use omp_get_interop_str",
        _ => c"an unknown error",
    };
    description.as_ptr()
}
