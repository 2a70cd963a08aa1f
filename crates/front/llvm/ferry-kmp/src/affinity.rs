//! The routines that tell a thread where it runs.

use std::ffi::{CStr, CString, c_char, c_int};

use ferry_teams::Thread;

use crate::libomp;
use crate::parallel::POLICIES;

// `omp.h` has renamed the last two since version 14, to tell them from Fortran's.
crate::entries! {
    omp_get_proc_bind, omp_get_place_num, omp_get_partition_num_places, omp_get_partition_place_nums,
    omp_capture_affinity, omp_display_affinity,
    ompc_capture_affinity => omp_capture_affinity, ompc_display_affinity => omp_display_affinity,
}

extern "C" fn omp_get_proc_bind() -> c_int {
    let policy = Thread::with(|thread| thread.proc_bind());
    POLICIES.iter().position(|&known| Some(known) == policy).map_or(0, |index| index as c_int + 2)
}

// Where threads are not bound, libomp's answers hold for all of them.

extern "C" fn omp_get_place_num() -> c_int {
    Thread::with(|thread| thread.place()).map_or_else(|| libomp!(omp_get_place_num()), |(place, _)| place as c_int)
}

extern "C" fn omp_get_partition_num_places() -> c_int {
    let place = Thread::with(|thread| thread.place());
    place.map_or_else(|| libomp!(omp_get_partition_num_places()), |(_, partition)| partition.len() as c_int)
}

unsafe extern "C" fn omp_get_partition_place_nums(numbers: *mut c_int) {
    // SAFETY: the program has made room for as many numbers as the routine above has said.
    unsafe {
        match Thread::with(|thread| thread.place()) {
            Some((_, partition)) => {
                partition.enumerate().for_each(|(index, place)| *numbers.add(index) = place as c_int)
            }
            None => libomp!(omp_get_partition_place_nums(numbers)),
        }
    }
}

unsafe extern "C" fn omp_capture_affinity(buffer: *mut c_char, len: usize, format: *const c_char) -> usize {
    // SAFETY: the program's own call, with another C string as its format.
    unsafe { libomp!(ompc_capture_affinity(buffer, len, own_format(format).as_ptr())) }
}

unsafe extern "C" fn omp_display_affinity(format: *const c_char) {
    // SAFETY: the program's own call, with another C string as its format.
    unsafe { libomp!(ompc_display_affinity(own_format(format).as_ptr())) }
}

/// The format with the fields that libomp cannot know filled in.
///
/// # Safety
/// `format` must be null or a C string.
unsafe fn own_format(format: *const c_char) -> CString {
    // libomp keeps at most 512 bytes of a format.
    let mut current = [0; 513];
    // SAFETY: libomp writes a C string that fits the buffer.
    let format = unsafe {
        libomp!(ompc_get_affinity_format(current.as_mut_ptr(), current.len()));
        CStr::from_ptr(if format.is_null() || *format == 0 { current.as_ptr() } else { format })
    };
    let filled = Thread::with(|thread| {
        fill(format.to_bytes(), |field| {
            Some(match field {
                b"t" | b"{team_num}" => thread.team_number().into(),
                b"T" | b"{num_teams}" => thread.team_count().into(),
                b"L" | b"{nesting_level}" => thread.level().into(),
                b"n" | b"{thread_num}" => thread.number().into(),
                b"N" | b"{num_threads}" => thread.team_size().into(),
                b"a" | b"{ancestor_tnum}" => {
                    thread.ancestor(thread.level().wrapping_sub(1)).map_or(-1, |it| it.number().into())
                }
                _ => return None,
            })
        })
    });
    CString::new(filled).unwrap_or_default()
}

/// Replaces each field `%[0][.][width]name` that has a `value`.
fn fill(mut format: &[u8], value: impl Fn(&[u8]) -> Option<i64>) -> Vec<u8> {
    let mut filled = Vec::new();
    while let Some(start) = format.iter().position(|&byte| byte == b'%') {
        filled.extend(&format[..start]);
        let field = &format[start + 1..];
        let (flags, rest) = field.split_at(field.iter().take_while(|it| it.is_ascii_digit() || **it == b'.').count());
        let braced = rest.iter().position(|&byte| byte == b'}').filter(|_| rest.starts_with(b"{"));
        let (name, rest) = rest.split_at(braced.map_or(rest.len().min(1), |end| end + 1));
        let digits = flags.rsplit(|&byte| byte == b'.').next().and_then(|digits| str::from_utf8(digits).ok());
        let width = digits.and_then(|digits| digits.parse::<u16>().ok()).unwrap_or(0).into();
        match value(name) {
            Some(value) if flags.starts_with(b"0.") => filled.extend(format!("{value:0width$}").bytes()),
            Some(value) if flags.contains(&b'.') => filled.extend(format!("{value:>width$}").bytes()),
            Some(value) => filled.extend(format!("{value:<width$}").bytes()),
            None => filled.extend(&format[start..format.len() - rest.len()]),
        }
        format = rest;
    }
    filled.extend(format);
    filled
}

#[test]
fn known_fields_are_filled_and_others_kept() {
    let filled = fill(b"%n|%0.3n|%.3{n}|%3n|%%n|%5H|%{n|%", |name| matches!(name, b"n" | b"{n}").then_some(7));
    assert_eq!(filled, b"7|007|  7|7  |%%n|%5H|%{n|%");
}
