//! Hides from liboffload the symbols of an image that it would act on.
//!
//! It would run the constructors before the device environment can be written, and the destructors only on unloading,
//! which never happens at exit. It would refuse another release's kernel environment, and change a launch's shape by
//! its own. So in the copy that it loads, each of those names has one capital letter.

#![forbid(unsafe_code)]

use std::ffi::{CStr, CString};

use memchr::memmem;
use object::{Object, ObjectSection, SectionKind};

/// Each is part of a name, and its second letter is changed.
const HIDDEN: [&str; 3] = ["nvptx$device$", "amdgcn.device.", "_kernel_environment"];

fn hide(bytes: &mut [u8], is_name: impl Fn(usize) -> bool) {
    for part in HIDDEN {
        for start in Vec::from_iter(memmem::find_iter(bytes, part).filter(|&start| is_name(start))) {
            bytes[start + 1].make_ascii_uppercase();
        }
    }
}

/// Names lie in symbol tables, section names and notes. The program's own data stays as it is.
pub fn hide_in_image(image: &mut [u8]) {
    let Ok(file) = object::File::parse(&*image) else { return };
    let is_programs = |kind| matches!(kind, SectionKind::Text | SectionKind::Data | SectionKind::ReadOnlyData);
    let ranges = Vec::from_iter(file.sections().filter(|it| is_programs(it.kind())).filter_map(|it| it.file_range()));
    hide(image, |at| !ranges.iter().any(|&(start, len)| (start..start.saturating_add(len)).contains(&(at as u64))));
}

/// What `name` is called after [`hide_in_image`].
pub fn hidden(name: &CStr) -> CString {
    let mut bytes = name.to_bytes().to_vec();
    hide(&mut bytes, |_| true);
    CString::new(bytes).unwrap_or_default()
}
