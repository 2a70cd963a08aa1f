//! The handshake with libomp, and the callbacks that the tool has registered there.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};
use std::time::Instant;

use crate::abi::{Data, DataKind, Endpoint, Hooks, Id, Lookup, TargetKind, Time, code};

type GetCallback = unsafe extern "C" fn(c_uint, *mut *const c_void) -> c_int;
type GetData = unsafe extern "C" fn() -> *mut Data;

pub struct Tool {
    pub lookup: Lookup,
    /// libomp 16 has none of these three.
    get_callback: Option<GetCallback>,
    task_data: Option<GetData>,
    target_task_data: Option<GetData>,
    /// The zero of every device's clock, and what `omp_get_wtime` said then.
    origin: (Instant, f64),
}

static TOOL: OnceLock<Tool> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);

pub fn active() -> Option<&'static Tool> {
    TOOL.get().filter(|_| !FINALIZED.load(Acquire))
}

/// Starts libomp, and says whether it has a tool. Call it before a device's first use, and not earlier: libomp asks
/// for the number of devices before it starts the tool, which by then needs the program's images to be registered.
///
/// Starting may enter the dynamic loader, so threads race here instead of waiting for each other.
pub fn connect() -> bool {
    static ASKED: AtomicBool = AtomicBool::new(false);
    static HOOKS: Hooks = Hooks { initialize, finalize, data: 0 };
    if !ASKED.load(Acquire)
        && let Some(connect) = ferry_libomp::ompt_libomp_connect()
    {
        // SAFETY: libomp only reads the hooks, which live for ever.
        unsafe { connect((&raw const HOOKS).cast()) };
        ASKED.store(true, Release);
    }
    active().is_some()
}

unsafe extern "C" fn initialize(lookup: Lookup, _: c_int, _: *mut Data) -> c_int {
    let wall_time = ferry_libomp::omp_get_wtime().map_or(0.0, |get| get());
    let origin = (Instant::now(), wall_time);
    // SAFETY: libomp's entry points of these names have these types.
    let tool = unsafe {
        let find_data = |name: &CStr| std::mem::transmute::<*const c_void, Option<GetData>>(lookup(name.as_ptr()));
        Tool {
            lookup,
            get_callback: std::mem::transmute::<*const c_void, Option<GetCallback>>(lookup(
                c"ompt_get_callback".as_ptr(),
            )),
            task_data: find_data(c"ompt_get_task_data"),
            target_task_data: find_data(c"ompt_get_target_task_data"),
            origin,
        }
    };
    TOOL.get_or_init(|| tool);
    1
}

/// libomp calls this after the tool's own finalizer, and then unloads the tool.
extern "C" fn finalize(_: *mut Data) {
    FINALIZED.store(true, Release);
}

impl Tool {
    /// Nanoseconds, and never zero, which stands for no time at all.
    pub fn time(&self, instant: Instant) -> Time {
        instant.duration_since(self.origin.0).as_nanos() as Time + 1
    }

    pub fn wall_time(time: Time) -> f64 {
        TOOL.get().map_or(0.0, |tool| tool.origin.1) + time as f64 * 1e-9
    }

    /// The data of the running task and of its target task, or null.
    pub fn tasks(&self) -> [*mut Data; 2] {
        // SAFETY: any thread may ask.
        [self.task_data, self.target_task_data].map(|get| get.map_or(std::ptr::null_mut(), |get| unsafe { get() }))
    }

    /// It is asked for each time, because a tool may register and remove callbacks whenever it likes.
    fn callback(&self, code: c_uint, name: &CStr) -> *const c_void {
        let mut callback = std::ptr::null();
        // SAFETY: these are libomp's entry points.
        unsafe {
            match self.get_callback {
                Some(get) if get(code, &mut callback) != 0 => callback,
                Some(_) => std::ptr::null(),
                None => (self.lookup)(name.as_ptr()),
            }
        }
    }
}

macro_rules! callbacks {
    ($($method:ident = $code:ident, $name:literal: ($($argument:ty),*);)*) => {
        impl Tool {$(
            pub fn $method(&self) -> Option<extern "C" fn($($argument),*)> {
                type Callback = Option<extern "C" fn($($argument),*)>;
                // SAFETY: the specification gives this callback this type.
                unsafe { std::mem::transmute::<*const c_void, Callback>(self.callback(code::$code, $name)) }
            }
        )*}
    };
}

callbacks! {
    device_initialize = DEVICE_INITIALIZE, c"ompt_callback_device_initialize":
        (c_int, *const c_char, *const c_void, Lookup, *const c_char);
    device_finalize = DEVICE_FINALIZE, c"ompt_callback_device_finalize": (c_int);
    device_load = DEVICE_LOAD, c"ompt_callback_device_load": (c_int, *const c_char, i64, usize, usize, usize, usize, u64);
    device_unload = DEVICE_UNLOAD, c"ompt_callback_device_unload": (c_int, u64);
    target = TARGET, c"ompt_callback_target": (TargetKind, Endpoint, c_int, *mut Data, Id, usize);
    target_emi = TARGET_EMI, c"ompt_callback_target_emi":
        (TargetKind, Endpoint, c_int, *mut Data, *mut Data, *mut Data, usize);
    data_op = DATA_OP, c"ompt_callback_target_data_op": (Id, Id, DataKind, usize, c_int, usize, c_int, usize, usize);
    data_op_emi = DATA_OP_EMI, c"ompt_callback_target_data_op_emi":
        (Endpoint, *mut Data, *mut Data, *mut Id, DataKind, usize, c_int, usize, c_int, usize, usize);
    submit = SUBMIT, c"ompt_callback_target_submit": (Id, Id, c_uint);
    submit_emi = SUBMIT_EMI, c"ompt_callback_target_submit_emi": (Endpoint, *mut Data, *mut Id, c_uint);
}
