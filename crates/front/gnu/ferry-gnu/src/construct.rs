//! Takes one call of the program to the core.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_uint};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use ferry_core::{DeviceBinding, Environment, Error, Fault, Region, Result};
use ferry_model::{ConstructKind, Convention, Geometry, HostAddr, Location, MapFlags, Role};
use ferry_process::per_thread::with_bindings;
use ferry_process::policy::{self, Target};
use ferry_process::process::runtime;
use ferry_symbols::openacc;
use ferry_sys::sanitizer::seeks_races;

use crate::clauses::{Clauses, Entries, Form, Model};
use crate::libgomp::{self, Depend};
use crate::{device, dropped, linked, program, races, source};

pub type Device = &'static Arc<Environment>;

/// The function of a compute construct.
#[derive(Clone, Copy)]
pub struct Launch {
    pub function: HostAddr,
    /// `None` for OpenACC, whose regions have no threads.
    pub thread_limit: Option<u32>,
}

/// The end of a data region, or `None` if that is the host's.
type DataRegion = Option<(Device, Box<Clauses>)>;

thread_local! {
    /// Kept between constructs, so that decoding allocates nothing.
    static SPARE: Cell<Option<Box<Clauses>>> = const { Cell::new(None) };
    /// The data regions that are open. A destructor may offload, so this has none.
    static OPEN: ManuallyDrop<RefCell<Vec<DataRegion>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// The device of a construct, which `number` names as a routine would.
pub fn device(number: c_int) -> Target {
    program::refresh();
    if number == -1 { None } else { policy::construct_device(number.into(), Location::default()) }
}

/// An empty construct, for a routine to fill.
pub fn empty(form: Form) -> Box<Clauses> {
    let mut clauses = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(|| Box::new(Clauses::new(form)));
    (clauses.form, clauses.location) = (form, Location::default());
    clauses.items.clear();
    clauses.answers.clear();
    clauses
}

fn recycle(clauses: Box<Clauses>) {
    _ = SPARE.try_with(|spare| spare.set(Some(clauses)));
}

/// # Safety
/// The entries must be those of a call by GCC of this form.
unsafe fn decode(form: Form, entries: Entries) -> Box<Clauses> {
    let mut clauses = empty(form);
    // SAFETY: they are.
    let decoded = unsafe { clauses.decode_entries(form, entries, &program::current()) };
    if let Err(error) = decoded {
        source::describe(&mut clauses);
        fail(error.into(), &clauses);
    }
    name_if_observed(&mut clauses);
    clauses
}

fn name_if_observed(clauses: &mut Clauses) {
    if runtime().observers().is_listening() {
        source::describe(clauses);
    }
}

/// Runs a construct now.
///
/// # Safety
/// The entries must be those of a call by GCC of this form, and for this launch.
pub unsafe fn run(device: Device, form: Form, entries: Entries, launch: Option<Launch>) {
    // SAFETY: they are.
    unsafe {
        let mut clauses = decode(form, entries);
        match (form.model, form.kind) {
            (Model::OpenAcc, ConstructKind::Target) => dropped::add_to_region(&mut clauses, &program::current()),
            (Model::OpenAcc, ConstructKind::Update) if entries.count == 0 => dropped::update(device),
            _ => {}
        }
        perform(device, &mut clauses, launch, std::ptr::null_mut());
        recycle(clauses);
        // The checker sees a lost update by itself, and would take these reads for the program's.
        if (form.model, form.kind) == (Model::OpenAcc, ConstructKind::Update) && !runtime().observers().is_listening() {
            dropped::suspect(device, HostAddr::of(entries.kinds));
        }
    }
}

/// Runs what a routine has put into an [`empty`] construct.
///
/// # Safety
/// The items must be memory of the program's.
pub unsafe fn run_items(device: Device, mut clauses: Box<Clauses>) {
    let program = program::current();
    clauses.items.iter_mut().for_each(|item| program.spare_constants(item));
    drop(program);
    name_if_observed(&mut clauses);
    // SAFETY: there is no region, and no item asks for an answer.
    unsafe { perform(device, &mut clauses, None, std::ptr::null_mut()) };
    recycle(clauses);
}

/// Runs an OpenMP construct that may have `nowait` or `depend`. One for the host only takes its place among the tasks.
///
/// # Safety
/// As for [`run`], with the call's own flags and dependences.
pub unsafe fn run_as_task(
    device: Target,
    form: Form,
    entries: Entries,
    launch: Option<Launch>,
    task: (c_uint, Depend),
) {
    let (flags, depend) = task;
    // SAFETY: the call is GCC's, and the program keeps what it maps until the task has run.
    unsafe {
        match device {
            Some(device)
                if flags & libgomp::NOWAIT != 0 && (launch.is_some() || !depend.is_null() || seeks_races()) =>
            {
                let mut clauses = decode(form, entries);
                clauses.keep_privates();
                races::target_task(flags, depend, move || perform(device, &mut clauses, launch, std::ptr::null_mut()));
            }
            Some(device) => {
                if !depend.is_null() {
                    races::target_task(0, depend, || {});
                }
                run(device, form, entries, launch);
            }
            None if !depend.is_null() => races::target_task(flags, depend, || {}),
            None => {}
        }
    }
}

/// Starts a data region, and answers its `use_device` clauses in the entries.
///
/// # Safety
/// As for [`run`].
pub unsafe fn open_data(device: Target, form: Form, entries: Entries) {
    let open = |device: Device| {
        // SAFETY: the entries are the call's.
        let mut clauses = unsafe { decode(form, entries) };
        // SAFETY: the addresses are those of the same entries.
        unsafe { perform(device, &mut clauses, None, entries.addresses) };
        // A pointer that has found no mapping has counted none, and must not release one that is made later.
        let is_unmapped = |address| with_binding(device, |binding| binding.mapped_range(address).is_none());
        clauses.items.retain(|item| item.role != Role::Pointer || !is_unmapped(item.begin));
        clauses.reverse();
        (device, clauses)
    };
    let region = device.map(open);
    OPEN.with(|open| open.borrow_mut().push(region));
}

pub fn close_data() {
    if let Some((device, mut clauses)) = OPEN.with(|open| open.borrow_mut().pop()).flatten() {
        // SAFETY: the items are those that began the region, whose storage lasts until its end.
        unsafe { perform(device, &mut clauses, None, std::ptr::null_mut()) };
        recycle(clauses);
    }
}

pub fn with_binding<T>(device: Device, body: impl FnOnce(&mut DeviceBinding) -> T) -> T {
    with_bindings(|bindings| body(bindings.to(device).unwrap_or_else(|error| policy::fatal(error))))
}

/// # Safety
/// The clauses must be those of the launch, and `addresses` those of their entries if any asks for an answer.
unsafe fn perform(device: Device, clauses: &mut Clauses, launch: Option<Launch>, addresses: *mut HostAddr) {
    let program = program::current();
    linked::count(clauses.form.kind, device.number(), &mut clauses.items, &program);
    if clauses.form.kind == ConstructKind::Update {
        // Without GCC's table, a declared variable that no region uses looks like any other.
        let unknown = clauses.items.iter_mut().filter(|item| program.may_be_declared(item.begin));
        unknown.for_each(|item| item.flags.remove(MapFlags::PRESENT));
    }
    drop(program);
    // SAFETY: the arguments are this function's own.
    let attempt = |clauses: &Clauses| with_binding(device, |it| unsafe { submit(it, clauses, launch, addresses) });
    let Err(mut error) = attempt(clauses) else { return };
    // Names cost too much to be sought in advance. A construct that the table has refused is refused again, with them.
    if clauses.location == Location::default() {
        source::describe(clauses);
        use Fault::{Aliased, NegativeLength, NotPresent, NullSection, Overlap};
        if let Overlap { .. } | Aliased { .. } | NotPresent(_) | NegativeLength { .. } | NullSection(_) = error.fault()
        {
            error = attempt(clauses).err().unwrap_or(error);
        }
    }
    fail(error, clauses)
}

#[cold]
fn fail(error: Error, clauses: &Clauses) -> ! {
    let text = format!("{:#}", error.at(clauses.location)).replace("-g or -gline-tables-only", "-g");
    match clauses.form.model {
        Model::OpenMp => policy::abort(format_args!("{text}")),
        Model::OpenAcc => policy::abort(format_args!("{}", openacc::reword(&text, clauses.location.is_fortran()))),
    }
}

/// # Safety
/// As for [`perform`].
unsafe fn submit(
    binding: &mut DeviceBinding,
    clauses: &Clauses,
    launch: Option<Launch>,
    addresses: *mut HostAddr,
) -> Result<()> {
    let Some(Launch { function, thread_limit }) = launch else {
        let answer = |index, address: ferry_device::DeviceAddr| {
            let entries = clauses.answers.iter().filter(|answer| answer.0 == index);
            // SAFETY: the entry is one of the call's, which reads its answer there.
            entries.for_each(|&(_, entry)| unsafe { *addresses.add(entry) = HostAddr(address.0 as usize) });
        };
        return match clauses.form.kind {
            ConstructKind::Enter => binding.enter(&clauses, answer),
            ConstructKind::Exit => binding.exit(&clauses),
            _ => binding.update(clauses),
        };
    };
    let kernel = binding.kernel(runtime(), function).copied().or_else(|_| {
        runtime().name_kernel(function, || program::current().name_of(function));
        binding.kernel(runtime(), function).copied()
    })?;
    let geometry: Geometry = device::geometry(thread_limit);
    let region = Region { kernel: kernel.handle, name: kernel.name, geometry, convention: Convention::Plain };
    // SAFETY: the clauses give the region a word for each of its entries.
    unsafe { binding.target(clauses, &region) }
}
