//! `interop` objects. Each action first waits for its dependences, and then for the object's own stream.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use ferry_abi::layout::Ident;
use ferry_abi::notation::location;
use ferry_core::{Environment, Error};
use ferry_device::{Foreign, Queue};
use ferry_libomp::Dependence;
use ferry_model::Location;
use ferry_sys::unpoisoned;

use crate::{policy, task};
use ferry_process::{FAILURE, SUCCESS};

/// The type of an object without a stream, in `__tgt_interop_init` and in `__tgt_interop_get`.
const TARGET: c_int = 1;
const TARGET_SINCE_6: c_int = 0;

type Callback = unsafe extern "C" fn(*const Interop, *mut c_void);

struct State {
    queue: Box<dyn Queue>,
    /// What is called once the stream is idle, each with its argument.
    completions: Vec<(Callback, *mut c_void)>,
}

pub struct Interop {
    pub(super) environment: &'static Environment,
    /// `None` on a device with no foreign runtime.
    pub(super) foreign: Option<Foreign>,
    pub(super) has_stream: bool,
    state: Mutex<State>,
}

impl Interop {
    /// The host gets `omp_interop_none`.
    fn new(location: Location, device: i64, has_stream: bool) -> Option<Box<Self>> {
        let environment = policy::construct_device(device, location)?;
        let mut queue = environment.new_queue().unwrap_or_else(|error| policy::fatal(error.at(location)));
        let foreign = queue.foreign();
        Some(Box::new(Self {
            environment,
            foreign,
            has_stream,
            state: Mutex::new(State { queue, completions: Vec::new() }),
        }))
    }

    fn synchronise(&self, location: Location) {
        let mut state = unpoisoned(self.state.lock());
        let finished = state.queue.finish();
        finished.unwrap_or_else(|error| policy::fatal(Error::from(error).on(self.environment.number()).at(location)));
        let completions = std::mem::take(&mut state.completions);
        drop(state);
        // SAFETY: the program gave each function with its own argument.
        completions.into_iter().for_each(|(function, data)| unsafe { function(self, data) });
    }

    #[allow(clippy::boxed_local, reason = "completions are given the address that the program knows")]
    fn destroy(self: Box<Self>, location: Location) {
        self.synchronise(location);
    }
}

pub unsafe extern "C" fn __tgt_interop_init(
    ident: *const Ident,
    _thread: c_int,
    object: *mut Option<Box<Interop>>,
    kind: c_int,
    device: c_int,
    count: c_int,
    dependences: *mut Dependence,
) {
    // SAFETY: the compiler's own arguments. The variable need not be initialised.
    unsafe {
        task::wait_for(count, dependences);
        object.write(Interop::new(location(ident), device.into(), kind != TARGET));
    }
}

pub unsafe extern "C" fn __tgt_interop_use(
    ident: *const Ident,
    _thread: c_int,
    object: &Option<Box<Interop>>,
    _device: c_int,
    count: c_int,
    dependences: *mut Dependence,
) {
    // SAFETY: the compiler's own arguments.
    unsafe {
        task::wait_for(count, dependences);
        object.iter().for_each(|object| object.synchronise(location(ident)));
    }
}

pub unsafe extern "C" fn __tgt_interop_destroy(
    ident: *const Ident,
    _thread: c_int,
    object: *mut Option<Box<Interop>>,
    _device: c_int,
    count: c_int,
    dependences: *mut Dependence,
) {
    // SAFETY: the compiler's own arguments. The tasks that are waited for may still read the variable.
    unsafe {
        task::wait_for(count, dependences);
        object.replace(None).into_iter().for_each(|object| object.destroy(location(ident)));
    }
}

/// The dependences of the OpenMP 6 entry points.
#[repr(C)]
pub struct DependencePack {
    counts: [c_int; 2],
    lists: [*mut Dependence; 2],
}

unsafe fn wait_for_pack(pack: Option<&DependencePack>) {
    for (&count, &list) in pack.iter().flat_map(|pack| pack.counts.iter().zip(&pack.lists)) {
        // SAFETY: each list has its count.
        unsafe { task::wait_for(count, list) };
    }
}

pub unsafe extern "C" fn __tgt_interop_get(
    ident: *const Ident,
    kind: c_int,
    device: i64,
    _preference_count: c_int,
    _preferences: *const c_void,
    _context: *const c_void,
    dependences: Option<&DependencePack>,
) -> Option<Box<Interop>> {
    // SAFETY: the compiler's own arguments.
    unsafe {
        wait_for_pack(dependences);
        Interop::new(location(ident), device, kind != TARGET_SINCE_6)
    }
}

pub unsafe extern "C" fn __tgt_interop_use60(
    ident: *const Ident,
    object: Option<&Interop>,
    _context: *const c_void,
    dependences: Option<&DependencePack>,
) -> c_int {
    // SAFETY: the compiler's own arguments.
    unsafe {
        wait_for_pack(dependences);
        object.map(|object| object.synchronise(location(ident))).map_or(FAILURE, |()| SUCCESS)
    }
}

pub unsafe extern "C" fn __tgt_interop_release(
    ident: *const Ident,
    object: Option<Box<Interop>>,
    _context: *const c_void,
    dependences: Option<&DependencePack>,
) -> c_int {
    // SAFETY: the compiler's own arguments.
    unsafe {
        wait_for_pack(dependences);
        object.map(|object| object.destroy(location(ident))).map_or(FAILURE, |()| SUCCESS)
    }
}

/// `function` runs at the object's next `use` or `destroy`.
pub extern "C" fn ompx_interop_add_completion_callback(
    object: Option<&Interop>,
    function: Option<Callback>,
    data: *mut c_void,
) -> c_int {
    let (Some(object), Some(function)) = (object, function) else { return FAILURE };
    unpoisoned(object.state.lock()).completions.push((function, data));
    SUCCESS
}
