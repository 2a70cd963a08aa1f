//! What one executable or shared library registers: its images, kernels and variables.

use std::ffi::{CStr, CString};

use crate::{Convention, HostAddr, Image, Notation};

bitflags::bitflags! {
    /// The clauses of `requires` directives that the runtime acts on.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Requires: u8 {
        /// Some file has target regions and no requirement.
        const NONE = 1 << 0;
        const UNIFIED_SHARED_MEMORY = 1 << 1;
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    /// The entry's address is the one that launches pass.
    Kernel,
    /// A kernel that runs once after loading.
    Constructor,
    /// A kernel that runs once before unloading.
    Destructor,
    /// A `declare target` variable.
    Variable { size: usize },
    /// The pointer through which device code reaches a `link` variable, or any variable under unified shared
    /// memory. `target` is that variable on the host.
    Reference { target: HostAddr },
    /// An `indirect` function. The device symbol is a variable that holds its device address.
    Indirect,
    /// A table of virtual functions. The device symbol is a variable that holds its device address.
    Vtable { size: usize },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub kind: EntryKind,
    pub name: CString,
    pub address: HostAddr,
}

/// Only the bytes of the images still belong to the program.
#[derive(Debug)]
pub struct Library<'a> {
    pub images: Vec<Image<'a>>,
    pub entries: Vec<Entry>,
    pub requires: Requires,
    /// That of its kernels, where a launch does not say.
    pub convention: Convention,
    /// How the names of its entries are read.
    pub notation: &'static Notation,
    /// Gives the other name under which an image may have a kernel.
    pub alias: Option<fn(&CStr) -> Option<CString>>,
}
