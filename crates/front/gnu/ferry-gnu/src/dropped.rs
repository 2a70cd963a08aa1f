//! Makes up for the updates that GCC drops.
//!
//! For `acc update device(g)`, where `g` is a whole global variable in a `declare` directive, GCC makes a call with no
//! entries. Neither the variable nor the direction can be known. So from the first such call on, declared variables are
//! copied in and out with each region, as if they were shared with the host.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferry_core::Endpoint;
use ferry_model::{HostAddr, HostRange, Item, MapFlags};
use ferry_process::policy;
use ferry_sys::unpoisoned;

use crate::clauses::Clauses;
use crate::construct::{self, Device};
use crate::program::{self, Program};

const WHY: &str = "GCC has dropped the variables of an `acc update`, as it does whole globals that are in a `declare`";
const HELP: &str = "update a section, such as a(:), or call acc_update_device or acc_update_self";

static ARE_SHARED: AtomicBool = AtomicBool::new(false);
/// The declared variables that have turned out to be Fortran's descriptors. Updates of their arrays are not dropped.
static DESCRIPTORS: Mutex<Vec<HostAddr>> = Mutex::new(Vec::new());

pub fn note_descriptor(address: HostAddr) {
    let mut descriptors = unpoisoned(DESCRIPTORS.lock());
    if !descriptors.contains(&address) {
        descriptors.push(address);
    }
}

fn for_each_variable(program: &Program, visit: impl FnMut(HostRange)) {
    let descriptors = unpoisoned(DESCRIPTORS.lock());
    program.declared().filter(|range| !descriptors.contains(&range.begin)).for_each(visit);
}

/// A declared variable's value in its file, and on a device.
struct Values {
    range: HostRange,
    initial: Vec<u8>,
    device: Vec<u8>,
}

impl Values {
    /// Of the variables with at most `longest` bytes.
    fn of_all(device: Device, longest: usize) -> impl Iterator<Item = Self> {
        let (program, mut variables) = (program::current(), Vec::new());
        for_each_variable(&program, |range| {
            variables.extend((range.len() <= longest).then(|| (range, program.initial_value(range))));
        });
        variables.into_iter().filter_map(move |(range, initial)| {
            let address = construct::with_binding(device, |it| it.mapped_address(range.begin, false))?;
            let mut value = vec![0_u8; range.len()];
            let (to, from) = (Endpoint::Host(HostAddr::of(value.as_mut_ptr())), Endpoint::Device(device, address));
            // SAFETY: the variable and the vector have this length.
            unsafe { ferry_core::copy(to, from, range.len()) }.unwrap_or_else(|error| policy::fatal(error));
            Some(Self { range, initial, device: value })
        })
    }

    fn host(&self) -> &[u8] {
        // SAFETY: the range is a variable of the program's.
        unsafe { std::slice::from_raw_parts(self.range.begin.as_ptr(), self.range.len()) }
    }

    fn name(&self) -> String {
        ferry_symbols::unqualified(&program::current().name_of(self.range.begin).unwrap_or_default().to_string_lossy())
    }
}

/// For an update that has entries, and may have had more. After the first run of each `directive`, this warns of a scalar
/// that one side has set and the other has never got.
pub fn suspect(device: Device, directive: HostAddr) {
    const LONGEST_SCALAR: usize = 32;
    static SEEN: Mutex<BTreeSet<HostAddr>> = Mutex::new(BTreeSet::new());
    let is_new = |address| unpoisoned(SEEN.lock()).insert(address);
    if ARE_SHARED.load(Acquire) || program::current().declared().next().is_none() || !is_new(directive) {
        return;
    }
    let is_lost = |it: &Values| it.device != it.host() && (it.initial == it.device || it.initial == it.host());
    for variable in Values::of_all(device, LONGEST_SCALAR).filter(|it| is_lost(it) && is_new(it.range.begin)) {
        ferry_inspect::print(format_args!(
            "warning: `{}` differs between host and device after an `acc update`\
             \n  note: GCC drops a whole global that is in a `declare` from the list of an update\
             \n  help: if an update names it, give it one of its own, or call acc_update_device or acc_update_self",
            variable.name()
        ));
    }
}

/// For an update with no entries. The first time, the host gets each variable that only the device has changed.
pub fn update(device: Device) {
    if ARE_SHARED.load(Acquire) {
        return;
    }
    for variable in Values::of_all(device, usize::MAX).filter(|it| it.device != it.initial && it.device != it.host()) {
        if variable.initial != variable.host() {
            policy::abort(format_args!("{WHY}, and both sides have changed `{}`\n  help: {HELP}", variable.name()));
        }
        // SAFETY: the variable is not a constant, and has the vector's length.
        unsafe { variable.range.begin.as_ptr::<u8>().copy_from(variable.device.as_ptr(), variable.range.len()) };
    }
    if !ARE_SHARED.swap(true, Release) {
        ferry_inspect::print(format_args!(
            "warning: {WHY}\n  note: declared variables are now copied with each region, which hides missing updates of them\
             \n  help: {HELP}"
        ));
    }
}

/// Adds the declared variables to an OpenACC region, once they are shared.
pub fn add_to_region(clauses: &mut Clauses, program: &Program) {
    if ARE_SHARED.load(Acquire) {
        let flags = MapFlags::TO | MapFlags::FROM | MapFlags::ALWAYS | MapFlags::IMPLICIT;
        for_each_variable(program, |range| clauses.push(Item::new(range, flags)));
    }
}
